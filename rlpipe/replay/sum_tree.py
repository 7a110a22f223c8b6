"""A tree of sums, for drawing slots in proportion to their mass."""

import numpy as np
from numba import njit

_FAN = 8  # a node's children fill one cache line


class SumTree:
    """Sums are float64, and a parent is recomputed from its children, so no error builds up."""

    def __init__(self, size: int) -> None:
        # Levels lie end to end, leaves first. Each is padded to whole families, and the last is the root.
        starts, width = [0], size
        while True:
            width = -(-width // _FAN)
            starts.append(starts[-1] + width * _FAN)
            if width == 1:
                break
        self._starts = np.array(starts)
        self._nodes = np.zeros(starts[-1] + 1)
        self.leaves = self._nodes[:size]

    @property
    def total(self) -> float:
        return float(self._nodes[-1])

    def set(self, slots: np.ndarray, masses: np.ndarray) -> None:  # [N], [N]
        _set(self._nodes, self._starts, slots, masses)

    def find(self, targets: np.ndarray) -> np.ndarray:  # [N] in [0, total] -> [N]
        """The slot whose stretch of the running sum holds each target. Never one without mass."""
        return _find(self._nodes, self._starts, targets)


@njit(cache=True, nogil=True)
def _set(nodes: np.ndarray, starts: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> None:
    for i in range(len(slots)):
        nodes[slots[i]] = masses[i]
    index = slots.copy()
    for level in range(len(starts) - 1):
        previous = -1
        for i in range(len(index)):
            parent = index[i] // _FAN
            index[i] = parent
            if parent != previous:
                total = 0.0
                for child in range(_FAN):
                    total += nodes[starts[level] + parent * _FAN + child]
                nodes[starts[level + 1] + parent] = total
                previous = parent


@njit(cache=True, nogil=True)
def _find(nodes: np.ndarray, starts: np.ndarray, targets: np.ndarray) -> np.ndarray:
    index = np.zeros(len(targets), np.int64)
    rest = targets.copy()
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(targets)):
            eldest = index[i] * _FAN
            chosen = eldest
            for child in range(eldest, eldest + _FAN):
                mass = nodes[starts[level] + child]
                if mass > 0:
                    chosen = child
                    if rest[i] < mass:
                        break
                    rest[i] -= mass
            else:
                rest[i] = np.inf  # rounding ran past the end: keep to the last child with mass from here down
            index[i] = chosen
    return index
