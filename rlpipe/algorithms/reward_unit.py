"""Values that count in a unit taken from the rewards, so that one learning rate suits any scale of them."""

import torch
from torch import Tensor, nn

from rlpipe.core.group import Group
from rlpipe.networks.layers import ValueHead
from rlpipe.ops.rescaling import rescale

_LARGEST_INPUT = 1e4  # units
_MOST_UNITS, _UNITS_AFTER_GROWTH = 100, 10  # of a large reward


def add_reward_unit(module: nn.Module) -> None:
    module.register_buffer("reward_unit", torch.tensor(1.0))
    module.register_buffer("has_unit", torch.tensor(False))


def as_input(reward: Tensor, unit: Tensor, is_fed: bool) -> Tensor:  # [...] -> [..., 1]
    """The previous reward as a recurrent core reads it, or zeros if the core is not fed rewards."""
    reward = reward.unsqueeze(-1)
    return rescale((reward / unit).clamp(-_LARGEST_INPUT, _LARGEST_INPUT)) if is_fed else torch.zeros_like(reward)


def settle_reward_unit(module: nn.Module, size: Tensor, group: Group) -> bool:  # size []
    """Take the first `size` of a batch's rewards that is not 0. Until then all true targets are 0 in any unit."""
    has_unit = module.get_buffer("has_unit")
    if not has_unit and (largest := max(group.gather([size.item()]))[0]):
        module.get_buffer("reward_unit").fill_(largest)
        has_unit.fill_(True)
    return bool(has_unit)


def typical_size(reward: Tensor) -> Tensor:  # [...] -> []
    """The mean size of those that are not 0."""
    return reward.abs().sum() / reward.count_nonzero().clamp(min=1)


def unit_of(module: nn.Module) -> float | None:
    """None for a module that has none, or none yet."""
    return module.get_buffer("reward_unit").item() if getattr(module, "has_unit", False) else None


def unit_for(large_reward: float, unit: float, may_fall: bool) -> float:
    """A unit that step costs have set gives way to a later prize, and one that a passing penalty has set comes back."""
    if large_reward > _MOST_UNITS * unit:
        return large_reward / _UNITS_AFTER_GROWTH
    return large_reward if may_fall and 0 < large_reward < unit / _MOST_UNITS else unit


@torch.no_grad()
def change_unit(module: nn.Module, unit: float) -> None:
    """As it grows, the output layers shrink, so that values stay (PopArt; van Hasselt et al., 2016).

    Under R2D2's rescaling only their order stays. So it is when the unit falls, where PopArt would blow up their noise.
    """
    old = module.get_buffer("reward_unit")
    for head in module.modules():
        if isinstance(head, ValueHead):
            head.scale_values((old / unit).clamp(max=1))
    old.fill_(unit)
