"""Networks that play without learning: the policies under evaluation, and their earlier versions."""

from collections.abc import Mapping

import numpy as np

from rlpipe.acting.agent import Agent
from rlpipe.acting.driver import Player
from rlpipe.algorithms.base import BaseAlgorithm
from rlpipe.algorithms.modules import make_module, set_weights
from rlpipe.networks.layers import speed_up_eager_acting
from rlpipe.sources.base import Source
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.lineup import of_policy
from rlpipe.spec.turns import Turns


class Networks:
    """A module for each policy, and the settings by which actions are chosen from its outputs."""

    def __init__(self, algorithms: Mapping[str, BaseAlgorithm], stochastic: bool, epsilon: float = 0.0) -> None:
        self.algorithms, self.stochastic, self.epsilon = algorithms, stochastic, epsilon
        self.modules = {policy: make_module(algorithm) for policy, algorithm in algorithms.items()}
        for module in self.modules.values():
            speed_up_eager_acting(module)

    def load(self, weights: Arrays) -> "Networks":
        for policy, module in self.modules.items():
            set_weights(module, of_policy(policy, weights))
        return self

    def player(self, source: Source, rng: np.random.Generator) -> "NetworkPlayer":
        return NetworkPlayer(self, source, rng)


class NetworkPlayer:
    """Plays a source with `Networks`. It keeps a separate recurrent state for each stream."""

    def __init__(self, networks: Networks, source: Source, rng: np.random.Generator) -> None:
        self.opener: Player | None = None  # if set, this player chooses each agent's first action in an episode
        self._networks, self._rng = networks, rng
        self._agents = {
            policy: Agent(algorithm, source.count * source.lineup.size(policy), module=networks.modules[policy])
            for policy, algorithm in networks.algorithms.items()
        }

    def act(self, turns: Turns) -> np.ndarray:
        agent, networks = self._agents[turns.policy], self._networks
        spec, count = agent.algorithm.spec, len(turns)
        # An evaluation does not read a game's global state, since only the value depends on it. So that part is blank.
        obs = {part.name: turns.obs[part.name] if part.name in turns.obs else part.blank(count) for part in spec.parts}
        agent.arrive(turns.stream, turns.reward, turns.first)
        decision = agent.decide(obs, streams=turns.stream)
        action = agent.algorithm.sample(decision, self._rng) if networks.stochastic else decision.action
        if networks.epsilon:
            random = spec.actions.random(self._rng, count, spec.mask_in(obs))  # type: ignore[arg-type]
            at_random = self._rng.random(count) < networks.epsilon
            action[at_random] = random[at_random]
        if self.opener and turns.first.any():
            action[turns.first] = self.opener.act(turns.at(turns.first))
        agent.acted(turns.stream, action)
        return action
