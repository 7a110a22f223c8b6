"""An outside actor: it finds a run through Redis, claims a free runner index, and works until the run ends."""

import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from rlpipe.runtime.redis import wire
from rlpipe.runtime.redis.imports import for_actor
from rlpipe.runtime.redis.link import BEAT_S, OUTAGE, Courier, connect, explain, is_refusal, resolve
from rlpipe.sources.watchdog import watching
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import are_alike, with_critic_only

_FIRST_CONTACT_S = 10.0  # a server that starts beside the actor may need a moment
_SEAT_TTL_S = 30
_POLL_S = 0.25


@dataclass(frozen=True)
class Guest:
    url: str = field(repr=False)  # with its password
    name: str
    num_envs: int | None
    allowed: Sequence[str]  # installed modules that the run may name
    wait_s: float
    say: Callable[[str], None]
    trust: bool | None = None

    def serve(self) -> None:
        """Return when a run that this actor has joined ends."""
        patience = min(_FIRST_CONTACT_S, self.wait_s)
        self.say(f"waiting for the run {self.name} at {resolve(self.url)[0]}")
        while True:
            run_id, job = self._find_run(patience)
            with watching(job.config.cluster.timeout_s):
                has_ended = self._work(run_id, self._adapted(job))
            if has_ended:
                self.say("the run has ended")
                return
            patience = self.wait_s

    def _find_run(self, first_contact_s: float) -> tuple[str, Job]:
        start, patience = time.monotonic(), first_contact_s
        with connect(self.url) as client:
            while True:
                try:
                    run_id = (client.get(wire.Keys(self.name).run) or b"").decode(errors="replace")
                    patience = self.wait_s
                    if data := client.get(wire.Keys(self.name, run_id).announcement):
                        return run_id, wire.read_announcement(data, self._admitted)
                except OUTAGE as error:
                    if is_refusal(error) or time.monotonic() - start > patience:
                        raise ConfigError(explain(error, self.url)) from None
                else:
                    if time.monotonic() - start > self.wait_s:
                        raise RunError(
                            f"no run named {self.name} appeared in {self.wait_s:g} s.\n"
                            "Start one with transport=redis, match --name to its transport.name, or raise --wait."
                        )
                time.sleep(_POLL_S)

    def _admitted(self, config: dict[str, Any]) -> dict[str, Any]:
        return for_actor(config, self.name, self.allowed, self.trust)

    def _adapted(self, job: Job) -> Job:
        """The run's job, adapted to this machine's number of environments and GPUs."""
        config = job.config

        import torch

        from rlpipe.runtime.redis.validator import Validator
        from rlpipe.sources.opening import open_source

        torch.set_num_threads(1)
        width = self.num_envs or config.cluster.num_envs_per_env_runner
        if width > (most := Validator(job).most_envs):
            raise ConfigError(
                f"a fragment of {width} environments is too large for this run's replay or messages.\n"
                f"Use --num-envs {most} or fewer."
            )
        with closing(open_source(config.env, 1)) as source:
            if source.count > 1:  # a batched simulator that sets its own number of copies
                width = source.count
            if not are_alike(with_critic_only(source.specs, config.network.critic_only), job.specs):
                raise ConfigError(
                    f"{config.env.name} has other spaces here than in the run.\nUse the same code on every machine."
                )
        gpus = config.cluster.num_gpus_per_env_runner
        here = {"num_envs_per_env_runner": width, "num_gpus_per_env_runner": gpus and gpus * torch.cuda.is_available()}
        config = config.model_copy(update={"cluster": config.cluster.model_copy(update=here)})
        return replace(job, config=config, transport_url=self.url)

    def _work(self, run_id: str, job: Job) -> bool:
        """Work as an env runner. Return True once the run has ended, or False if the actor must join again."""
        from rlpipe.runtime.redis.runner import RedisRunner

        with closing(_Seat(self.url, wire.Keys(self.name, run_id), job.config.cluster.num_env_runners)) as seat:
            while seat.index is None and self._goes_on(seat):
                time.sleep(_POLL_S)
            if seat.index is not None:
                # The restart count is random. Otherwise an actor that rejoins would repeat its first episodes.
                with closing(RedisRunner(job, seat.index, secrets.randbits(30), run_id)) as runner:
                    width = job.config.cluster.num_envs_per_env_runner
                    self.say(f"joined as env runner {seat.index}, with {width} x {job.config.env.name}")
                    while self._goes_on(seat):
                        runner.advance(_POLL_S)
            return seat.run_ended

    def _goes_on(self, seat: "_Seat") -> bool:
        seat.courier.check(self.wait_s)
        if time.monotonic() - seat.run_seen_at > self.wait_s + 2 * BEAT_S:
            raise RunError(
                f"the run {self.name} has been gone for {self.wait_s:g} s without ending.\nResume it, or raise --wait."
            )
        return not (seat.run_ended or seat.is_lost)


class _Seat:
    """Claims and keeps the lowest free runner index from `first` on, and watches whether the run is still live."""

    def __init__(self, url: str, keys: wire.Keys, first: int) -> None:
        self.index: int | None = None
        self.run_ended = self.is_lost = False
        self.run_seen_at = time.monotonic()
        self._keys, self._first = keys, first
        self._token = secrets.token_hex(8).encode()
        self.courier = Courier(url, self._renew, self._leave)
        self.courier.start()

    def close(self) -> None:
        self.courier.stopping.set()
        self.courier.join()

    def _renew(self, client: Any) -> None:
        live, ended = client.mget(self._keys.run, self._keys.ended)
        if ended:
            self.run_ended = True
        elif live == self._keys.run_id.encode():
            self.run_seen_at = time.monotonic()
        elif live:  # resumed with other settings, or replaced by another run
            self.is_lost = True
        if self.index is None:
            self.index = next(index for index in itertools.count(self._first) if self._hold(client, index))
        elif not self._hold(client, self.index):  # another actor took the index after the server restarted
            self.is_lost = True
        self.courier.stopping.wait(BEAT_S)

    def _hold(self, client: Any, index: int) -> bool:
        key = self._keys.seat(index)
        if client.set(key, self._token, nx=True, ex=_SEAT_TTL_S):
            return True
        return client.get(key) == self._token and bool(client.expire(key, _SEAT_TTL_S))

    def _leave(self, client: Any) -> None:
        if self.index is not None and client.get(self._keys.seat(self.index)) == self._token:
            client.delete(self._keys.seat(self.index))
