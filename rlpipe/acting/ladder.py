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
        self._finished = np.zeros((2, len(rank)))  # each environment's episodes since the last report, and returns

    def add(self, where: np.ndarray, returns: np.ndarray) -> None:  # [N] indices, [N]
        self._finished[0, where] += 1
        self._finished[1, where] += returns

    def report(self, epsilons: np.ndarray | None, tally: metrics.Tally, prefix: str) -> None:
        if epsilons is not None:
            for rung in np.unique(self._rungs).tolist():
                on_it, name = self._rungs == rung, f"{prefix}{metrics.LADDER_PREFIX}{rung}/"
                tally.add(name + "epsilon", float(epsilons[on_it].sum()), int(on_it.sum()))
                if episodes := int(self._finished[0, on_it].sum()):
                    tally.add(name + "episode_return_mean", float(self._finished[1, on_it].sum()), episodes)
        self._finished[:] = 0
