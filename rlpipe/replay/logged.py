"""Turns logged episodes into the rows of a replay, and provides the feed of a run that learns from a dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlpipe.replay.shard import Shard
from rlpipe.sources.episodes import Episodes
from rlpipe.spec.fragment import NO_ITEM, Column, Fragment
from rlpipe.spec.spaces import EnvSpec
from rlpipe.store.buckets import Store


class LoggedShard(Shard):
    """Every learner holds the whole dataset, and draws its share of each batch. It never waits for a fragment."""

    @property
    def batches_at_once(self) -> int:
        return max(1, self._most_at_once)

    def may_train(self, statuses: list[list[float]]) -> bool:
        return True

    def load(self, parts: list[dict[str, Any]], store: Store | None) -> bool:
        """Restore only the state of the sampling, since the rows are read from the dataset again."""
        super().load(parts, None)
        return True


def as_fragment(
    episodes: Episodes, reward: np.ndarray, spec: EnvSpec, notes: Mapping[str, Column], after: int, state_size: int
) -> Fragment:
    """A fragment with a single stream that holds all the episodes in turn. An item starts at every step.

    `reward` [S] holds the rewards to learn from. An item is only complete `after` rows past its start, so the last
    episode is padded with extra final rows. No runner played these episodes, so their notes and recurrent states are
    zeros.
    """
    count, rows = len(reward) + len(episodes) + after - 1, episodes.rows

    def column(values: np.ndarray, at: np.ndarray = rows) -> np.ndarray:  # -> [count, 1, ...]
        filled = np.zeros((count, 1, *values.shape[1:]), values.dtype)
        filled[at, 0] = values
        return filled

    seen = np.minimum(np.arange(count), rows[-1] + 1)[:, None]
    return Fragment(
        runner=0,
        offset=0,
        version=0,
        obs={part.name: part.newest(episodes.obs[part.name])[seen] for part in spec.parts},
        action=column(episodes.action),
        reward=column(reward),
        first=column(np.ones(len(episodes), bool), rows[episodes.starts]),
        terminated=column(episodes.ends),
        final=~column(np.ones(len(rows), bool)),
        priority=np.where(column(np.ones(len(rows), bool), rows + after), 1.0, NO_ITEM),
        item_state=np.zeros((len(rows), state_size), np.float32) if state_size else None,
        notes={name: kind.zeros(count)[:, None] for name, kind in notes.items()},
    )
