"""A batched simulator whose steps cost almost nothing, and a team game that needs a critic with the global state."""

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv


class Points(VectorEnv):
    """Many points at once, in torch, reset within the step. Each of 20 steps pays 1 near the origin; 17 is good."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = spaces.Box(-3, 3, (1,)), spaces.Discrete(3)

    def __init__(self, num_envs: int = 1024) -> None:
        self.num_envs, self.x = num_envs, torch.zeros(num_envs, 1)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def _restart(self) -> None:
        self.x[:], self.t = torch.from_numpy(self.np_random.uniform(-1, 1, (self.num_envs, 1))), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._restart()
        return self.x, {}

    def step(self, actions: Any) -> Any:
        self.x += 0.1 * (torch.as_tensor(actions)[:, None] - 1)
        self.t += 1
        rewards, cut, info = (self.x[:, 0].abs() < 0.2).float(), torch.full((self.num_envs,), self.t == 20), {}
        if self.t == 20:
            info = {"final_obs": self.x.clone(), "_final_obs": cut}
            self._restart()
        return self.x, rewards, torch.zeros_like(cut), cut, info


class Weather(ParallelEnv):
    """Two agents each name the lamp that they see, for 10 steps, and share 0.5 for each right answer.

    The weather, which only `state()` shows, adds 30 or -30 to that. It drowns the answers for a critic that cannot see
    it. It alternates within each pair of steps, so the team's return runs from 5 for random play to 20.
    """

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["left", "right"]

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(16)

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(4)

    def state(self) -> np.ndarray:
        return np.array([self.weather, self.weather * (self.t % 2), self.t / 10])

    def _show(self) -> dict[str, int]:
        self.weather = -self.weather if self.t % 2 else self.rng.choice([-1.0, 1.0])
        self.lamps = {agent: int(self.rng.integers(16)) for agent in self.possible_agents}
        return dict(self.lamps)

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.rng, self.t, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self._show(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> Any:
        reward = 30 * self.weather + 0.5 * sum(action == self.lamps[agent] % 4 for agent, action in actions.items())
        self.t += 1
        self.agents = self.agents if self.t < 10 else []
        ends = dict.fromkeys(actions, not self.agents)
        return self._show(), dict.fromkeys(actions, reward), ends, dict.fromkeys(actions, False), {}
