"""Drives an RLlib algorithm, and reports its progress as rlpipe's counters, metrics and snapshots."""

import contextlib
import functools
import math
import os
import pickle
import re
import socket
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import ray
import torch

from rlpipe.algorithms.base import make_algorithm
from rlpipe.algorithms.modules import get_weights, make_module, to_array
from rlpipe.compat.rllib_names import build_algorithm, local_learner
from rlpipe.interop.baselines import Baseline, quiet_rllib
from rlpipe.interop.rllib.env import BaselineEnvs
from rlpipe.runtime.ray.placement import seat
from rlpipe.spec import metrics
from rlpipe.spec.errors import DivergedError, RunError, WorkerLost
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.job import Job, Stream, derive_seed
from rlpipe.spec.reports import Counters, Progress, Snapshot

_MODULE = "default_policy"
_BUNDLES_BEFORE_RUNNERS = 3  # the trial's, the learner's and the evaluator's
_RENAMED = {"total_loss": metrics.LOSS, "gradients_default_optimizer_global_norm": metrics.GRAD_NORM}
_TUNED_BY_THE_LEARNER = ("curr_log_alpha", "curr_kl_coeffs_per_module")  # SAC's and PPO's; RLlib saves neither


class BaselineLoop:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._cleanup = contextlib.ExitStack()
        self._algorithm: Any = None
        self._counters = self._before = Counters()
        self._started: float | None = None
        self._recent: dict[str, Any] = {}

    @property
    def is_out_of_time(self) -> bool:
        return self._time_s() >= (self._job.config.stop.time_s or math.inf) + self._before.lost_s

    def build(self) -> list[dict[str, int | str]]:
        """Start RLlib's algorithm, and say where its env runners are."""
        job, cluster = self._job, self._job.config.cluster
        baseline = make_algorithm(job.config.algorithm, job.spec, job.config.network)
        assert isinstance(baseline, Baseline)
        self._row_bytes = baseline.replay_bytes_per_step(job.config.replay)
        self._policy_names = list(make_module(baseline).state_dict())
        with _faults():
            config = baseline.rllib_config(job.config)
            config.environment(BaselineEnvs, env_config={"job": pickle.dumps(replace(job, initial_weights=None))})
            config.env_runners(
                gym_env_vectorize_mode="vector_entry_point",
                num_gpus_per_env_runner=cluster.num_gpus_per_env_runner,
                sample_timeout_s=None,  # the trial enforces the timeouts
            )
            config.learners(num_gpus_per_learner=cluster.num_gpus_per_learner)
            # RLlib would restart a broken environment a thousand times. The trial replaces lost workers instead.
            config.fault_tolerance(restart_failed_env_runners=False)
            config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=1)
            config.debugging(seed=derive_seed(job.config.seed, Stream.NETWORK, restart_count=job.restart_count))
            config.log_level = None
            self._start(config)
            if job.initial_weights:
                self._load(Snapshot(Counters(), job.initial_weights))
            group = self._algorithm.env_runner_group
            places = group.foreach_env_runner(_place, local_env_runner=not config.num_env_runners)
        return [{"role": "env_runner", "index": index, **where} for index, where in enumerate(places)]

    def restore(self, snapshot: Snapshot) -> None:
        """Continue from a snapshot. RLlib's own step count restarts at 0, so it refills its replay before it learns."""
        self._counters = self._before = snapshot.counters
        with _faults():
            self._load(snapshot)
            self._before = replace(self._before, updates=self._before.updates - self._optimizer_steps())
            skip = functools.partial(_skip_exploration, snapshot.counters.kept_steps)
            self._algorithm.env_runner_group.foreach_env_runner(skip)

    def advance(self, seconds: float) -> Progress:
        """Run RLlib's iterations for about `seconds`, or until an evaluation, a snapshot or the end is due."""
        config, start, tally = self._job.config, time.perf_counter(), metrics.Tally()
        self._started = self._started or start
        evaluate = keep = False
        with _faults():
            while not (evaluate or keep or self._stop_reason()) and time.perf_counter() < start + seconds:
                steps = self._counters.env_steps
                self._record(self._algorithm.train(), tally)
                evaluate, keep = (
                    period is not None and self._counters.env_steps // period > steps // period
                    for period in (config.evaluation.every_env_steps, config.checkpoint.snapshot_every_env_steps)
                )
        stop_reason = self._stop_reason()
        if stop_reason == "time_s":  # it may have run out between two iterations
            self._counters = replace(self._counters, time_s=self._time_s())
        snapshot = Snapshot(self._counters, self._policy())
        buffer = self._algorithm.local_replay_buffer
        size = 0 if buffer is None else buffer.get_num_timesteps()
        return Progress(
            self._counters,
            tally,
            {metrics.REPLAY_SIZE: size, metrics.REPLAY_BYTES: size * self._row_bytes},
            to_evaluate=snapshot if evaluate else None,
            to_keep=snapshot if keep else None,
            stop_reason=stop_reason,
        )

    def checkpoint(self, is_last: bool = False) -> Snapshot:
        weights = get_weights(self._learner.module[_MODULE])
        state = {f"target/{name}": array for name, array in weights.items() if name not in self._policy_names}
        state |= {f"tuned/{name}": to_array(variable) for name, variable in self._tuned().items()}
        for name, optimizer in self._learner.get_optimizers_for_module(_MODULE):
            for index, moments in optimizer.state_dict()["state"].items():
                state |= {f"optimizer/{name}/{index}/{key}": to_array(value) for key, value in moments.items()}
        return Snapshot(self._counters, self._policy(), state)

    def close(self) -> None:
        self._cleanup.close()

    def _start(self, config: Any) -> None:
        logs = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rlpipe-rllib-"))
        self._cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        self._algorithm = build_algorithm(config, _runner_options, logs)
        self._cleanup.callback(self._algorithm.stop)
        self._learner = local_learner(self._algorithm)

    def _load(self, snapshot: Snapshot) -> None:
        def under(prefix: str) -> dict[str, torch.Tensor]:
            found = {name: array for name, array in snapshot.learner.items() if name.startswith(prefix)}
            return {name.removeprefix(prefix): torch.tensor(array) for name, array in found.items()}

        module = self._learner.module[_MODULE]
        module.load_state_dict({name: torch.tensor(array) for name, array in snapshot.weights.items()}, strict=False)
        for online, target in getattr(module, "get_target_network_pairs", list)():
            target.load_state_dict(online.state_dict())
        module.load_state_dict(under("target/"), strict=False)
        for name, value in under("tuned/").items():
            self._tuned()[name].data.copy_(value)
        for name, optimizer in self._learner.get_optimizers_for_module(_MODULE):
            state: dict[int, dict[str, torch.Tensor]] = {}
            for path, value in under(f"optimizer/{name}/").items():
                index, key = path.split("/")
                state.setdefault(int(index), {})[key] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self._algorithm.env_runner_group.sync_weights(
            from_worker_or_learner_group=self._algorithm.learner_group, inference_only=True
        )

    def _tuned(self) -> dict[str, torch.Tensor]:
        learner = self._learner
        return {name: getattr(learner, name)[_MODULE] for name in _TUNED_BY_THE_LEARNER if hasattr(learner, name)}

    def _policy(self) -> Arrays:
        weights = get_weights(self._learner.module[_MODULE])
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise DivergedError("RLlib's weights are no longer finite.\nLower algorithm.lr, or scale the rewards down.")
        return {name: weights[name] for name in self._policy_names}

    def _record(self, result: dict[str, Any], tally: metrics.Tally) -> None:
        runners, learners = result.get("env_runners", {}), result.get("learners", {}).get(_MODULE, {})
        trained = int(learners.get("num_module_steps_trained_lifetime", 0)) + self._before.trained_steps
        self._counters = replace(
            self._before,
            time_s=self._time_s(),
            env_steps=self._before.env_steps + int(result[metrics.SAMPLED]),
            trained_steps=max(trained, self._counters.trained_steps),
            updates=self._before.updates + self._optimizer_steps(),
        )
        tally.episodes += int(np.nan_to_num(runners.get("num_episodes", 0)))
        if math.isfinite(runners.get("episode_return_mean", math.nan)):
            self._recent = {name: runners[name.partition("/")[2]] for name in (metrics.RETURN, metrics.LENGTH)}
        values = dict(self._recent)  # RLlib gives none for an iteration in which no episode ended
        for name, value in learners.items():
            if not name.startswith(("num_", "weights_seq_no")):
                values[_RENAMED.get(name, metrics.LEARNER_PREFIX + name)] = value
        for name, value in values.items():
            if isinstance(value, int | float | np.number) and math.isfinite(value):
                tally.add(name, float(value))

    def _optimizer_steps(self) -> int:
        _, optimizer = self._learner.get_optimizers_for_module(_MODULE)[0]
        return int(max((moments.get("step", 0) for moments in list(optimizer.state.values())), default=0))

    def _time_s(self) -> float:
        return self._before.time_s + (time.perf_counter() - self._started if self._started else 0)

    def _stop_reason(self) -> str | None:
        if self._counters.kept_steps >= (self._job.config.stop.env_steps or math.inf):
            return "env_steps"
        return "time_s" if self.is_out_of_time else None


def _runner_options(index: int) -> dict[str, Any]:
    bundle, strategy = seat(_BUNDLES_BEFORE_RUNNERS + index, {"CPU": 1})
    return {"num_cpus": bundle.get("CPU", 0), "scheduling_strategy": strategy}


def _skip_exploration(env_steps: int, runner: Any) -> None:
    if schedule := getattr(runner.module, "epsilon_schedule", None):
        update = schedule.update
        schedule.update = lambda timestep: update(timestep + env_steps)


def _place(runner: Any) -> dict[str, int | str]:
    return {"pid": os.getpid(), "node": socket.gethostname()}


@contextlib.contextmanager
def _faults() -> Iterator[None]:
    """Turn RLlib's failures into rlpipe's errors.

    RLlib hides an environment's error behind an empty RuntimeError, and Ray keeps only the text of its cause. So we
    recover the message from the traceback.
    """
    try:
        with quiet_rllib():
            yield
    except Exception as error:
        if ours := re.search(r"^\S*\.RunError: (.*)", "".join(traceback.format_exception(error)), re.MULTILINE):
            raise RunError(ours[1]) from error
        if isinstance(error, ray.exceptions.RayActorError):
            raise WorkerLost("one of RLlib's env runners died: it crashed, was killed, or ran out of memory") from error
        raise
