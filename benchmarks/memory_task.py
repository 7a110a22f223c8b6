"""A task whose memory is longer than R2D2's trained sequence, for the ablation. Importing this registers it."""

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


gymnasium.register("HeldCue-v0", HeldCue)
