"""Learns which values each entry of an observation really takes, so that noise and clocks do not count as novelty.

A noisy entry scatters around a few values, which we call its levels. A noisy switch has the levels 0 and 1, and pure
noise has one level. A clock is treated as having a single level that covers all values.

The statistics come from runs of three consecutive steps, because an entry's change from one step to the next is mostly
its noise.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

MOST_LEVELS = 8
_NOWHERE = 1e30  # the centre of a level that has not been found
_ANY_DISTANCE = 1e29  # a clock's tolerance
_CHANGING = 0.6  # an entry can be noisy, or a clock, only if it changes in more than this share of the steps
# A noisy entry changes by at least this many different amounts, whereas a count or a position on a grid has only a few.
_FEWEST_SIZES = 20
# An entry is smooth, and so not noisy, if more than this share of its changes go in the same direction as the previous
# one. The share is 1/3 for white noise, and 1/2 for a random walk.
_SMOOTH = 0.58
_CONTROLLED = 0.5  # an entry is not noisy if the action explains this share of the variance of its changes
_HARMLESS = 4  # noise is damped until the total variance that a network gets is that of this many entries
_GROWTH = 1.1  # the largest factor by which one fit may raise a tolerance
_SUPPORT = 3  # the fewest values that make a new level, and the fewest samples from which an action's effect is judged


class Levels(nn.Module):
    """The levels of each entry of a flat observation.

    A level never changes its number, so the visit counts of earlier observations stay valid when new levels are found.
    """

    centres: Tensor
    count: Tensor
    tolerance: Tensor
    damping: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.full((MOST_LEVELS, size), _NOWHERE))
        self.register_buffer("count", torch.zeros(size, dtype=torch.int64))
        # How far a value may lie from a level and still belong to it. It is 0 for an entry that has no levels.
        self.register_buffer("tolerance", torch.zeros(size))
        self.register_buffer("damping", torch.zeros(size))  # the share of an entry's noise that `excess` returns

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # [N, D] -> [N, D] each
        """Return each entry's level, counted from 1, and the exact values of the entries that have no level.

        Each result is 0 where the other one applies. A value that is far from all known levels gets the number that the
        next new level will have.
        """
        distance, nearest = (x.unsqueeze(1) - self.centres).abs().min(1)
        level = torch.where(distance <= self.tolerance, nearest, self.count) + 1
        has_level = (self.tolerance > 0) & (level <= MOST_LEVELS)
        return level * has_level, x * ~has_level

    def excess(self, x: Tensor) -> Tensor:  # [N, D] -> [N, D]
        """The noise to subtract from a network's input `x`, so that many noisy entries do not drown out the others.

        Part of each entry's scatter is kept, since it may carry information, such as a price that is drawn at each
        step.
        """
        offset = x - self.centres[0]
        for centre in self.centres[1:]:
            offset = torch.where((x - centre).abs() < offset.abs(), x - centre, offset)
        return torch.where(offset.abs() <= self.tolerance, offset, 0) * self.damping

    def fit(self, runs: np.ndarray, chosen: np.ndarray) -> None:
        """Learn from `runs` [3, N, D] of observations. `chosen` [N, A] is each run's first action, one-hot."""
        centres, count, before = (x.cpu().numpy().copy() for x in (self.centres, self.count, self.tolerance))
        was_clock = before == np.float32(_ANY_DISTANCE)
        centres[:, was_clock], count[was_clock], before[was_clock] = _NOWHERE, 0, 0
        tolerance, changes = np.zeros(len(count), np.float32), np.diff(runs, axis=0)  # [2, N, D]
        busy = np.flatnonzero((changes[0] != 0).mean(0) > _CHANGING)
        clocks = busy[_are_clocks(changes[0][:, busy], chosen)]
        noisy = np.setdiff1d(busy[_are_noisy(changes[..., busy], chosen) | (before[busy] > 0)], clocks)
        # If an entry jumps between levels at most steps, the jumps look like noise. So a tolerance may grow only
        # slowly.
        most = np.where(before[noisy] > 0, _GROWTH * before[noisy], np.inf)
        tolerance[noisy], tolerance[clocks] = np.minimum(_reach_of_noise(changes[0][:, noisy]), most), _ANY_DISTANCE
        centres[:, clocks], centres[0, clocks], count[clocks] = _NOWHERE, 0, 1
        found = _found_levels(runs[1][:, noisy], centres[:, noisy], count[noisy], tolerance[noisy])
        centres[:, noisy], count[noisy] = found
        damping = np.zeros_like(tolerance)
        damping[noisy] = 1 - math.sqrt(_HARMLESS / max(_HARMLESS, len(noisy)))
        for name, values in {"centres": centres, "count": count, "tolerance": tolerance, "damping": damping}.items():
            self.get_buffer(name).copy_(torch.from_numpy(values))


def _are_clocks(change: np.ndarray, chosen: np.ndarray) -> np.ndarray:  # [N, D], [N, A] -> [D]
    """A clock moves by the same amount at nearly every step, whatever the agent does."""
    tick = np.median(change, 0)
    ticks = np.abs(change - tick) < 0.01 * np.abs(tick)
    is_steered = (chosen.T @ ticks < 0.5 * chosen.sum(0)[:, None])[chosen.sum(0) >= _SUPPORT].any(0)
    return (ticks.mean(0) > 0.95) & ~is_steered


def _are_noisy(changes: np.ndarray, chosen: np.ndarray) -> np.ndarray:  # [2, N, D], [N, A] -> [D]
    """A noisy entry changes by many different amounts, and its changes are neither smooth nor due to the action."""
    change = changes[0] - changes[0].mean(0)
    sizes = np.count_nonzero(np.diff(np.sort(changes[0], 0), axis=0), 0) + 1
    is_smooth = (changes[0] * changes[1] > 0).sum(0) > _SMOOTH * changes[1].any(1).sum()
    explained = (np.square(chosen.T @ change) / np.maximum(chosen.sum(0), 1)[:, None]).sum(0)
    return (sizes >= _FEWEST_SIZES) & ~is_smooth & (explained < _CONTROLLED * np.square(change).sum(0))


def _reach_of_noise(change: np.ndarray) -> np.ndarray:  # [N, D] -> [D]
    """Estimate how far noise can move a value from its level, which is 5 standard deviations for Gaussian noise.

    Large changes are left out of the estimate, since they are jumps between levels.
    """
    size = np.abs(change)
    ranked, zeros = np.sort(size, 0), (size == 0).sum(0)  # noise that is clipped at a bound often changes nothing
    deviation = 3 * np.take_along_axis(ranked, (zeros + (len(size) - zeros) // 10)[None], 0)[0]
    for _ in range(8):
        is_noise = size <= 3 * deviation
        deviation = np.sqrt(np.square(size * is_noise).sum(0) / is_noise.sum(0))
    # A change includes the noise of two steps, hence the root of 2. Clipped noise reaches as far as unclipped noise but
    # has a smaller deviation, which the last factor makes up for.
    gaussian = 5 * deviation / math.sqrt(2) * (1 + 3 * zeros / len(size))
    return np.maximum(gaussian, 1.1 * (size * (size <= 4 * deviation)).max(0, initial=0))


def _found_levels(
    x: np.ndarray, centres: np.ndarray, count: np.ndarray, tolerance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:  # [N, D], [K, D], [D], [D] -> [K, D], [D]
    """Move each known level to the mean of its values, and start new levels from values far from all known ones."""
    is_far = np.ones(x.shape, bool)
    for level in range(MOST_LEVELS):
        is_new = (count == level) & (is_far.sum(0) >= _SUPPORT)
        if not (entries := np.flatnonzero(is_new | (count > level))).size:
            break
        own, free, reach = x[:, entries], is_far[:, entries], tolerance[entries]
        middle = np.take_along_axis(np.sort(np.where(free, own, np.inf), 0), (free.sum(0)[None] - 1) // 2, 0)[0]
        centre = np.where(is_new[entries], middle, centres[level, entries])
        for _ in range(3):  # mean shift, within half the tolerance so as to leave out a neighbouring level's values
            is_near = free & (np.abs(own - centre) <= reach / 2)
            centre += ((own - centre) * is_near).sum(0) / (is_near.sum(0) + 1)
        is_level = ~is_new[entries] | (is_near.sum(0) >= _SUPPORT)
        entries, centre = entries[is_level], centre[is_level]
        centres[level, entries], count[entries] = centre, np.maximum(count[entries], level + 1)
        is_far[:, entries] &= np.abs(x[:, entries] - centre) > tolerance[entries]
    return centres, count
