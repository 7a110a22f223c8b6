"""One learner's part of the replay. Its rate limiter counts the steps of all learners together."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlpipe.replay.feed import Sample
from rlpipe.replay.hindsight import HindsightView
from rlpipe.replay.limiter import RateLimiter
from rlpipe.replay.views import TransitionView
from rlpipe.spec.config import ReplayConfig
from rlpipe.spec.fragment import Fragment
from rlpipe.spec.group import Group
from rlpipe.store.buckets import Store

if TYPE_CHECKING:  # importing it loads numba, which only a learner needs
    from rlpipe.replay.buffer import ReplayBuffer

# The most batches, and the most bytes, that are drawn at once. More would drop out of the CPU's cache before they are
# used.
_MOST_AT_ONCE, _BYTES_AT_ONCE = 8, 1 << 19


class Shard:
    room, corrects_fully = None, False
    demonstrated_rewards: Sequence[np.ndarray] = ()

    def __init__(
        self, buffer: "ReplayBuffer", config: ReplayConfig, batch_size: int, group: Group, layout: str
    ) -> None:
        """`layout` describes the shape of the items. A replay that was saved with another layout is not loaded."""
        self.buffer = buffer
        self.limiter = RateLimiter(config.samples_per_insert, config.learning_starts, config.spare_ratio)
        self.inserted = self.sampled = 0  # the counts of this shard alone
        self.demonstration_share = config.demonstration_share
        self._batch_size = len(range(group.rank, batch_size, group.size))
        self._group, self._layout = group, layout
        self._archive: Any = None
        self._whole_batch_size = batch_size
        item_bytes = 2 * sum(part.blank(1).nbytes for part in buffer.storage.spec.parts)
        gives_transitions = type(buffer.view) is TransitionView or isinstance(buffer.view, HindsightView)
        self._most_at_once = min(_MOST_AT_ONCE, _BYTES_AT_ONCE // (item_bytes * batch_size)) if gives_transitions else 1

    @property
    def env_steps(self) -> int:
        return self.buffer.storage.env_steps

    @property
    def nbytes(self) -> int:
        return self.buffer.nbytes

    @property
    def runs_free(self) -> bool:
        return self.limiter.fragments_first

    @property
    def batches_at_once(self) -> int:
        """Several small batches of transitions are drawn at once, since call overhead dominates the cost of one.

        We draw only batches for which the limiter already has credit. No fragment would be inserted before those are
        trained on, so drawing them early does not make them miss any data.
        """
        return max(1, min(self._most_at_once, math.ceil(self.limiter.owed / self._whole_batch_size)))

    def status(self) -> list[float]:
        return [self.inserted, self.sampled, self.buffer.has_items]

    def may_train(self, statuses: list[list[float]]) -> bool:
        inserted, sampled, has_items = zip(*statuses, strict=True)
        self.limiter.count(int(sum(inserted)), int(sum(sampled)))
        return self.limiter.may_sample and all(has_items)

    def add(self, fragment: Fragment, lag: int) -> bool:
        self.buffer.add(fragment)
        self.inserted += fragment.env_steps
        return True

    def sample(self, batches: int = 1) -> Sample:
        sample = self._draw(self._batch_size, batches)
        self.sampled += sample.batch.env_steps
        return sample

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self.buffer.update_priorities(keys, priorities)

    def scale_priorities(self, factor: float) -> None:
        self.buffer.scale_priorities(factor)

    def forget(self, newest: int, version: int) -> None:
        self.buffer.forget(newest)

    def save(self, store: Store | None) -> dict[str, Any]:
        part = {
            "inserted": self.limiter.inserted,
            # Updates made in spare time are no debt, or a run resumed without them would stop training for long.
            "owed": max(0, self.limiter.owed) if self.limiter.max_samples_per_insert else self.limiter.owed,
            "layout": self._layout,
            "largest_priority": self.buffer.largest_priority,
            "rng": self.buffer.rng.bit_generator.state,
        }
        if store is None:
            return part
        return part | self._archive_in(store).save()

    def load(self, parts: list[dict[str, Any]], store: Store | None) -> bool:
        rank = self._group.rank
        if rank < len(parts) and "rng" in parts[rank]:
            self.buffer.rng.bit_generator.state = parts[rank]["rng"]
            self.buffer.largest_priority = parts[rank]["largest_priority"]
        if store is None or not all("files" in part and part["layout"] == self._layout for part in parts):
            return False  # the limiter also starts from zero, so the warm-up is repeated
        self._archive_in(store).load(parts, rank, self._group.size)
        self.limiter.restore(parts[0]["inserted"], parts[0]["owed"])
        if rank == 0:
            self.inserted, self.sampled = self.limiter.inserted, self.limiter.sampled
        return True

    def _draw(self, size: int, batches: int = 1) -> Sample:
        return self.buffer.sample(size, self._group, self.corrects_fully, batches)

    def _archive_in(self, store: Store) -> Any:
        from rlpipe.replay.archive import Archive  # imported late, so that learning needs only torch, NumPy and numba

        self._archive = self._archive or Archive(self.buffer, store)
        return self._archive
