"""A learner's end of the Redis transport."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from rlpipe.runtime.redis import wire
from rlpipe.runtime.redis.ledger import Ledger
from rlpipe.runtime.redis.link import BEAT_S, KEY_TTL_S, NAME_TTL_S, Courier, name_in_use, url_of
from rlpipe.runtime.redis.validator import Validator
from rlpipe.spec.errors import RunError
from rlpipe.spec.fragment import Fragment, Weights
from rlpipe.spec.job import Job
from rlpipe.spec.metrics import Tally

_READ_AT_ONCE = 8
_READ_BLOCK_MS = 200
_ENDED_TTL_S = 3600  # so that actors that were disconnected at the run's end can still learn of it


class RedisSource:
    """Receives the runners' fragments for one learner.

    Runners send only what was requested, and only `receive` makes requests, so the rate limiter also holds the runners
    back. One thread reads from Redis and another writes to it, so `receive` never blocks on the server.
    """

    def __init__(self, job: Job, rank: int) -> None:
        self.num_dropped = 0
        self._config, self._rank = job.config, rank
        self._keys = wire.Keys(job.config.transport.name, wire.run_id(job))
        self._announcement = wire.announce(job)
        self._validator = Validator(job)
        self._ledger = Ledger(job.config.cluster)
        self._news = threading.Condition()  # guards the ledger
        self._to_write = threading.Event()
        self._reasons = Tally()  # why messages were dropped; reported with the next fragment
        self._is_cleared = False
        self._written: wire.Stamp | None = None
        self._renewed_at = -math.inf
        self._refusals = 0  # how many times in a row another run held our name
        self._couriers = [Courier(url_of(job), self._read), Courier(url_of(job), self._write, self._end)]
        for courier in self._couriers:
            courier.start()

    @property
    def num_healthy(self) -> int:
        with self._news:
            return len(self._ledger.healthy())

    def receive(self, timeout: float, current: Callable[[], Weights], room: int | None = None) -> Fragment | None:
        deadline, ledger = time.monotonic() + timeout, self._ledger
        with self._news:
            while True:
                for courier in self._couriers:
                    courier.check(self._config.cluster.timeout_s)
                fragment = ledger.waiting.popleft() if ledger.waiting else None
                ledger.grant(current, room if room is None or fragment is None else room - 1)
                if ledger.orders:
                    self._to_write.set()
                if fragment is not None:
                    fragment.tally.merge(self._reasons)
                    self._reasons = Tally()
                    return fragment
                if (left := deadline - time.monotonic()) <= 0:
                    return None
                self._news.wait(min(left, BEAT_S))

    def close(self) -> None:
        """Mark the run as ended, which makes the outside actors exit."""
        for courier in self._couriers:
            courier.stopping.set()
        self._to_write.set()
        for courier in self._couriers:
            courier.join()

    def _read(self, client: Any) -> None:
        inbox = self._keys.inbox(self._rank)
        if not self._is_cleared:
            client.delete(inbox)  # discard messages to an earlier learner, whose senders may be gone
            self._is_cleared = True
        for _, entries in client.xread({inbox: 0}, count=_READ_AT_ONCE, block=_READ_BLOCK_MS):
            client.xdel(inbox, *(entry_id for entry_id, _ in entries))
            for _, entry in entries:
                try:
                    self._take(entry)
                except wire.Malformed as fault:
                    self._drop(str(fault))

    def _take(self, entry: wire.Entry) -> None:
        head, fragment = wire.read(wire.Head, entry.get(b"head")), None
        if head.runner % self._config.cluster.num_learners != self._rank:
            raise wire.Malformed("its runner belongs to another learner")
        try:
            fragment = self._validator.fragment_in(head, entry)
        finally:  # a bad fragment still answers its request
            with self._news:
                self._news.notify()
                self._ledger.hear(head, fragment)
                if self._ledger.orders:
                    self._to_write.set()

    def _drop(self, reason: str) -> None:
        with self._news:
            self.num_dropped += 1
            self._reasons.warn(f"dropped a message from Redis: {reason}")

    def _write(self, client: Any) -> None:
        if time.monotonic() > self._renewed_at + BEAT_S:
            self._renew(client)
            self._renewed_at = time.monotonic()
        self._to_write.wait(self._renewed_at + BEAT_S - time.monotonic())
        with self._news:
            self._to_write.clear()
            published, orders, self._ledger.orders = self._ledger.published, self._ledger.orders, {}
        batch = client.pipeline(transaction=False)
        if published and published[0] != self._written:
            key, (stamp, weights) = self._keys.weights(self._rank), published
            rival = weights.rival
            news = wire.News(
                env_steps=weights.env_steps,
                calls=weights.calls,
                versions=weights.versions,
                rival=rival.env_steps if rival else None,
            )
            texts = {"stamp": stamp.model_dump_json(), "news": news.model_dump_json()}
            arrays = {"arrays": weights.arrays, "rival": rival.weights if rival else {}}
            batch.hset(key, mapping=texts | {name: wire.pack_arrays(each) for name, each in arrays.items()})
            batch.expire(key, KEY_TTL_S)
        for session, order in orders.items():
            key = self._keys.orders(session)
            batch.rpush(key, order.model_dump_json()).ltrim(key, -1, -1).expire(key, KEY_TTL_S)
        batch.execute()
        self._written = published[0] if published else None

    def _renew(self, client: Any) -> None:
        """Renew the run's keys, and restore any that a restart of the server has lost."""
        keys = self._keys
        weights = keys.weights(self._rank)
        stamp, _ = client.pipeline(transaction=False).hget(weights, "stamp").expire(weights, KEY_TTL_S).execute()
        if self._written and stamp != self._written.model_dump_json().encode():
            self._written = None
        if self._rank > 0:
            return
        if not client.expire(keys.announcement, KEY_TTL_S):
            client.set(keys.announcement, self._announcement, ex=KEY_TTL_S)
        claim = client.pipeline(transaction=False).delete(keys.ended).set(keys.run, keys.run_id, nx=True, ex=NAME_TTL_S)
        if claim.get(keys.run).execute()[-1] == keys.run_id.encode():
            client.expire(keys.run, NAME_TTL_S)
            self._refusals = 0
        else:
            self._refusals += 1
            if self._refusals * BEAT_S > NAME_TTL_S + BEAT_S:  # a killed run's claim would have expired by now
                raise RunError(name_in_use(self._config))

    def _end(self, client: Any) -> None:
        keys = self._keys
        if self._rank == 0:
            client.set(keys.ended, 1, ex=_ENDED_TTL_S)
            if client.get(keys.run) == keys.run_id.encode():
                client.delete(keys.run)
            client.delete(keys.announcement)
        client.delete(keys.weights(self._rank), keys.inbox(self._rank))
