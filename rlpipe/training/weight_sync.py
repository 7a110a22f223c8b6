"""Decides which request to a runner carries weights."""

from collections.abc import Callable
from typing import Generic, TypeVar

from rlpipe.core.config import ClusterConfig
from rlpipe.core.fragment import Weights

T = TypeVar("T")


class WeightSync(Generic[T]):
    """Publishes anew only when a runner that is due already has the newest publication.

    So the learner publishes at the pace of its fastest runner, however many runners there are.
    """

    def __init__(self, cluster: ClusterConfig, publish: Callable[[Weights], T]) -> None:
        self._period = -(-cluster.weight_sync_steps // cluster.rollout_fragment_length)  # in fragments
        self._requests = [0] * cluster.num_env_runners
        self._publish = publish
        self._newest: T | None = None
        self._holders: set[int] = set()

    def for_next_request(self, runner: int, current: Callable[[], Weights]) -> T | None:
        due = self._requests[runner] % self._period == 0
        self._requests[runner] += 1
        if not due:
            return None
        if self._newest is None or runner in self._holders:
            self._newest, self._holders = self._publish(current()), set()
        self._holders.add(runner)
        return self._newest
