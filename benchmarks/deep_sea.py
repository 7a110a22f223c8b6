"""DeepSea by the rules of bsuite (Osband et al., 2020). Importing this registers it."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class DeepSea(gymnasium.Env):
    """A diver sinks a row with each step. Only going right every time finds the treasure, and going right costs.

    Which action goes right is drawn for each cell, alike in all copies. The best return is 0.99.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, size: int = 30, mapping_seed: int = 42) -> None:
        self.size, self.right = size, np.random.default_rng(mapping_seed).integers(2, size=(size, size))
        self.observation_space = spaces.Box(0, 1, (size, size))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row = self.column = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        goes_right = bool(action == self.right[self.row, self.column])
        found = goes_right and self.column == self.size - 1
        self.row, self.column = self.row + 1, min(self.size - 1, max(0, self.column + (1 if goes_right else -1)))
        return self._observe(), found - goes_right * 0.01 / self.size, self.row == self.size, False, {}

    def _observe(self) -> np.ndarray:
        obs = np.zeros((self.size, self.size), np.float32)
        obs[self.row : self.row + 1, self.column] = 1  # blank below the last row
        return obs


gymnasium.register("DeepSea-v0", DeepSea)
