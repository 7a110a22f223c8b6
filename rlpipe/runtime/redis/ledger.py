"""A learner's record of its runners: which are alive, what each was asked for, and what has arrived."""

import secrets
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from rlpipe.runtime.redis.wire import Head, Malformed, Order, Stamp
from rlpipe.spec.config import ClusterConfig
from rlpipe.spec.fragment import Fragment, Weights

AHEAD = 2  # the most fragments of one runner that are requested or waiting; more would only go stale
SILENCE_S = 10.0  # a runner that has sent no heartbeat for this long counts as gone


@dataclass
class _Runner:
    session: str
    made: int
    asked: int
    heard_at: float = 0.0
    moved_at: float = 0.0  # when it last sent a fragment, or was asked for one while it had no open request
    weights: Stamp | None = None


class Ledger:
    """The bookkeeping, without Redis or threads. The caller sends whatever is in `published` and `orders`."""

    def __init__(self, cluster: ClusterConfig) -> None:
        self.waiting: deque[Fragment] = deque()
        self.published: tuple[Stamp, Weights] | None = None
        self.orders: dict[str, Order] = {}  # by session
        self._epoch = secrets.token_hex(8)
        self._timeout = cluster.timeout_s
        self._period = -(-cluster.weight_sync_steps // cluster.rollout_fragment_length)  # in fragments
        self._runners: dict[int, _Runner] = {}
        self._tails: dict[tuple[int, str], tuple[int, str, int]] = {}  # runner, policy -> next offset, session, width

    def healthy(self) -> dict[int, _Runner]:
        """The runners that send heartbeats and answer in time. One whose environment hangs still sends heartbeats."""
        now = time.monotonic()
        return {
            index: runner
            for index, runner in self._runners.items()
            if now - runner.heard_at < SILENCE_S
            and (runner.made >= runner.asked or now - runner.moved_at < self._timeout)
        }

    def hear(self, head: Head, fragment: Fragment | None) -> None:
        runner = self._runners.get(head.runner)
        if head.leaving:
            if runner and runner.session == head.session:
                del self._runners[head.runner]
            return
        if runner is None or runner.session != head.session:
            runner = self._runners[head.runner] = _Runner(head.session, head.made, head.made)
        runner.heard_at = time.monotonic()
        if head.made <= runner.made:
            if runner.asked > runner.made:
                self._order(runner)  # repeat the order, in case it was lost
            return
        was_asked = head.made <= runner.asked
        runner.made, runner.asked, runner.moved_at = head.made, max(head.made, runner.asked), runner.heard_at
        # A fragment from another epoch is valid, but was made for an earlier learner, so we silently ignore it.
        if fragment is not None and head.label and head.label.weights.epoch == self._epoch:
            if not (was_asked and self.published):
                raise Malformed("nobody asked for it")
            if fragment.version > self.published[0].version:
                raise Malformed("its weights were never published")
            self._accept(head.session, fragment)

    def grant(self, current: Callable[[], Weights], room: int | None) -> None:
        """Request fragments until each runner has `AHEAD` requested or waiting, or all of them together have `room`."""
        runners = self.healthy()
        held = Counter(fragment.runner for fragment in self.waiting)
        held.update({index: runner.asked - runner.made for index, runner in runners.items()})
        spare = AHEAD * len(runners) if room is None else room - held.total()
        for level in range(AHEAD):
            for index in sorted((i for i in runners if held[i] == level), key=lambda i: runners[i].moved_at):
                if spare <= 0:
                    return
                self._ask(runners[index], current, on_policy=room is not None)
                held[index] += 1
                spare -= 1

    def _accept(self, session: str, fragment: Fragment) -> None:
        length, width = fragment.final.shape
        offset, *stream = self._tails.get((fragment.runner, fragment.policy), (None,))
        # The replay joins a runner's fragments by their offsets. A new holder of the runner's index may by chance
        # continue at the old holder's offset, so we drop that one fragment to keep their streams apart.
        if offset != fragment.offset or stream == [session, width]:
            self._tails[fragment.runner, fragment.policy] = (fragment.offset + length, session, width)
            self.waiting.append(fragment)

    def _ask(self, runner: _Runner, current: Callable[[], Weights], on_policy: bool) -> None:
        if on_policy or runner.weights is None or runner.asked % self._period == 0:
            # Off-policy, publish new weights only when a runner already has the newest ones. So publishing follows the
            # pace of the fastest runner, however many runners there are.
            if on_policy or self.published is None or runner.weights in (None, self.published[0]):
                self._publish(current())
            assert self.published is not None
            runner.weights = self.published[0]
        if runner.asked == runner.made:
            runner.moved_at = time.monotonic()
        runner.asked += 1
        self._order(runner)

    def _publish(self, weights: Weights) -> None:
        if self.published is None or self.published[1].age != weights.age:
            serial = self.published[0].serial + 1 if self.published else 0
            self.published = (Stamp(epoch=self._epoch, serial=serial, version=weights.version), weights)

    def _order(self, runner: _Runner) -> None:
        assert runner.weights is not None
        self.orders[runner.session] = Order(make_up_to=runner.asked, weights=runner.weights)
