"""A run's workers as Ray actors, as the trial sees them."""

from typing import Any

import ray

from rlpipe.runtime.ray.actors import EvaluatorActor
from rlpipe.runtime.ray.fleet import Fleet
from rlpipe.runtime.ray.learners import Learners
from rlpipe.runtime.ray.placement import spawn
from rlpipe.runtime.ray.process import Place
from rlpipe.runtime.ray.supervision import Restartable, due, end, start_up_s
from rlpipe.spec.errors import RunError
from rlpipe.spec.job import Job
from rlpipe.spec.metrics import Tally
from rlpipe.spec.reports import SLICE_S, Evaluation, EvaluationRequest, Progress, Snapshot
from rlpipe.spec.rivals import Pool


class RayWorkers:
    """Replaces a lost runner or evaluator by itself. A lost learner raises WorkerLost, which the trial handles."""

    def __init__(self, job: Job, learners: type[Learners] = Learners) -> None:
        self._cluster = job.config.cluster
        shared: Any = ray.put(job)
        self._learners = learners(job, shared)
        self._fleet = Fleet(job, shared)
        self._evaluator = _Evaluator(job, shared)
        self._tally = Tally()  # counts restarts, until it is merged into the next slice's progress

    def wait_until_ready(self) -> None:
        if not self._cluster.address:
            self._fleet.start()
        self._learners.wait_until_ready()
        # On a cluster, start the runners last. Otherwise they could take the resources that a lost learner's bundle
        # needs.
        if self._cluster.address:
            self._fleet.start()
        self._fleet.wait_until_ready(self._tally)
        self._evaluator.hear()

    def start(self, restore: Snapshot | None) -> None:
        if restore:
            self._learners.restore(restore)
        for _ in range(self._learners.slices_ahead):
            self._learners.queue_slice(self._fleet.handles())

    def poll(self) -> Progress | Evaluation | None:
        learners = self._learners
        heard = due([self._evaluator, *learners.members], 0 if learners.finished else SLICE_S)
        if self._evaluator in heard:
            heard.remove(self._evaluator)
            try:
                if evaluation := self._evaluator.hear():
                    return evaluation
            except RunError as error:
                self._evaluator.restart(error, self._tally)
        # Watch the runners only during training. After that, a lost runner does not matter.
        if learners.finished or learners.members[0].pending:
            self._fleet.watch(self._tally)
        if not (heard or learners.finished):
            return None
        progress, faults = learners.take_slice()
        for fault in faults:
            self._fleet.replace(fault, self._tally)
        learners.queue_slice(self._fleet.handles())
        progress.tally.merge(self._tally)
        self._tally = Tally()
        return progress

    def stop_training(self) -> list[Progress]:
        return self._learners.stop()

    def evaluate(self, request: EvaluationRequest) -> None:
        self._evaluator.start(request)

    def call_envs(self, calls: str) -> None:
        self._learners.calls = calls

    def set_pool(self, pool: Pool) -> None:
        self._learners.pool = pool

    def checkpoint(self, is_last: bool = False) -> Snapshot:
        return self._learners.checkpoint(is_last)

    def roster(self) -> list[Place]:
        return [*self._fleet.roster(), *self._learners.roster, *self._evaluator.roster("evaluator")]

    def close(self, for_good: bool = True) -> None:
        # A learner that closes tells the runners outside Ray that the run is over. So if the run will continue, the
        # learners are killed without being closed.
        closing, killed = (self._learners.members, []) if for_good else ([], self._learners.members)
        end([self._evaluator, *self._fleet.runners, *closing], [*killed, *self._fleet.servers])
        self._learners.rendezvous.cleanup()


class _Evaluator(Restartable):
    no_work = "finished no evaluation"

    def __init__(self, job: Job, shared: ray.ObjectRef) -> None:
        self._shared, cluster = shared, job.config.cluster
        self._request: EvaluationRequest | None = None  # kept until it is answered, for a replacement to repeat
        super().__init__("the evaluator", cluster, lambda: spawn(EvaluatorActor, 1 + cluster.num_learners))

    def start(self, request: EvaluationRequest) -> None:
        self._request = request
        # Drop all pending calls except the set-up, since they belong to the evaluation that this one replaces.
        while len(self.pending) > (0 if self.place else 1):
            self.pending.pop()
        self.ask("start", request)

    def hear(self) -> Evaluation | None:
        answer = self.take()
        if not self.place:
            self.place = answer
        elif answer is None:
            self.ask("advance")
        else:
            self._request, self.has_worked = None, True
            return answer
        return None

    def _set_up(self) -> None:
        self.ask("setup", self._shared, patience=start_up_s(self._cluster))
        if self._request:
            self.start(self._request)
