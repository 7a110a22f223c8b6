"""Picks the workers that a job runs on. Only the Ray runtime imports Ray."""

from collections.abc import Callable

from rlpipe.spec.fragment import Fragment, Weights
from rlpipe.spec.job import Job
from rlpipe.spec.reports import Workers
from rlpipe.spec.targets import import_target

_RUNNER_TURN_S = 0.005


def make_workers(job: Job) -> Workers:
    if job.workers:
        return import_target("workers", job.workers)(job)
    if job.config.cluster.runtime == "ray":
        from rlpipe.runtime.ray.workers import RayWorkers

        return RayWorkers(job)
    from rlpipe.runtime.inline import InlineWorkers

    return InlineWorkers(job, _InlineRedis(job) if job.config.transport.kind == "redis" else None)


class _InlineRedis:
    """The Redis transport, with the run's own runners taking turns in the learner's process."""

    def __init__(self, job: Job) -> None:
        from rlpipe.runtime.redis.runner import RedisRunner
        from rlpipe.runtime.redis.source import RedisSource

        self._runners = [
            RedisRunner(job, index, job.restart_count) for index in range(job.config.cluster.num_env_runners)
        ]
        self._source = RedisSource(job, rank=0)

    @property
    def num_healthy(self) -> int:
        return self._source.num_healthy

    @property
    def num_dropped(self) -> int:
        return self._source.num_dropped

    def receive(self, timeout: float, current: Callable[[], Weights], room: int | None) -> Fragment | None:
        for runner in self._runners:
            runner.advance(0)
        return self._source.receive(min(timeout, _RUNNER_TURN_S) if self._runners else timeout, current, room)

    def close(self) -> None:
        for runner in self._runners:
            runner.close()
        self._source.close()
