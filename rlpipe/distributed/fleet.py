"""Keeps a run's env runners alive: starts them, and replaces each one that dies or freezes."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import ray

from rlpipe.core import metrics
from rlpipe.core.errors import RunError, WorkerLost
from rlpipe.core.job import Job
from rlpipe.distributed.actors import RunnerActor
from rlpipe.distributed.calls import no_answer, result, start_up_s
from rlpipe.distributed.inference import Servers
from rlpipe.distributed.placement import runner_bundle, spawn
from rlpipe.distributed.process import Place
from rlpipe.distributed.sources import Fault, Handles


@dataclass
class _Member:
    restart_count: int
    actor: Any
    calls: deque[ray.ObjectRef]  # a greeting, its setup, and under Redis its slices of work
    asked_at: float = field(default_factory=time.monotonic)
    is_placed: bool = False
    place: Place | None = None  # once it is set up
    delivered: bool = False


class Fleet:
    def __init__(self, job: Job, shared: ray.ObjectRef) -> None:
        self.tally = metrics.Tally()
        self.changed = False  # since `handles` was last called
        self._cluster, self._shared, self._first_restart_count = job.config.cluster, shared, job.restart_count
        self._pushes = job.config.transport.kind == "redis"
        self.servers = Servers(job, shared)
        self._members: dict[int, _Member] = {}
        self._barren: Counter[int] = Counter()  # each runner's lives in a row that gave no fragment

    @property
    def num_ready(self) -> int:
        return sum(member.place is not None for member in self._members.values())

    def start(self) -> None:
        for index in range(self._cluster.num_env_runners):
            self._spawn(index, self._first_restart_count)

    def can_begin(self) -> bool:
        """Whether the minimum is set up, with a runner for each learner."""
        cluster = self._cluster
        served = {index % cluster.num_learners for index, member in self._members.items() if member.place}
        return self.num_ready >= cluster.runners_to_start and len(served) >= min(
            cluster.num_learners, cluster.runners_to_start
        )

    def handles(self) -> list[Handles]:
        """The runners that are ready, for each learner."""
        self.changed, size = False, self._cluster.num_learners
        ready = [(index, member) for index, member in self._members.items() if member.place]
        return [{i: (m.restart_count, m.actor) for i, m in ready if i % size == rank} for rank in range(size)]

    def roster(self) -> list[Place]:
        runners = [{"role": "env_runner", "index": i, **m.place} for i, m in self._members.items() if m.place]
        return [*runners, *self.servers.roster()]

    def watch(self, timeout: float = 0) -> None:
        """Follow the runners' start-up, and under Redis their work."""
        self.servers.watch(self.tally)
        waiting = {member.calls[0]: index for index, member in self._members.items() if member.calls}
        if not waiting:
            return
        ray.wait(list(waiting), timeout=timeout)
        ready, silent = ray.wait(list(waiting), num_returns=len(waiting), timeout=0)
        for ref in ready:
            self._hear(waiting[ref])
        for ref in silent:
            index, member = waiting[ref], self._members[waiting[ref]]
            patience = self._cluster.timeout_s if member.place else start_up_s(self._cluster)
            # One that is not placed waits for a node, for as long as the others keep the run going.
            if member.is_placed and time.monotonic() > member.asked_at + patience:
                self.replace(
                    Fault(index, member.restart_count, no_answer(f"env runner {index}", patience), member.delivered)
                )

    def replace(self, fault: Fault) -> None:
        if not isinstance(fault.error, WorkerLost):  # the user's code raised, and would again
            raise fault.error
        index, member = fault.index, self._members[fault.index]
        if member.restart_count != fault.restart_count:
            return
        self._barren[index] = 0 if fault.delivered else self._barren[index] + 1
        if self._barren[index] > self._cluster.max_restarts:
            raise RunError(f"{fault.error}\nIt was started {self._barren[index]} times in a row, and gave no fragment.")
        self.tally.count(metrics.RUNNER_RESTARTS)
        self.tally.warn(f"{str(fault.error).splitlines()[0].rstrip('.')}; replacing it")
        ray.kill(member.actor)
        self._spawn(index, member.restart_count + 1)

    def actors(self) -> list[Any]:
        return [member.actor for member in self._members.values()]

    def _spawn(self, index: int, restart_count: int) -> None:
        actor = spawn(RunnerActor, self._cluster.num_learners + 2 + index, runner_bundle(self._cluster))
        server = self.servers.of_runner(index)
        calls = [actor.__ray_ready__.remote(), actor.setup.remote(self._shared, index, restart_count, server)]
        self._members[index] = _Member(restart_count, actor, deque(calls))

    def _hear(self, index: int) -> None:
        member = self._members[index]
        try:
            answer = result(member.calls.popleft(), f"env runner {index}", self._cluster.timeout_s)
        except RunError as error:
            self.replace(Fault(index, member.restart_count, error, member.delivered))
            return
        member.asked_at = time.monotonic()
        if not member.is_placed:
            member.is_placed = True
        elif member.place is None:
            member.place, self.changed = answer, True
        else:
            member.delivered |= answer > 0
        while self._pushes and member.place and len(member.calls) < 2:  # so that it never waits for the trial
            member.calls.append(member.actor.push.remote())
