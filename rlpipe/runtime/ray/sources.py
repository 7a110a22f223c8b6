"""A learner's end of the Ray transport."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray

from rlpipe.learning.weight_sync import WeightSync
from rlpipe.runtime.ray.relay import Relay
from rlpipe.runtime.ray.supervision import no_answer, result
from rlpipe.spec.config import ClusterConfig
from rlpipe.spec.errors import RunError
from rlpipe.spec.fragment import Fragment, Weights
from rlpipe.spec.rivals import Rival

_REQUESTS_IN_FLIGHT = 2  # one fragment waits while the next is made; with more, they would only get staler
_LONGEST_TICK_S = 1.0

Handles = dict[int, tuple[int, Any]]  # a runner's index -> its restart count and its actor


@dataclass(frozen=True)
class Fault:
    index: int
    restart_count: int
    error: RunError
    delivered: bool  # whether the runner has delivered a fragment since its last restart


@dataclass(frozen=True)
class Parcel:
    """Weights that a runner passes on to its inference server, without fetching them."""

    age: tuple[int, ...]
    calls: str
    rival: Rival | None  # the runner runs this opponent itself, without the server
    weights: ray.ObjectRef


def _parcel(weights: Weights) -> Parcel:
    return Parcel(weights.age, weights.calls, weights.rival, ray.put(weights))


@dataclass
class _Runner:
    restart_count: int
    actor: Any
    requests: deque[ray.ObjectRef] = field(default_factory=deque)
    silent_since: float = 0.0
    delivered: bool = False
    node: ray.ObjectRef | None = None


class RemoteRunners:
    """Pulls fragments from a learner's runners. A runner is never more than two ahead, so no queue can grow.

    A runner that fails is dropped and recorded in `faults`. The trial replaces it.
    """

    num_dropped = 0

    def __init__(self, cluster: ClusterConfig) -> None:
        self.faults: list[Fault] = []
        self._timeout = cluster.timeout_s
        self._relay = Relay() if cluster.address and not cluster.num_inference_servers else None
        publish: Any = self._relay.publish if self._relay else _parcel if cluster.num_inference_servers else ray.put
        self._sync: WeightSync[Any] = WeightSync(cluster, publish)
        self._runners: dict[int, _Runner] = {}  # ordered by their last fragment, oldest first
        self._restart_counts: dict[int, int] = {}
        self._clock, self._ticked_at = 0.0, time.monotonic()

    @property
    def num_healthy(self) -> int:
        return len(self._runners)

    def welcome(self, handles: Handles) -> None:
        """Add the runners that are new or have been restarted."""
        for index, (restart_count, actor) in handles.items():
            if self._restart_counts.get(index) != restart_count:
                self._restart_counts[index], self._runners[index] = restart_count, _Runner(restart_count, actor)
                self._runners[index].node = actor.node.remote() if self._relay else None
                self._sync.forget(index)

    def receive(self, timeout: float, current: Callable[[], Weights], room: int | None) -> Fragment | None:
        self._ask(current, room)
        oldest = {runner.requests[0]: index for index, runner in self._runners.items() if runner.requests}
        if not oldest:
            time.sleep(timeout)
            return None
        ready, _ = ray.wait(list(oldest), timeout=timeout)
        if ready and len(oldest) > 1:  # Ray returns any one ready result, which could starve a runner
            ready, _ = ray.wait(list(oldest), num_returns=len(oldest), timeout=0)
        self._tick()
        for ref in oldest.keys() - set(ready):
            if self._clock > self._runners[oldest[ref]].silent_since + self._timeout:
                self._drop(oldest[ref], no_answer(f"env runner {oldest[ref]}", self._timeout))
        if not ready:
            return None
        index = oldest[ready[0]]
        runner = self._runners[index] = self._runners.pop(index)
        try:
            fragment = result(runner.requests.popleft(), f"env runner {index}", self._timeout)
            if self._relay and runner.node and not runner.delivered:  # `node` was its first call, so it has returned
                self._relay.nodes[index] = result(runner.node, f"env runner {index}", self._timeout)
        except RunError as error:
            self._drop(index, error)
            return None
        runner.silent_since, runner.delivered = self._clock, True
        self._ask(current, None if room is None else room - 1)
        return fragment

    def close(self) -> None:
        """Do nothing, since the trial ends the runners."""

    def _ask(self, current: Callable[[], Weights], room: int | None) -> None:
        left = float("inf") if room is None else room - sum(len(r.requests) for r in self._runners.values())
        for depth in range(_REQUESTS_IN_FLIGHT):
            for index, runner in self._runners.items():
                if len(runner.requests) == depth and left > 0:
                    if not depth:
                        runner.silent_since = self._clock
                    weights = self._sync.for_next_request(index, current, newest=room is not None)
                    runner.requests.append(runner.actor.sample.remote(weights))
                    left -= 1

    def _tick(self) -> None:
        """Advance the clock for the runners' timeouts. It skips long pauses of the learner, such as for a save."""
        now = time.monotonic()
        self._clock, self._ticked_at = self._clock + min(now - self._ticked_at, _LONGEST_TICK_S), now

    def _drop(self, index: int, error: RunError) -> None:
        runner = self._runners.pop(index)
        if self._relay:
            self._relay.nodes.pop(index, None)
        self.faults.append(Fault(index, runner.restart_count, error, runner.delivered))
