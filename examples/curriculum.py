"""A curriculum: a callback moves the start further from the goal each time the evaluations show progress.

python curriculum.py [OVERRIDES]
"""

import sys
from typing import Any

import gymnasium
import numpy as np

import rlpipe

LEVELS, CELLS_PER_LEVEL = 4, 4
CELLS = LEVELS * CELLS_PER_LEVEL


class Lock(gymnasium.Env):
    """Each cell has one right key of four, and a wrong one ends the episode. Only the last cell pays."""

    observation_space = gymnasium.spaces.Discrete(CELLS + 1)
    action_space = gymnasium.spaces.Discrete(4)
    level: int | None = None  # evaluation's copies get no calls, and play the whole lock

    def set_level(self, level: int) -> None:
        self.level = level

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(CELLS - (self.level or LEVELS) * CELLS_PER_LEVEL, CELLS))
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        is_right = action == self.cell * 7 // 3 % 4
        self.cell += int(is_right)
        is_open = self.cell == CELLS
        return self.cell, float(is_open), is_open or not is_right, False, {}


class Promote(rlpipe.Callback):
    """Evaluations start anywhere in the lock, so a policy that has mastered a level opens that level's share."""

    def __init__(self) -> None:
        self.level = 0

    def on_evaluation(self, run: rlpipe.Run, evaluation: rlpipe.Evaluation) -> None:
        if self.level == LEVELS and np.min(evaluation.returns) == 1:
            run.stop()
        elif self.level < LEVELS and evaluation.mean >= 0.8 * self.level / LEVELS:
            self.level += 1
            print(f"promoted to level {self.level} at {evaluation.env_steps:,} env steps")
            run.call_envs("set_level", self.level)
            run.log({"level": self.level})

    def state_dict(self) -> dict[str, Any]:
        return {"level": self.level}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.level = state["level"]


if __name__ == "__main__":
    settings = ["evaluation.every_env_steps=2000", "evaluation.episodes=64", "stop.env_steps=2e5"]
    promote = Promote()
    result = rlpipe.train([*settings, *sys.argv[1:]], env=Lock, callbacks=[promote])
    print(f"level {promote.level} after {result.metrics['num_env_steps_sampled_lifetime']:,} env steps")
