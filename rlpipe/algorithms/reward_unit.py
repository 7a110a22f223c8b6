"""The reward unit, in which values are measured, and the limit at which outlying rewards are clipped.

The unit lets one learning rate suit any scale of reward. Both are buffers of a module, so they reach every runner and
checkpoint. `learning/scales.py` sets them.
"""

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.networks.layers import ValueHead
from rlpipe.ops.rescaling import rescale

_LARGEST_INPUT = 1e4  # in reward units
_FEWEST_IN_BULK = 10


def add_reward_unit(module: nn.Module) -> None:
    module.register_buffer("reward_unit", torch.tensor(1.0))
    module.register_buffer("has_unit", torch.tensor(False))


def add_reward_limit(module: nn.Module) -> None:
    module.register_buffer("reward_limit", torch.tensor(0.0))  # 0 until some reward magnitude has recurred


@torch.no_grad()
def grow_unit(module: nn.Module, unit: float) -> None:
    """Raise the unit, and shrink the output layers so that values are preserved (PopArt; van Hasselt et al., 2016).

    With R2D2's value rescaling, only the order of the values is preserved.
    """
    old = module.get_buffer("reward_unit")
    for head in module.modules():
        if isinstance(head, ValueHead):
            head.scale_values(old / unit)
    old.fill_(unit)


def bulk_size(sizes: np.ndarray) -> float:  # [N], none of them 0
    """The 90th percentile of these reward magnitudes, or 0 if there are too few to tell."""
    return float(np.quantile(sizes, 0.9, method="lower")) if len(sizes) >= _FEWEST_IN_BULK else 0.0


def within_limit(reward: np.ndarray, module: nn.Module, factor: float) -> np.ndarray:  # [T, B]
    """Clip the outliers among a runner's rewards.

    The runner's weights may be from before the learner set a limit. So the limit is at least `factor` times the
    `bulk_size` of these rewards.
    """
    limit, sizes = module.get_buffer("reward_limit").item(), np.abs(reward)
    if sizes.max() <= limit:
        return reward
    limit = max(limit, factor * bulk_size(sizes[sizes > 0]))
    return reward.clip(-limit, limit) if limit else reward


def as_input(reward: Tensor, unit: Tensor, is_fed: bool) -> Tensor:  # [...] -> [..., 1]
    """The previous reward as a recurrent core reads it, or zeros if the core is not fed rewards."""
    reward = reward.unsqueeze(-1)
    return rescale((reward / unit).clamp(-_LARGEST_INPUT, _LARGEST_INPUT)) if is_fed else torch.zeros_like(reward)
