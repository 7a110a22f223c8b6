"""Games whose every turn is known in advance."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class _Spaces:
    metadata: ClassVar = {}

    def observation_space(self, agent):
        return spaces.Box(0, 100, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def close(self):
        pass


class Script(_Spaces, AECEnv):
    """Three moves: a, b, a. Each shows [seat, moves so far]. Move n pays the mover n, and takes 10 n from the other."""

    def __init__(self, crash_in=None):
        super().__init__()
        self.possible_agents, self.crash_in, self.episode = ["a", "b"], crash_in, 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves, self.episode = ["a", "b"], "a", 0, self.episode + 1
        self.rewards, self._cumulative_rewards = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
        self.terminations, self.truncations = dict.fromkeys("ab", False), dict.fromkeys("ab", False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return np.array(["ab".index(agent), self.moves], np.float32)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        other, self.moves = "ab".replace(mover, ""), self.moves + 1
        if (self.episode, self.moves) == (self.crash_in, 2):
            raise RuntimeError("the table broke")
        self._cumulative_rewards[mover] = 0
        self.rewards = {mover: self.moves, other: -10 * self.moves}
        self.terminations = dict.fromkeys("ab", self.moves == 3)
        self._accumulate_rewards()
        self.agent_selection = other


class Relay(_Spaces, ParallelEnv):
    """Four steps. `stays` plays them all, `early` leaves after two, and `late` joins. Seat s earns s + 1 a step."""

    def __init__(self, odd_one=None):
        self.possible_agents, self.odd_one = ["stays", "early", "late"], odd_one

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == self.odd_one else 2)

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["stays", "early"], 0
        return self._show(self.agents), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.t += 1
        self.agents = {1: ["stays", "early"], 4: []}.get(self.t, ["stays", "late"])
        rewards = {agent: self.possible_agents.index(agent) + 1 for agent in actions}
        terminated, truncated = {"early": self.t == 2}, dict.fromkeys(actions, self.t == 4)
        return self._show([*actions, *self.agents]), rewards, terminated, truncated, {}

    def _show(self, agents):
        return {agent: np.array([self.possible_agents.index(agent), self.t], np.float32) for agent in agents}


class Gates(_Spaces, ParallelEnv):
    """One step, in which each agent's info allows the action of its seat alone. The team earns 1 each."""

    possible_agents: ClassVar = [0, 1]

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        return dict.fromkeys(self.agents, np.zeros(2)), {
            i: {"action_mask": np.eye(2, dtype=np.int8)[i]} for i in (0, 1)
        }

    def step(self, actions):
        assert actions == {0: 0, 1: 1}
        self.agents = []
        return dict.fromkeys(actions, np.zeros(2)), dict.fromkeys(actions, 1), dict.fromkeys(actions, True), {}, {}


def cheat(observation):
    return 7


class Errand(Script):
    """`a` moves once, and then `b` from 5 to 20 times."""

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.moves, self.agent_selection = self.moves + 1, "b"
        self.terminations = dict.fromkeys("ab", self.moves == 6 + self.episode * 7 % 16)


class Marathon(Script):
    """Each moves 50 times, and then `a` wins."""

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.moves, self.agent_selection = self.moves + 1, "ab".replace(self.agent_selection, "")
        if self.moves == 100:
            self.terminations, self.rewards = dict.fromkeys("ab", True), {"a": 1, "b": -1}
            self._accumulate_rewards()
