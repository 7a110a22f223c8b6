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

    def split(self, order: np.ndarray, count: int) -> list["Steps"]:
        """The rows in `order`, as `count` batches that are views of one copy."""
        index = torch.from_numpy(order)

        def pieces(x: Tensor) -> tuple[Tensor, ...]:
            return x.index_select(0, index).tensor_split(count)

        obs, notes = ({name: pieces(x) for name, x in columns.items()} for columns in (self.obs, self.notes))
        return [
            Steps({name: x[i] for name, x in obs.items()}, action, {name: x[i] for name, x in notes.items()})
            for i, action in enumerate(pieces(self.action))
        ]


class RolloutQueue:
    """No fragment is trained on more than `max_lag` rounds after the weights that made it."""

    runs_free = False

    def __init__(self, fragments: int, minibatches: int, epochs: int, max_lag: int, seed: int) -> None:
        self._round_size, self._minibatches, self._epochs, self._max_lag = fragments, minibatches, epochs, max_lag
        self._rng = np.random.default_rng(seed)
        self._waiting: list[Fragment] = []
        self._round: Steps
        self._turns: deque[Steps] = deque()  # the epoch's remaining minibatches
        self._epochs_left = 0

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
        return [bool(self._turns or self._epochs_left) or len(self._waiting) >= self._round_size]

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
        begins = not (self._turns or self._epochs_left)
        if begins:
            self._begin_round()
        if not self._turns:
            # Learners update in step, so each makes the same number of minibatches, however few its steps.
            count = self._round.env_steps
            order = np.resize(self._rng.permutation(count), max(count, self._minibatches))
            self._turns.extend(self._round.split(order, self._minibatches))
            self._epochs_left -= 1
        batch = self._turns.popleft()
        size = batch.env_steps
        return Sample(np.arange(size), np.ones(size, np.float32), batch, self._round if begins else None)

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
        self._epochs_left = self._epochs
