"""The suite's tasks, and the return of any policy on one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np


@dataclass(frozen=True)
class Task:
    env: str  # overrides
    good: float  # the usual threshold for solving it, or near the best known return
    enough: float | None = None  # an evaluation's mean, safely above `good`, at which rlpipe's run ends early
    episodes: int = 100  # of a score

    @property
    def overrides(self) -> list[str]:
        return ["env=gym", *self.env.split()]


_DOOR_KEY, _INVENTORY = "env.id=MiniGrid-DoorKey-5x5-v0", "env.id=benchmarks.applied:Inventory-v0"
_FLAT = "env.wrappers=[minigrid.wrappers.FlatObsWrapper]"
TUNED = {
    "FrozenLake": Task("env.id=FrozenLake-v1", 0.7),
    "Taxi": Task("env.id=Taxi-v3 env.action_mask=info", 7.9),
    "MountainCar": Task("env.id=MountainCar-v0", -110, -100),
    "Pendulum": Task("env.id=Pendulum-v1", -150),
    "LunarLander": Task("env.id=LunarLander-v3", 200, 260),
    "DoorKey-flat": Task(f"{_DOOR_KEY} {_FLAT}", 0.96, 0.96),
    "DoorKey": Task(_DOOR_KEY, 0.96, 0.96),
    "InvertedPendulum": Task("env.id=InvertedPendulum-v5", 950, 1000),
    "Reacher": Task("env.id=Reacher-v5", -3.75),
    "JobShop": Task("env.id=benchmarks.applied:JobShop-v0", -55, -55),
    "Inventory-5": Task(_INVENTORY, 256, 265),
    "Inventory-10": Task(f"{_INVENTORY} +env.kwargs.products=10", 512, 525),
}
# No default may be tuned on these, since they measure how the defaults do on tasks that are new to them.
HELD_OUT = {
    "Blackjack": Task("env.id=Blackjack-v1", -0.045, episodes=20_000),
    "HigherLower": Task("env.id=popgym-HigherLowerEasy-v0", 0.5, episodes=500),
    "Obstacles": Task("env.id=MiniGrid-Dynamic-Obstacles-6x6-v0", 0.9, 0.93),
    "DistShift-flat": Task(f"env.id=MiniGrid-DistShift1-v0 {_FLAT}", 0.94, 0.94),
    "DoublePendulum": Task("env.id=InvertedDoublePendulum-v5", 9100, 9300),
    "Pusher": Task("env.id=Pusher-v5", -25),
}
TASKS = TUNED | HELD_OUT


class Flat(gymnasium.wrappers.FlattenObservation):
    """With the `action_masks` method that sb3-contrib asks for, wherever the environment keeps its mask."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._info: dict[str, Any] = {}
        self.reset()
        self.has_mask = "action_mask" in self._info or env.has_wrapper_attr("action_masks")

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, self._info = super().reset(**options)
        return obs, self._info

    def step(self, action: Any) -> tuple[Any, ...]:
        """An action that the mask rules out becomes a random legal one, for a policy that knows of no masks."""
        if self.has_mask and not (legal := self.action_masks())[action]:
            action = self.action_space.sample(legal.astype(np.int8))
        *result, self._info = super().step(action)
        return (*result, self._info)

    def action_masks(self) -> np.ndarray:
        in_info = "action_mask" in self._info
        return self._info["action_mask"] != 0 if in_info else self.env.get_wrapper_attr("action_masks")()


def task_of(name: str) -> Task:
    """The task of that name, or else the Gymnasium environment with that id."""
    return TASKS.get(name, Task(f"env.id={name}", 0))


def make(name: str) -> Flat:
    """A task, or any Gymnasium id, as a user of Stable-Baselines3 would wrap it."""
    from rlpipe.config.compose import compose
    from rlpipe.config.environment import take_auto_keys
    from rlpipe.sources.gym import Place, creator_of, maker_of
    from rlpipe.spec.env_config import EnvConfig
    from rlpipe.spec.section import parse

    take_auto_keys(values := compose(task_of(name).overrides)[0])
    config = parse(EnvConfig, values["env"])
    env = maker_of(config, *creator_of(config), Place())(0)
    if isinstance(env.observation_space, gymnasium.spaces.Dict) and "mission" in env.observation_space.spaces:
        env = gymnasium.wrappers.FilterObservation(env, ["image", "direction"])
    env.action_space.seed(0)
    return Flat(env)


def mean_return(env: gymnasium.Env, act: Callable[[Any], Any], episodes: int) -> float:
    total = 0.0
    for episode in range(episodes):
        obs, done = env.reset(seed=10**6 + episode)[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total, done = total + float(reward), terminated or truncated
    return total / episodes
