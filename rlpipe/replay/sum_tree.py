"""A sum tree, for drawing slots in proportion to their mass. A slot's mass is its priority to the power alpha."""

import numpy as np
from numba import njit

from rlpipe.compat.prefetch import prefetch

_FAN = 8  # a node's children fill one cache line


class SumTree:
    """Sums are float64, and each parent is recomputed from its children, so rounding errors do not accumulate."""

    def __init__(self, size: int) -> None:
        # One array holds all levels, from the leaves to the root. Each level below the root is padded to a multiple of
        # `_FAN` nodes.
        starts, width = [0], size
        while True:
            width = -(-width // _FAN)
            starts.append(starts[-1] + width * _FAN)
            if width == 1:
                break
        self._starts = np.array(starts)
        memory = np.zeros(starts[-1] + _FAN)
        self._nodes = memory[-memory.ctypes.data // 8 % _FAN :][: starts[-1] + 1]  # aligned to a cache line
        self.leaves = self._nodes[:size]

    @property
    def total(self) -> float:
        return float(self._nodes[-1])

    def set(self, slots: np.ndarray, masses: np.ndarray) -> None:  # [N], [N]
        _set(self._nodes, self._starts, slots, masses)

    def find(self, targets: np.ndarray) -> np.ndarray:  # [N] in [0, total] -> [N]
        """For each target, the slot whose interval of the cumulative mass contains it. No slot of mass 0 is chosen."""
        return _find(self._nodes, self._starts, targets)

    def draw(self, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [K, N] in [0, 1) -> [K, N], [K, N]
        """Stratified sampling: each of K batches gets one slot from each of N equal intervals of the total mass.

        Returns the slots, and the number of times that each is expected to be drawn in one batch.
        """
        return _draw(self._nodes, self._starts, uniform)


@njit(cache=True, nogil=True)
def _set(nodes: np.ndarray, starts: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> None:
    for i in range(len(slots)):
        nodes[slots[i]] = masses[i]
    index = slots.copy()
    for level in range(len(starts) - 1):
        below, above, count, previous = nodes[starts[level] :], nodes[starts[level + 1] :], 0, -1
        for slot in index:  # neighbouring slots often share a parent, which is then recomputed only once
            index[count] = parent = slot // _FAN
            count += parent != previous
            previous = parent
        index = index[:count]
        for parent in index:
            total = 0.0
            for child in range(_FAN):
                total += below[np.uint64(parent * _FAN + child)]
            above[parent] = total


@njit(cache=True, nogil=True)
def _find(nodes: np.ndarray, starts: np.ndarray, targets: np.ndarray) -> np.ndarray:
    index = np.zeros(len(targets), np.int64)
    rest = targets.copy()
    for level in range(len(starts) - 2, -1, -1):
        family = nodes[starts[level] :]
        for i in range(len(targets)):
            # Choose the last child with mass that begins at or before the target. That is a valid choice even if
            # rounding has pushed the target past the last child's end.
            eldest = index[i] * _FAN
            chosen, skipped, begins, target = eldest, 0.0, 0.0, rest[i]
            for child in range(_FAN):
                mass = family[np.uint64(eldest + child)]
                fits = (mass > 0) & (begins <= target)  # branchless, since the CPU could not predict the branch
                chosen, skipped = eldest + child if fits else chosen, begins if fits else skipped
                begins += mass
            index[i], rest[i] = chosen, target - skipped
            if level:
                prefetch(nodes, starts[level - 1] + chosen * _FAN)
    return index


@njit(cache=True, nogil=True)
def _draw(nodes: np.ndarray, starts: np.ndarray, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    stretch = nodes[-1] / uniform.shape[1]
    slots = _find(nodes, starts, ((np.arange(uniform.shape[1]) + uniform) * stretch).ravel())
    return slots.reshape(uniform.shape), (nodes[slots] / stretch).reshape(uniform.shape)
