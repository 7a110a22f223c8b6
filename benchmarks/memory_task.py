"""Tasks that need a long memory. Importing this registers them."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class HeldCue(gymnasium.Env):
    """Shows one of four cues, then noise for 1 to 32 steps, and then asks for the cue. Guessing gets 0.25."""

    observation_space = spaces.Box(0, 1, (6,))  # the cue or noise, "this is the cue", "answer now"
    action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue, self.left = int(self.np_random.integers(4)), int(self.np_random.integers(1, 33))
        return np.array([*np.eye(4)[self.cue], 1, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.left -= 1
        # Noise, or an idle network would keep its state without having learnt to.
        obs = np.array([*self.np_random.random(4), 0, self.left == 0], np.float32)
        return obs, float(self.left < 0 and action == self.cue), self.left < 0, False, {}


class TMaze(gymnasium.Env):
    """Bakker's (2001) T-maze. A sign at the start shows which way to turn at the end of a long corridor.

    The right turn pays 4, and the wrong one or a step into a wall -0.1. The agent sees the sign only in the first step.
    """

    observation_space = spaces.Box(-1, 1, (2,))  # the sign, and "this is the junction"
    action_space = spaces.Discrete(4)  # north, east, south, west

    def __init__(self, length: int = 100, wall_cost: float = 0.1) -> None:
        self.length, self.wall_cost = length, wall_cost

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self.goal = 0, int(self.np_random.choice([0, 2]))
        return np.array([self.goal - 1, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        before, self.place = self.place, int(np.clip(self.place + (action == 1) - (action == 3), 0, self.length))
        obs = np.array([0, self.place == self.length], np.float32)
        if before == self.length and action in (0, 2):
            return obs, 4.0 if action == self.goal else -0.1, True, False, {"is_success": bool(action == self.goal)}
        return obs, -self.wall_cost * (self.place == before), False, False, {"is_success": False}


gymnasium.register("HeldCue-v0", HeldCue)
gymnasium.register("TMaze-v0", TMaze, max_episode_steps=200)
