"""A policy's distributions over actions, behind one interface.

They never branch on a tensor's values in Python, so they can be recorded and exported. `torch.distributions` does so
when it checks its arguments. `sample` takes its noise from a NumPy generator, so that each runner can use its own.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlpipe.networks.choices import by_choice, forbid
from rlpipe.ops.returns import pick
from rlpipe.spec.actions import Actions, BoxActions, DiscreteActions, FactoredActions

_HALF_LOG_TAU, _ROOT_2 = 0.5 * math.log(math.tau), math.sqrt(2)


class Distribution(Protocol):
    def mode(self) -> Tensor:  # [...] or [..., D]
        """The greedy action."""

    def sample(self, rng: np.random.Generator) -> Tensor: ...  # [...] or [..., D]

    def log_prob(self, action: Tensor) -> Tensor: ...  # [...]

    def entropy(self) -> Tensor: ...  # [...]


class Categorical:
    """One of A actions. `mask` is true for those that are allowed."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:  # [..., A], [..., A]
        self.log_probs = forbid(logits, mask).log_softmax(-1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def sample(self, rng: np.random.Generator) -> Tensor:
        return (self.log_probs + self.log_probs.new_tensor(rng.gumbel(size=self.log_probs.shape))).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return pick(self.log_probs, action)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)


class Factored(Categorical):
    """K independent discrete choices, whose actions are [..., K]. The choices' logits and masks are concatenated."""

    def __init__(self, logits: Tensor, sizes: Sequence[int], mask: Tensor | None = None) -> None:  # [..., sum(sizes)]
        super().__init__(by_choice(forbid(logits, mask), sizes))  # [..., K, most options]

    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob(action).sum(-1)

    def entropy(self) -> Tensor:
        return super().entropy().sum(-1)


class Gaussian:
    """A Gaussian over D dimensions, with a diagonal covariance."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:  # [..., D], [..., D] or [D]
        self.mean, self.log_std = mean, log_std.expand_as(mean)

    def mode(self) -> Tensor:
        return self.mean

    def sample(self, rng: np.random.Generator) -> Tensor:
        return self.mean + self.log_std.exp() * self.mean.new_tensor(rng.standard_normal(self.mean.shape, np.float32))

    def log_prob(self, action: Tensor) -> Tensor:
        noise = (action - self.mean) / self.log_std.exp()
        return -(0.5 * noise.square() + self.log_std + _HALF_LOG_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TAU)).sum(-1)


class Laplace(Gaussian):
    """A Laplace distribution in each of D dimensions, centred on `mean`, with a standard deviation of exp(`log_std`).

    Fitting it to data moves `mean` to their median, where fitting a Gaussian moves it to their average.
    """

    def sample(self, rng: np.random.Generator) -> Tensor:
        return self.mean + self.log_std.exp() * self.mean.new_tensor(rng.laplace(0, 1 / _ROOT_2, self.mean.shape))

    def log_prob(self, action: Tensor) -> Tensor:
        noise = (action - self.mean) / self.log_std.exp()
        return -(_ROOT_2 * noise.abs() + self.log_std + math.log(_ROOT_2)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (1 + math.log(_ROOT_2))).sum(-1)


class Squashed:
    """A Gaussian through tanh (Haarnoja et al., 2018, appendix C)."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:  # as for `Gaussian`
        self.before = Gaussian(mean, log_std)

    def mode(self) -> Tensor:
        return self.before.mode().tanh()

    def sample(self, rng: np.random.Generator) -> Tensor:
        return self.before.sample(rng).tanh()

    def draw(self) -> tuple[Tensor, Tensor]:  # [..., D], [...]
        """Sample an action with torch's generator, and return it with its log-probability. Both are differentiable."""
        noise = torch.randn_like(self.before.mean)
        raw = torch.addcmul(self.before.mean, self.before.log_std.exp(), noise)
        return raw.tanh(), -(0.5 * noise.square() + self.before.log_std + _HALF_LOG_TAU).sum(-1) - _log_slope(raw)

    def log_prob(self, action: Tensor) -> Tensor:
        raw = action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self.before.log_prob(raw) - _log_slope(raw)

    def entropy(self) -> Tensor:
        """An unbiased estimate from one sample, since this entropy has no closed form."""
        raw = self.before.mean + self.before.log_std.exp() * torch.randn_like(self.before.mean)
        return self.before.entropy() + _log_slope(raw)


def _log_slope(raw: Tensor) -> Tensor:  # [..., D] -> [...]
    """log(1 - tanh^2), summed over the last axis, in a form that stays finite where tanh saturates."""
    return (2 * (math.log(2) - raw - F.softplus(-2 * raw))).sum(-1)


class Product:
    """The product of independent distributions. Their actions, each [..., width], are concatenated as floats."""

    def __init__(self, parts: Sequence[Factored | Gaussian | Squashed]) -> None:
        self.parts = parts

    def mode(self) -> Tensor:
        return torch.cat([part.mode().float() for part in self.parts], -1)

    def sample(self, rng: np.random.Generator) -> Tensor:
        return torch.cat([part.sample(rng).float() for part in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        modes = [part.mode() for part in self.parts]
        pieces = action.split([mode.shape[-1] for mode in modes], -1)
        triples = zip(self.parts, pieces, modes, strict=True)
        return torch.stack([part.log_prob(piece.to(mode.dtype)) for part, piece, mode in triples]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


class WithinBounds(nn.Module):
    """Applies tanh to the means of the continuous action dimensions that have bounds.

    Its input [..., actions.n] holds the logits of the discrete choices, followed by the means.
    """

    is_bounded: Tensor

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        box = getattr(actions, "box", actions)
        flags = [False] * sum(actions.choices) + (box.have_bounds.tolist() if isinstance(box, BoxActions) else [])
        self._any, self._all = any(flags), all(flags)
        self.register_buffer("is_bounded", torch.tensor(flags), persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        if not self._any:
            return outputs
        return outputs.tanh() if self._all else torch.where(self.is_bounded, outputs.tanh(), outputs)


def policy_over(
    actions: Actions, outputs: Tensor, log_std: Tensor | None = None, family: type[Gaussian] = Gaussian
) -> Distribution:
    """The distribution for a network's `outputs` [..., actions.n], which hold the logits followed by the means.

    `log_std` [..., D] and `family` apply only if the actions have continuous dimensions.
    """
    if isinstance(actions, DiscreteActions):
        return Categorical(outputs)
    if isinstance(actions, FactoredActions):
        return Factored(outputs, actions.choices)
    assert log_std is not None
    if isinstance(actions, BoxActions) or not actions.choices:
        return family(outputs, log_std)
    logits, means = outputs.split([actions.discrete.n, actions.box.n], -1)
    return Product([Factored(logits, actions.choices), family(means, log_std)])
