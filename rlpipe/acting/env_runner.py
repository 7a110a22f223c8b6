"""Steps a batch of environments and cuts their streams into fragments."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rlpipe.acting.runner import ACT, ENVIRONMENT, RECORD, Runner
from rlpipe.sources.info import successes, tally_info
from rlpipe.sources.restarts import CAUSE
from rlpipe.sources.vector import Envs, Step
from rlpipe.spec import metrics
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.job import Job, seed_global_generators
from rlpipe.spec.spaces import Observation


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


class EnvRunner(Runner):
    _envs: Envs

    def __init__(self, job: Job, index: int, restart_count: int = 0, make_explorer: MakeExplorer | None = None) -> None:
        super().__init__(job, index, restart_count)
        width = len(self._rank)
        self._info_keys, self._parts = job.config.env.info_keys, job.spec.parts
        self._final_info_keys = job.config.env.final_info_keys
        self._explorer = (make_explorer or _own_explorer)(job, index, restart_count, self._rank)
        seed_global_generators(self._seed)
        self._envs = Envs(job.config.env, width, 1 + index)
        self._restart_episodes()
        self._final = np.zeros(width, bool)
        self._episode_step = np.zeros(width, np.int64)
        self._episode_return = np.zeros(width)

    def _load(self, weights: Any) -> int:
        return self._explorer.load(weights)

    def _restart_episodes(self) -> None:
        self._obs = self._envs.reset(self._seed)

    def _make_rows(self, tally: metrics.Tally) -> tuple[Arrays, Arrays, dict[str, Any]]:
        obs, rows = self._roll_out(tally)
        return obs, rows, self._explorer.postprocess(rows, self._obs, tally)

    def _newest_obs(self) -> Arrays:
        return self._obs

    def _roll_out(self, tally: metrics.Tally) -> tuple[Arrays, Arrays]:
        parts, explorer = self._parts, self._explorer
        whole, size = explorer.whole_stacks, (self._length, len(self._rank))
        obs = {p.name: np.empty(size + (p.shape if whole else p.stored_shape), p.dtype) for p in parts}
        columns: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        for t in range(self._length):
            for part in parts:
                obs[part.name][t] = self._obs[part.name] if whole else part.newest(self._obs[part.name])
            self._watch.lap(RECORD)
            action = explorer.act(self._obs)
            self._watch.lap(ACT)
            step = self._envs.step(action)
            self._watch.lap(ENVIRONMENT)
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
            self._ladder.add(step.done, self._episode_return[step.done])
            tally_info(tally, step.info, self._final_info_keys, step.done, metrics.INFO_PREFIX)
        for cause in filter(None, step.info.get(CAUSE, ())):
            self._count_restart(cause, tally)
        tally_info(tally, step.info, self._info_keys, real, metrics.INFO_PREFIX)


def make_runner(job: Job, index: int, restart_count: int = 0, make_explorer: MakeExplorer | None = None) -> Runner:
    if job.config.env.is_game:
        from rlpipe.acting.game_runner import GameRunner  # late, since it loads torch

        return GameRunner(job, index, restart_count)
    return EnvRunner(job, index, restart_count, make_explorer)
