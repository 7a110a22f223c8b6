"""What a learner may expect of its source, whichever transport lies behind it."""

import contextlib
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builders import constant_q, make_job
from redis_server import Server
from running import PATIENCE_S, wait_until

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.compat.ray_local import local_ray
from rlpipe.runtime.redis.runner import RedisRunner
from rlpipe.runtime.redis.source import RedisSource
from rlpipe.spec.fragment import Weights

RUNNERS, ROWS, AHEAD = (0, 1), 8, 2


@contextlib.contextmanager
def over_ray(job):
    """Yields the source, and a function that ends a runner."""
    with local_ray(num_cpus=2, num_gpus=0):
        import ray

        from rlpipe.runtime.ray.actors import RunnerActor
        from rlpipe.runtime.ray.sources import RemoteRunners

        actors = [ray.remote(RunnerActor).remote() for _ in RUNNERS]
        ray.get([actor.setup.remote(job, index, 0) for index, actor in enumerate(actors)], timeout=PATIENCE_S)
        with contextlib.closing(RemoteRunners(job.config.cluster)) as source:
            source.welcome({index: (0, actor) for index, actor in enumerate(actors)})
            yield source, lambda index: ray.kill(actors[index])


@contextlib.contextmanager
def over_redis(job):
    def work(runner, stop):
        with contextlib.closing(runner):
            while not stop.is_set():
                runner.advance(0.1)

    with Server(Path.cwd()) as server:
        job = replace(job, transport_url=server.url)
        with contextlib.closing(RedisSource(job, 0)) as source:
            stops = [threading.Event() for _ in RUNNERS]
            threads = [threading.Thread(target=work, args=(RedisRunner(job, i, 0), stops[i])) for i in RUNNERS]
            try:
                for thread in threads:
                    thread.start()
                yield source, lambda index: stops[index].set()
            finally:
                for stop, thread in zip(stops, threads, strict=True):
                    stop.set()
                    thread.join()


@pytest.mark.parametrize("transport", [over_ray, over_redis])
def test_the_contract(transport):
    job = make_job(
        env={"id": "CartPole-v1"},
        cluster={"num_env_runners": 2, "num_envs_per_env_runner": 3, "timeout_s": PATIENCE_S},
        algorithm={"epsilon_base": 1e-6},
    )
    algorithm, version, received = algorithm_of(job), 0, []

    def weights(version):  # they prefer the action that is their version's parity
        return Weights(version, constant_q(algorithm, np.eye(2)[version % 2]))

    def take(count, room=None):
        fragments, deadline = [], time.monotonic() + PATIENCE_S
        while len(fragments) < count:
            assert time.monotonic() < deadline
            left = None if room is None else room - len(fragments)
            fragments += filter(None, [source.receive(0.1, lambda: weights(version), left)])
        received.extend(fragments)
        return fragments

    with transport(job) as (source, end_runner):
        wait_until(lambda: source.num_healthy == 2)

        # With a room, no more is made than fits, and all of it with the newest weights.
        for version in (1, 2, 3):
            assert [fragment.version for fragment in take(3, room=3)] == [version] * 3
        assert source.receive(0.3, lambda: weights(version), 0) is None

        # Without one, runners get ahead of a learner that takes nothing, by a bounded amount.
        take(4)
        time.sleep(0.5)
        version = 4
        wait_until(lambda: take(1) and {f.runner for f in received if f.version == 4} == set(RUNNERS))
        stale = [fragment.runner for fragment in received[3 * 3 + 4 :] if fragment.version < 4]
        assert max(map(stale.count, RUNNERS)) <= AHEAD + 1  # one more may share another's publication

        # The loss of a runner is noticed, and the other goes on.
        end_runner(0)
        wait_until(lambda: take(1) and source.num_healthy == 1)
        assert take(2 * AHEAD + 1)[-1].runner == 1
        assert source.num_dropped == 0

    # Each stream came whole and in order, and holds just what its runner made with the weights that it names.
    for index in RUNNERS:
        twin, stream = EnvRunner(job, index), [fragment for fragment in received if fragment.runner == index]
        assert [fragment.offset for fragment in stream] == list(range(0, ROWS * len(stream), ROWS))
        for fragment in stream:
            expected = twin.sample(weights(fragment.version))
            np.testing.assert_equal(fragment.arrays(), expected.arrays())
            assert fragment.tally.returns == expected.tally.returns
            assert (fragment.action == fragment.version % 2).all()
