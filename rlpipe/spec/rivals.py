"""Self-play's pool of earlier policies, and their Elo ratings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]

_ELO_PER_DECADE = 400  # of the odds of winning
_WIDEST_GAP = 4000


@dataclass(frozen=True, eq=False)
class Rival:
    env_steps: int  # of the run when it was the policy, which also names it
    elo: float | None  # above a random player; None if it was rated against another
    weights: Arrays


Pool = tuple[Rival, ...]  # oldest first


def joined(pool: Pool, rival: Rival, size: int) -> Pool:
    """With a new member. The one whose loss leaves the smallest gap goes, so that the pool spans the whole run."""
    members = [*(member for member in pool if member.env_steps < rival.env_steps), rival]
    while len(members) > max(1, size):
        steps = np.array([0, *(member.env_steps for member in members)])
        del members[int(np.argmin(steps[2:] - steps[:-2]))]
    return tuple(members[:size])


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


def flattened(pool: Pool) -> Arrays:
    """For a checkpoint."""
    arrays = {f"{rival.env_steps}/weights/{name}": array for rival in pool for name, array in rival.weights.items()}
    return arrays | {f"{r.env_steps}/elo": np.array([] if r.elo is None else [r.elo], np.float64) for r in pool}


def unflattened(arrays: Arrays) -> Pool:
    def rival(env_steps: int) -> Rival:
        prefix = f"{env_steps}/weights/"
        weights = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
        return Rival(env_steps, next(iter(arrays[f"{env_steps}/elo"].tolist()), None), weights)

    return tuple(map(rival, sorted({int(name.partition("/")[0]) for name in arrays})))
