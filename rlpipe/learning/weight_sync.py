"""Decides which request to a runner carries weights."""

from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

from rlpipe.spec.config import ClusterConfig
from rlpipe.spec.fragment import Weights

T = TypeVar("T")


class WeightSync(Generic[T]):
    """Publishes new weights only when a runner that is due for weights already has the latest published ones.

    The learner therefore publishes at the pace of its fastest runner, however many runners there are.
    """

    def __init__(self, cluster: ClusterConfig, publish: Callable[[Weights], T]) -> None:
        self._period = -(-cluster.weight_sync_steps // cluster.rollout_fragment_length)  # in fragments
        self._requests: Counter[int] = Counter()
        self._publish = publish
        self._newest: T | None = None
        self._age: tuple[int, ...] = ()
        self._holders: set[int] = set()

    def for_next_request(self, runner: int, current: Callable[[], Weights], newest: bool = False) -> T | None:
        """Return the published weights to send with this request, or None if the runner has them or is not due.

        With `newest`, the runner is due at every request, and the learner's current weights are published if they are
        new.
        """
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
        """Note that the runner was replaced, so that its next request carries weights."""
        self._requests[runner] = 0
        self._holders.discard(runner)
