"""Plays a game at random before a run: to check it, and to see whether its players compete."""

import contextlib
import time
from dataclasses import dataclass, field

import numpy as np

from rlpipe.sources.games import Games
from rlpipe.sources.info import InterfaceError
from rlpipe.spec.config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.spec.spaces import EnvSpec

_EPISODES, _MOST_STEPS, _PATIENCE_S = 40, 5_000, 5.0
_FEWEST_TO_CORRELATE, _OPPOSED = 10, -0.6


@dataclass(frozen=True)
class GameProbe:
    spec: EnvSpec
    agents: list[str]
    has_mask_in_info: bool
    competes: bool | None  # None if random play does not tell
    sums_to_zero: bool  # the agents' returns, which are not all 0 themselves
    turns_to_reward: float  # an agent's turns in an episode, where only its last one pays; otherwise 0


@dataclass
class _Played:
    returns: list[list[float]] = field(default_factory=list)  # [episodes, seats]
    moves: int = 0
    ends: int = 0  # of an agent's part in an episode
    pays_early: bool = False


def probe_game(config: EnvConfig) -> GameProbe:
    """Raises ConfigError for a wrong interface. An exception is left to the run's own remedies."""
    played = _Played()
    with contextlib.closing(Games(config.model_copy(update={"max_restarts": 0}), 1)) as games:
        try:
            _play(games, played)
        except InterfaceError as error:
            raise ConfigError(str(error)) from error
        except RunError:
            pass
    returns = np.array(played.returns).reshape(-1, len(games.agents))
    competes = len(games.agents) == 2 and are_opposed(returns)
    sums_to_zero = bool(returns.any() and np.allclose(returns.sum(1) / abs(returns).max(), 0))
    turns_to_reward = played.moves / played.ends if played.ends and not played.pays_early else 0.0
    return GameProbe(games.spec, games.agents, games.has_mask_in_info, competes, sums_to_zero, turns_to_reward)


def are_opposed(returns: np.ndarray) -> bool | None:  # [episodes, 2]
    """Whether one player's gain is the other's loss."""
    if not returns.any():
        return None
    if np.allclose(returns[:, 0], -returns[:, 1], atol=0):
        return True
    if np.allclose(returns[:, 0], returns[:, 1], atol=0):
        return False
    if len(returns) < _FEWEST_TO_CORRELATE or not np.ptp(returns, axis=0).all():
        return None
    if np.corrcoef(returns.T)[0, 1] < _OPPOSED:
        return True
    # Many draws weaken the correlation where only the winner is paid, but a team's rare rewards look the same.
    return None if (returns >= 0).all() and not returns.all(1).any() else False


def _play(games: Games, played: _Played) -> None:
    rng, deadline, turns = np.random.default_rng(0), time.monotonic() + _PATIENCE_S, games.reset(0)
    for _ in range(_MOST_STEPS):
        if games.has_mask_in_info and not games.spec.action_mask:  # random moves would be illegal ones
            return
        turns = games.step(games.random_actions(turns, np.arange(len(turns)), rng))
        played.returns += [[e.returns.get(seat, 0.0) for seat in range(len(games.agents))] for e in turns.ended]
        played.moves, played.ends = played.moves + int((~turns.done).sum()), played.ends + int(turns.done.sum())
        played.pays_early |= bool(turns.reward[~turns.done].any())
        if len(played.returns) >= (_EPISODES if len(games.agents) == 2 else 1) or time.monotonic() > deadline:
            return
