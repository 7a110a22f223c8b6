"""One measurement of the replay or of the learner around it, in a process of its own: replay.py NAME [OVERRIDES]."""

import ctypes
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import ray
import torch
from common import job_of, rate_of

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.compat.ray_local import local_ray
from rlpipe.learning.loop import LearnerLoop
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.runtime.ray.process import enter
from rlpipe.runtime.ray.sources import RemoteRunners
from rlpipe.spec.fragment import Fragment
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import SOLE

_BATCH, _ROUNDS = 512, 3
_RECORDED_STEPS = 4096


def speed(overrides: list[str]) -> dict[str, list[float]]:
    """Items a second, to sample a batch of CartPole's transitions and update its priorities."""
    import cpprb

    rng, job = np.random.default_rng(0), job_of(["experiment=bench_cartpole", *overrides])
    fragments, priorities = _record(job), rng.random((64, _BATCH), np.float32) + 0.01

    def ours(capacity: int) -> Callable[[], None]:
        replay, turns = _filled(job, fragments, capacity, capacity), itertools.cycle(priorities)
        return lambda: replay.update_priorities(replay.sample(_BATCH).keys, next(turns))

    def theirs(capacity: int) -> Callable[[], None]:
        shapes = {"obs": {"shape": 4}, "act": {"dtype": np.int64}, "rew": {}, "next_obs": {"shape": 4}, "done": {}}
        replay, turns = cpprb.PrioritizedReplayBuffer(capacity, shapes, alpha=0.6), itertools.cycle(priorities)
        for _ in range(100):
            rows = {name: rng.random((capacity // 100, shape.get("shape", 1))) for name, shape in shapes.items()}
            replay.add(**rows, priorities=rng.random(capacity // 100) + 0.01)
        return lambda: replay.update_priorities(replay.sample(_BATCH, beta=0.4)["indexes"], next(turns))

    sides = {"1M": ours(10**6), "10M": ours(10**7), "cpprb": theirs(10**6)}
    rounds = [{name: _BATCH * rate_of(step, 1) for name, step in sides.items()} for _ in range(_ROUNDS)]
    return {name: [rates[name] for rates in rounds] for name in sides}


def sampling(overrides: list[str]) -> dict[str, list[float]]:
    """Items a second, to build a batch from compressed frames and update its priorities."""
    job = job_of(overrides)
    enter(job, threads=1)
    replay, priorities = _filled(job, _record(job), 100_000, 100_000), np.ones(_BATCH, np.float32)

    def step() -> None:
        replay.update_priorities(replay.sample(_BATCH).keys, priorities)

    return {"items_per_s": [_BATCH * rate_of(step, 1) for _ in range(_ROUNDS)]}


def memory(overrides: list[str]) -> dict[str, float]:
    """Bytes a step, in a replay that has been filled and half overwritten."""
    job, capacity = job_of([*overrides, "cluster.num_envs_per_env_runner=2"]), 200_000  # long streams hold more states
    enter(job, threads=1)
    fragments = _record(job)
    _filled(job, fragments, 2 * _RECORDED_STEPS, 3 * _RECORDED_STEPS)  # loads the compiled code
    before = _trimmed_rss()
    replay = _filled(job, fragments, capacity, capacity * 3 // 2)
    steps = replay.storage.env_steps
    return {"reported": replay.nbytes / steps, "rss": (psutil.Process().memory_info().rss - before) / steps}


def ingest(overrides: list[str]) -> dict[str, list[float]]:
    """Env steps a second into a full shard that does not train, and the cores that its process uses."""
    job = job_of([*overrides, "replay.capacity=100_000", "replay.learning_starts=100_000"])
    rounds: dict[str, list[float]] = {"steps_per_s": [], "cores": []}
    with _fed_through_ray(job) as loop:
        loop.trainees[SOLE].feed.limiter.warm_up = sys.maxsize
        while (steps := loop.advance(0.5).counters.env_steps) < job.config.replay.capacity:
            pass
        for _ in range(_ROUNDS):
            start, cpu, before = time.perf_counter(), time.process_time(), steps
            steps = loop.advance(3).counters.env_steps
            seconds = time.perf_counter() - start
            rounds["steps_per_s"].append((steps - before) / seconds)
            rounds["cores"].append((time.process_time() - cpu) / seconds)
    return rounds


def learner(overrides: list[str]) -> dict[str, list[float]]:
    """Eager updates a second: of the learner's whole loop, and of the loss and optimiser alone on one batch."""
    job = job_of(
        [*overrides, "replay.learning_starts=20_000", "cluster.num_threads_per_learner=1", "cluster.cpu_graphs=false"]
    )
    rounds: dict[str, list[float]] = {"loop": [], "bare": []}
    with _fed_through_ray(job) as loop:
        while loop.advance(0.5).counters.updates < 10:
            pass
        trainee = loop.trainees[SOLE]
        algorithm, module, target = trainee.learner.algorithm, trainee.learner.module, trainee.learner.target
        sample, optimizer = trainee.feed.sample(), torch.optim.Adam(module.parameters(), lr=1e-6, fused=True)

        def bare() -> None:
            optimizer.zero_grad()
            algorithm.loss(module, target, sample.batch, torch.from_numpy(sample.weights)).total.backward()
            optimizer.step()

        for _ in range(_ROUNDS):
            start, before = time.perf_counter(), trainee.learner.updates
            rounds["loop"].append((loop.advance(4).counters.updates - before) / (time.perf_counter() - start))
            rounds["bare"].append(rate_of(bare, 4))
    return rounds


def _record(job: Job) -> list[Fragment]:
    runner, cluster = EnvRunner(job, 0), job.config.cluster
    each = cluster.rollout_fragment_length * cluster.num_envs_per_env_runner
    return [runner.sample() for _ in range(max(4, _RECORDED_STEPS // each))]


def _filled(job: Job, fragments: list[Fragment], capacity: int, rows: int) -> ReplayBuffer:
    config = job.config.replay.model_copy(update={"capacity": capacity})
    replay, turns = ReplayBuffer(job.spec, config, algorithm_of(job).view(), 0), itertools.cycle(fragments)
    while replay.storage.num_added < rows:
        replay.add(next(turns))
    return replay


def _trimmed_rss() -> int:
    """Without the freed memory that the allocator keeps, which a new replay would fill unseen."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return psutil.Process().memory_info().rss


class _Tape:
    def __init__(self, fragments: list[Fragment]) -> None:
        self._fragments = itertools.cycle(fragments)

    def sample(self, weights: Any) -> Fragment:
        return next(self._fragments)


@contextmanager
def _fed_through_ray(job: Job) -> Iterator[LearnerLoop]:
    """A learner in this process, whose one runner is an actor that plays a recording."""
    with local_ray(num_cpus=1, num_gpus=0):
        enter(job, threads=1)
        source = RemoteRunners(job.config.cluster)
        source.welcome({0: (0, ray.remote(_Tape).remote(_record(job)))})
        yield LearnerLoop(job, source)


if __name__ == "__main__":
    name, *settings = sys.argv[1:]
    measures = {measure.__name__: measure for measure in (speed, sampling, memory, ingest, learner)}
    print(json.dumps(measures[name](settings)))
