"""A tank whose level should follow a set point. It stands in for a real plant in docs/from_logs.md.

`python plant.py` writes log.csv, with 200 batches from an operator who reacts too little and is not very exact.
"""

import csv
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Tank(gymnasium.Env):
    observation_space = Box(0, np.inf, (2,))  # the level, and its set point
    action_space = Box(0, 100, (1,))  # the inlet valve, in percent

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.level, self.set_point = self.np_random.uniform(2, 8, 2)
        return np.array([self.level, self.set_point], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.level = max(0.0, self.level + 0.01 * float(action[0]) - 0.2 * self.level**0.5)
        return np.array([self.level, self.set_point], np.float32), -abs(self.level - self.set_point), False, False, {}


gymnasium.register("Tank-v0", Tank, max_episode_steps=50)


def write_log(path: str = "log.csv", batches: int = 200) -> None:
    tank, rng = Tank(), np.random.default_rng(0)
    with Path(path).open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["Batch", "Level", "Set point", "Valve", "Score"])
        for batch in range(batches):
            obs, _ = tank.reset(seed=batch)
            for _ in range(51):  # a batch's last row only shows where the step before it led
                valve = np.clip(rng.normal(38 + 4 * (obs[1] - obs[0]), 15), 0, 100)
                following, score, *_ = tank.step(np.array([valve]))
                table.writerow([f"B{batch}", *(f"{value:.3f}" for value in (*obs, valve, score))])
                obs = following


if __name__ == "__main__":
    write_log()
