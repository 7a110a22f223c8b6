"""Steps a batch of environments and cuts their streams into fragments."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rlpipe.compat.fallbacks import dropped
from rlpipe.core import metrics
from rlpipe.core.calls import read_calls
from rlpipe.core.fragment import Arrays, Fragment
from rlpipe.core.job import Job, Stream, derive_seed, seed_global_generators
from rlpipe.core.spec import Observation
from rlpipe.core.stopwatch import Stopwatch
from rlpipe.envs.bounds import far_outside
from rlpipe.envs.info import successes, tally_info
from rlpipe.envs.restarts import CAUSE
from rlpipe.envs.vector import Envs, Step

_CHECK_BOUNDS_EVERY = 16  # fragments
_RUNGS = 4  # of the ladder, in the metrics
_WAIT, _ACT, _ENVIRONMENT, _RECORD = (f"env_runners/{part}" for part in ("wait", "act", "environment", "record"))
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


class Explorer(Protocol):
    """The network's side of a runner."""

    whole_stacks: bool  # fragments hold every frame of a stack, not the newest alone

    def load(self, weights: Any) -> int:
        """Returns the version that acts from now on."""

    def act(self, obs: Observation) -> np.ndarray: ...

    def observe(self, reward: np.ndarray, final: np.ndarray) -> None: ...

    def postprocess(self, rows: Arrays, obs: Observation, tally: metrics.Tally) -> dict[str, Any]:
        """The fragment's rewards to learn from, priorities, states and notes, and its `epsilons` [B] or None.

        `obs` follows `rows` [T, B].
        """


MakeExplorer = Callable[[Job, int, int, np.ndarray], Explorer]


def _own_explorer(job: Job, index: int, restart_count: int, rank: np.ndarray) -> Explorer:
    from rlpipe.acting.explorer import LocalExplorer
    from rlpipe.algorithms.modules import device_for  # late, so that a runner with no network loads no torch

    return LocalExplorer(job, index, restart_count, rank, device_for(job.config.cluster.num_gpus_per_env_runner))


class EnvRunner:
    def __init__(self, job: Job, index: int, restart_count: int = 0, make_explorer: MakeExplorer | None = None) -> None:
        config, cluster = job.config, job.config.cluster
        width = cluster.num_envs_per_env_runner
        self.index = index
        self._length = cluster.rollout_fragment_length
        self._info_keys, self._parts = config.env.info_keys, job.spec.parts
        self._rank = ladder_ranks(index, cluster.num_env_runners, width)
        self._explorer = (make_explorer or _own_explorer)(job, index, restart_count, self._rank)
        self._seed = derive_seed(config.seed, Stream.ENV, index, restart_count)
        seed_global_generators(self._seed)
        self._envs = Envs(config.env, width, 1 + index)
        self._obs = self._envs.reset(self._seed)
        self._calls = ""  # those that the environments have had
        self._final = np.zeros(width, bool)
        self._episode_step = np.zeros(width, np.int64)
        self._episode_return = np.zeros(width)
        self._rungs = np.minimum(_RUNGS - 1, (self._rank * _RUNGS).astype(int))
        self._finished = np.zeros((2, width))  # each environment's episodes in this fragment, and their returns
        self._watch = Stopwatch(config.profile, _WAIT, _ACT, _ENVIRONMENT, _RECORD)
        self._offset = 0
        self._version = 0
        self._idle_since: float | None = None

    def sample(self, weights: Any = None) -> Fragment:
        """The next fragment, made with `weights` if given and with the last ones if not."""
        start = time.perf_counter()
        if weights is not None:
            self._version = self._explorer.load(weights)
            self._call_envs(weights.calls)
        tally = metrics.Tally(warnings=dropped())
        self._watch.lap(_WAIT)
        obs, rows = self._roll_out(tally)
        fields = self._explorer.postprocess(rows, self._obs, tally)
        self._count_ladder(fields.pop("epsilons"), tally)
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
            for message in far_outside(self._envs.observation_space, self._envs.spec, self._obs):
                tally.warn(f"in {self._envs.name}, {message}")
        self._offset += self._length
        self._watch.lap(_RECORD)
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
            self._obs = self._envs.reset(self._seed)

    def _roll_out(self, tally: metrics.Tally) -> tuple[Arrays, Arrays]:
        parts, explorer = self._parts, self._explorer
        whole, size = explorer.whole_stacks, (self._length, len(self._rank))
        obs = {p.name: np.empty(size + (p.shape if whole else p.stored_shape), p.dtype) for p in parts}
        columns: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        for t in range(self._length):
            for part in parts:
                obs[part.name][t] = self._obs[part.name] if whole else part.newest(self._obs[part.name])
            self._watch.lap(_RECORD)
            action = explorer.act(self._obs)
            self._watch.lap(_ACT)
            step = self._envs.step(action)
            self._watch.lap(_ENVIRONMENT)
            final = self._final if step.crashed is None else self._final | step.crashed
            row = {
                "action": action,
                "reward": step.reward.astype(np.float32),
                "terminated": step.terminated.copy(),
                "final": final,
                "episode_step": self._episode_step,
            }
            for name, value in row.items():
                columns[name].append(value)
            explorer.observe(step.reward, final)
            self._count(step, ~final, tally)
            self._obs, self._final = step.obs, step.done
        return obs, {name: np.stack(column) for name, column in columns.items()}

    def _count(self, step: Step, real: np.ndarray, tally: metrics.Tally) -> None:
        self._episode_step = (self._episode_step + 1) * real
        self._episode_return = (self._episode_return + step.reward) * real
        succeeded = successes(step.info)
        if succeeded is not None:
            tally.add(metrics.TELLS_SUCCESS, 1)
        if ended := int(np.count_nonzero(step.done)):
            tally.add(metrics.SUCCESS, 0 if succeeded is None else int((succeeded & step.done).sum()), ended)
            tally.add_episodes(self._episode_return[step.done].tolist(), self._episode_step[step.done].tolist())
            self._finished[0] += step.done
            self._finished[1] += self._episode_return * step.done
        for cause in filter(None, step.info.get(CAUSE, ())):
            tally.count(metrics.ENV_RESTARTS)
            tally.warn(f"a copy of {self._envs.name} raised {cause}, and was restarted")
        tally_info(tally, step.info, self._info_keys, real, metrics.INFO_PREFIX)

    def _count_ladder(self, epsilons: np.ndarray | None, tally: metrics.Tally) -> None:
        """Returns by how much their environments explore."""
        if epsilons is not None:
            for rung in np.unique(self._rungs).tolist():
                on_it, name = self._rungs == rung, f"{metrics.LADDER_PREFIX}{rung}/"
                tally.add(name + "epsilon", float(epsilons[on_it].sum()), int(on_it.sum()))
                if episodes := int(self._finished[0, on_it].sum()):
                    tally.add(name + "episode_return_mean", float(self._finished[1, on_it].sum()), episodes)
        self._finished[:] = 0
