"""Demonstrations in a second replay, which never evicts and supplies part of each batch (R2D3; Paine et al., 2020)."""

from collections.abc import Callable

import numpy as np

from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.feed import Sample
from rlpipe.replay.logged import as_fragment
from rlpipe.replay.shard import Shard
from rlpipe.sources.episodes import Episodes


class TaughtShard(Shard):
    """A shard with demonstrations. Every learner holds all of them, and their keys in a sample are negative."""

    demonstrations: ReplayBuffer
    batches_at_once = 1  # each batch has its own number of demonstrations

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.demonstrations.nbytes

    def load_demonstrations(
        self,
        episodes: Episodes,
        make_buffer: Callable[[int], ReplayBuffer],
        learning_reward: Callable[[np.ndarray], np.ndarray],
        state_size: int,
    ) -> None:
        """`make_buffer` builds an empty buffer of the capacity that it is given."""
        storage, reward = self.buffer.storage, learning_reward(episodes.reward)
        rows = as_fragment(episodes, reward, storage.spec, storage.notes, self.buffer.window.after, state_size)
        self.demonstrated_rewards = np.split(reward, episodes.starts[1:])
        self.demonstrations = make_buffer(rows.final.size)
        self.demonstrations.add(rows)

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        is_own = keys >= 0
        super().update_priorities(keys[is_own], priorities[is_own])
        self.demonstrations.update_priorities(~keys[~is_own], priorities[~is_own])

    def scale_priorities(self, factor: float) -> None:
        super().scale_priorities(factor)
        self.demonstrations.scale_priorities(factor)

    def _draw(self, size: int, batches: int = 1) -> Sample:
        """The number of demonstrations is random, so that a share of less than one item for each batch works too."""
        count = min(int(self.buffer.rng.binomial(size, self.demonstration_share)), size - 1)
        own = super()._draw(size - count)
        if not count:
            return own
        self.demonstrations.view, self.demonstrations.beta = self.buffer.view, self.buffer.beta  # schedules change both
        shown = self.demonstrations.sample(count)
        keys, weights = np.concatenate([own.keys, ~shown.keys]), np.concatenate([own.weights, shown.weights])
        return Sample(keys, weights, self.buffer.view.join(own.batch, shown.batch))
