"""A run's workers as Ray actors, as the trial sees them."""

import math
import time
from collections import deque
from typing import Any

import ray

from rlpipe.core.config import ClusterConfig
from rlpipe.core.job import Job, Stream, derive_seed
from rlpipe.core.reports import SLICE_S, Evaluation, Progress, Snapshot
from rlpipe.distributed.actors import EvaluatorActor, LearnerActor, RunnerActor
from rlpipe.distributed.calls import no_answer, result

_LEARNER, _EVALUATOR = "the learner", "the evaluator"
_START_UP_S_PER_ACTOR = 10  # on top of the timeout, since actors that share a core import torch in turn
_CLOSE_S = 2


def bundles(cluster: ClusterConfig) -> list[dict[str, float]]:
    """What the trial, the learner, the evaluator and each runner reserve. Too few CPUs are shared."""
    cpu = min(1.0, math.floor(1000 * ray.cluster_resources().get("CPU", 0) / cluster.num_processes) / 1000)
    gpus = [0, cluster.num_gpus_per_learner, 0, *[cluster.num_gpus_per_env_runner] * cluster.num_env_runners]
    return [{"CPU": cpu, "GPU": gpu} if gpu else {"CPU": cpu} for gpu in gpus]


class RayWorkers:
    def __init__(self, job: Job, resources: list[dict[str, float]]) -> None:
        self._seed, self._timeout = job.config.seed, job.config.cluster.timeout_s
        _, learner, evaluator, *runners = resources
        self._learner = _spawn(LearnerActor, learner)
        self._evaluator = _spawn(EvaluatorActor, evaluator)
        self._runners = [_spawn(RunnerActor, bundle) for bundle in runners]
        shared: Any = ray.put(job)
        self._setups = {
            **{("env_runner", i): runner.setup.remote(shared, i) for i, runner in enumerate(self._runners)},
            ("learner", 0): self._learner.setup.remote(shared, self._runners),
            ("evaluator", 0): self._evaluator.setup.remote(shared),
        }
        self._roster: list[dict[str, int | str]] = []
        self._slices: deque[ray.ObjectRef] = deque()
        self._evaluation: ray.ObjectRef | None = None
        self._asked_at: dict[str, float] = {}

    def wait_until_ready(self) -> None:
        timeout = self._timeout + _START_UP_S_PER_ACTOR * len(self._setups)
        for (role, index), setup in self._setups.items():
            place = result(setup, f"{role.replace('_', ' ')} {index}", timeout)
            self._roster.append({"role": role, "index": index, **place})

    def start(self) -> None:
        # A second slice is always queued, so the learner never waits for the trial.
        self._slices.extend(self._learner.advance.remote() for _ in range(2))
        self._asked_at[_LEARNER] = time.monotonic()

    def poll(self) -> Progress | Evaluation | None:
        calls = {_EVALUATOR: self._evaluation, _LEARNER: self._slices[0] if self._slices else None}
        pending = {ref: who for who, ref in calls.items() if ref is not None}
        ray.wait(list(pending), timeout=SLICE_S)
        ready, waiting = ray.wait(list(pending), num_returns=len(pending), timeout=0)
        for ref in waiting:
            if time.monotonic() > self._asked_at[pending[ref]] + self._timeout:
                raise no_answer(pending[ref], self._timeout)
        if not ready:
            return None
        who = pending[ready[0]]
        answer = result(ready[0], who, self._timeout)
        self._asked_at[who] = time.monotonic()
        if who == _LEARNER:
            self._slices.popleft()
            self._slices.append(self._learner.advance.remote())
        else:
            self._evaluation = None if answer else self._evaluator.advance.remote()
        return answer

    def stop_training(self) -> list[Progress]:
        slices, self._slices = self._slices, deque()
        return [result(ref, _LEARNER, self._timeout) for ref in slices]

    def evaluate(self, snapshot: Snapshot) -> None:
        seed = derive_seed(self._seed, Stream.EVALUATION, snapshot.counters.env_steps)
        self._evaluation = self._evaluator.start.remote(snapshot.weights, seed)
        self._asked_at[_EVALUATOR] = time.monotonic()

    def checkpoint(self) -> Snapshot:
        return result(self._learner.checkpoint.remote(), _LEARNER, self._timeout)

    def roster(self) -> list[dict[str, int | str]]:
        return self._roster

    def close(self) -> None:
        ray.kill(self._learner)
        with_envs = [self._evaluator, *self._runners]
        ray.wait([actor.close.remote() for actor in with_envs], num_returns=len(with_envs), timeout=_CLOSE_S)
        for actor in with_envs:
            ray.kill(actor)


def _spawn(kind: type, bundle: dict[str, float]) -> Any:
    return ray.remote(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0))(kind).remote()
