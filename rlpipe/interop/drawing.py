"""Samples actions with torch operators only, so that an exported policy can do so. Env runners sample with NumPy."""

import numpy as np
import torch
from torch import Tensor

from rlpipe.algorithms.base import BaseAlgorithm, Decision
from rlpipe.networks.choices import by_choice, forbid
from rlpipe.spec.actions import Actions
from rlpipe.spec.errors import ConfigError

_TINY = 1e-20  # keeps the logarithms finite


def draw(algorithm: BaseAlgorithm, decision: Decision[Tensor]) -> Tensor:  # [B] or [B, D]
    """Sample an action as `algorithm.sample` does, from the distribution that the decision's extras describe."""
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
    """Sample a uniformly random action, as `actions.random` does."""
    options = sum(actions.choices)
    zeros = torch.zeros(like.shape[0], actions.n)
    numbers = 2 * torch.rand_like(zeros[:, options:]) - 1 if actions.n > options else None
    return _joined(actions, forbid(zeros[:, :options], mask), numbers, like)


def _joined(actions: Actions, logits: Tensor, numbers: Tensor | None, like: Tensor) -> Tensor:
    """Sample each discrete choice from `logits` [B, options], and append the continuous `numbers` [B, D].

    The result has the shape and type of `like`.
    """
    parts = [] if numbers is None else [numbers]
    if actions.choices:
        gumbel = -(_TINY - (torch.rand_like(logits) + _TINY).log()).log()
        parts.insert(0, by_choice(logits + gumbel, actions.choices).argmax(-1))
    return torch.cat([part.to(like.dtype) for part in parts], -1).reshape(like.shape)


def check_draws_alike(algorithm: BaseAlgorithm, decision: Decision[Tensor], count: int = 4096) -> None:
    """Raise ConfigError if `draw` and `algorithm.sample` give different distributions for a decision [1, ...].

    They may differ if the user's algorithm overrides `explore`.
    """
    many = {name: x.expand(count, *x.shape[1:]) for name, x in decision.extras.items()}
    action, value, state = (x.expand(count, *x.shape[1:]) for x in (decision.action, decision.value, decision.state))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        ours = draw(algorithm, Decision(action, value, state, many)).numpy()
    arrays = Decision(action.numpy().copy(), value.numpy(), state, {name: x.numpy() for name, x in many.items()})
    theirs = algorithm.sample(arrays, np.random.default_rng(0))
    if max(map(_distance, ours.reshape(count, -1).T, theirs.reshape(count, -1).T)) > 4 / np.sqrt(count):
        raise ConfigError(
            f"{type(algorithm).__name__} draws its actions in NumPy code of its own, which an export cannot include.\n"
            "Export its greedy policy with --no-stochastic or stochastic=False, or act with rlpipe.load_policy."
        )


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """The Kolmogorov-Smirnov distance between two samples of the same size."""
    points = np.concatenate([first, second])
    ranks = [np.searchsorted(np.sort(sample), points, "right") for sample in (first, second)]
    return float(np.abs(ranks[0] - ranks[1]).max() / len(first))
