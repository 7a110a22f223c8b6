"""Your own game of two teams, each with a policy of its own: two hounds chase a hare around a ring.

rlpipe algorithm=ppo env=pettingzoo env._target_=hunt.Hunt '+env.policies={hounds:[hound_*],hare:[hare]}'
"""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

CELLS, TIME_LIMIT = 16, 20
REACH = {"hound_0": 1, "hound_1": 1, "hare": 2}  # cells a step, in either direction


class Hunt(ParallelEnv):
    """Whenever a hound is on the hare's cell, each hound earns 1 and the hare loses 1."""

    metadata: ClassVar = {"name": "hunt"}

    def __init__(self) -> None:
        self.possible_agents, self.rng = list(REACH), np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space:
        """A hound sees only how far ahead the hare is. The hare sees that of both hounds."""
        return spaces.MultiDiscrete([CELLS] * (2 if agent == "hare" else 1))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2 * REACH[agent] + 1, start=-REACH[agent])

    def state(self) -> np.ndarray:
        """What PPO's critics read beside an agent's own observation: where both hounds are, one-hot."""
        return np.eye(CELLS)[self._gaps()].ravel()

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        self.cell = {agent: int(self.rng.integers(CELLS)) for agent in self.agents}
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        self.cell = {agent: (cell + actions[agent]) % CELLS for agent, cell in self.cell.items()}
        self.steps += 1
        caught, is_over = float(0 in self._gaps()), self.steps >= TIME_LIMIT
        rewards = {agent: -caught if agent == "hare" else caught for agent in actions}
        self.agents = [] if is_over else self.agents
        terminations, truncations = dict.fromkeys(actions, False), dict.fromkeys(actions, is_over)
        return self._observations(), rewards, terminations, truncations, {agent: {} for agent in actions}

    def _gaps(self) -> np.ndarray:  # [2]
        return (self.cell["hare"] - np.array([self.cell["hound_0"], self.cell["hound_1"]])) % CELLS

    def _observations(self) -> dict[str, np.ndarray]:
        gaps = self._gaps()
        return {"hound_0": gaps[:1], "hound_1": gaps[1:], "hare": gaps}
