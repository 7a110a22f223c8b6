"""Your own game for two players, and an opponent to test against.

rlpipe env=pettingzoo env._target_=nim.Nim evaluation.opponent=nim.perfect stop.env_steps=100_000
"""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

MOST_STONES, MOST_TAKEN = 15, 3


class Nim(AECEnv):
    """Players take turns to remove one to three stones from a heap. Whoever takes the last one wins."""

    metadata: ClassVar = {"name": "nim", "render_modes": ["rgb_array"], "render_fps": 2}

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__()
        self.possible_agents, self.render_mode = ["first", "second"], render_mode
        self.rng = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Dict(stones=spaces.Discrete(MOST_STONES + 1), action_mask=spaces.MultiBinary(MOST_TAKEN))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(MOST_TAKEN, start=1)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.stones = int(self.rng.integers(MOST_STONES - MOST_TAKEN, MOST_STONES + 1))
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> dict[str, Any]:
        return {"stones": self.stones, "action_mask": (np.arange(MOST_TAKEN) < self.stones).astype(np.int8)}

    def step(self, action: int | None) -> None:
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        other = "second" if mover == "first" else "first"
        self._cumulative_rewards[mover] = 0  # it has been shown what it earned so far
        self.stones -= action
        if self.stones == 0:
            self.rewards, self.terminations = {mover: 1, other: -1}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.agent_selection = other

    def render(self) -> np.ndarray:
        picture = np.full((3, 2 * MOST_STONES + 1, 3), 255, np.uint8)
        picture[1, 1 : 2 * self.stones : 2] = 60
        return picture

    def close(self) -> None:
        pass


def perfect(observation: dict[str, Any], rng: np.random.Generator) -> int:
    """Leaves a multiple of four where it can."""
    return observation["stones"] % (MOST_TAKEN + 1) or int(rng.integers(1, MOST_TAKEN + 1))
