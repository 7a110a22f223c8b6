"""The user's code that the run folders in tests/data/format-1 name. It must stay as it was when they were saved."""

import dataclasses

import gymnasium
import numpy as np
import torch
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from gymnasium.spaces import Box, Discrete
from torch import nn

import rlpipe


class _OtherUnits(gymnasium.Env):
    """A classic task whose observations have no bounds and lie far from 0, and whose rewards are far from 1."""

    def __init__(self, task, shift, scale, reward):
        self.task, self.shift, self.scale, self.reward = task, np.float32(shift), np.float32(scale), reward
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (len(shift),)), task.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.shift + self.scale * self.task.reset(seed=seed)[0], {}

    def step(self, action):
        obs, reward, terminated, _, _ = self.task.step(action)
        self.steps += 1
        return self.shift + self.scale * obs, self.reward * float(reward), terminated, self.steps == 50, {}


class CartPole(_OtherUnits):
    def __init__(self):
        super().__init__(CartPoleEnv(), shift=[5000, -3, 0.02, 300], scale=[1000, 0.1, 0.01, 60], reward=250.0)


class Pendulum(_OtherUnits):
    def __init__(self):
        super().__init__(PendulumEnv(), shift=[400, -0.05, 20], scale=[100, 0.01, 10], reward=0.002)


class Rooms(gymnasium.Env):
    """Each of ten steps pays 30 for telling whether the room's number is odd."""

    observation_space, action_space = Discrete(4), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.enter(), {}

    def step(self, action):
        reward = 30.0 * (action == self.room % 2)
        self.steps += 1
        return self.enter(), reward, self.steps == 10, False, {}

    def enter(self):
        self.room = int(self.np_random.integers(4))
        return self.room


class Picture(Rooms):
    """The room is a stripe in a dim image of bytes."""

    observation_space = Box(0, 255, (12, 12, 3), np.uint8)

    def enter(self):
        image, top = np.full((12, 12, 3), [10, 20, 30], np.uint8), 3 * super().enter()
        image[top : top + 3] += 15
        return image


class DepthPicture(Rooms):
    """The room is a stripe in an image of distances, which has no bounds."""

    observation_space = Box(-np.inf, np.inf, (12, 12, 1), np.float32)

    def enter(self):
        image, top = np.full((12, 12, 1), 4000, np.float32), 3 * super().enter()
        image[top : top + 3] += 500
        return image


class Gated(rlpipe.Network):
    size = 4

    def __init__(self, spec):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(spec.parts[0].shape[0], 8), nn.GLU())

    def forward(self, obs):
        return self.layers(obs["obs"].float())


class OwnModuleAndLoss(rlpipe.ApexDQN):
    def make_module(self):
        return _Values(self.spec)

    def loss(self, module, target, batch, weights):
        with torch.no_grad():
            goal = batch.reward + batch.discount * target(batch.next_obs).amax(1)
        error = goal - module(batch.obs).gather(1, batch.action[:, None])[:, 0]
        return rlpipe.Loss((weights * error.abs()).mean(), priorities=error.detach().abs(), metrics={})


class _Values(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(spec.parts[0].shape[0], 4), nn.ELU(), nn.Linear(4, spec.actions.n))

    def forward(self, obs):
        return self.layers(obs["obs"].float())


class ThroughSuper(rlpipe.ApexDQN):
    """It overrides both methods, and keeps the built-in module."""

    def make_module(self):
        return super().make_module()

    def loss(self, module, target, batch, weights):
        loss = super().loss(module, target, batch, weights)
        return dataclasses.replace(loss, total=2 * loss.total)
