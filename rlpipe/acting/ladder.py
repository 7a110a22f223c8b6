"""The exploration ladder, which sets how much each stream explores, and the metrics for each of its rungs."""

import numpy as np

from rlpipe.spec import metrics

_RUNGS = 4  # the number of groups into which the metrics divide the ladder
_GOLDEN = (5**0.5 - 1) / 2


def ladder_ranks(index: int, num_runners: int, envs_per_runner: int) -> np.ndarray:
    """The ranks of a runner's environments among all those of the run, from 0, which explores most, to 1.

    The runners' ranks are interleaved, so every runner covers the whole range, and the mix of the data does not depend
    on their speeds. A run's only environment gets a rank near 0, since it must do all the exploring itself.
    """
    if index >= num_runners:  # an extra runner that has joined the run gets ranks between the others'
        return (index * _GOLDEN % 1 + np.arange(envs_per_runner)) / envs_per_runner
    total = num_runners * envs_per_runner
    if total == 1:
        return np.array([0.2])
    return (index + num_runners * np.arange(envs_per_runner)) / (total - 1)


class Ladder:
    """Reports the mean epsilon and the mean episode return on each rung of the ladder."""

    def __init__(self, rank: np.ndarray) -> None:
        self._rungs = np.minimum(_RUNGS - 1, (rank * _RUNGS).astype(int))

    def report(self, returns: np.ndarray, epsilons: np.ndarray | None, tally: metrics.Tally, prefix: str) -> None:
        """`returns` [T, B] holds an episode's return in the row where it ended, and NaN in all other rows."""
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
