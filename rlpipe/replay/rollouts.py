"""The on-policy feed: a bounded queue of fragments, read in rounds of shuffled minibatches."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.core.fragment import Fragment
from rlpipe.core.store import Store
from rlpipe.replay.feed import Sample


@dataclass(frozen=True)
class Steps:
    obs: dict[str, Tensor]  # [B, ...]
    action: Tensor  # [B] or [B, D]
    notes: dict[str, Tensor]  # [B, ...], from the algorithm's `annotate`

    @property
    def env_steps(self) -> int:
        return len(self.action)

    def take(self, rows: np.ndarray) -> "Steps":
        index = torch.from_numpy(rows)
        return Steps(
            {name: x.index_select(0, index) for name, x in self.obs.items()},
            self.action.index_select(0, index),
            {name: x.index_select(0, index) for name, x in self.notes.items()},
        )


class RolloutQueue:
    """No fragment is trained on more than `max_lag` rounds after the weights that made it."""

    runs_free = False

    def __init__(self, fragments: int, minibatches: int, epochs: int, max_lag: int, seed: int) -> None:
        self._round_size, self._minibatches, self._epochs, self._max_lag = fragments, minibatches, epochs, max_lag
        self._rng = np.random.default_rng(seed)
        self._waiting: list[Fragment] = []
        self._round: Steps
        self._turns: deque[np.ndarray] = deque()  # the rows of the round's remaining minibatches

    @property
    def env_steps(self) -> int:
        return sum(fragment.env_steps for fragment in self._waiting)

    @property
    def nbytes(self) -> int:
        return sum(fragment.nbytes for fragment in self._waiting)

    @property
    def room(self) -> int:
        return (self._max_lag + 1) * self._round_size - len(self._waiting)

    def status(self) -> list[float]:
        return [bool(self._turns) or len(self._waiting) >= self._round_size]

    def may_train(self, statuses: list[list[float]]) -> bool:
        return all(ready for (ready,) in statuses)

    def add(self, fragment: Fragment, lag: int) -> bool:
        rounds_to_wait = len(self._waiting) // self._round_size
        if not 0 <= lag <= (self._max_lag - rounds_to_wait) * self._minibatches * self._epochs:
            return False
        if fragment.env_steps:
            self._waiting.append(fragment)
        return True

    def sample(self) -> Sample:
        begins = not self._turns
        if begins:
            self._begin_round()
        rows = self._turns.popleft()
        return Sample(rows, np.ones(len(rows), np.float32), self._round.take(rows), self._round if begins else None)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        """Every step is trained on equally often."""

    def save(self, store: Store | None) -> dict[str, Any]:
        """The fragments would be too old after a restart."""
        return {"rng": self._rng.bit_generator.state}

    def load(self, parts: list[dict[str, Any]], store: Store | None) -> bool:
        self._rng.bit_generator.state = parts[0].get("rng", self._rng.bit_generator.state)
        return True

    def _begin_round(self) -> None:
        fragments, self._waiting = self._waiting[: self._round_size], self._waiting[self._round_size :]

        def steps(columns: list[np.ndarray]) -> Tensor:  # [T, B, ...] each -> [N, ...]
            return torch.from_numpy(np.concatenate([c[~f.final] for c, f in zip(columns, fragments, strict=True)]))

        self._round = Steps(
            {name: steps([f.obs[name] for f in fragments]) for name in fragments[0].obs},
            steps([f.action for f in fragments]),
            {name: steps([f.notes[name] for f in fragments]) for name in fragments[0].notes},
        )
        count = self._round.env_steps
        for _ in range(self._epochs):
            # Learners update in step, so each makes the same number of minibatches, however few its steps.
            order = np.resize(self._rng.permutation(count), max(count, self._minibatches))
            self._turns.extend(np.array_split(order, self._minibatches))
