"""One learner's part of the replay, under the rate limiter that all share."""

import numpy as np

from rlpipe.core.config import ReplayConfig
from rlpipe.core.fragment import Fragment
from rlpipe.core.group import Group
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.feed import Sample
from rlpipe.replay.limiter import RateLimiter


class Shard:
    room = None

    def __init__(self, buffer: ReplayBuffer, config: ReplayConfig, batch_size: int, group: Group) -> None:
        self.buffer = buffer
        self.limiter = RateLimiter(config.samples_per_insert, config.learning_starts)  # with every shard's counts
        self.inserted = self.sampled = 0  # this shard's share of them
        self.runs_free = config.samples_per_insert is None
        self._batch_size = len(range(group.rank, batch_size, group.size))
        self._group = group

    @property
    def env_steps(self) -> int:
        return self.buffer.storage.env_steps

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes

    def status(self) -> list[float]:
        return [self.inserted, self.sampled, self.buffer.has_items]

    def may_train(self, statuses: list[list[float]]) -> bool:
        inserted, sampled, has_items = zip(*statuses, strict=True)
        self.limiter.inserted, self.limiter.sampled = int(sum(inserted)), int(sum(sampled))
        return self.limiter.may_sample and all(has_items)

    def add(self, fragment: Fragment, lag: int) -> bool:
        self.buffer.add(fragment)
        self.inserted += fragment.env_steps
        return True

    def sample(self) -> Sample:
        sample = self.buffer.sample(self._batch_size, self._group)
        self.sampled += sample.batch.env_steps
        return sample

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self.buffer.update_priorities(keys, priorities)
