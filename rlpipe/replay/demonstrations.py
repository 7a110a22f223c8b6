"""A second prioritized replay that never evicts, and a share of each batch from it (R2D3; Paine et al., 2020)."""

from collections.abc import Callable, Iterable

import numpy as np

from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.feed import Sample
from rlpipe.replay.shard import Shard
from rlpipe.sources.dataset import Episode
from rlpipe.spec.fragment import NO_ITEM, Fragment


class TaughtShard(Shard):
    """Every learner holds all the demonstrations. Their keys are negative."""

    demonstrations: ReplayBuffer
    batches_at_once = 1  # each batch has its own number of demonstrations

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.demonstrations.nbytes

    def load_demonstrations(
        self,
        episodes: Iterable[Episode],
        make_buffer: Callable[[int], ReplayBuffer],
        learning_reward: Callable[[np.ndarray], np.ndarray],
        state_size: int,
    ) -> None:
        """`make_buffer` takes a capacity. No runner played these, so their notes and stored states are zeros."""
        fragments = [self._fragment(episode, learning_reward(episode.reward), state_size) for episode in episodes]
        self.demonstrated_rewards = [fragment.reward[~fragment.final] for fragment in fragments]
        self.demonstrations = make_buffer(sum(fragment.final.size for fragment in fragments))
        while fragments:
            self.demonstrations.add(fragments.pop())

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        is_own = keys >= 0
        super().update_priorities(keys[is_own], priorities[is_own])
        self.demonstrations.update_priorities(~keys[~is_own], priorities[~is_own])

    def scale_priorities(self, factor: float) -> None:
        super().scale_priorities(factor)
        self.demonstrations.scale_priorities(factor)

    def _draw(self, size: int, batches: int = 1) -> Sample:
        """Each item is a demonstration by chance, so a share below one item in a batch works too."""
        count = min(int(self.buffer.rng.binomial(size, self.demonstration_share)), size - 1)
        own = super()._draw(size - count)
        if not count:
            return own
        self.demonstrations.view, self.demonstrations.beta = self.buffer.view, self.buffer.beta  # under schedules
        shown = self.demonstrations.sample(count)
        keys, weights = np.concatenate([own.keys, ~shown.keys]), np.concatenate([own.weights, shown.weights])
        return Sample(keys, weights, self.buffer.view.join(own.batch, shown.batch))

    def _fragment(self, episode: Episode, reward: np.ndarray, state_size: int) -> Fragment:
        """An item starts at every step. Final rows follow the episode until its last item is complete."""
        storage, after, steps = self.buffer.storage, self.buffer.window.after, len(reward)
        row = np.arange(steps + after)[:, None]  # [T, 1]
        seen, taken = np.minimum(row, steps), np.minimum(row, steps - 1)
        return Fragment(
            runner=0,
            offset=0,
            version=0,
            obs={part.name: part.newest(episode.obs[part.name])[seen] for part in storage.spec.parts},
            action=episode.action[taken],
            reward=reward[taken] * (row < steps),
            first=row == 0,
            terminated=(row == steps - 1) & episode.terminated,
            final=row >= steps,
            priority=np.where(row >= after, 1.0, NO_ITEM),
            item_state=np.zeros((steps, state_size), np.float32) if state_size else None,
            notes={name: column.zeros(len(row))[:, None] for name, column in storage.notes.items()},
        )
