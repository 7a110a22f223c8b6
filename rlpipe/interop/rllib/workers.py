"""The workers of a run that RLlib trains: its algorithm in the learner's place, and our evaluator beside it.

torch and RLlib are imported late, so that the trial's process does not pay for them.
"""

import contextlib
import os
import socket
import time
from typing import Any

import ray

from rlpipe.compat.ray_local import local_ray
from rlpipe.core.errors import RunError
from rlpipe.core.job import Job, Stream, derive_seed
from rlpipe.core.reports import SLICE_S, Evaluation, Progress, Snapshot, Workers
from rlpipe.distributed.calls import no_answer, result, start_up_s
from rlpipe.distributed.placement import spawn
from rlpipe.distributed.process import enter

_LEARNER, _EVALUATOR = "RLlib's algorithm", "the evaluator"
_CLOSE_S = 5
_EVALUATOR_NICENESS = 10


def make_workers(job: Job) -> Workers:
    return _Inline(job) if job.config.cluster.runtime == "inline" else _OnRay(job)


def _make_loop(job: Job) -> Any:
    from rlpipe.interop.baselines import quiet_rllib

    with quiet_rllib():
        from rlpipe.interop.rllib.loop import BaselineLoop

    return BaselineLoop(job)


def _make_evaluator(job: Job) -> Any:
    from rlpipe.acting.evaluator import Evaluator
    from rlpipe.algorithms.base import make_algorithm

    config = job.config
    return Evaluator(make_algorithm(config.algorithm, job.spec, config.network), config.env, config.evaluation)


def _seed(job: Job, snapshot: Snapshot) -> int:
    return derive_seed(job.config.seed, Stream.EVALUATION, snapshot.counters.env_steps)


def _refuse(calls: str) -> None:
    if calls:
        raise RunError(
            "call_envs cannot reach the environments of an RLlib baseline, which has runners of its own.\n"
            "Use one of rlpipe's algorithms, such as algorithm=ppo, or leave the call out."
        )


def _entry(role: str) -> dict[str, int | str]:
    return {"role": role, "index": 0, "pid": os.getpid(), "node": socket.gethostname()}


class _Inline:
    """All in the calling process. RLlib still needs Ray's object store, so a private instance is started."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._cleanup = contextlib.ExitStack()
        self._training = self._evaluating = False

    def wait_until_ready(self) -> None:
        import torch

        self._cleanup.enter_context(local_ray(1, self._job.config.cluster.num_gpus))
        self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self._job.config.cluster.num_threads_per_learner)
        self._evaluator = self._cleanup.enter_context(contextlib.closing(_make_evaluator(self._job)))
        self._loop = self._cleanup.enter_context(contextlib.closing(_make_loop(self._job)))
        self._roster = [_entry("learner"), _entry("evaluator"), *self._loop.build()]

    def start(self, restore: Snapshot | None) -> None:
        if restore:
            self._loop.restore(restore)
        self._training = True

    def poll(self) -> Progress | Evaluation | None:
        if self._evaluating and not (self._training and self._loop.is_out_of_time):
            evaluation = self._evaluator.advance(SLICE_S)
            self._evaluating = evaluation is None
            return evaluation
        return self._loop.advance(SLICE_S) if self._training else None

    def stop_training(self) -> list[Progress]:
        self._training = False
        return []

    def evaluate(self, snapshot: Snapshot) -> None:
        self._evaluator.start(snapshot.weights, _seed(self._job, snapshot), snapshot.counters.env_steps)
        self._evaluating = True

    def call_envs(self, calls: str) -> None:
        _refuse(calls)

    def checkpoint(self) -> Snapshot:
        return self._loop.checkpoint()

    def roster(self) -> list[dict[str, int | str]]:
        return self._roster

    def close(self, for_good: bool = True) -> None:
        self._cleanup.close()


class _Actor:
    """Holds the loop or the evaluator."""

    def setup(self, job: Job, role: str) -> list[dict[str, int | str]]:
        enter(job, job.config.cluster.num_threads_per_learner if role == "learner" else 1)
        self._held = _make_loop(job) if role == "learner" else _make_evaluator(job)
        if role == "learner":
            return [_entry(role), *self._held.build()]
        os.nice(_EVALUATOR_NICENESS)  # on shared cores, training comes first
        return [_entry(role)]

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._held, method)(*arguments)


class _OnRay:
    def __init__(self, job: Job) -> None:
        self._job, self._timeout = job, job.config.cluster.timeout_s
        self._actors = {_LEARNER: spawn(_Actor, 1), _EVALUATOR: spawn(_Actor, 2)}
        self._slices: dict[str, tuple[Any, float]] = {}  # who -> the call under way, and when it was made
        self._roster: list[dict[str, int | str]] = []

    def wait_until_ready(self) -> None:
        roles = {_LEARNER: "learner", _EVALUATOR: "evaluator"}
        setups = {who: self._actors[who].setup.remote(self._job, role) for who, role in roles.items()}
        timeout = 2 * start_up_s(self._job.config.cluster)  # RLlib starts its runners only once it has loaded
        self._roster = [entry for who, setup in setups.items() for entry in result(setup, who, timeout)]

    def start(self, restore: Snapshot | None) -> None:
        if restore:
            self._call(_LEARNER, "restore", restore)
        self._advance(_LEARNER)

    def poll(self) -> Progress | Evaluation | None:
        ray.wait([ref for ref, _ in self._slices.values()], timeout=SLICE_S)
        for who, (ref, asked_at) in self._slices.items():
            if ray.wait([ref], timeout=0)[0]:
                del self._slices[who]  # it comes back last, so that neither is passed over
                answer = result(ref, who, self._timeout)
                if not isinstance(answer, Evaluation):
                    self._advance(who)
                return answer
            if time.monotonic() > asked_at + self._timeout:
                raise no_answer(who, self._timeout)
        return None

    def stop_training(self) -> list[Progress]:
        return [result(self._slices.pop(_LEARNER)[0], _LEARNER, self._timeout)]

    def evaluate(self, snapshot: Snapshot) -> None:
        self._call(_EVALUATOR, "start", snapshot.weights, _seed(self._job, snapshot), snapshot.counters.env_steps)
        self._advance(_EVALUATOR)

    def call_envs(self, calls: str) -> None:
        _refuse(calls)

    def checkpoint(self) -> Snapshot:
        return self._call(_LEARNER, "checkpoint")

    def roster(self) -> list[dict[str, int | str]]:
        return self._roster

    def close(self, for_good: bool = True) -> None:
        closing = [actor.call.remote("close") for actor in self._actors.values()]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_S)
        for actor in self._actors.values():
            ray.kill(actor)

    def _advance(self, who: str) -> None:
        self._slices[who] = (self._actors[who].call.remote("advance", SLICE_S), time.monotonic())

    def _call(self, who: str, method: str, *arguments: Any) -> Any:
        return result(self._actors[who].call.remote(method, *arguments), who, self._timeout)
