"""Plays a game at random before a run: to check it, and to see whether its players compete."""

import contextlib
import time
from dataclasses import dataclass

import numpy as np

from rlpipe.core.config import EnvConfig
from rlpipe.core.errors import ConfigError, RunError
from rlpipe.core.spec import EnvSpec
from rlpipe.envs.games import Games
from rlpipe.envs.info import InterfaceError

_EPISODES, _MOST_STEPS, _PATIENCE_S = 40, 5_000, 5.0
_FEWEST_TO_CORRELATE, _OPPOSED = 10, -0.6


@dataclass(frozen=True)
class GameProbe:
    spec: EnvSpec
    agents: list[str]
    has_mask_in_info: bool
    competes: bool | None  # None if random play does not tell


def probe_game(config: EnvConfig) -> GameProbe:
    """Raises ConfigError for a wrong interface. An exception is left to the run's own remedies."""
    returns: list[list[float]] = []
    with contextlib.closing(Games(config.model_copy(update={"max_restarts": 0}), 1)) as games:
        try:
            _play(games, returns)
        except InterfaceError as error:
            raise ConfigError(str(error)) from error
        except RunError:
            pass
    competes = len(games.agents) == 2 and are_opposed(np.array(returns).reshape(-1, 2))
    return GameProbe(games.spec, games.agents, games.has_mask_in_info, competes)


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
    return bool(np.corrcoef(returns.T)[0, 1] < _OPPOSED)


def _play(games: Games, returns: list[list[float]]) -> None:
    rng, deadline, turns = np.random.default_rng(0), time.monotonic() + _PATIENCE_S, games.reset(0)
    for _ in range(_MOST_STEPS):
        if games.has_mask_in_info and not games.spec.action_mask:  # random moves would be illegal ones
            return
        turns = games.step(games.random_actions(turns, np.arange(len(turns)), rng))
        returns += [[episode.returns.get(seat, 0.0) for seat in range(2)] for episode in turns.ended]
        if len(returns) >= (_EPISODES if len(games.agents) == 2 else 1) or time.monotonic() > deadline:
            return
