"""The interface of a feed, which turns fragments into a learner's batches: a replay shard or an on-policy queue."""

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
    whole_round: Batch | None = None  # all steps of an on-policy round; only the round's first sample has them

    def split(self, count: int) -> list["Sample"]:
        """Separate the `count` batches that `Feed.sample` has concatenated."""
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
        """How many more fragments the feed can use. None means any number, however old the weights that made them."""

    @property
    def runs_free(self) -> bool:
        """Whether the learner takes in the fragments that are ready after each update, even if it could train on."""

    @property
    def batches_at_once(self) -> int:
        """How many batches the next `sample` should draw at once. All learners give the same answer."""

    @property
    def demonstrated_rewards(self) -> Sequence[np.ndarray]:
        """The rewards of each demonstration episode that the feed holds."""

    def status(self) -> list[float]:
        """The numbers that this feed shares with the other learners, for `may_train`."""

    def may_train(self, statuses: list[list[float]]) -> bool:
        """Whether an update may be made now. It is decided from every learner's `status`, so that all agree."""

    def add(self, fragment: Fragment, lag: int) -> bool:
        """Add a fragment whose weights are `lag` updates old. Return False if it was dropped for being too old."""

    def sample(self, batches: int = 1) -> Sample:
        """Sample `batches` batches, concatenated. `batches` must not exceed `batches_at_once`."""

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None: ...

    def scale_priorities(self, factor: float) -> None:
        """Multiply all priorities by `factor`, because the reward unit in which they are measured has changed."""

    def forget(self, newest: int, version: int) -> None:
        """Stop training on the data from before a change in the scale of the observations or rewards.

        A replay keeps only its last `newest` rows. An on-policy queue empties itself, and from then on refuses
        fragments whose weights are older than `version`.
        """

    def save(self, store: Store | None) -> dict[str, Any]:
        """Return the feed's state as JSON data. Large arrays are written to `store`, and listed under "files"."""

    def load(self, parts: list[dict[str, Any]], store: Store | None) -> bool:
        """Restore this learner's share of what all learners saved. Return False if data must be collected again."""
