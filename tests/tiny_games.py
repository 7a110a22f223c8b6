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


class _Rounds(ParallelEnv):
    """Each agent sees a lamp of its own, and hits if it names that lamp. `pay` turns hits into rewards."""

    metadata: ClassVar = {}
    lamps: ClassVar[dict[str, int]]  # how many each agent has
    length = 4

    def __init__(self, render_mode=None):
        self.possible_agents, self.render_mode = list(self.lamps), render_mode

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (self.lamps[agent],))

    def action_space(self, agent):
        return spaces.Discrete(self.lamps[agent])

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.t = list(self.lamps), 0
        return self._show(), {}

    def step(self, actions):
        rewards, self.t = self.pay({agent: float(actions[agent] == self.lit[agent]) for agent in actions}), self.t + 1
        self.agents = self.agents if self.t < self.length else []
        return self._show(), rewards, dict.fromkeys(actions, not self.agents), {}, {}

    def render(self):
        return np.full((8, 8, 3), 60 * self.t, np.uint8)

    def _show(self):
        self.lit = {agent: self.rng.integers(count) for agent, count in self.lamps.items()}
        return {agent: self.picture_of(agent, lamp) for agent, lamp in self.lit.items()}

    def picture_of(self, agent, lamp):
        return np.eye(self.lamps[agent], dtype=np.float32)[lamp]


class Tag(_Rounds):
    """Each hunter earns the hunters' share of hits less the prey's hit, and the prey the opposite.

    Against random players the best hunters return 4 together, and the best prey 8/3. The hunters' observations and
    rewards are multiplied by `unit`.
    """

    lamps: ClassVar = {"adversary_0": 3, "adversary_1": 3, "agent_0": 2}

    def __init__(self, unit=1, render_mode=None):
        super().__init__(render_mode)
        self.unit = unit

    def picture_of(self, agent, lamp):
        return super().picture_of(agent, lamp) * (1 if agent == "agent_0" else self.unit)

    def pay(self, hits):
        lead = (hits["adversary_0"] + hits["adversary_1"]) / 2 - hits["agent_0"]
        return {"adversary_0": self.unit * lead, "adversary_1": self.unit * lead, "agent_0": -lead}


class Crew(_Rounds):
    """Both earn the crew's share of hits, so the best return is 8."""

    lamps: ClassVar = {"pilot": 3, "navigator": 2}

    def pay(self, hits):
        return dict.fromkeys(hits, sum(hits.values()) / 2)


class Hunt(_Rounds):
    """A hare that misses loses 1, and each of three foxes gains 1. So the sum over all is highest if it never hits."""

    lamps: ClassVar = dict.fromkeys(["hare", "fox_0", "fox_1", "fox_2"], 4)

    def picture_of(self, agent, lamp):
        return super().picture_of(agent, lamp) * (agent == "hare")

    def pay(self, hits):
        return dict.fromkeys(hits, 1 - hits["hare"]) | {"hare": hits["hare"] - 1}


class Race(_Rounds):
    """One of those who hit wins 1, and the others lose 1. If nobody hits all get 0, which is the highest sum."""

    lamps: ClassVar = dict.fromkeys(["p0", "p1", "p2"], 4)
    length = 1

    def pay(self, hits):
        if not any(hits.values()):
            return hits
        return dict.fromkeys(hits, -1.0) | {str(self.rng.choice([agent for agent in hits if hits[agent]])): 1.0}


class Duel(_Rounds):
    """Each earns its hits less the other's."""

    lamps: ClassVar = {"left": 4, "right": 4}

    def pay(self, hits):
        return {"left": hits["left"] - hits["right"], "right": hits["right"] - hits["left"]}


class Auction(Duel):
    """After a first move that does not count, the higher of two bids from 0 to 99 wins 1 from the other."""

    length = 2

    def action_space(self, agent):
        return spaces.Discrete(100)

    def step(self, actions):
        self.lead = np.sign(int(actions["left"]) - int(actions["right"])) * self.t
        return super().step(actions)

    def pay(self, hits):
        return {"left": self.lead, "right": -self.lead}


class Blindfold(Crew):
    """One step, in which only `state()` shows the lamps. The pilot's first lamp also pays both agents 3."""

    length = 1

    def picture_of(self, agent, lamp):
        return np.zeros(self.lamps[agent], np.float32)

    def state(self):
        return np.concatenate([np.eye(count)[self.lit[agent]] for agent, count in self.lamps.items()])

    def pay(self, hits):
        return {agent: hit + 3 * (self.lit["pilot"] == 0) for agent, hit in hits.items()}


class Squad(_Spaces, ParallelEnv):
    """At each of three steps, all who are alive get the team's reward of 1. The medic dies in the first."""

    possible_agents: ClassVar = ["scout", "medic"]

    def reset(self, seed=None, options=None):
        self.agents, self.t = self.possible_agents[:], 0
        return dict.fromkeys(self.agents, np.zeros(2)), {}

    def step(self, actions):
        self.t += 1
        self.agents = ["scout"] if self.t < 3 else []
        ends = {agent: agent not in self.agents for agent in actions}
        return dict.fromkeys(actions, np.full(2, self.t)), dict.fromkeys(actions, 1), ends, {}, {}


class Newcomers(_Spaces, ParallelEnv):
    """It has no `possible_agents`. Each of five steps has a newly named agent, which earns 1 by naming its lamp."""

    born = 0

    def reset(self, seed=None, options=None):
        self.rng, self.t = np.random.default_rng(seed), 0
        return self._arrive([]), {}

    def step(self, actions):
        rewards, self.t = {agent: float(action == self.lamp) for agent, action in actions.items()}, self.t + 1
        return self._arrive(actions), rewards, dict.fromkeys(actions, True), {}, {}

    def _arrive(self, leaving):
        self.born, self.lamp = self.born + 1, self.rng.integers(2)
        self.agents = [f"car_{self.born}"] if self.t < 5 else []
        return dict.fromkeys([*leaving, *self.agents], np.eye(2)[self.lamp])


class KeepsTotals(Script):
    """Each of six moves pays the mover 1, and it never sets `_cumulative_rewards` back to 0."""

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.moves, self.agent_selection = self.moves + 1, "ab".replace(mover, "")
        self.rewards, self.terminations = {mover: 1, self.agent_selection: 0}, dict.fromkeys("ab", self.moves == 6)
        self._accumulate_rewards()


class BareReset(Crew):
    """Its `reset` returns only the observations. There are two, so that unpacking them as a pair does not fail."""

    def reset(self, seed=None, options=None):
        return super().reset(seed, options)[0]
