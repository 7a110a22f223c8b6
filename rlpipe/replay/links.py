"""Compiled functions that follow the links between the rows of a stream.

A row's key is the number of rows that were added before it, and its slot is its key modulo the capacity.
"""

import numpy as np
from numba import njit

from rlpipe.compat.prefetch import prefetch

FIRST, TERMINATED, FINAL = 1, 2, 4  # a row's flags, as in `Fragment`
NONE = -1  # no row


@njit(cache=True, nogil=True)
def keys_of(slots: np.ndarray, oldest: int, capacity: int) -> np.ndarray:  # [N] -> [N]
    first = oldest % capacity
    return slots + (oldest - first) + capacity * (slots < first)


@njit(cache=True, nogil=True)
def item_starts(
    earlier: np.ndarray, flags: np.ndarray, oldest: int, ends: np.ndarray, before: int, after: int
) -> np.ndarray:  # [N] keys -> [N] keys
    """The key at which each item starts, which is `after` links back from its key in `ends`.

    It is NONE if a row that the item needs is not stored. That includes up to `before` earlier rows of its episode.
    """
    capacity = len(earlier)
    starts = np.full(len(ends), NONE, np.int64)
    for i in range(len(ends)):
        key = ends[i]
        for _ in range(after):
            if key >= oldest:
                key = earlier[key % capacity]
        start = key
        for _ in range(before):
            if key >= oldest and not flags[key % capacity] & FIRST:
                key = earlier[key % capacity]
        if key >= oldest:
            starts[i] = start
    return starts


@njit(cache=True, nogil=True)
def dependents(later: np.ndarray, flags: np.ndarray, slots: np.ndarray, before: int) -> np.ndarray:
    """`slots`, and the slots of up to `before` rows that follow each of them in its episode.

    Items that start at those rows read `slots`, so they become invalid when `slots` are overwritten.
    """
    capacity = len(later)
    found = np.empty(len(slots) * (before + 1), np.int64)
    count = 0
    for i in range(len(slots)):
        slot = slots[i]
        # Usually a row's successor is the next entry of `slots`, whose own iteration finds the later rows.
        covered = i + 1 < len(slots) and later[slot] != NONE and later[slot] % capacity == slots[i + 1]
        for _ in range(before + 1):
            found[count] = slot
            count += 1
            if covered or flags[slot] & FINAL or later[slot] == NONE:
                break
            slot = later[slot] % capacity
    return found[:count]


@njit(cache=True, nogil=True)
def windows(
    earlier: np.ndarray, later: np.ndarray, flags: np.ndarray, slots: np.ndarray, before: int, after: int
) -> np.ndarray:  # [N] -> [before + 1 + after, N]
    """The slots of the rows around each of `slots`. Rows outside the episode get the blank slot, `capacity`."""
    capacity = len(earlier)
    window = np.full((before + 1 + after, len(slots)), capacity, np.int64)
    for slot in slots:
        prefetch(flags, slot)
        prefetch(later, slot)
        prefetch(later, slot + after)
    for i in range(len(slots)):
        slot = window[before, i] = slots[i]
        for row in range(before - 1, -1, -1):
            if flags[slot] & FIRST:
                break
            slot = window[row, i] = earlier[slot] % capacity
        slot = slots[i]
        for row in range(before + 1, before + 1 + after):
            if flags[slot] & FINAL:
                break
            slot = window[row, i] = later[slot] % capacity
    return window


@njit(cache=True, nogil=True)
def ahead(
    later: np.ndarray, flags: np.ndarray, oldest: int, slots: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:  # [N], [N] -> [N], [N]
    """The slots that lie `steps` rows after `slots`, and the number of steps taken to reach each.

    It stops early at an episode's last stored row. It need not check for overwritten rows, because a row's successors
    are newer than the row itself.
    """
    capacity, keys = len(later), keys_of(slots, oldest, len(later))
    reached, taken = np.empty(len(slots), np.int64), np.empty(len(slots), np.int64)
    for i in range(len(slots)):
        slot, key, count = slots[i], keys[i], 0
        while count < steps[i] and not flags[slot] & FINAL and later[slot] != NONE:
            if later[slot] == key + 1 and slot + 1 < capacity:  # the next slot, so skip the slow modulo
                slot, key = slot + 1, key + 1
            else:
                slot, key = later[slot] % capacity, later[slot]
            count += 1
        reached[i], taken[i] = slot, count
    return reached, taken


@njit(cache=True, nogil=True)
def stream_roots(gap: np.ndarray) -> np.ndarray:  # [N] -> [N]
    """The index of the first row of each row's stream. `gap` is the distance to a row's predecessor, or 0 if none."""
    roots = np.arange(len(gap))
    for row in range(len(gap)):
        roots[row] = roots[row - gap[row]]
    return roots


@njit(cache=True, nogil=True)
def n_steps(
    rewards: np.ndarray, flags: np.ndarray, window: np.ndarray, stack: int, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # window [stack + n, B] -> [B], [B], slots [stack, B]
    size = window.shape[1]
    reward, discount = np.empty(size, np.float32), np.empty(size, np.float32)
    next_history = np.empty((stack, size), np.int64)
    for slot in window[stack - 1]:
        prefetch(rewards, slot)
    for i in range(size):
        total, weight, row = 0.0, 1.0, stack - 1
        while row < len(window) - 1 and not flags[window[row, i]] & FINAL:
            total += weight * rewards[window[row, i]]
            weight *= 0.0 if flags[window[row, i]] & TERMINATED else gamma
            row += 1
        reward[i], discount[i] = total, weight
        for frame in range(stack):
            next_history[frame, i] = window[row - stack + 1 + frame, i]
    return reward, discount, next_history
