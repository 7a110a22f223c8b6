"""Elo ratings for self-play."""

import math
from collections.abc import Sequence

_ELO_PER_DECADE = 400  # the rating gap at which the odds of winning are ten to one
_WIDEST_GAP = 4000


def expected_score(elo: float, other: float) -> float:
    return 1 / (1 + 10 ** ((other - elo) / _ELO_PER_DECADE))


def performance_rating(others: Sequence[float], scores: Sequence[float]) -> float:
    """The maximum-likelihood rating, given the opponents' ratings and the scores: 1 for a win, and 0.5 for a draw.

    We add one draw against the strongest opponent, so that the rating stays finite if all games were won or lost.
    """
    others, total = [*others, max(others)], math.fsum(scores) + 0.5
    low, high = min(others) - _WIDEST_GAP, max(others) + _WIDEST_GAP
    while high - low > 1e-3:
        middle = (low + high) / 2
        low, high = (middle, high) if sum(expected_score(middle, other) for other in others) < total else (low, middle)
    return (low + high) / 2
