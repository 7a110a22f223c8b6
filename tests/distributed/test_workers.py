"""A run's Ray workers, driven as a trial drives them."""

import contextlib
import sys
from dataclasses import replace

import psutil
import pytest
from builders import gym_env, make_job
from running import PATIENCE_S, wait_until

from rlpipe.compat.ray_local import local_ray
from rlpipe.runtime.ray.workers import RayWorkers
from rlpipe.spec.calls import Call
from rlpipe.spec.reports import EvaluationRequest


@pytest.mark.slow
@pytest.mark.parametrize("inference", ["local", "central"])
def test_calls_reach_the_environments_before_the_first_step_and_later_and_a_save_loses_no_slice(inference):
    cluster = {"runtime": "ray", "inference": inference, "timeout_s": PATIENCE_S}
    job = make_job(env=gym_env("tiny_envs:Endless-v0", reward=1.0), cluster=cluster, stop={"env_steps": None})
    free, fined = (Call("pay", (reward,), {}).line() for reward in (0.0, -1.0))
    returns = []

    def poll():
        if progress := workers.poll():
            returns.extend(progress.tally.returns)
        return returns

    with local_ray(4, 0), contextlib.closing(RayWorkers(replace(job, import_paths=tuple(sys.path)))) as workers:
        workers.call_envs(free)
        workers.wait_until_ready()
        workers.start(None)
        wait_until(poll)
        state = workers.checkpoint()
        assert [workers.poll() for _ in range(2)][-1].counters.env_steps == state.counters.env_steps
        assert set(returns) == {0}
        workers.call_envs(free + fined)
        wait_until(lambda: min(poll()) < 0)
        assert len({psutil.Process(worker["pid"]).nice() for worker in workers.roster()}) == 1  # the evaluator too
        workers.stop_training()
        workers.evaluate(EvaluationRequest(state, seed=0, episodes=2))
        evaluation = next(filter(None, iter(workers.poll, False)))
    assert evaluation.env_steps == state.counters.env_steps > 0
