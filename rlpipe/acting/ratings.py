"""Elo ratings for self-play."""

import math
from collections.abc import Sequence

_ELO_PER_DECADE = 400  # of the odds of winning
_WIDEST_GAP = 4000


def expected_score(elo: float, other: float) -> float:
    return 1 / (1 + 10 ** ((other - elo) / _ELO_PER_DECADE))


def performance_rating(others: Sequence[float], scores: Sequence[float]) -> float:
    """The rating under which these games were likeliest. A win scores 1, and a draw a half.

    One more draw, against the strongest of the others, keeps the rating of a clean sweep finite.
    """
    others, total = [*others, max(others)], math.fsum(scores) + 0.5
    low, high = min(others) - _WIDEST_GAP, max(others) + _WIDEST_GAP
    while high - low > 1e-3:
        middle = (low + high) / 2
        low, high = (middle, high) if sum(expected_score(middle, other) for other in others) < total else (low, middle)
    return (low + high) / 2
