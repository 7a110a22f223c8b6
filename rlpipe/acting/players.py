"""Players that need no network: a random one, the user's function, and one that assigns seats to other players."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from rlpipe.acting.driver import Player
from rlpipe.sources.base import Source
from rlpipe.spec.errors import RunError, describe
from rlpipe.spec.spaces import MASK
from rlpipe.spec.turns import Turns

MakePlayer = Callable[[Source, np.random.Generator], Player]
OURS = 0  # in a `Seating`, the key of the player that is being trained or scored


class RandomPlayer:
    """Chooses random actions among those that the action mask allows."""

    def __init__(self, source: Source, rng: np.random.Generator) -> None:
        self._specs, self._rng = source.specs, rng

    def act(self, turns: Turns) -> np.ndarray:
        spec = self._specs[turns.policy]
        mask: Any = spec.mask_in(turns.obs)
        return spec.actions.random(self._rng, len(turns), None if mask is None else mask | turns.done[:, None])


class FunctionPlayer:
    """Calls the user's function with each observation, and with `action_mask`, `agent` and `rng` if it takes them."""

    def __init__(self, name: str, function: Callable[..., Any], source: Source, rng: np.random.Generator) -> None:
        self._name, self._function, self._source, self._rng = name, function, source, rng
        self._asked_for = inspect.signature(function).parameters

    def act(self, turns: Turns) -> np.ndarray:
        spec = self._source.specs[turns.policy]
        action, masks = spec.actions.blank(len(turns)), spec.mask_in(turns.obs)
        for row in np.flatnonzero(~turns.done).tolist():
            action[row] = self._move(turns, row, None if masks is None else masks[row])
        return action

    def _move(self, turns: Turns, row: int, mask: np.ndarray | None) -> np.ndarray:
        assert turns.raw is not None
        actions, space = self._source.specs[turns.policy].actions, self._source.spaces[turns.policy][1]
        offered = {MASK: mask, "agent": self._source.lineup.agents[turns.seat[row]], "rng": self._rng}
        try:
            move = self._function(turns.raw[row], **{name: x for name, x in offered.items() if name in self._asked_for})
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


class Seating:
    """Passes each turn to the player that `table` assigns to the turn's copy and seat."""

    def __init__(self, source: Source, players: dict[int, Player]) -> None:
        self.players, self._specs = players, source.specs
        self.table = np.full((source.count, len(source.lineup.agents)), OURS)  # keys of `players`

    def ours(self, turns: Turns) -> Turns:
        return turns if len(self.players) == 1 else turns.at(self.table[turns.copy, turns.seat] == OURS)

    def act(self, turns: Turns) -> np.ndarray:
        if len(self.players) == 1:
            return self.players[OURS].act(turns)
        action, whose = self._specs[turns.policy].actions.blank(len(turns)), self.table[turns.copy, turns.seat]
        for key, player in self.players.items():
            if (is_its := whose == key).any():
                action[is_its] = player.act(turns.at(is_its))
        return action
