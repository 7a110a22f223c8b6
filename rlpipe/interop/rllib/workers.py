"""The workers of a run that RLlib trains: its algorithm in the learner's place, and our evaluator beside it.

torch and RLlib are imported late, so that the trial's process does not pay for them.
"""

from typing import Any

from rlpipe.runtime.ray.learners import Learners
from rlpipe.runtime.ray.process import Place, enter
from rlpipe.runtime.ray.supervision import end, start_up_s, take_all
from rlpipe.runtime.ray.workers import RayWorkers
from rlpipe.spec.errors import RunError
from rlpipe.spec.job import Job
from rlpipe.spec.reports import SLICE_S, Progress, Snapshot, Workers

_CLOSE_S = 5


def make_workers(job: Job) -> Workers:
    if job.config.cluster.runtime == "ray":
        return _OnRay(job, _Algorithm)
    from rlpipe.interop.rllib.inline import InlineBaseline

    return InlineBaseline(job)


def make_loop(job: Job) -> Any:
    from rlpipe.interop.baselines import quiet_rllib

    with quiet_rllib():
        from rlpipe.interop.rllib.loop import BaselineLoop

    return BaselineLoop(job)


def refuse_calls(calls: str) -> None:
    if calls:
        raise RunError(
            "call_envs cannot reach the environments of an RLlib baseline, which has runners of its own.\n"
            "Use one of rlpipe's algorithms, such as algorithm=ppo, or leave the call out."
        )


class BaselineActor:
    """Runs an RLlib algorithm behind the interface of `LearnerActor`."""

    def enter(self, job: Job, rank: int) -> Place:
        place = enter(job, job.config.cluster.num_threads_per_learner)
        self._loop = make_loop(job)
        return place

    def setup(self) -> list[Place]:
        return self._loop.build()

    def restore(self, state: Snapshot) -> None:
        self._loop.restore(state)

    def advance(self, *news: Any) -> tuple[Progress, list[Any]]:
        return self._loop.advance(SLICE_S), []

    def checkpoint(self, is_last: bool = False) -> Snapshot:
        return self._loop.checkpoint(is_last)

    def close(self) -> None:
        self._loop.close()


class _Algorithm(Learners):
    kind, name = BaselineActor, "RLlib's algorithm"
    slices_ahead = 1  # an iteration can be long, and a save or an interrupt waits for all that are queued

    def wait_until_ready(self) -> None:
        (place,) = take_all(self.members)
        (runners,) = self._call("setup", start_up_s(self._cluster))
        self.roster = [{"role": "learner", "index": 0, **place}, *runners]


class _OnRay(RayWorkers):
    """The workers on Ray. They include none of rlpipe's env runners, since RLlib starts its own."""

    def wait_until_ready(self) -> None:
        self._learners.wait_until_ready()
        self._evaluator.hear()

    def call_envs(self, calls: str) -> None:
        refuse_calls(calls)

    def close(self, for_good: bool = True) -> None:
        end([self._evaluator, *self._learners.members], timeout=_CLOSE_S)
        self._learners.rendezvous.cleanup()
