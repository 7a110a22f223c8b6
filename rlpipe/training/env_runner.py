"""Steps a batch of environments and cuts their streams into fragments."""

import time
from collections import defaultdict

import numpy as np
import torch

from rlpipe.core import metrics
from rlpipe.core.errors import DivergedError, RunError
from rlpipe.core.fragment import NO_ITEM, Arrays, Fragment, Weights
from rlpipe.core.job import Job, Stream, derive_seed
from rlpipe.envs.vector import Envs, Step
from rlpipe.training.agent import Agent
from rlpipe.training.modules import algorithm_of, device_for, set_weights


def ladder_ranks(index: int, num_runners: int, envs_per_runner: int) -> np.ndarray:
    """Where a runner's environments stand among all of the run's, from 0 to 1.

    Runners take turns along the ladder, so each holds its whole range whatever their speeds.
    A lone environment stands near the exploring end, since it must find everything by itself.
    """
    total = num_runners * envs_per_runner
    if total == 1:
        return np.array([0.2])
    return (index + num_runners * np.arange(envs_per_runner)) / (total - 1)


class EnvRunner:
    def __init__(self, job: Job, index: int) -> None:
        config, cluster = job.config, job.config.cluster
        width = cluster.num_envs_per_env_runner
        self.index = index
        self._length = cluster.rollout_fragment_length
        self._info_keys = config.env.info_keys
        self._algorithm = algorithm_of(job)
        self._window = self._algorithm.view().window(job.spec)
        self._state_lag = self._algorithm.state_lag()
        self._agent = Agent(self._algorithm, width, device_for(cluster.num_gpus_per_env_runner))
        self._rank = ladder_ranks(index, cluster.num_env_runners, width)
        self._rng = np.random.default_rng(derive_seed(config.seed, Stream.EXPLORATION, index))
        self._envs = Envs(config.env, width)
        self._obs = self._envs.reset(derive_seed(config.seed, Stream.ENV, index))
        self._final = np.zeros(width, bool)
        self._episode_step = np.zeros(width, np.int64)
        self._episode_return = np.zeros(width)
        self._tail: Arrays = {}  # the last rows of earlier fragments, where this one's first items start
        self._offset = 0
        self._version = 0
        self._idle_since: float | None = None

    def sample(self, weights: Weights | None = None) -> Fragment:
        """The next fragment, made with `weights` if given and with the last ones if not."""
        start = time.perf_counter()
        if weights is not None:
            set_weights(self._agent.module, weights.arrays)
            self._version = weights.version
        tally = metrics.Tally()
        obs, rows = self._roll_out(tally)
        priority, item_state = self._items(rows)
        fragment = Fragment(
            runner=self.index,
            offset=self._offset,
            version=self._version,
            obs=obs,
            action=rows["action"],
            reward=rows["reward"],
            first=rows["episode_step"] == 0,
            terminated=rows["terminated"],
            final=rows["final"],
            priority=priority,
            item_state=item_state,
            tally=tally,
        )
        self._offset += self._length
        idle_since, self._idle_since = self._idle_since or start, time.perf_counter()
        tally.add(metrics.RUNNER_WAIT, start - idle_since, self._idle_since - idle_since)
        return fragment

    def close(self) -> None:
        self._envs.close()

    def _roll_out(self, tally: metrics.Tally) -> tuple[Arrays, Arrays]:
        parts, agent = self._algorithm.spec.parts, self._agent
        obs = {p.name: np.empty((self._length, len(self._rank), *p.stored_shape), p.dtype) for p in parts}
        columns: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        for t in range(self._length):
            for part in parts:
                obs[part.name][t] = part.newest(self._obs[part.name])
            if self._state_lag is not None:
                columns["state"].append(agent.state.cpu().numpy())
            action, notes = self._algorithm.explore(agent.decide(self._obs), self._rank, self._rng)
            step = self._envs.step(action)
            final = self._final
            row = notes | {
                "action": action,
                "reward": step.reward.astype(np.float32),
                "terminated": step.terminated.copy(),
                "final": final,
                "episode_step": self._episode_step,
            }
            for name, value in row.items():
                columns[name].append(value)
            agent.observe(action, step.reward)
            if final.any():
                agent.forget(final)
            self._count(step, tally)
            self._obs, self._final = step.obs, step.done
        rows = {name: np.stack(column) for name, column in columns.items()}
        rows["reward"] = self._algorithm.learning_reward(rows["reward"])
        return obs, rows

    def _count(self, step: Step, tally: metrics.Tally) -> None:
        real = ~self._final
        self._episode_step = (self._episode_step + 1) * real
        self._episode_return = (self._episode_return + step.reward) * real
        if step.done.any():
            tally.add_episodes(self._episode_return[step.done].tolist(), self._episode_step[step.done].tolist())
        for key in self._info_keys:
            if key in step.info:
                try:
                    values = np.asarray(step.info[key][real & step.info.get(f"_{key}", True)], float)
                except (TypeError, ValueError, KeyError) as error:
                    raise RunError(f"info[{key!r}] is not a number.\nTake it out of env.info_keys.") from error
                tally.add(metrics.INFO_PREFIX + key, float(values.sum()), values.size)

    def _items(self, new: Arrays) -> tuple[np.ndarray, np.ndarray | None]:
        """The priorities [T, B] and stored states of the items that the new rows complete."""
        lag = self._state_lag or 0
        if not self._tail:
            # Before the stream there are only final rows, where no item starts.
            size = lag + self._window.after
            self._tail = {name: np.zeros((size, *rows.shape[1:]), rows.dtype) for name, rows in new.items()}
            self._tail["final"][:] = True
        rows = {name: np.concatenate([self._tail[name], new[name]]) for name in new}
        self._tail = {name: column[self._length :] for name, column in rows.items()}
        tensors = {name: torch.from_numpy(column[lag:]) for name, column in rows.items()}
        priority = self._algorithm.first_priorities(self._agent.module, tensors).numpy()
        if not np.isfinite(priority).all():
            raise DivergedError("the loss diverged: the Q-values are NaN or infinite.\nTry a lower algorithm.lr.")
        if self._state_lag is None:
            return priority, None
        t, b = np.nonzero(priority != NO_ITEM)
        return priority, rows["state"][t + lag - np.minimum(lag, rows["episode_step"][t + lag, b]), b]
