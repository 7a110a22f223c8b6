"""Measures an observation's novelty, in its episode and in the whole run, by counting hashes (Tang et al., 2017)."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.networks.encoder import Encoder
from rlpipe.networks.levels import Levels
from rlpipe.networks.moments import Moments
from rlpipe.networks.scaling import Calibrated
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import EnvSpec, ObsPart

_BITS = 16
NUM_CELLS = 2**_BITS
_MOST_LIFELONG = 10
_USUAL_OVER = 20  # fragments, over which the usual novelty is averaged
# One fit of the levels uses `_RUNS` runs of three steps. For large observations it uses fewer, down to `_FEWEST_RUNS`,
# so that the number of runs times an observation's size stays within `_MOST_NUMBERS`.
_RUNS, _FEWEST_RUNS, _MOST_NUMBERS = 800, 200, 2**21
# The gap between two fits is this share of the rows so far, but at most this many rows.
_GROWTH, _LONGEST_GAP = 0.2, 20_000


class Cells(Calibrated):
    """Hashes an observation to one of `NUM_CELLS` cells.

    The hash is the sum of a hash of the noisy entries' levels and a locality-sensitive hash (Datar et al., 2004) of the
    other entries. For each bit of the latter, a random direction is cut into slabs of equal width, and the bit says
    whether the observation lies in an odd or an even slab.
    """

    directions: Tensor
    offsets: Tensor
    scale: Tensor
    bit_values: Tensor
    level_values: Tensor

    def __init__(self, spec: EnvSpec, config: NetworkConfig) -> None:
        super().__init__()
        # This encoder must not adapt to the data, or an observation's cell would change and the counts would be wrong.
        only_flattens = {"encoder": "mlp", "hidden": [], "normalize": False, "precision": "float32"}
        parts = tuple(p.model_copy(update={"shift": (0.0,)}) if p.dtype == "float64" else p for p in spec.parts)
        self.flat = Encoder(spec.model_copy(update={"parts": parts}), config.model_copy(update=only_flattens))
        self.register_buffer("directions", torch.randn(self.flat.size, _BITS))
        self.register_buffer("offsets", torch.rand(_BITS))
        self.register_buffer("scale", torch.zeros(self.flat.size))  # until calibrated, all observations share a cell
        # A float64 part lies too far from 0 for float32's precision, so its mean is subtracted before it is converted.
        wide = [part for part in spec.parts if part.dtype == "float64"]
        self._origins = {part.name: Moments(part.shape).double() for part in wide}
        self.origins = nn.ModuleList(self._origins.values())
        self.register_buffer("bit_values", 2 ** torch.arange(_BITS), persistent=False)
        self.levels = Levels(self.flat.size)
        branches: list[tuple[ObsPart, Any]] = list(zip(parts, self.flat.branches, strict=True))
        self._sizes = {part.name: branch.size for part, branch in branches}
        self._vectors = [(p.name, branch) for p, branch in branches if (p.kind, p.dtype) == ("vector", "float32")]
        odd = 2 * torch.randint(NUM_CELLS // 2, (self.flat.size,), generator=torch.Generator().manual_seed(0)) + 1
        self.register_buffer("level_values", odd, persistent=False)

    def forward(self, obs: dict[str, Tensor]) -> Tensor:  # name -> [N, ...] -> [N]
        levels, exact = self.levels(self._numbers(obs))
        slabs = ((exact * self.scale) @ self.directions + self.offsets).floor().long()
        return ((slabs % 2 * self.bit_values).sum(-1) + (levels * self.level_values).sum(-1)) % NUM_CELLS

    def denoised(self, obs: dict[str, Tensor]) -> dict[str, Tensor]:  # name -> [T, B, ...]
        """Remove most of the noise from the float32 vectors in `obs`, for the networks that choose actions."""
        if not self._vectors:
            return obs
        excess = self.levels.excess(self._numbers({name: x.flatten(0, 1) for name, x in obs.items()}))
        by_part = dict(zip(self._sizes, excess.split(list(self._sizes.values()), 1), strict=True))
        return obs | {name: obs[name] - (by_part[name] / x.scale).view_as(obs[name]) for name, x in self._vectors}

    def fit(self, runs: Arrays, chosen: np.ndarray) -> None:  # name -> [3, N, ...], [N, A]
        """Learn the levels from what `StepRuns` has gathered. This synchronises with the GPU, so call it rarely."""
        obs = {name: torch.from_numpy(x).flatten(0, 1).to(self.scale.device) for name, x in runs.items()}
        self.levels.fit(self._numbers(obs).unflatten(0, (3, -1)).cpu().numpy(), chosen)

    def calibrate(self, obs: dict[str, Tensor], group: Group, is_blank: bool) -> bool:
        """Set the hash's scale from the first batch of observations that differ from each other.

        Each entry is divided by its range, and a slab is as wide as the standard deviation of the scaled observations.
        """
        if not self.scale.any():
            for name, origin in self._origins.items():
                origin.update(obs[name], group)
            x = self._numbers(obs)
            spans = x.amax(0) - x.amin(0)
            if spans.any():
                # An entry that is constant here, such as a flag, may vary later. It gets the median range, up to 1.
                scale = 1 / spans.where(spans > 0, spans[spans > 0].median().clamp(max=1))
                self.scale.copy_(scale / (x * scale).var(0).sum().sqrt() / group.size)
            group.all_reduce(self.scale)
        return bool(self.scale.any())

    def _numbers(self, obs: dict[str, Tensor]) -> Tensor:  # name -> [N, ...] -> [N, D]
        return self.flat(obs | {name: obs[name] - origin.mean for name, origin in self._origins.items()})


class StepRuns:
    """Gathers runs of three consecutive steps from the arriving fragments, whenever a fit of the levels is due.

    If the episode or the fragment ends after two steps, the second is repeated, so that short episodes count too.
    """

    def __init__(self, spec: EnvSpec) -> None:
        self._spec, self._rows, self._due = spec, 0, 0.0
        self._wanted = int(np.clip(_MOST_NUMBERS // sum(math.prod(p.shape) for p in spec.parts), _FEWEST_RUNS, _RUNS))
        self._runs: list[Arrays] = []
        self._actions: list[np.ndarray] = []

    def add(self, obs: Arrays, action: np.ndarray, final: np.ndarray) -> tuple[Arrays, np.ndarray] | None:  # [T, B]
        """Return the arguments for `Cells.fit` once enough runs have been gathered, and otherwise None."""
        self._rows += final.size
        if self._rows < self._due or final[:-1].all():
            return None
        t, b = (x[: self._wanted] for x in np.nonzero(~final[:-1]))
        has_third = ~final[t + 1, b] & (t + 2 < len(final))
        steps = np.stack([t, t + 1, t + 1 + has_third])  # [3, N]
        self._runs.append({part.name: part.whole(obs[part.name][steps, b]) for part in self._spec.parts})
        self._actions.append(action[t, b] if action.ndim == 2 else action[t, b, 0])
        if len(actions := np.concatenate(self._actions)) < self._wanted:
            return None
        runs = {name: np.concatenate([each[name] for each in self._runs], 1) for name in self._runs[0]}
        self._runs, self._actions, self._due = [], [], self._rows + min(_GROWTH * self._rows, _LONGEST_GAP)
        return runs, (actions[:, None] == np.unique(actions)).astype(np.float32)


class LifelongNovelty(nn.Module):
    """A cell's 1 / sqrt(visits), relative to the mean of recent steps, so that novelty does not fade during a run."""

    visits: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("visits", torch.zeros(NUM_CELLS, dtype=torch.int32))
        self.usual = Moments()
        self.usual.mean.fill_(1)

    def forward(self, cells: Tensor) -> Tensor:  # [...]
        return (self._rarity(cells) / self.usual.mean).clamp(max=_MOST_LIFELONG)

    def record(self, cells: Tensor) -> None:  # [N]
        self.visits.index_add_(0, cells % NUM_CELLS, self.visits.new_ones(len(cells)))
        self.usual.update(self._rarity(cells), Group(), _USUAL_OVER)

    def _rarity(self, cells: Tensor) -> Tensor:
        return self.visits[cells % NUM_CELLS].clamp(min=1).float().rsqrt()  # a remote runner may send any number


class EpisodicNovelty:
    """Remembers which cells each stream has visited in its current episode, with one bit for each cell."""

    def __init__(self, num_streams: int = 0) -> None:
        self._met = np.zeros((num_streams, NUM_CELLS // 8), np.uint8)

    def grow(self, extra_streams: int) -> None:
        self._met = np.pad(self._met, ((0, extra_streams), (0, 0)))

    def visit(self, cells: np.ndarray, first: np.ndarray, streams: np.ndarray | None = None) -> np.ndarray:  # [B] each
        """Mark the cells as visited, and return which are new to their episodes. By default, row i is stream i."""
        streams = np.arange(len(cells)) if streams is None else streams
        self._met[streams[first]] = 0
        places, bits = (streams, cells >> 3), (1 << (cells & 7)).astype(np.uint8)
        is_new: np.ndarray = (self._met[places] & bits) == 0
        self._met[places] |= bits
        return is_new
