"""Those who take the seats of a game: a network, a function, or chance."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import optree
from torch import nn

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import BaseAlgorithm, Decision
from rlpipe.algorithms.modules import make_module, set_weights
from rlpipe.sources.games import Games, Turns
from rlpipe.spec.errors import RunError, describe
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.spaces import MASK

Choose = Callable[[Decision[np.ndarray], np.ndarray | None], np.ndarray]  # also given the mask [N, options]


class Player(Protocol):
    def act(self, turns: Turns, rows: np.ndarray) -> np.ndarray:  # [N] indices -> [N] or [N, D]
        """It is shown each turn of its seats, their last ones too."""


MakePlayer = Callable[[Games, np.random.Generator], Player]


class NetworkPlayer:
    """Each seat of each game has its own recurrent state."""

    def __init__(self, algorithm: BaseAlgorithm, module: nn.Module, games: Games, choose: Choose) -> None:
        self.opener: Player | None = None  # makes the first move of each episode in its place
        self._seats, self._choose = len(games.agents), choose
        self._agent = Agent(algorithm, games.count * self._seats, module=module)

    def act(self, turns: Turns, rows: np.ndarray) -> np.ndarray:
        places, obs = turns.game[rows] * self._seats + turns.seat[rows], turns.obs_at(rows)
        self._agent.arrive(places, turns.reward[rows], turns.first[rows])
        action = self._choose(self._agent.decide_at(places, obs), self._agent.algorithm.spec.mask_in(obs))
        if self.opener and (opens := turns.first[rows]).any():
            action[opens] = self.opener.act(turns, rows[opens])
        self._agent.act_at(places, action)
        return action


def saved_player(
    algorithm: BaseAlgorithm, weights: Arrays, stochastic: bool
) -> Callable[[Games, np.random.Generator], NetworkPlayer]:
    module = make_module(algorithm)
    set_weights(module, weights)

    def make(games: Games, rng: np.random.Generator) -> NetworkPlayer:
        def choose(decision: Decision[np.ndarray], mask: np.ndarray | None) -> np.ndarray:
            return algorithm.sample(decision, rng) if stochastic else decision.action

        return NetworkPlayer(algorithm, module, games, choose)

    return make


class RandomPlayer:
    def __init__(self, games: Games, rng: np.random.Generator) -> None:
        self._games, self._rng = games, rng

    def act(self, turns: Turns, rows: np.ndarray) -> np.ndarray:
        return self._games.random_actions(turns, rows, self._rng)


class FunctionPlayer:
    """The user's function of an observation. It also gets `action_mask` and `rng`, if it has such parameters."""

    def __init__(self, name: str, function: Callable[..., Any], games: Games, rng: np.random.Generator) -> None:
        self._name, self._function, self._games, self._rng = name, function, games, rng
        self._asked_for = inspect.signature(function).parameters

    def act(self, turns: Turns, rows: np.ndarray) -> np.ndarray:
        spec = self._games.spec
        action, masks = spec.actions.blank(len(rows)), spec.mask_in(turns.obs)
        for index, row in enumerate(rows.tolist()):
            if not turns.done[row]:
                action[index] = self._move(turns.raw[row], None if masks is None else masks[row])
        return action

    def _move(self, observation: Any, mask: np.ndarray | None) -> np.ndarray:
        actions, space = self._games.spec.actions, self._games.action_space
        offered = {MASK: mask, "rng": self._rng}
        try:
            move = self._function(observation, **{name: x for name, x in offered.items() if name in self._asked_for})
        except Exception as error:
            raise RunError(f"evaluation.opponent={self._name} raised {describe(error)}") from error
        if not space.contains(move):
            raise RunError(f"evaluation.opponent={self._name} gave {move!r}.\nReturn an action of {space}.")
        action = actions.encode(
            optree.tree_map(lambda x: np.asarray(x)[None], move, is_leaf=lambda x: isinstance(x, list))
        )
        if mask is not None and not actions.allowed(action, mask[None]).all():
            raise RunError(f"evaluation.opponent={self._name} gave {move!r}, which the mask rules out.\nObey the mask.")
        return action[0]


def act_in_seats(games: Games, turns: Turns, players: Mapping[int, Player], seating: np.ndarray) -> np.ndarray:
    """The actions for all turns. `seating` [games, seats] holds keys of `players`; others' actions stay blank."""
    action, whose = games.spec.actions.blank(len(turns)), seating[turns.game, turns.seat]
    for index, player in players.items():
        if len(rows := np.flatnonzero(whose == index)):
            action[rows] = player.act(turns, rows)
    return action


def play_once(
    games: Games, players: Sequence[Player], seating: np.ndarray, seed: int, most_steps: int
) -> Iterator[tuple[Turns, np.ndarray]]:
    """One episode of each game: all turns, each batch with its actions. The last batch is empty."""
    turns = games.reset(seed, once=True, most_steps=most_steps)
    while True:
        action = act_in_seats(games, turns, dict(enumerate(players)), seating)
        yield turns, action
        if not len(turns):
            return
        turns = games.step(action)
