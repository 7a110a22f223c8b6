"""A task whose memory is longer than R2D2's trained sequence, for the ablation. Importing this registers it."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class HeldCue(gymnasium.Env):
    """Shows one of four cues on the first step alone, and pays for naming it on each of 100 steps.

    The best return is 1. A policy that guesses gets 0.25.
    """

    observation_space = spaces.Box(0, 1, (4,))
    action_space = spaces.Discrete(4)
    length = 100

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(4)), 0
        return np.eye(4, dtype=np.float32)[self.cue], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.t += 1
        # Random distractors, or an idle network would keep its state without having learnt to.
        noise = self.np_random.random(4, dtype=np.float32)
        return noise, float(action == self.cue) / self.length, False, self.t == self.length, {}


gymnasium.register("HeldCue-v0", HeldCue)
