"""Running means and deviations. They are buffers, so they reach every runner and checkpoint with the weights."""

import math

import torch
from torch import Tensor, nn

from rlpipe.spec.group import Group

_SMALLEST_STD = 1e-15


class Moments(nn.Module):
    mean: Tensor
    std: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = (), is_of_rewards: bool = False) -> None:
        """Set `is_of_rewards` for moments of rewards or returns, which must be rescaled if the rewards' scale drops."""
        super().__init__()
        self.is_of_rewards = is_of_rewards
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:  # [N, *shape]
        return (x - self.mean) / self.std

    def has_varied(self) -> Tensor:  # [*shape]
        return (self.std > 2 * _SMALLEST_STD) & (self.count > 0)

    def shrink(self, factor: float) -> None:
        """Scale the mean and the deviation, and lower their weight so that the next update all but replaces them."""
        self.mean.mul_(factor)
        self.std.mul_(factor)
        self.count.clamp_(max=1)

    def update(self, x: Tensor, group: Group, memory: float = math.inf) -> None:  # [N, *shape]
        """Merge in the `x` of all learners. Earlier data gets at most `memory` times the weight of the new data."""
        offset = x.double() - self.mean
        sums = torch.stack([torch.full_like(offset[0], len(x)), offset.sum(0), offset.square().sum(0)])
        group.all_reduce(sums)
        new = sums[0].max()
        old = torch.minimum(self.count, memory * new)
        shift = sums[1] / (old + new)
        variance = (old * self.std.square() + sums[2]) / (old + new) - shift.square()
        self.mean.add_(shift)
        self.std.copy_(variance.clamp(min=_SMALLEST_STD**2).sqrt())
        self.count.copy_(old + new)
