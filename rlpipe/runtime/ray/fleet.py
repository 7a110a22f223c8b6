"""Keeps a run's env runners and inference servers alive: starts them, and replaces each that dies or freezes."""

import math
import time
from collections.abc import Sequence

import ray

from rlpipe.runtime.ray.actors import RunnerActor
from rlpipe.runtime.ray.inference import SERVER, ServerActor
from rlpipe.runtime.ray.placement import spawn
from rlpipe.runtime.ray.process import Place
from rlpipe.runtime.ray.sources import Fault, Handles
from rlpipe.runtime.ray.supervision import Restartable, Silence, due, no_answer, start_up_s
from rlpipe.spec import metrics, resources
from rlpipe.spec.errors import RunError
from rlpipe.spec.job import Job

_PING_EVERY_S = 0.5


class _Server(Restartable):
    """An inference server. If it is replaced, its runners fail and are replaced too, but the learner continues."""

    no_work = "never got ready"

    def __init__(self, job: Job, shared: ray.ObjectRef, rank: int) -> None:
        self._shared = shared
        super().__init__(SERVER, job.config.cluster, lambda: spawn(ServerActor, 1 + rank, cpu_share=0, gpu_share=0.5))

    def hear(self) -> None:
        answer = self.take()
        self.place, self.has_worked = self.place or answer, True

    def _set_up(self) -> None:
        self.ask("setup", self._shared, patience=start_up_s(self._cluster))


class _Runner(Restartable):
    """An env runner, as the trial supervises it.

    The trial always supervises its start-up. With the Redis transport, the trial also keeps asking it to push
    fragments. Otherwise its learner requests them.
    """

    no_work = "gave no fragment"

    def __init__(self, job: Job, shared: ray.ObjectRef, index: int, server: _Server | None) -> None:
        self.restart_count = job.restart_count - 1  # each set-up adds one
        self._shared, self._index, self._server = shared, index, server
        self._pushes = job.config.transport.kind == "redis"
        cluster = job.config.cluster
        place, bundle = cluster.num_learners + 2 + index, resources.runner(cluster).bundle()
        super().__init__(f"env runner {index}", cluster, lambda: spawn(RunnerActor, place, bundle))

    def hear(self) -> None:
        answer = self.take()
        if self.place:
            self.has_worked |= answer > 0
        else:
            self.place = answer  # None from the ping
        while self._pushes and self.place and len(self.pending) < 2:  # so that it never waits for the trial
            self.ask("push")

    def restart(self, error: RunError, tally: metrics.Tally) -> None:
        super().restart(error, tally)
        tally.count(metrics.RUNNER_RESTARTS)

    def _set_up(self) -> None:
        self.restart_count += 1
        # A runner may wait for a node without a time limit, as long as the other runners keep the run going.
        self.ask("ping", patience=math.inf)
        server = self._server and self._server.actor
        self.ask("setup", self._shared, self._index, self.restart_count, server, patience=start_up_s(self._cluster))


class Fleet:
    def __init__(self, job: Job, shared: ray.ObjectRef) -> None:
        self._job, self._cluster, self._shared = job, job.config.cluster, shared
        self.servers = [_Server(job, shared, rank) for rank in range(self._cluster.num_inference_servers)]
        self.runners: list[_Runner] = []

    def start(self) -> None:
        for index in range(self._cluster.num_env_runners):
            server = self.servers[index % len(self.servers)] if self.servers else None
            self.runners.append(_Runner(self._job, self._shared, index, server))

    def wait_until_ready(self, tally: metrics.Tally) -> None:
        """Wait until the minimum number of runners is ready, with one for each learner as far as that number allows."""
        cluster, needed = self._cluster, self._cluster.runners_to_start
        deadline = time.monotonic() + max(cluster.placement_timeout_s, cluster.timeout_s)
        while True:
            ready = [len(handles) for handles in self.handles()]
            if sum(ready) >= needed and sum(map(bool, ready)) >= min(cluster.num_learners, needed):
                return
            if time.monotonic() > deadline:
                raise RunError(
                    f"only {sum(ready)} of the {needed} env runners that training needs could start.\n"
                    "Add nodes, or see cluster.min_env_runners and cluster.placement_timeout_s."
                )
            self.watch(tally, _PING_EVERY_S)

    def handles(self) -> list[Handles]:
        """The runners that are ready, for each learner."""
        size, ready = self._cluster.num_learners, [(i, runner) for i, runner in enumerate(self.runners) if runner.place]
        return [{i: (r.restart_count, r.actor) for i, r in ready if i % size == rank} for rank in range(size)]

    def roster(self) -> list[Place]:
        roles: dict[str, Sequence[Restartable]] = {"env_runner": self.runners, "inference": self.servers}
        return [entry for role in roles for i, worker in enumerate(roles[role]) for entry in worker.roster(role, i)]

    def watch(self, tally: metrics.Tally, timeout: float = 0) -> None:
        for server in self.servers:
            if not server.pending and time.monotonic() > server.waiting_since + _PING_EVERY_S:
                server.ask("ping")
        workers: list[_Server | _Runner] = [*self.servers, *self.runners]
        for worker in due(workers, timeout):
            try:
                worker.hear()
            except RunError as error:
                worker.restart(error, tally)

    def replace(self, fault: Fault, tally: metrics.Tally) -> None:
        """Replace a runner that its learner has dropped, unless it has been replaced already."""
        runner = self.runners[fault.index]
        if runner.restart_count == fault.restart_count:
            runner.has_worked = fault.delivered
            error = fault.error
            if isinstance(error, Silence):  # find out where it hangs, which its learner has no time to do
                error = no_answer(runner.who, runner.timeout_s, runner.env_call())
            runner.restart(error, tally)
