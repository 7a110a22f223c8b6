"""Your own environment and wrapper.

rlpipe env=gym env.id=walk:Walk-v0 'env.wrappers=[{_target_:walk.StepCost,cost:0.01}]'
"""

from typing import Any

import gymnasium
import numpy as np


class Walk(gymnasium.Env):
    """Start at the left end of a line. Reaching the right end pays 1."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, length: int = 5) -> None:
        self.length, self.place = length, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.place = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.place = max(0, self.place + (1 if action else -1))
        arrived = self.place == self.length
        return np.array([self.place / self.length], np.float32), float(arrived), arrived, False, {}


class StepCost(gymnasium.RewardWrapper):
    def __init__(self, env: gymnasium.Env, cost: float) -> None:
        super().__init__(env)
        self.cost = cost

    def reward(self, reward: float) -> float:
        return reward - self.cost


gymnasium.register("Walk-v0", Walk, max_episode_steps=50)
