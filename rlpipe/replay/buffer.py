"""Prioritized or uniform sampling of items, which are the transitions or sequences that start at stored rows."""

from collections.abc import Mapping

import numpy as np
from numba import njit

from rlpipe.replay import links
from rlpipe.replay.feed import Sample
from rlpipe.replay.hindsight import HindsightView
from rlpipe.replay.sizes import TREE_BYTES_PER_ROW, state_bytes
from rlpipe.replay.storage import Storage
from rlpipe.replay.sum_tree import SumTree
from rlpipe.replay.views import View
from rlpipe.spec.config import ReplayConfig
from rlpipe.spec.fragment import NO_ITEM, UNRATED, Column, Fragment
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import EnvSpec

MIN_PRIORITY = 1e-6  # so that an item with zero error can still be sampled


class ReplayBuffer:
    """An item can be sampled from the arrival of its last row until the first row that it needs is overwritten."""

    def __init__(
        self,
        spec: EnvSpec,
        config: ReplayConfig,
        view: View,
        seed: int,
        notes: Mapping[str, Column] | None = None,
        device: str | None = None,
    ) -> None:
        self.storage = Storage(spec, config.capacity, config.compress_frames, notes or {}, device)
        self.view = view
        self.window = view.window(spec)
        self.alpha, self.beta = (config.alpha, config.beta) if config.prioritized else (0.0, 0.0)
        self.tree = SumTree(config.capacity)
        self.states: dict[int, np.ndarray] = {}  # slot -> recurrent state [S], only where a sequence starts
        self.unsaved_states: set[int] = set()
        # An item that arrives without a priority gets the largest one so far (Schaul et al., 2016), or 1 at first.
        self.largest_priority = 0.0
        self.rng = np.random.default_rng(seed)

    @property
    def has_items(self) -> bool:
        return self.tree.total > 0

    @property
    def nbytes(self) -> int:
        each = next((state_bytes(state.size) for state in self.states.values()), 0)
        return self.storage.nbytes + TREE_BYTES_PER_ROW * self.storage.num_rows + each * len(self.states)

    def add(self, fragment: Fragment) -> None:
        storage, window = self.storage, self.window
        is_item = fragment.priority != NO_ITEM
        priorities = fragment.priority[is_item]
        # With hindsight we ignore the runner's priorities, since they hold only for each step's original goal.
        priorities[(priorities == UNRATED) | isinstance(self.view, HindsightView)] = self.largest_priority or 1
        masses = _masses(priorities, self.alpha)
        lost = links.dependents(storage.later, storage.flags, storage.slots_to_lose(is_item.size), window.before)
        ends = storage.add(fragment)[is_item]
        retired = lost[self.tree.leaves[lost] > 0]
        self.tree.set(retired, np.zeros(len(retired)))
        starts = links.item_starts(storage.earlier, storage.flags, storage.oldest, ends, window.before, window.after)
        whole = starts != links.NONE
        slots = starts[whole] % storage.capacity
        self.tree.set(slots, masses[whole])
        if fragment.item_state is not None:
            for slot in retired.tolist():
                self.states.pop(slot, None)
            self.unsaved_states.update(slots.tolist())
            self.states.update(zip(slots.tolist(), map(np.copy, fragment.item_state[whole]), strict=True))

    def sample(self, size: int, group: Group | None = None, corrects_fully: bool = False, batches: int = 1) -> Sample:
        """Sample `batches` batches of `size` items, concatenated. Each is drawn and weighted as if it were alone."""
        slots, chances = self.tree.draw(self.rng.random((batches, size)))  # stratified, to lower the variance
        lowest = chances.min(1, keepdims=True)
        if group is not None and group.size > 1:
            lowest = np.min(group.gather(lowest.ravel().tolist()), 0)[:, None]
        # These weights are not divided by their maximum, as that would favour batches without unlikely items.
        if corrects_fully:
            weights = (size / np.count_nonzero(self.tree.leaves) / chances).astype(np.float32)
        else:
            weights = np.power(lowest / chances, self.beta, dtype=np.float32)
        slots, weights = slots.ravel(), weights.ravel()
        states = np.stack([self.states[slot] for slot in slots.tolist()]) if self.states else None
        return Sample(self.storage.keys_of(slots), weights, self.view.gather(self.storage, slots, states))

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Items that were overwritten or forgotten since they were sampled are ignored."""
        live = _live(self.tree.leaves, keys, _masses(priorities, self.alpha), self.storage.oldest)
        if self.alpha > 0:
            self.tree.set(*live)
        self.largest_priority = float(priorities.max(initial=self.largest_priority))

    def scale_priorities(self, factor: float) -> None:
        self.largest_priority *= factor
        slots = np.flatnonzero(self.tree.leaves)
        self.tree.set(slots, np.maximum(self.tree.leaves[slots] * factor**self.alpha, MIN_PRIORITY**self.alpha))

    def forget(self, newest: int) -> None:
        """Stop sampling the items that start before the last `newest` rows, unless that would leave no items."""
        storage = self.storage
        slots = np.arange(storage.oldest, storage.num_added - newest) % storage.capacity
        slots = slots[self.tree.leaves[slots] > 0]
        if len(slots) < np.count_nonzero(self.tree.leaves):
            self.tree.set(slots, np.zeros(len(slots)))
            for slot in slots.tolist():
                self.states.pop(slot, None)


@njit(cache=True, nogil=True)
def _masses(priorities: np.ndarray, alpha: float) -> np.ndarray:  # [N] -> [N]
    masses = np.empty(len(priorities))
    for i, priority in enumerate(priorities):
        if not 0 <= priority < np.inf:
            raise ValueError("priorities must be finite and not negative")
        masses[i] = max(priority, MIN_PRIORITY) ** alpha
    return masses


@njit(cache=True, nogil=True)
def _live(leaves: np.ndarray, keys: np.ndarray, masses: np.ndarray, oldest: int) -> tuple[np.ndarray, np.ndarray]:
    """The slots and masses of the keys whose items are still stored."""
    slots = keys % len(leaves)
    live = (keys >= oldest) & (leaves[slots] > 0)
    return slots[live], masses[live]
