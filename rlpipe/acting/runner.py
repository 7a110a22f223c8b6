"""What every env runner does with its rows: it makes a fragment of them, and reports how that went."""

import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from rlpipe.compat.fallbacks import dropped
from rlpipe.sources.bounds import far_outside
from rlpipe.sources.games import Games
from rlpipe.sources.vector import Envs
from rlpipe.spec import metrics
from rlpipe.spec.calls import read_calls
from rlpipe.spec.fragment import Arrays, Fragment
from rlpipe.spec.job import Job, Stream, derive_seed
from rlpipe.spec.stopwatch import Stopwatch

_CHECK_BOUNDS_EVERY = 16  # fragments
_RUNGS = 4  # of the ladder, in the metrics
_WAIT, ACT, ENVIRONMENT, RECORD = (f"env_runners/{part}" for part in ("wait", "act", "environment", "record"))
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

    def add(self, where: np.ndarray, returns: np.ndarray) -> None:  # [N] indices or [B] bool, [N]
        self._finished[0, where] += 1
        self._finished[1, where] += returns

    def report(self, epsilons: np.ndarray | None, tally: metrics.Tally) -> None:
        if epsilons is not None:
            for rung in np.unique(self._rungs).tolist():
                on_it, name = self._rungs == rung, f"{metrics.LADDER_PREFIX}{rung}/"
                tally.add(name + "epsilon", float(epsilons[on_it].sum()), int(on_it.sum()))
                if episodes := int(self._finished[0, on_it].sum()):
                    tally.add(name + "episode_return_mean", float(self._finished[1, on_it].sum()), episodes)
        self._finished[:] = 0


class Runner(ABC):
    _envs: Envs | Games

    def __init__(self, job: Job, index: int, restart_count: int) -> None:
        config, cluster = job.config, job.config.cluster
        self.index = index
        self._length = cluster.rollout_fragment_length
        self._rank = ladder_ranks(index, cluster.num_env_runners, cluster.num_envs_per_env_runner)
        self._ladder = Ladder(self._rank)
        self._seed = derive_seed(config.seed, Stream.ENV, index, restart_count)
        self._calls = ""  # those that the environments have had
        self._watch = Stopwatch(config.profile, _WAIT, ACT, ENVIRONMENT, RECORD)
        self._offset = 0
        self._version = 0
        self._idle_since: float | None = None

    @abstractmethod
    def _load(self, weights: Any) -> int:
        """Returns the version that acts from now on."""

    @abstractmethod
    def _restart_episodes(self) -> None: ...

    @abstractmethod
    def _make_rows(self, tally: metrics.Tally) -> tuple[Arrays, Arrays, dict[str, Any]]:
        """The observations and rows [T, B] of a fragment, and what `Explorer.postprocess` adds to them."""

    @abstractmethod
    def _newest_obs(self) -> Arrays: ...

    def sample(self, weights: Any = None) -> Fragment:
        """The next fragment, made with `weights` if given and with the last ones if not."""
        start = time.perf_counter()
        if weights is not None:
            self._version = self._load(weights)
            self._call_envs(weights.calls)
        tally = metrics.Tally(warnings=dropped())
        self._watch.lap(_WAIT)
        obs, rows, fields = self._make_rows(tally)
        self._ladder.report(fields.pop("epsilons"), tally)
        fragment = Fragment(
            runner=self.index,
            offset=self._offset,
            version=self._version,
            obs=obs,
            action=rows["action"],
            first=rows["episode_step"] == 0,
            terminated=rows["terminated"],
            final=rows["final"],
            tally=tally,
            **fields,
        )
        if self._envs.had_illegal_action:
            tally.warn(
                f"the policy chose an action that the mask of {self._envs.name} rules out. An algorithm of your own "
                "must obey `inputs.action_mask` in `decide` and `explore`"
            )
        if self._offset // self._length % _CHECK_BOUNDS_EVERY == 0:
            for message in far_outside(self._envs.observation_space, self._envs.spec, self._newest_obs()):
                tally.warn(f"in {self._envs.name}, {message}")
        self._offset += self._length
        self._watch.lap(RECORD)
        self._watch.report(tally)
        idle_since, self._idle_since = self._idle_since or start, time.perf_counter()
        tally.add(metrics.RUNNER_WAIT, start - idle_since, self._idle_since - idle_since)
        return fragment

    def close(self) -> None:
        self._envs.close()

    def _call_envs(self, calls: str) -> None:
        if calls == self._calls:
            return
        for call in read_calls(calls.removeprefix(self._calls)):
            self._envs.call(call)
        self._calls = calls
        if not self._offset:  # a new runner's first episodes must follow the earlier calls too
            self._restart_episodes()

    def _count_restart(self, cause: str, tally: metrics.Tally) -> None:
        tally.count(metrics.ENV_RESTARTS)
        tally.warn(f"a copy of {self._envs.name} raised {cause}, and was restarted")
