"""Finds from the returns of random play which agents of a game have the same interests."""

import itertools
import math
from statistics import NormalDist

import numpy as np

_FEWEST_TO_CORRELATE, _OPPOSED, _ALLIED = 10, -0.6, 0.9
_ERROR_RATE = 0.001  # the accepted probability of finding rivals among agents that are independent
# Returns cancel out if the variance of their sum is below this share of what it would be for independent returns.
_CANCELLED = 0.5


def are_opposed(returns: np.ndarray) -> bool | None:  # [episodes, 2]
    """Whether one player's gain is the other's loss. None if these episodes do not tell."""
    if not returns.any():
        return None
    if np.allclose(returns[:, 0], -returns[:, 1], atol=0):
        return True
    if np.allclose(returns[:, 0], returns[:, 1], atol=0):
        return False
    if len(returns) < _FEWEST_TO_CORRELATE or not np.ptp(returns, axis=0).all():
        return None
    if _correlation(*returns.T) < _OPPOSED:
        return True
    # If only the winner is rewarded, many drawn games weaken the correlation. But a team's rare rewards look the same,
    # so in that case we cannot tell.
    return None if (returns >= 0).all() and not returns.all(1).any() else False


def teams_in(returns: np.ndarray) -> list[list[int]] | None:  # [episodes, seats], NaN where an agent took no part
    """The seats of each team, or None if these episodes do not tell.

    All agents form one team, unless some gain where others lose.
    """
    seats = range(returns.shape[1])
    if len(returns) < _FEWEST_TO_CORRELATE or not np.ptp(np.nan_to_num(returns), axis=0).any():
        return None
    pairs = {(a, b): _correlation(returns[:, a], returns[:, b]) for a, b in itertools.combinations(seats, 2)}
    chance = -NormalDist().inv_cdf(_ERROR_RATE / len(pairs)) / math.sqrt(len(returns))
    teams = [[seat] for seat in seats]
    for pair in [pair for pair, correlation in pairs.items() if correlation > min(chance, _ALLIED)]:
        allies = sorted(seat for team in teams if {*team} & {*pair} for seat in team)
        teams = sorted([allies, *(team for team in teams if not {*team} & {*pair})])
    # Among many rivals each pair's correlation is weak, but their returns still cancel out.
    whole = returns[~np.isnan(returns).any(1)]
    means = np.stack([whole[:, team].mean(1) for team in teams], 1)  # [episodes, teams]
    cancels = len(whole) > _FEWEST_TO_CORRELATE**2 and means.sum(1).var() < _CANCELLED * means.var(0).sum()
    sums_to_zero = len(whole) > 0 and whole.any() and np.allclose(whole.sum(1) / abs(whole).max(), 0)
    return teams if cancels or sums_to_zero or min(pairs.values()) < -min(chance, _ALLIED) else [list(seats)]


def _correlation(a: np.ndarray, b: np.ndarray) -> float:  # [episodes] each
    """The correlation over the episodes in which both agents took part.

    It is shrunk towards 0 if those are few, so that one threshold suits all pairs of agents.
    """
    both = ~np.isnan(a + b)
    if both.sum() < _FEWEST_TO_CORRELATE or not (np.ptp(a[both]) and np.ptp(b[both])):
        return 0.0
    return float(np.corrcoef(a[both], b[both])[0, 1] * math.sqrt(both.mean()))
