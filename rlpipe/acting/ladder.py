"""The exploration ladder: how much each stream explores, and the returns on each of its rungs."""

import numpy as np

from rlpipe.spec import metrics

_RUNGS = 4  # of the ladder, in the metrics
_GOLDEN = (5**0.5 - 1) / 2


def ladder_ranks(index: int, num_runners: int, envs_per_runner: int) -> np.ndarray:
    """Where a runner's environments stand among all of the run's, from 0 to 1.

    Runners take turns along the ladder, so each holds its whole range whatever their speeds.
    A lone environment stands near the exploring end, since it must find everything by itself.
    """
    if index >= num_runners:  # one that joined from outside falls between the others
        return (index * _GOLDEN % 1 + np.arange(envs_per_runner)) / envs_per_runner
    total = num_runners * envs_per_runner
    if total == 1:
        return np.array([0.2])
    return (index + num_runners * np.arange(envs_per_runner)) / (total - 1)


class Ladder:
    """Returns by how much their environments explore."""

    def __init__(self, rank: np.ndarray) -> None:
        self._rungs = np.minimum(_RUNGS - 1, (rank * _RUNGS).astype(int))

    def report(self, returns: np.ndarray, epsilons: np.ndarray | None, tally: metrics.Tally, prefix: str) -> None:
        """`returns` [T, B] are those of a fragment's episodes, and NaN in the rows where none has ended."""
        if epsilons is None:
            return
        counts, totals = np.count_nonzero(~np.isnan(returns), 0), np.nansum(returns, 0)
        streams, *sums = (np.bincount(self._rungs, each).tolist() for each in (None, epsilons, counts, totals))
        for rung, (count, epsilon, episodes, total) in enumerate(zip(streams, *sums, strict=True)):
            name = f"{prefix}{metrics.LADDER_PREFIX}{rung}/"
            if count:
                tally.add(name + "epsilon", epsilon, count)
            if episodes:
                tally.add(name + "episode_return_mean", total, episodes)
