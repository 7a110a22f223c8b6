"""CartPole and Pendulum that sleep at each step, as a simulator in another process would. They leave the cores free."""

import time
from typing import Any

import gymnasium
from gymnasium.envs.classic_control.cartpole import CartPoleEnv
from gymnasium.envs.classic_control.pendulum import PendulumEnv


class SleepyCartPole(CartPoleEnv):
    def __init__(self, delay: float = 0.01) -> None:
        super().__init__()
        self.delay = delay

    def step(self, action: Any) -> Any:
        time.sleep(self.delay)
        return super().step(action)


class SleepyPendulum(PendulumEnv):
    def __init__(self, delay: float = 0.05) -> None:
        super().__init__()
        self.delay = delay

    def step(self, u: Any) -> Any:
        time.sleep(self.delay)
        return super().step(u)


gymnasium.register("SleepyCartPole-v0", SleepyCartPole, max_episode_steps=500)
gymnasium.register("SleepyPendulum-v0", SleepyPendulum, max_episode_steps=200)
