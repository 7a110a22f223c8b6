"""What stands between the runners' fragments and a learner's batches: a replay shard, or an on-policy queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rlpipe.replay.views import Batch
from rlpipe.spec.fragment import Fragment
from rlpipe.spec.trees import split_tensors
from rlpipe.store.buckets import Store


@dataclass(frozen=True)
class Sample:
    keys: np.ndarray  # [B], for `update_priorities`
    weights: np.ndarray  # [B], importance weights
    batch: Batch
    whole_round: Batch | None = None  # with the first batch of an on-policy round

    def split(self, count: int) -> list["Sample"]:
        """The `count` batches that `Feed.sample` has laid end to end."""
        if count == 1:
            return [self]
        keys, weights = self.keys.reshape(count, -1), self.weights.reshape(count, -1)
        return list(map(Sample, keys, weights, split_tensors(self.batch, count)))


class Feed(Protocol):
    corrects_fully: bool
    """Whether importance weights undo all of the sampling's bias, whatever `replay.beta` says.

    A rare, large reward that comes by chance keeps a high priority. With less correction, the learner would take
    it for several times likelier than it is.
    """

    @property
    def env_steps(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def room(self) -> int | None:
        """How many more fragments it could use. None takes any number, however old their weights."""

    @property
    def runs_free(self) -> bool:
        """Whether it takes fragments while it could train."""

    @property
    def batches_at_once(self) -> int:
        """How many batches are best drawn in one `sample` now. All learners give the same answer."""

    @property
    def demonstrated_rewards(self) -> Sequence[np.ndarray]:
        """The rewards of each episode that it holds as a demonstration."""

    def status(self) -> list[float]:
        """What the other learners must know of this feed."""

    def may_train(self, statuses: list[list[float]]) -> bool:
        """From every learner's `status`, so that all give the same answer."""

    def add(self, fragment: Fragment, lag: int) -> bool:
        """Take a fragment whose weights are `lag` updates old, unless that is too old."""

    def sample(self, batches: int = 1) -> Sample:
        """At most `batches_at_once` batches, end to end."""

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None: ...

    def scale_priorities(self, factor: float) -> None:
        """For when the unit that they count in has changed."""

    def forget(self, newest: int, version: int) -> None:
        """Stop training on what predates a change: all but the newest so many rows, or weights older than `version`."""

    def save(self, store: Store | None) -> dict[str, Any]:
        """Its state as JSON. Bulk goes to `store`, and is listed under "files"."""

    def load(self, parts: list[dict[str, Any]], store: Store | None) -> bool:
        """Take its share of what all learners saved. False if it has lost data that it must gather again."""
