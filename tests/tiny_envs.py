"""Environments whose true values are known, and some that misbehave. Tests copy this file as a user's module."""

import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """Three rooms. Action 6 pays `reward`, action 5 nothing, and both move on. The third room's exit terminates."""

    observation_space = spaces.Discrete(4, start=10)
    action_space = spaces.Discrete(2, start=5)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        self.room = 10
        return self.room, {}

    def step(self, action):
        assert action in (5, 6)
        self.room += 1
        return self.room, self.reward * (action == 6), self.room == 13, False, {"room": self.room}


class Endless(gymnasium.Env):
    """Pays `reward` for ever. A time limit cuts it at random, so that no history tells when."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.reward, False, bool(self.np_random.random() < 0.2), {}

    def pay(self, reward):
        self.reward = reward


class Recall(gymnasium.Env):
    """Shows a cue, then nothing for three steps, and then pays `reward` for naming it."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        return 2, self.reward * (self.t == 4 and action == self.cue), self.t == 4, False, {}


class Aim(gymnasium.Env):
    """Shows a point between 3 and 5, twice, and pays 1 less the squared miss each time."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, reward=1.0, high=6.0):
        self.reward, self.action_space = reward, spaces.Box(2, high, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.t = self.np_random.uniform(3, 5), 0
        return np.float32([self.point - 4, 0]), {}

    def step(self, action):
        assert action in self.action_space
        self.t += 1
        reward = self.reward * (1 - (action[0] - self.point) ** 2)
        return np.float32([self.point - 4, self.t]), reward, self.t == 2, False, {}


class Troubled(Corridor):
    """A corridor that takes `delay` seconds a step, and after `steps` of them shows the `fault`."""

    def __init__(self, fault=None, steps=0, delay=0.0):
        super().__init__()
        self.fault, self.left, self.delay = fault, steps, delay

    def step(self, action):
        time.sleep(self.delay)
        self.left -= 1
        if self.left < 0:
            if self.fault == "exit":
                os._exit(1)
            if self.fault == "raise":
                raise RuntimeError("the simulator broke")
            self.reward = {"undefined": np.nan, "huge": 1e30}.get(self.fault, self.reward)
        return super().step(action)


for _env in (Corridor, Endless, Recall, Aim, Troubled):
    gymnasium.register(f"{_env.__name__}-v0", _env)
