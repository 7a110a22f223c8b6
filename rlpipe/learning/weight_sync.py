"""Decides which request to a runner carries weights."""

from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

from rlpipe.spec.config import ClusterConfig
from rlpipe.spec.fragment import Weights

T = TypeVar("T")


class WeightSync(Generic[T]):
    """Publishes anew only when a runner that is due already has the newest publication.

    So the learner publishes at the pace of its fastest runner, however many runners there are.
    """

    def __init__(self, cluster: ClusterConfig, publish: Callable[[Weights], T]) -> None:
        self._period = -(-cluster.weight_sync_steps // cluster.rollout_fragment_length)  # in fragments
        self._requests: Counter[int] = Counter()
        self._publish = publish
        self._newest: T | None = None
        self._age: tuple[int, ...] = ()
        self._holders: set[int] = set()

    def for_next_request(self, runner: int, current: Callable[[], Weights], newest: bool = False) -> T | None:
        """What the runner lacks, if it is due. With `newest`, it is always due the learner's current weights."""
        due = self._requests[runner] % self._period == 0
        self._requests[runner] += 1
        if not (due or newest):
            return None
        if (newest or self._newest is None or runner in self._holders) and (weights := current()).age != self._age:
            self._newest, self._age, self._holders = self._publish(weights), weights.age, set()
        if runner in self._holders:
            return None
        self._holders.add(runner)
        return self._newest

    def forget(self, runner: int) -> None:
        """The runner was replaced, and has no weights."""
        self._requests[runner] = 0
        self._holders.discard(runner)
