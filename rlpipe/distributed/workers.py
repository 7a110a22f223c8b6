"""A run's workers as Ray actors, as the trial sees them."""

import time
from typing import Any

import ray

from rlpipe.core.errors import RunError, WorkerLost
from rlpipe.core.job import Job, Stream, derive_seed
from rlpipe.core.metrics import Tally
from rlpipe.core.reports import SLICE_S, Evaluation, Progress, Snapshot
from rlpipe.distributed.actors import EvaluatorActor
from rlpipe.distributed.calls import no_answer, result, start_up_s
from rlpipe.distributed.fleet import Fleet
from rlpipe.distributed.learners import Learners
from rlpipe.distributed.placement import spawn
from rlpipe.distributed.process import Place

_CLOSE_S = 2


class RayWorkers:
    """Replaces a lost runner or evaluator by itself. A lost learner is a WorkerLost, for the trial to handle."""

    def __init__(self, job: Job) -> None:
        self._cluster = job.config.cluster
        shared: Any = ray.put(job)
        self._learners = Learners(job, shared)
        self._fleet = Fleet(job, shared)
        self._evaluator = _Evaluator(job, shared)
        if not self._cluster.address:
            self._fleet.start()

    def wait_until_ready(self) -> None:
        self._learners.wait_until_ready()
        if self._cluster.address:  # only now, or they could take the room that a lost learner's bundle needs
            self._fleet.start()
        deadline = time.monotonic() + max(self._cluster.placement_timeout_s, self._cluster.timeout_s)
        while not self._fleet.can_begin():
            self._fleet.watch(SLICE_S)
            if time.monotonic() > deadline:
                raise RunError(
                    f"only {self._fleet.num_ready} of the {self._cluster.runners_to_start} env runners that training "
                    "needs could start.\nAdd nodes, or see cluster.min_env_runners and cluster.placement_timeout_s."
                )
        self._evaluator.wait_until_ready()

    def start(self, restore: Snapshot | None) -> None:
        if restore:
            self._learners.restore(restore)
        # A second slice is always queued, so the learners never wait for the trial.
        self._learners.queue_slice(self._fleet.handles())
        self._learners.queue_slice(None)

    def poll(self) -> Progress | Evaluation | None:
        slices = self._learners.pending
        ray.wait([*slices, *self._evaluator.pending], timeout=SLICE_S)
        if evaluation := self._evaluator.poll(self._fleet.tally):
            return evaluation
        if not slices:
            return None
        self._fleet.watch()
        if not ray.wait(slices, timeout=0)[0]:
            self._learners.check_silence()
            return None
        progress, faults = self._learners.take_slice()
        for fault in faults:
            self._fleet.replace(fault)
        self._learners.queue_slice(self._fleet.handles() if self._fleet.changed else None)
        progress.tally.merge(self._fleet.tally)
        self._fleet.tally = Tally()
        return progress

    def stop_training(self) -> list[Progress]:
        progress = []
        while self._learners.pending:
            progress.append(self._learners.take_slice()[0])
        return progress

    def evaluate(self, snapshot: Snapshot) -> None:
        self._evaluator.start(snapshot)

    def call_envs(self, calls: str) -> None:
        self._learners.call_envs(calls)

    def checkpoint(self) -> Snapshot:
        return self._learners.checkpoint()

    def roster(self) -> list[Place]:
        return [*self._fleet.roster(), *self._learners.roster, *self._evaluator.roster]

    def close(self, for_good: bool = True) -> None:
        others = [self._evaluator.actor, *self._fleet.actors()]
        # A learner that closes tells the actors outside Ray that the run is over.
        closing = [*others, *(self._learners.actors if for_good else [])]
        ray.wait([actor.close.remote() for actor in closing], num_returns=len(closing), timeout=_CLOSE_S)
        self._learners.close()
        self._fleet.servers.close()
        for actor in others:
            ray.kill(actor)


class _Evaluator:
    roster: list[Place]
    _setup: ray.ObjectRef | None

    def __init__(self, job: Job, shared: ray.ObjectRef) -> None:
        self._config, self._shared = job.config, shared
        self._snapshot: Snapshot | None = None
        self._call: ray.ObjectRef | None = None
        self._losses = 0  # since the last finished evaluation
        self._spawn()

    @property
    def pending(self) -> list[ray.ObjectRef]:
        return [ref for ref in [self._setup or self._call] if ref is not None]

    def wait_until_ready(self) -> None:
        assert self._setup is not None
        place = result(self._setup, "the evaluator", start_up_s(self._config.cluster))
        self.roster, self._setup = [{"role": "evaluator", "index": 0, **place}], None
        self._asked_at = time.monotonic()

    def start(self, snapshot: Snapshot) -> None:
        env_steps = snapshot.counters.env_steps
        seed = derive_seed(self._config.seed, Stream.EVALUATION, env_steps)
        self._snapshot, self._call = snapshot, self.actor.start.remote(snapshot.weights, seed, env_steps)
        self._asked_at = time.monotonic()

    def poll(self, tally: Tally) -> Evaluation | None:
        try:
            return self._poll()
        except WorkerLost as error:
            self._losses += 1
            if self._losses > self._config.cluster.max_restarts:
                raise RunError(str(error)) from error
            tally.warn(f"{str(error).splitlines()[0].rstrip('.')}; replacing it")
            ray.kill(self.actor)
            self._spawn()
            if self._call is not None and self._snapshot:
                self.start(self._snapshot)
            return None

    def _poll(self) -> Evaluation | None:
        cluster = self._config.cluster
        if not self.pending:
            return None
        if not ray.wait(self.pending, timeout=0)[0]:
            patience = start_up_s(cluster) if self._setup else cluster.timeout_s
            if time.monotonic() > self._asked_at + patience:
                raise no_answer("the evaluator", patience)
            return None
        if self._setup:
            self.wait_until_ready()
            return None
        evaluation = result(self.pending[0], "the evaluator", cluster.timeout_s)
        self._call = None if evaluation else self.actor.advance.remote()
        self._asked_at, self._losses = time.monotonic(), 0 if evaluation else self._losses
        return evaluation

    def _spawn(self) -> None:
        self.actor = spawn(EvaluatorActor, 1 + self._config.cluster.num_learners)
        self._setup = self.actor.setup.remote(self._shared)
        self._asked_at = time.monotonic()
        self.roster = []
