"""Tasks that mislead a count of observations. Importing this registers them."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.deep_sea import DeepSea


class Noisy(gymnasium.ObservationWrapper):
    """Flattens the observation, adds Gaussian noise to every entry, and appends four entries of pure noise.

    With `clock`, it also appends the episode's step number.
    """

    def __init__(self, env: gymnasium.Env, noise: float = 0.1, clock: bool = False) -> None:
        super().__init__(gymnasium.wrappers.FlattenObservation(env))
        self.noise, self.clock, self.steps = noise, clock, 0
        self.observation_space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(env.observation_space) + 4 + clock,))

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self.steps = 0
        return super().reset(**options)

    def observation(self, obs: np.ndarray) -> np.ndarray:
        noise, self.steps = self.np_random.standard_normal(len(obs) + 4, np.float32), self.steps + 1
        return np.concatenate([obs + self.noise * noise[4:], noise[:4], [self.steps] * self.clock], dtype=np.float32)


def noisy_door_key(render_mode: str | None = None, **options: Any) -> Noisy:
    env = gymnasium.make("minigrid:MiniGrid-DoorKey-8x8-v0", render_mode=render_mode)
    return Noisy(gymnasium.wrappers.FilterObservation(env, ["image", "direction"]), **options)


class Lock(gymnasium.Env):
    """A combination lock. Each wrong digit ends the episode with 0.1, and the whole right combination pays 1."""

    def __init__(self, length: int = 12, digits: int = 5, blank_end: bool = False) -> None:
        self.combination, self.blank_end = np.random.default_rng(42).integers(digits, size=length), blank_end
        self.observation_space, self.action_space = spaces.Box(0, 1, (length + 1,)), spaces.Discrete(digits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.place = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if action != self.combination[self.place]:
            return self._observe() * (not self.blank_end), 0.1, True, False, {}
        self.place += 1
        is_open = self.place == len(self.combination)
        return self._observe(), float(is_open), is_open, False, {}

    def _observe(self) -> np.ndarray:
        return np.eye(len(self.combination) + 1, dtype=np.float32)[self.place]


gymnasium.register("NoisyDeepSea-v0", lambda size=20, **options: Noisy(DeepSea(size), **options))
gymnasium.register("NoisyDoorKey-v0", noisy_door_key)
gymnasium.register("Lock-v0", Lock)
gymnasium.register("NoisyLock-v0", lambda **options: Noisy(Lock(**options), clock=True))
