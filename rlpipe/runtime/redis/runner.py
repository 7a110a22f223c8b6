"""An env runner's end of the Redis transport."""

import contextlib
import queue
import secrets
import time
from typing import Any

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import fresh_weights
from rlpipe.runtime.redis import wire
from rlpipe.runtime.redis.link import BEAT_S, KEY_TTL_S, OUTAGE, Courier, connect, too_large, url_of
from rlpipe.runtime.redis.validator import Validator
from rlpipe.spec.errors import RunError
from rlpipe.spec.fragment import Arrays, Fragment, Weights
from rlpipe.spec.job import Job
from rlpipe.spec.rivals import Rival

_LONGEST_INBOX = 4096  # only heartbeats can fill it, while no learner reads them
_PAUSE_S = 0.2
_SHORTEST_BLOCK_S = 0.01  # Redis would block for ever on a timeout that rounds to 0


def _shapes_of(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


class RedisRunner:
    """Makes the fragments that its learner asks for. A thread sends them, with heartbeats in between."""

    def __init__(self, job: Job, index: int, restart_count: int = 0, run_id: str | None = None) -> None:
        """Pass `run_id` if `job` differs from the learner's, as an outside actor's job does."""
        self._config, self._index = job.config, index
        self._shapes = _shapes_of(fresh_weights(job))
        self._validator = Validator(job)
        self._runner = EnvRunner(job, index, restart_count)
        self._session = secrets.token_hex(8)
        keys = wire.Keys(job.config.transport.name, run_id or wire.run_id(job))
        rank = index % job.config.cluster.num_learners
        self._inbox, self._weights, self._orders = keys.inbox(rank), keys.weights(rank), keys.orders(self._session)
        self._order: wire.Order | None = None
        self._stamp: wire.Stamp | None = None
        self._made = self._posted = 0
        self._outbox: queue.SimpleQueue[tuple[int, wire.Entry] | None] = queue.SimpleQueue()  # bounded by the orders
        self._outbox.put(None)  # send the first heartbeat at once
        self._client = connect(url_of(job))
        self._courier = Courier(url_of(job), self._post, self._leave)
        self._courier.start()

    def advance(self, seconds: float) -> int:
        """Work for about `seconds`, and return the number of fragments sent."""
        deadline, before = time.monotonic() + seconds, self._made
        while True:
            self._courier.check()
            if not self._try_one(deadline - time.monotonic()):
                time.sleep(max(0, min(_PAUSE_S, deadline - time.monotonic())))
            if time.monotonic() >= deadline:
                return self._made - before

    def close(self) -> None:
        self._courier.stopping.set()
        self._outbox.put(None)
        self._courier.join()
        self._client.close()
        self._runner.close()

    def _try_one(self, patience: float) -> bool:
        """Make a fragment if one is ordered within `patience`. False if the server cannot serve us now."""
        weights = None
        try:
            order = self._open_order(patience)
            if order is None:
                return True
            if not (self._stamp and self._stamp.covers(order.weights)) and not (weights := self._fetch(order.weights)):
                return False
        except OUTAGE:
            return False
        self._send(self._runner.sample(weights))
        return True

    def _send(self, fragment: Fragment) -> None:
        """Queue the fragment for sending.

        Raises RunError if the learner would drop it. The learner would then drop every fragment, and the run would
        stall.
        """
        assert self._stamp is not None
        self._made += 1
        own: dict[str, Any] = {"policy": fragment.policy, "version": fragment.version} if fragment.policy else {}
        label = wire.Label(offset=fragment.offset, weights=self._stamp, tally=fragment.tally, **own)
        entry = wire.pack(self._head(self._made, label=label), fragment)
        if wire.size_of(entry) > self._config.transport.max_message_bytes:
            raise RunError(too_large(wire.size_of(entry), self._config))
        try:
            self._validator.check(fragment)
        except wire.Malformed as fault:
            raise RunError(f"env runner {self._index} made a fragment that no learner can use: {fault}.") from fault
        self._outbox.put((self._made, entry))

    def _open_order(self, patience: float) -> wire.Order | None:
        if patience < _SHORTEST_BLOCK_S or (self._order and self._order.make_up_to > self._made):
            data = self._client.lpop(self._orders)
        else:
            _, data = self._client.blpop([self._orders], min(patience, BEAT_S)) or (None, None)
        if data is not None:
            with contextlib.suppress(wire.Malformed):  # the learner repeats an order until it is met
                self._order = wire.read(wire.Order, data)
        return self._order if self._order and self._order.make_up_to > self._made else None

    def _fetch(self, wanted: wire.Stamp) -> Weights | None:
        stamp_data, news_data, data, rival_data = self._client.hmget(self._weights, "stamp", "news", "arrays", "rival")
        if stamp_data is None:
            return None
        try:
            stamp, arrays = wire.read(wire.Stamp, stamp_data), wire.unpack_arrays(data)
            news = wire.read(wire.News, news_data, self._config.transport.max_message_bytes)
            rival = None if news.rival is None else Rival(news.rival, None, wire.unpack_arrays(rival_data))
        except wire.Malformed:
            self._client.delete(self._weights)  # so the learner publishes them again
            return None
        if not stamp.covers(wanted):
            self._order = None  # the order came from a dead learner, or else the live one will repeat it
            return None
        if _shapes_of(arrays) != self._shapes or (rival and _shapes_of(rival.weights) != self._shapes):
            raise RunError("the run's weights do not fit the network built here.\nUse the same code on every machine.")
        self._stamp = stamp
        return Weights(stamp.version, arrays, news.env_steps, news.calls, rival, news.versions)

    def _head(self, made: int, **rest: Any) -> wire.Head:
        return wire.Head(runner=self._index, session=self._session, made=made, **rest)

    def _post(self, client: Any) -> None:
        """Send a fragment or a heartbeat. A failed send is not retried: the next message's count shows the loss."""
        item = None
        with contextlib.suppress(queue.Empty):
            item = self._outbox.get(timeout=BEAT_S)
        self._posted, entry = item or (self._posted, wire.pack(self._head(self._posted)))
        self._add(client, entry)

    def _leave(self, client: Any) -> None:
        self._add(client, wire.pack(self._head(self._made, leaving=True)))
        client.delete(self._orders)

    def _add(self, client: Any, entry: wire.Entry) -> None:
        batch = client.pipeline(transaction=False).xadd(self._inbox, entry, maxlen=_LONGEST_INBOX, approximate=False)
        batch.expire(self._inbox, KEY_TTL_S).execute()
