"""Draws actions with torch's operators alone, so that an exported policy can. Runners draw with NumPy."""

import numpy as np
import torch
from torch import Tensor

from rlpipe.algorithms.base import BaseAlgorithm, Decision
from rlpipe.networks.choices import by_choice, forbid
from rlpipe.spec.actions import Actions
from rlpipe.spec.errors import ConfigError

_TINY = 1e-20  # keeps the logarithms finite


def draw(algorithm: BaseAlgorithm, decision: Decision[Tensor]) -> Tensor:  # [B] or [B, D]
    """As `algorithm.sample` does, from the distribution that the decision's extras describe."""
    extras, actions = decision.extras, algorithm.spec.actions
    if "output" in extras:  # logits and then means, as PPO's
        options = sum(actions.choices)
        logits, means = extras["output"][:, :options], extras["output"][:, options:]
        numbers = means + extras["log_std"].exp() * torch.randn_like(means) if "log_std" in extras else None
        return _joined(actions, logits, numbers, decision.action)
    if extras.keys() >= {"mean", "std"}:  # a Gaussian before tanh, as SAC's
        return torch.tanh(extras["mean"] + extras["std"] * torch.randn_like(extras["mean"]))
    return decision.action


def draw_uniformly(actions: Actions, like: Tensor, mask: Tensor | None) -> Tensor:  # [B] or [B, D], [B, options]
    """As `actions.random` does."""
    options = sum(actions.choices)
    zeros = torch.zeros(like.shape[0], actions.n)
    numbers = 2 * torch.rand_like(zeros[:, options:]) - 1 if actions.n > options else None
    return _joined(actions, forbid(zeros[:, :options], mask), numbers, like)


def _joined(actions: Actions, logits: Tensor, numbers: Tensor | None, like: Tensor) -> Tensor:
    """A draw for each choice of `logits` [B, options], then `numbers` [B, D], in the shape and type of `like`."""
    parts = [] if numbers is None else [numbers]
    if actions.choices:
        gumbel = -(_TINY - (torch.rand_like(logits) + _TINY).log()).log()
        parts.insert(0, by_choice(logits + gumbel, actions.choices).argmax(-1))
    return torch.cat([part.to(like.dtype) for part in parts], -1).reshape(like.shape)


def check_draws_alike(algorithm: BaseAlgorithm, decision: Decision[Tensor], count: int = 4096) -> None:
    """Raise ConfigError if `draw` and `algorithm.sample` differ on a decision [1, ...], as an own `explore` may."""
    many = {name: x.expand(count, *x.shape[1:]) for name, x in decision.extras.items()}
    action, value, state = (x.expand(count, *x.shape[1:]) for x in (decision.action, decision.value, decision.state))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        ours = draw(algorithm, Decision(action, value, state, many)).numpy()
    arrays = Decision(action.numpy().copy(), value.numpy(), state, {name: x.numpy() for name, x in many.items()})
    theirs = algorithm.sample(arrays, np.random.default_rng(0))
    if max(map(_distance, ours.reshape(count, -1).T, theirs.reshape(count, -1).T)) > 4 / np.sqrt(count):
        raise ConfigError(
            f"{type(algorithm).__name__} draws its actions in NumPy code of its own, which an export cannot hold.\n"
            "Export its greedy policy with --no-stochastic or stochastic=False, or act with rlpipe.load_policy."
        )


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """Kolmogorov and Smirnov's, between two samples of one size."""
    points = np.concatenate([first, second])
    ranks = [np.searchsorted(np.sort(sample), points, "right") for sample in (first, second)]
    return float(np.abs(ranks[0] - ranks[1]).max() / len(first))
