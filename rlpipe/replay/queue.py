"""The on-policy feed: a bounded queue of fragments, read in rounds of shuffled minibatches."""

import math
from collections import deque
from typing import Any

import numpy as np

from rlpipe.replay.feed import Sample
from rlpipe.replay.rollouts import Rollouts, Steps
from rlpipe.spec.fragment import Fragment
from rlpipe.store.buckets import Store


class RolloutQueue:
    """A fragment is trained on only if its weights are then at most `max_lag` rounds old. None allows any lag."""

    runs_free = corrects_fully = False
    demonstrated_rewards, batches_at_once = (), 1

    def __init__(
        self,
        fragments: int,
        minibatches: int,
        epochs: int,
        max_lag: int | None,
        seed: int,
        view: type[Steps | Rollouts] = Steps,
    ) -> None:
        self._round_size, self._minibatches, self._epochs, self._max_lag = fragments, minibatches, epochs, max_lag
        self._rng = np.random.default_rng(seed)
        self._waiting: list[Fragment] = []
        self._view = view
        self._round: Steps | Rollouts
        self._turns: deque[Steps | Rollouts] = deque()  # the epoch's remaining minibatches
        self._orders: list[np.ndarray] = []  # the rows of each epoch that has yet to begin
        self._oldest_version = 0

    @property
    def env_steps(self) -> int:
        return sum(fragment.env_steps for fragment in self._waiting)

    @property
    def nbytes(self) -> int:
        return sum(fragment.nbytes for fragment in self._waiting)

    @property
    def room(self) -> int | None:
        if self._max_lag is None:  # the queue only fills up while this learner waits for other learners
            return 0 if len(self._waiting) >= 2 * self._round_size else None
        return (self._max_lag + 1) * self._round_size - len(self._waiting)

    def status(self) -> list[float]:
        return [bool(self._turns or self._orders) or len(self._waiting) >= self._round_size]

    def may_train(self, statuses: list[list[float]]) -> bool:
        return all(ready for (ready,) in statuses)

    def add(self, fragment: Fragment, lag: int) -> bool:
        if fragment.version < self._oldest_version:
            return False
        if self._max_lag is not None:
            rounds_to_wait = len(self._waiting) // self._round_size
            if not 0 <= lag <= (self._max_lag - rounds_to_wait) * self._minibatches * self._epochs:
                return False
        if fragment.env_steps:
            self._waiting.append(fragment)
        return True

    def sample(self, batches: int = 1) -> Sample:
        begins = not (self._turns or self._orders)
        if begins:
            fragments, self._waiting = self._waiting[: self._round_size], self._waiting[self._round_size :]
            self._round = self._view.of(fragments)
            self._orders = self._shuffle()
        if not self._turns:
            self._turns.extend(self._round.split(self._orders.pop(0), self._minibatches))
        batch = self._turns.popleft()
        size = batch.size
        return Sample(np.arange(size), np.ones(size, np.float32), batch, self._round if begins else None)

    def _shuffle(self) -> list[np.ndarray]:
        """The order of the rows in each epoch.

        The epochs are cut from concatenated permutations, so no row is used twice before every row has been used once.
        """
        count, length = self._round.size, self._round.epoch_length(self._minibatches)
        needed = self._epochs * length
        rows = np.concatenate([self._rng.permutation(count) for _ in range(math.ceil(needed / count))])
        return np.split(rows[:needed], self._epochs)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Do nothing, since the queue has no priorities."""

    def scale_priorities(self, factor: float) -> None:
        """Do nothing, since the queue has no priorities."""

    def forget(self, newest: int, version: int) -> None:
        """Drop all fragments, since their returns and advantages were computed with the values of the old weights."""
        self._waiting, self._oldest_version, self._orders = [], version, []
        self._turns.clear()

    def save(self, store: Store | None) -> dict[str, Any]:
        """Save only the random generator, since the fragments would be too old after a restart."""
        return {"rng": self._rng.bit_generator.state}

    def load(self, parts: list[dict[str, Any]], store: Store | None) -> bool:
        self._rng.bit_generator.state = parts[0].get("rng", self._rng.bit_generator.state)
        return True
