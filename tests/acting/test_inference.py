"""Runners that act through one server must make the fragments that they would make alone."""

import subprocess
import sys

import numpy as np
import pytest
from builders import DPG, PPO, R2D2_SETTINGS, agent_of, atari_env, gym_env, make_job, stacked_env
from serving import Table

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.acting.inference import InferenceServer
from rlpipe.algorithms.modules import algorithm_of, get_weights, make_module
from rlpipe.spec.errors import WorkerLost
from rlpipe.spec.fragment import Weights
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.turns import Question

RUNNERS = 2
CARTPOLE, PONG = gym_env("CartPole-v1"), atari_env("pong", max_frames=40)
MASKED = {"id": None, "_target_": "small.MaskedApart", "action_mask": "info", "max_restarts": 0}
GREEDY_R2D2 = R2D2_SETTINGS | {"epsilon_base": 0.4}


def weights_of(job, version):
    return Weights(version, get_weights(make_module(algorithm_of(job), seed=version)))


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ({}, CARTPOLE),
        (GREEDY_R2D2, CARTPOLE),
        (DPG, gym_env("Pendulum-v1")),
        (GREEDY_R2D2, PONG),
        (PPO, PONG),
        ({}, stacked_env((8, 8, 3))),
        (GREEDY_R2D2, MASKED),
    ],
    ids=["apex_dqn", "r2d2", "apex_dpg", "r2d2 on frames", "ppo on frames", "colour stacks", "masks"],
)
def test_central_inference_makes_the_same_fragments(algorithm, env):
    job = make_job(algorithm=algorithm, env=env, cluster={"num_env_runners": RUNNERS, "num_envs_per_env_runner": 2})
    table = Table(job, RUNNERS)
    served = [EnvRunner(job, index, make_explorer=table.seat) for index in range(RUNNERS)]
    alone = [EnvRunner(job, index) for index in range(RUNNERS)]
    episodes = 0
    for version in range(1, 5):
        fragments = table.sample(served, weights := weights_of(job, version))
        for fragment, runner in zip(fragments, alone, strict=True):
            found, expected = fragment.arrays(), runner.sample(weights).arrays()
            assert found.keys() == expected.keys()
            for name, array in expected.items():
                np.testing.assert_allclose(found[name], array, atol=1e-4, err_msg=name)
            recorded = agent_of(runner).recorded  # so this also compares replayed decisions with eager ones
            assert recorded.tracer.is_trusted and any(recorded._recordings.values())
            episodes += fragment.final.sum()
    assert episodes or algorithm is DPG


def test_a_server_keeps_its_newest_weights_and_refuses_a_replaced_runner():
    job = make_job()
    server = InferenceServer(job)
    module = server.join(SOLE, 0, 1, np.zeros(1)).agent.module
    for version in (2, 1):
        server.load(weights_of(job, version))
    np.testing.assert_equal(get_weights(module), weights_of(job, 2).arrays)
    with pytest.raises(WorkerLost):
        server.check(Question(0, 0, SOLE, None))


def test_a_runner_with_no_network_loads_no_torch():
    script = "import sys, rlpipe.runtime.ray.actors; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
