"""Running means and deviations. They are buffers, so they reach every runner and checkpoint with the weights."""

import math

import torch
from torch import Tensor, nn

from rlpipe.core.group import Group
from rlpipe.core.spec import EnvSpec

_SMALLEST_STD = 1e-6
_CLIP = 10.0


class Moments(nn.Module):
    mean: Tensor
    std: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...] = (), smallest_std: float = 1e-15) -> None:
        super().__init__()
        self._smallest_std = smallest_std
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:  # [N, *shape]
        return (x - self.mean) / self.std

    def has_varied(self) -> Tensor:  # [*shape]
        return (self.std > 2 * self._smallest_std) & (self.count > 0)

    def update(self, x: Tensor, group: Group, memory: float = math.inf) -> None:  # [N, *shape]
        """Take in every learner's `x`. The past counts for at most `memory` times as much."""
        offset = x.double() - self.mean
        sums = torch.stack([torch.full_like(offset[0], len(x)), offset.sum(0), offset.square().sum(0)])
        group.all_reduce(sums)
        new = sums[0].max()
        old = torch.minimum(self.count, memory * new)
        shift = sums[1] / (old + new)
        variance = (old * self.std.square() + sums[2]) / (old + new) - shift.square()
        self.mean.add_(shift)
        self.std.copy_(variance.clamp(min=self._smallest_std**2).sqrt())
        self.count.copy_(old + new)


class ObsNormalizer(nn.Module):
    """Standardises the parts that are vectors of floats. `spec` describes what comes out."""

    def __init__(self, spec: EnvSpec, enabled: bool) -> None:
        super().__init__()
        parts = [part for part in spec.parts if enabled and part.kind == "vector" and part.dtype == "float32"]
        parts = [part for part in parts if part.name != spec.action_mask]
        self._named = {part.name: Moments(part.shape, _SMALLEST_STD) for part in parts}
        self.moments = nn.ModuleList(self._named.values())
        plain = {"shift": (0.0,), "scale": (1.0,)}
        changed = tuple(part.model_copy(update=plain) if part in parts else part for part in spec.parts)
        self.spec = spec.model_copy(update={"parts": changed})

    def forward(self, obs: dict[str, Tensor]) -> dict[str, Tensor]:  # name -> [N, *shape]
        return obs | {name: moments.forward(obs[name]).clamp_(-_CLIP, _CLIP) for name, moments in self._named.items()}

    def update(self, obs: dict[str, Tensor], group: Group) -> None:
        for name, moments in self._named.items():
            moments.update(obs[name], group)
