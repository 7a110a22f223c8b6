"""Turns a sweep's points into jobs, and checks them before the first one starts."""

import contextlib
import math
from dataclasses import replace
from typing import Any

from rlpipe.compat import machine
from rlpipe.config.compose import Choices, compose, is_sweep_setting
from rlpipe.config.preflight import prepare
from rlpipe.config.resume import Unresumable, resumed_job
from rlpipe.runtime.reporter import EVAL_INFO_PREFIX, without_policy
from rlpipe.spec import metrics, resources
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError, suggest, warn
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import prefix_of
from rlpipe.spec.variables import resolved
from rlpipe.store.trust import Trust
from rlpipe.sweeps import space
from rlpipe.sweeps.config import SCORE
from rlpipe.sweeps.console import checking
from rlpipe.sweeps.folder import SweepFolder
from rlpipe.sweeps.grammar import naming
from rlpipe.sweeps.record import Sweep, TrialRecord
from rlpipe.sweeps.space import Point
from rlpipe.sweeps.trust import SweepCheck

_AUTO_GRACE = 1 / 9  # a fraction of stop.env_steps, which gives ASHA two rungs at the default reduction factor
_OF_EACH_POLICY = (
    *(*metrics.SCORES, metrics.EVAL_RETURN, metrics.EVAL_BEST, metrics.RETURN, metrics.POLICY_LAG),
    *(metrics.LOSS, metrics.GRAD_NORM, metrics.UPDATES, metrics.REPLAY_SIZE, metrics.REPLAY_BYTES),
)


class Jobs:
    def __init__(self, sweep: Sweep, trust: Trust = None, check: SweepCheck | None = None) -> None:
        """Pass `check` if the sweep was loaded from a folder, since its author may not be trusted."""
        self._sweep, self.trust, self._check = sweep, trust, check
        # A cache of the config files, so that editing a recipe does not change the trials that have yet to start.
        self._files: dict[str, Any] = {}
        self._warned: set[str] = set()

    def run_dir(self) -> str | None:
        """The sweep's folder, as the user named it."""
        run_dir = resolved(self._compose(self._sweep.points()[0])[0], only=["run_dir"]).get("run_dir")
        return None if run_dir in (None, "") else str(run_dir)

    def check_new(self) -> list[Job]:
        """Check the sweep before it starts, and return the jobs that were built for the check.

        There is one job for each setting in `Sweep.points`, on the first seed. Any other seed that is not a plain
        number gets a job too, because it may be invalid.
        """
        points, seeds = self._sweep.points(), self._sweep.seeds
        odd_seeds = [point for point in points[1 : len(seeds)] if not point["seed"].isdecimal()]
        jobs = []
        for point in checking(points[:: max(1, len(seeds))] + odd_seeds, self._sweep):
            with naming(point):
                values, choices = self._compose(point)
                jobs.append(self._prepare(values | {"run_dir": None}, choices))
                self._check_measured(jobs[-1])
                if jobs[-1].config.cluster.address != jobs[0].config.cluster.address:
                    raise ConfigError("a sweep's trials share one Ray cluster.\nStart a sweep for each.")
        return jobs

    def new(self, trial: TrialRecord, folder: SweepFolder) -> Job:
        values, choices = self._compose(trial.point)
        values["run_dir"] = f"{folder.run_dir}/{trial.name}"
        logger, transport = values["logger"], values["transport"]
        prefix = logger.get("group") or _short_name(folder.run_dir)
        logger["group"] = space.shorten(f"{prefix}:{space.name_of(self._sweep.shown(trial.setting))}".removesuffix(":"))
        logger["name"] = f"{logger['name']}:{trial.name}" if logger.get("name") else trial.name
        if resolved(transport.get("kind")) == "redis":  # the trials share the server
            transport["name"] = f"{transport['name']}-{self._sweep.trials.index(trial)}"
        budget = resolved(values, only=["stop"])["stop"][clock := self._sweep.clock]
        # Some defaults depend on the budget, so derive them from the one that the earlier trials began with.
        if self._sweep.resume_overrides:
            values["stop"][clock] = self._at_the_start()._compose(trial.point)[0]["stop"][clock]
        job = self._prepare(values, choices)
        # The local copy of a run at a URL depends on the working directory. `_prepare` ran in the sweep's original
        # working directory, so we point the job at the sweep's current folder.
        changes: dict[str, Any] = {"run_dir": str(folder.path / trial.name)}
        # Shorten the budget to this round only now, after the defaults have been derived from the whole budget.
        if self._sweep.rounds:
            budget = self._sweep.rounds.until
        changes["stop"] = job.config.stop.model_copy(update={clock: budget and int(float(budget))})
        return replace(job, config=job.config.model_copy(update=changes), is_one_round=bool(self._sweep.rounds))

    def resumed(self, trial: TrialRecord, folder: SweepFolder) -> Job:
        """The job that continues a trial. Raises Unresumable if no override could make the trial continue."""
        overrides = [override for override in self._sweep.resume_overrides if not is_sweep_setting(override)]
        if self._sweep.rounds:
            overrides += [*space.overrides_of(trial.current), f"stop.{self._sweep.clock}={self._sweep.rounds.until}"]
        run_dir = f"{folder.run_dir}/{trial.name}"
        try:
            with naming(trial.point):
                job = resumed_job(run_dir, overrides, trust=self.trust)
        except ConfigError as error:
            if not isinstance(cause := error.__cause__ if trial.point else error, Unresumable):
                raise
            raise Unresumable(f"{cause}\nTo start this trial anew, delete its folder and resume the sweep.") from error
        with naming(trial.point):
            self._check_measured(job)
        return replace(job, is_one_round=bool(self._sweep.rounds))

    def grace_env_steps(self, jobs: list[Job]) -> int:
        """The step of ASHA's first rung. Warns if the trials end before they are first compared."""
        limits = [job.config.budget for job in jobs if job.config.budget]
        grace = self._sweep.config.grace_env_steps or self._sweep.auto_grace_env_steps
        if grace is None:
            if not (first_limits := self._limits_at_the_start() or limits):
                raise ConfigError(
                    f"early stopping needs a budget.\nSet stop.{self._sweep.clock}, or sweep.grace_env_steps."
                )
            grace = self._sweep.auto_grace_env_steps = math.ceil(min(first_limits) * _AUTO_GRACE)
        first = grace
        if without_policy(self._sweep.logged_metric).startswith("evaluation/"):
            first = max(grace, min(job.config.evaluation.every_env_steps or 0 for job in jobs))
        if len(limits) == len(jobs) and first >= max(limits):
            self._warn(
                f"no trial can stop early, since they are first compared at {first:,} {self._sweep.unit}. "
                "Lower sweep.grace_env_steps and evaluation.every_env_steps."
            )
        return grace

    def _limits_at_the_start(self) -> list[int]:
        """The trials' `stop.env_steps` before any resume changed it, for a sweep that has not saved its first rung."""
        if not self._sweep.resume_overrides:
            return []
        original = self._at_the_start()
        points = self._sweep.points()[:: max(1, len(self._sweep.seeds))]
        limits = (resolved(original._compose(point)[0], only=["stop"])["stop"][self._sweep.clock] for point in points)
        return [int(float(limit)) for limit in limits if limit]

    def _at_the_start(self) -> "Jobs":
        return Jobs(self._sweep.model_copy(update={"resume_overrides": []}))

    def _compose(self, point: Point) -> tuple[dict[str, Any], Choices]:
        sweep = self._sweep
        return compose(sweep.overrides_at(point), sweep.recipes, sweep.config_name, files=self._files)

    def _prepare(self, values: dict[str, Any], choices: Choices) -> Job:
        if self._check:
            self._check(values)
        # The sweep may be resumed from any folder, but the user's modules are in its original working directory.
        with contextlib.chdir(self._sweep.home):
            return prepare(values, choices, self._warn, alone=False, trust=self.trust)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _check_measured(self, job: Job) -> None:
        metric, config = self._sweep.config.metric, job.config
        if metric == SCORE and config.evaluation.metric != self._sweep.evaluation_metric:
            raise ConfigError(
                f"scores of evaluation.metric={config.evaluation.metric} cannot be ranked among this sweep's, which "
                f"are of {self._sweep.evaluation_metric}.\nGive it one value, or rank by a logged metric: sweep.metric."
            )
        known = _metrics_of(job)
        if metric not in known:
            endings = [name for name in known if name.endswith(f"/{metric}")]
            hint = f"Did you mean {' or '.join(endings)}?" if endings else None
            hint = hint or suggest(metric, known, "docs/metrics.md lists them.")
            raise ConfigError(f"unknown metric sweep.metric={metric}.\n{hint}")
        if _is_against_itself(without_policy(metric), config):
            raise ConfigError(
                f"sweep.metric={metric} comes from games among one run's own policies, so it cannot rank runs.\n"
                f"Use sweep.metric={SCORE}, which comes from opponents that are the same for all runs."
            )
        logged = self._sweep.logged_metric
        if self._sweep.config.early_stopping and without_policy(logged) in metrics.SCORES:
            raise ConfigError(f"early stopping needs {logged} during the run.\nUse sweep.metric={SCORE}.")
        if (
            self._sweep.config.early_stopping
            and without_policy(logged).startswith("evaluation/")
            and not config.evaluation.every_env_steps
        ):
            raise ConfigError(f"early stopping needs {logged} during the run.\nSet evaluation.every_env_steps.")


def _metrics_of(job: Job) -> list[str]:
    """The metrics that the job logs whichever algorithm it uses."""
    env, scored = job.config.env, job.config.evaluation.env_like(job.config.env)
    known = [SCORE, *metrics.SCORES, *metrics.IN_EVERY_ROW, metrics.SUCCESS, metrics.EVAL_SUCCESS, metrics.EVAL_FAILED]
    known += [metrics.INFO_PREFIX + key for key in (*env.info_keys, *env.final_info_keys)]
    known += [EVAL_INFO_PREFIX + key for key in (*scored.info_keys, *scored.final_info_keys)]
    known += [metrics.EVAL_HELD_OUT] * env.is_none
    known += metrics.EVAL_DUELS if env.self_play else ()
    return known + [prefix_of(policy) + name for policy in job.specs if policy for name in _OF_EACH_POLICY]


def _is_against_itself(metric: str, config: Experiment) -> bool:
    """Whether the metric is measured against opponents that the run trained itself. Weak opponents inflate it."""
    if metric == metrics.EVAL_ELO:
        return config.evaluation.opponent is None
    return config.env.has_rivals and metric in (metrics.RETURN, metrics.SUCCESS, metrics.EVAL_POOL_WINS)


def at_a_time(sweep: Sweep, samples: list[Job], num_left: int) -> int:
    """The number of trials to run at once on this machine. On an existing cluster, the caller may replace it."""
    count = min(num_left, sweep.config.max_concurrent or min(map(_side_by_side, samples), default=1))
    most, clusters = resources.MOST_WORKERS_PER_CORE * machine.num_cores(), [job.config.cluster for job in samples]
    sizes = [1 if one.runtime == "inline" else one.num_env_runners + one.num_learners for one in clusters]
    if sweep.config.max_concurrent and count and not clusters[0].address and count * min(sizes) > most:
        raise ConfigError(
            f"{count} trials at a time need {count * min(sizes)} workers, and this machine's cores allow at most "
            f"{most}."
            f"\nLower sweep.max_concurrent to {most // min(sizes)}, or leave it at auto."
        )
    return count


def _side_by_side(job: Job) -> int:
    """The number of trials like this job that this machine's cores and memory allow at once."""
    return resources.trials_on_machine(
        job.config.cluster, job.memory_bytes, machine.num_cores(), machine.memory_bytes()
    )


def _short_name(sweep_dir: str) -> str:
    """The sweep folder's name. A default folder's name is prefixed with the date of its parent folder."""
    parent, _, name = sweep_dir.rpartition("/")
    date = parent.rpartition("/")[2]
    return f"{date}-{name}" if date.replace("-", "").isdigit() else name
