"""One worker in the test's process: what it makes of batched simulators, and what it passes on untouched."""

from collections import OrderedDict
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlpipe import ConfigError
from rlpipe.collector.policies import pack_policy
from rlpipe.collector.worker import CollectorWorker, Recipe


class Ticks(gymnasium.Env):
    """Shows the step and the episode, and pays `reward` times the step's number, until it is cut at `length`."""

    observation_space = spaces.Dict(t=spaces.Discrete(99), episode=spaces.Discrete(99))
    action_space = spaces.Discrete(99)

    def __init__(self, length, reward=1.0, info=None):
        self.length, self.reward, self.info, self.episode = length, reward, info or {}, -1

    def reset(self, *, seed=None, options=None):
        self.t, self.episode = 0, self.episode + 1
        return OrderedDict(t=0, episode=self.episode), {}

    def step(self, action):
        self.t += 1
        obs = OrderedDict(t=self.t, episode=self.episode)
        return obs, self.reward * self.t, False, self.t == self.length, self.info


def worker_of(make_env, num_envs=1):
    policy = pack_policy(lambda obs: (obs["t"], {"episode": obs["episode"]}))
    worker = CollectorWorker()
    worker.setup(Recipe(cloudpickle.dumps(make_env), policy, num_envs, 0, "cpu", str(Path.cwd()), ()), 0)
    return worker


def simulator(mode):
    return SyncVectorEnv([lambda: Ticks(2), lambda: Ticks(9)], autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_row_from_a_batched_simulator_is_a_real_step(mode):
    worker = worker_of(lambda: simulator(mode), num_envs=2)
    batch = worker.collect(5, 0, None)
    assert batch.obs["t"].T.tolist() == batch.action.T.tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 3, 4]]
    assert batch.next_obs["t"].T.tolist() == batch.reward.T.tolist() == [[1, 2, 1, 2, 1], [1, 2, 3, 4, 5]]
    assert batch.next_obs["episode"].T.tolist() == batch.extras["episode"].T.tolist() == [[0, 0, 1, 1, 2], [0] * 5]
    assert batch.truncated.T.tolist() == [[0, 1, 0, 1, 0], [0] * 5] and not batch.terminated.any()
    assert batch.episode_returns.tolist() == [3, 3]
    # Under NEXT_STEP, the second copy took two more steps while the first was reset.
    assert worker.collect(1, 0, None).obs["t"].tolist() == [[1, 7 if mode == AutoresetMode.NEXT_STEP else 5]]


def test_a_batched_simulator_of_another_size_is_refused():
    with pytest.raises(ConfigError, match="of 2 copies, and envs_per_worker is 1.\nPass envs_per_worker=2"):
        worker_of(lambda: simulator(AutoresetMode.SAME_STEP))


@pytest.mark.filterwarnings("error")
def test_rewards_and_infos_are_the_users_own_affair():
    worker = worker_of(lambda: Ticks(2, -np.inf, {"is_success": np.ones(3)}), num_envs=2)
    batch = worker.collect(4, 0, None)
    assert batch.reward.tolist() == [[-np.inf] * 2] * 4 and batch.episode_returns.tolist() == [-np.inf] * 4


@pytest.mark.parametrize("method", ["reset", "step"])
def test_an_environments_exception_keeps_its_type_and_its_cause(method):
    def broken(*arguments, **more):
        raise KeyError("the simulator broke") from OSError()

    with pytest.raises(KeyError, match="the simulator broke") as caught:
        worker_of(lambda: type("Broken", (Ticks,), {method: broken})(2)).collect(1, 0, None)
    assert type(caught.value.__cause__) is OSError
