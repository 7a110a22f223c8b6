"""Turns a sweep's points into jobs, and checks them before the first one starts."""

import contextlib
import math
from dataclasses import replace
from typing import Any

from rlpipe.config import machine
from rlpipe.config.compose import compose, is_sweep_setting
from rlpipe.config.preflight import prepare
from rlpipe.config.resume import resumed_job
from rlpipe.core import metrics, resources
from rlpipe.core.config import Experiment
from rlpipe.core.errors import ConfigError, suggest, warn
from rlpipe.core.job import Job
from rlpipe.runs.reporter import EVAL_INFO_PREFIX
from rlpipe.sweeps import space
from rlpipe.sweeps.folder import SweepFolder
from rlpipe.sweeps.grammar import naming
from rlpipe.sweeps.record import Sweep, TrialRecord
from rlpipe.sweeps.space import Point

_AUTO_GRACE = 1 / 9  # of stop.env_steps: two rungs at the default reduction factor


class Jobs:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._files: dict[str, Any] = {}  # so that editing a recipe does not change the trials that have yet to start
        self._warned: set[str] = set()

    def run_dir(self) -> str | None:
        """The sweep's folder, as the user named it."""
        run_dir = self._compose(self._sweep.points()[0])[0].get("run_dir")
        return None if run_dir in (None, "") else str(run_dir)

    def check_new(self) -> list[Job]:
        """A job for each setting, and for each further seed."""
        points = self._sweep.points()
        per_setting = max(1, len(self._sweep.seeds))
        jobs = []
        for point in points[:per_setting] + points[per_setting::per_setting]:
            with naming(point):
                values, choices = self._compose(point)
                jobs.append(self._prepare(values | {"run_dir": None}, choices))
                self._check_measured(jobs[-1].config)
                if jobs[-1].config.cluster.address != jobs[0].config.cluster.address:
                    raise ConfigError("a sweep's trials share one Ray cluster.\nStart a sweep for each.")
        return jobs

    def new(self, trial: TrialRecord, folder: SweepFolder) -> Job:
        values, choices = self._compose(trial.point)
        values["run_dir"] = f"{folder.run_dir}/{trial.name}"
        logger, transport = values["logger"], values["transport"]
        prefix = logger.get("group") or _short_name(folder.run_dir)
        logger["group"] = space.shorten(f"{prefix}:{space.name_of(trial.setting)}".removesuffix(":"))
        logger["name"] = f"{logger['name']}:{trial.name}" if logger.get("name") else trial.name
        if transport.get("kind") == "redis":  # the trials share the server
            transport["name"] = f"{transport['name']}-{self._sweep.trials.index(trial)}"
        job = self._prepare(values, choices)
        # A URL's local folder depends on the working directory, which was the sweep's first one just now.
        return replace(job, config=job.config.model_copy(update={"run_dir": str(folder.path / trial.name)}))

    def resumed(self, trial: TrialRecord, folder: SweepFolder) -> Job:
        overrides = [override for override in self._sweep.resume_overrides if not is_sweep_setting(override)]
        with naming(trial.point):
            job = resumed_job(f"{folder.run_dir}/{trial.name}", overrides)
            self._check_measured(job.config)
        return job

    def grace_env_steps(self, jobs: list[Job]) -> int:
        """ASHA's first rung."""
        limits = [job.config.stop.env_steps for job in jobs if job.config.stop.env_steps]
        grace = self._sweep.config.grace_env_steps
        if grace is None:
            if not limits:
                raise ConfigError("early stopping counts env steps.\nSet stop.env_steps, or sweep.grace_env_steps.")
            grace = math.ceil(min(limits) * _AUTO_GRACE)
        first = grace
        if self._sweep.config.metric.startswith("evaluation/"):
            first = max(grace, min(job.config.evaluation.every_env_steps or 0 for job in jobs))
        if len(limits) == len(jobs) and first >= max(limits):
            self._warn(
                f"no trial can stop early, since they are first compared at {first:,} env steps. "
                "Lower sweep.grace_env_steps and evaluation.every_env_steps."
            )
        return grace

    def _compose(self, point: Point) -> tuple[dict[str, Any], dict[str, str]]:
        sweep = self._sweep
        return compose(sweep.overrides_at(point), sweep.recipes, sweep.config_name, files=self._files)

    def _prepare(self, values: dict[str, Any], choices: dict[str, str]) -> Job:
        # A resume may come from another folder than the one that holds the user's modules.
        with contextlib.chdir(self._sweep.home):
            return prepare(values, choices, self._warn, alone=False)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _check_measured(self, config: Experiment) -> None:
        metric = self._sweep.config.metric
        known = [*metrics.IN_EVERY_ROW, metrics.SUCCESS, metrics.EVAL_SUCCESS]
        known += [metrics.INFO_PREFIX + key for key in config.env.info_keys]
        known += [EVAL_INFO_PREFIX + key for key in config.evaluation.env_like(config.env).info_keys]
        if metric not in known:
            endings = [name for name in known if name.endswith(f"/{metric}")]
            hint = f"Did you mean {' or '.join(endings)}?" if endings else None
            hint = hint or suggest(metric, known, "docs/metrics.md lists them.")
            raise ConfigError(f"unknown metric sweep.metric={metric}.\n{hint}")
        if (
            self._sweep.config.early_stopping
            and metric.startswith("evaluation/")
            and not config.evaluation.every_env_steps
        ):
            raise ConfigError(f"early stopping needs {metric} during the run.\nSet evaluation.every_env_steps.")


def side_by_side(job: Job) -> int:
    """How many such trials this machine holds."""
    return resources.trials_on_machine(
        job.config.cluster, job.memory_bytes, machine.num_cores(), machine.memory_bytes()
    )


def _short_name(sweep_dir: str) -> str:
    """The folder's name, with its date if it is a default one."""
    parent, _, name = sweep_dir.rpartition("/")
    date = parent.rpartition("/")[2]
    return f"{date}-{name}" if date.replace("-", "").isdigit() else name
