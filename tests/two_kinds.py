"""Games that are learnt in a few hundred steps, and whose agents have different spaces."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class _Quiz:
    """Each agent is shown the action that pays it 1. The two pupils have two actions, and the teacher has three."""

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["pupil_0", "pupil_1", "teacher"]
    _rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.action_space(agent).n,))

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "teacher" else 2)

    def observe(self, agent):
        return np.eye(self.action_space(agent).n, dtype=np.float32)[self.answers[agent]]

    def close(self):
        pass

    def _begin(self, seed):
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.agents, self.t = list(self.possible_agents), 0
        self._ask()

    def _ask(self):
        self.answers = {agent: self._rng.integers(self.action_space(agent).n) for agent in self.possible_agents}


class Quiz(_Quiz, ParallelEnv):
    """Three rounds, so that the best return is 3 for each agent."""

    def reset(self, seed=None, options=None):
        self._begin(seed)
        return {agent: self.observe(agent) for agent in self.agents}, {}

    def step(self, actions):
        rewards = {agent: float(action == self.answers[agent]) for agent, action in actions.items()}
        self.t += 1
        self._ask()
        self.agents = [] if self.t == 3 else self.agents
        obs = {agent: self.observe(agent) for agent in actions}
        return obs, rewards, dict.fromkeys(actions, self.t == 3), dict.fromkeys(actions, False), {}


class QuizInTurns(_Quiz, AECEnv):
    """The agents answer one after another, for 3 to 8 moves in all."""

    def reset(self, seed=None, options=None):
        self._begin(seed)
        self.length, self.agent_selection = self._rng.integers(3, 9), self.agents[0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self._cumulative_rewards[mover], self.t = 0, self.t + 1
        self.rewards = dict.fromkeys(self.agents, 0) | {mover: float(action == self.answers[mover])}
        self.terminations = dict.fromkeys(self.agents, self.t == self.length)
        self._accumulate_rewards()
        self._ask()
        self.agent_selection = self.agents[self.t % 3]
