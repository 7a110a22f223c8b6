"""The Ray actors: thin shells around the objects that the inline runtime uses.

Each is built in `setup`, since Ray garbles a constructor's error. torch is imported there too, so that the
trial's process does not pay for it.
"""

import ctypes
import gc
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import ray

from rlpipe.core.config import ClusterConfig
from rlpipe.core.fragment import Arrays, Fragment, Weights
from rlpipe.core.job import Job, allow_imports_from
from rlpipe.core.reports import SLICE_S, Evaluation, Progress, Snapshot
from rlpipe.distributed.calls import no_answer, result
from rlpipe.training.weight_sync import WeightSync

_REQUESTS_IN_FLIGHT = 2  # one fragment waits while the next is made; more would only be staler
_EVALUATOR_NICENESS = 10
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def _enter(job: Job, threads: int) -> dict[str, int | str]:
    """Make this process look like the caller's to the user's code, and say where it is."""
    gc.disable()  # it would walk the libraries' objects again and again, as they load and ever after
    import torch

    from rlpipe.envs.gym import import_registration

    gc.freeze()
    gc.enable()
    os.chdir(job.config.work_dir)
    allow_imports_from(*job.import_paths)
    import_registration(job.registration)
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # the optimiser state of a dead unit decays into them, and they are slow
    _keep_freed_memory()
    return {"pid": os.getpid(), "node": socket.gethostname()}


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so that every update would fault its activations in anew."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows


class RunnerActor:
    def setup(self, job: Job, index: int) -> dict[str, int | str]:
        place = _enter(job, threads=1)
        from rlpipe.training.env_runner import EnvRunner

        self._runner = EnvRunner(job, index)
        return place

    def sample(self, weights: Weights | None) -> Fragment:
        return self._runner.sample(weights)

    def close(self) -> None:
        self._runner.close()


class RemoteRunners:
    """The learner pulls fragments, so a runner is never more than two ahead and no queue can grow."""

    def __init__(self, runners: list[Any], cluster: ClusterConfig) -> None:
        self._runners = runners
        self.num_healthy, self.num_dropped = len(runners), 0
        self._timeout = cluster.timeout_s
        self._sync = WeightSync(cluster, ray.put)
        self._requests: dict[int, deque[ray.ObjectRef]] = {}  # the runner heard longest ago comes first
        self._heard_at: list[float] = []

    def receive(self, timeout: float, current: Callable[[], Weights], room: int | None) -> Fragment | None:
        self._newest = room is not None
        if not self._requests:
            self._heard_at = [time.monotonic()] * len(self._runners)
            for index in [*range(len(self._runners))] * _REQUESTS_IN_FLIGHT:
                self._requests.setdefault(index, deque()).append(self._request(index, current))
        oldest = {requests[0]: index for index, requests in self._requests.items()}
        asked = time.monotonic()
        ready, _ = ray.wait(list(oldest), timeout=timeout)
        if ready and len(oldest) > 1:  # Ray picks any ready one, which could pass a runner over for ever
            ready, _ = ray.wait(list(oldest), num_returns=len(oldest), timeout=0)
        longest = next(iter(self._requests))
        # A ready answer from the first runner would have been taken, so it really is silent.
        if (not ready or oldest[ready[0]] != longest) and asked - self._heard_at[longest] > self._timeout:
            raise no_answer(f"env runner {longest}", self._timeout)
        if not ready:
            return None
        index = oldest[ready[0]]
        requests = self._requests[index] = self._requests.pop(index)
        fragment = result(requests.popleft(), f"env runner {index}", self._timeout)
        requests.append(self._request(index, current))
        self._heard_at[index] = time.monotonic()
        return fragment

    def _request(self, index: int, current: Callable[[], Weights]) -> ray.ObjectRef:
        return self._runners[index].sample.remote(self._sync.for_next_request(index, current, self._newest))


class LearnerActor:
    def setup(self, job: Job, runners: list[Any]) -> dict[str, int | str]:
        place = _enter(job, job.config.cluster.num_threads_per_learner)
        from rlpipe.training.loop import LearnerLoop

        self._loop = LearnerLoop(job, RemoteRunners(runners, job.config.cluster))
        return place

    def advance(self) -> Progress:
        return self._loop.advance(SLICE_S)

    def checkpoint(self) -> Snapshot:
        return self._loop.checkpoint()


class EvaluatorActor:
    def setup(self, job: Job) -> dict[str, int | str]:
        place = _enter(job, threads=1)
        from rlpipe.training.evaluator import Evaluator
        from rlpipe.training.modules import algorithm_of

        self._evaluator = Evaluator(algorithm_of(job), job.config.env, job.config.evaluation)
        os.nice(_EVALUATOR_NICENESS)  # on shared cores, training comes first
        return place

    def start(self, weights: Arrays, seed: int) -> Evaluation | None:
        self._evaluator.start(weights, seed)
        return self.advance()

    def advance(self) -> Evaluation | None:
        return self._evaluator.advance(SLICE_S)

    def close(self) -> None:
        self._evaluator.close()
