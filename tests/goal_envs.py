"""Small goal environments, each written in one of the ways in which users write theirs."""

import threading

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

import rlpipe


class Line(gymnasium.Env):
    """Walk left or right from 0. A step costs 1, and reaching `goal` pays `prize` and, if `ends`, ends the episode."""

    action_space = spaces.Discrete(2)

    def __init__(self, goal=2, ends=True, prize=0.0, offset=0.0):
        self.goal, self.ends, self.prize, self.offset = goal, ends, prize, offset
        place = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.steps = self.place + (1 if np.sum(action) > 0 else -1), self.steps + 1
        obs, info = self.observe(), {"cost": 0.125 * self.steps}
        return obs, self.pay(obs, info), self.is_over(), self.steps == 6, info

    def observe(self):
        return {
            "achieved_goal": np.array([self.offset + self.place]),
            "desired_goal": np.array([self.offset + self.goal]),
        }

    def pay(self, obs, info):
        return float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info))

    def is_over(self):
        return self.ends and self.place == self.goal

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.where((achieved_goal == desired_goal).all(-1), self.prize, -1.0)


class Slide(Line):
    action_space = spaces.Box(-1, 1, (1,))


class Dense(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


class OneByOne(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal) - 1.0


class OnlyBatches(Line):
    def pay(self, obs, info):
        return self.compute_reward(obs["achieved_goal"][None], obs["desired_goal"][None], info)[0]

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal[:, 0] == desired_goal[:, 0]) - 1.0


class Costly(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info["cost"]


class Crashes(Line):
    """As in highway-env, the penalty for a crash is not in `compute_reward`."""

    def pay(self, obs, info):
        return super().pay(obs, info) - 5 * (self.place == -2)

    def is_over(self):
        return super().is_over() or self.place == -2


class Strays(Line):
    """Its episode ends three places from the goal, and not at the goal."""

    def is_over(self):
        return abs(self.place - self.goal) >= 3

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.abs(achieved_goal - desired_goal).sum(-1) >= 3


class NeverEnds(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return False


class ScaledByInfo(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) * info["cost"]


class ReadsItsState(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return (self.place == self.goal) - 1.0


class Disagrees(Line):
    def pay(self, obs, info):
        return super().pay(obs, info) + 1


class Bonus(Line):
    def pay(self, obs, info):
        return super().pay(obs, info) + 10 * (self.place == self.goal)


class NoMethod(Line):
    compute_reward = None

    def pay(self, obs, info):
        return 0.0


class Licensed(Line, EzPickle):
    """It refuses a second copy, holds what no pickle takes, and would be unpickled by its constructor."""

    is_open, made = False, 0

    def __init__(self):
        assert not Licensed.is_open
        Line.__init__(self)
        EzPickle.__init__(self)
        Licensed.is_open, Licensed.made = True, Licensed.made + 1
        self.lock, self.config = threading.Lock(), {"cost": 2}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.config["cost"] * super().compute_reward(achieved_goal, desired_goal, info)

    def close(self):
        Licensed.is_open = False


class Halved(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward / 2


class HalvedForAnyGoal(Halved):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.reward(self.unwrapped.compute_reward(achieved_goal, desired_goal, info))


def lines(num_envs):
    return gymnasium.vector.SyncVectorEnv([Line] * num_envs, autoreset_mode="SameStep")


class Watched(rlpipe.ApexDQN):
    """Keeps the batches that it trains on."""

    batches = []

    def loss(self, module, target, batch, weights):
        self.batches.append(batch)
        return super().loss(module, target, batch, weights)
