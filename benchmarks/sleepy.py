"""CartPole that sleeps at each step, as a simulator in another process would. It leaves the cores free."""

import time
from typing import Any

import gymnasium
from gymnasium.envs.classic_control.cartpole import CartPoleEnv


class SleepyCartPole(CartPoleEnv):
    def __init__(self, delay: float = 0.01) -> None:
        super().__init__()
        self.delay = delay

    def step(self, action: Any) -> Any:
        time.sleep(self.delay)
        return super().step(action)


gymnasium.register("SleepyCartPole-v0", SleepyCartPole, max_episode_steps=500)
