"""Values that count in a unit taken from the rewards, so that one learning rate suits any scale of them."""

import torch
from torch import Tensor, nn

from rlpipe.core.group import Group
from rlpipe.networks.layers import ValueHead

_MOST_UNITS, _UNITS_AFTER_GROWTH = 100, 10  # of the largest reward


def add_reward_unit(module: nn.Module) -> None:
    module.register_buffer("reward_unit", torch.tensor(1.0))
    module.register_buffer("has_unit", torch.tensor(False))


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


def unit_for(largest_reward: float, unit: float) -> float:
    """A unit that small step costs have set must give way to a later prize."""
    return largest_reward / _UNITS_AFTER_GROWTH if largest_reward > _MOST_UNITS * unit else unit


@torch.no_grad()
def change_unit(module: nn.Module, unit: float) -> None:
    """As in PopArt (van Hasselt et al., 2016), the output layers change with it, so that the values stay."""
    old = module.get_buffer("reward_unit")
    for head in module.modules():
        for output in head.outputs() if isinstance(head, ValueHead) else []:
            for parameter in output.parameters():
                parameter.mul_(old / unit)
    old.fill_(unit)
