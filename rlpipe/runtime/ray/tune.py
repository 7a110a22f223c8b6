"""Runs jobs as the trials of one Ray Tune experiment.

Tune asks for the next job whenever it can start another trial. A single run is an experiment with one trial.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.search import Searcher

from rlpipe.compat.parent import die_with_parent
from rlpipe.compat.ray_names import actor_of
from rlpipe.runtime.ray.process import enter, is_ray_worker
from rlpipe.runtime.ray.supervision import start_up_s
from rlpipe.runtime.runtimes import make_workers
from rlpipe.runtime.trial import Report, Trial
from rlpipe.spec import resources
from rlpipe.spec.config import ClusterConfig
from rlpipe.spec.errors import RunError
from rlpipe.spec.job import Job
from rlpipe.store.folder import RunFolder

_STOP_EARLY = ".stop-early"
# A trial counts as frozen after this many times `start_up_s` without a report. The limit is generous, because a trial
# reports nothing while it rebuilds its workers, or saves or loads a whole replay.
_SILENT_START_UPS = 12


def bundles(job: Job, share: int = 1) -> tune.PlacementGroupFactory:
    """Return the resources that a trial reserves, when `share` trials run at the same time."""
    reserved = resources.reservations(job.config.cluster, ray.cluster_resources(), share)
    if not job.config.cluster.address:
        return tune.PlacementGroupFactory(reserved)
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # the trial writes the caller's run folder
    return tune.PlacementGroupFactory(reserved, bundle_label_selector=[here, *({} for _ in reserved[1:])])


class JobTrainable(tune.Trainable):
    """Runs a job as a Tune trial. Tune keeps no checkpoint, so a restarted trial continues from its run folder."""

    def make_job(self, config: dict[str, Any]) -> Job:
        return ray.get(config["job"])

    def setup(self, config: dict[str, Any]) -> None:
        if is_ray_worker():
            die_with_parent()
        job = self.make_job(config)
        os.environ.update(job.secrets)
        if job.config.cluster.runtime == "inline":
            enter(job, job.config.cluster.num_threads_per_learner)
        self._trial = Trial(job, make_workers)

    def step(self) -> dict[str, Any]:
        report = self._trial.step()
        return {**report.row, "done": report.done, "report": report}

    def cleanup(self) -> None:
        self._trial.stop_early()


class Trials(Protocol):
    def start_next(self) -> tuple[Path, Job] | None:
        """The next trial's folder and job, or None when no more will come."""

    def on_report(self, folder: Path, report: Report) -> bool:
        """Handle a trial's report, and return whether to stop the trial early."""

    def on_end(self, folder: Path, error: str | None) -> None: ...


class _AskedTrainable(JobTrainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return bundles(ray.get(config["job"]), config["share"])

    def step(self) -> dict[str, Any]:
        if self.iteration and Path(self.config["folder"], _STOP_EARLY).exists():
            super().cleanup()
            return {"done": True}
        return super().step()

    def cleanup(self) -> None:
        """Do nothing. Tune also calls this when it aborts the experiment, which must not count as an early stop."""


class _Ask(Searcher):
    def __init__(self, trials: Trials, share: int) -> None:
        super().__init__()
        self._trials, self._share = trials, share
        self._jobs: dict[str, ray.ObjectRef] = {}  # Tune's copies of a reference do not keep its object alive

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles the searcher for its own restore, but we resume from the run folders

    def suggest(self, trial_id: str) -> Any:
        started = self._trials.start_next()
        if started is None:
            return Searcher.FINISHED
        folder, job = started
        (folder / _STOP_EARLY).unlink(missing_ok=True)
        # Pass the job by reference, since Tune sends a trial's config back with each of its reports.
        self._jobs[trial_id] = ray.put(job)
        return {"folder": str(folder), "job": self._jobs[trial_id], "share": self._share}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        del self._jobs[trial_id]


class _Watch(tune.Callback):
    """Forwards the trials' reports and endings. It also times out frozen and pending trials, which Tune never does."""

    def __init__(self, trials: Trials, cluster: ClusterConfig) -> None:
        self._trials, self._cluster = trials, cluster
        self._heard_at: dict[Any, float] = {}  # when each running trial last reported
        self._busy_at = time.monotonic()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, and a console cannot be pickled

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        now, cluster = time.monotonic(), self._cluster
        patience = _SILENT_START_UPS * start_up_s(cluster)
        self._heard_at = {trial: self._heard_at.get(trial, now) for trial in trials if trial.status == "RUNNING"}
        for trial, heard_at in self._heard_at.items():
            if now > heard_at + patience:
                if (actor := actor_of(trial)) is None:
                    raise RunError(f"a trial gave no answer for {patience:g} s.\nContinue with rlpipe resume.")
                ray.kill(actor)  # Tune starts it again
                self._heard_at[trial] = now
        pending = [trial.config for trial in trials if trial.status == "PENDING"]
        if self._heard_at or not pending:
            self._busy_at = now
        elif cluster.address and RunFolder(pending[0]["folder"]).stop_requested:
            raise RunError("interrupted while waiting for the cluster")
        elif now > self._busy_at + (cluster.placement_timeout_s if cluster.address else patience):
            reason = shortfall(ray.get(pending[0]["job"])) or "the cluster has no room for the learners and evaluator."
            raise RunError(
                f"{reason}\nAdd nodes, use fewer learners, or raise cluster.placement_timeout_s, and use rlpipe resume."
            )

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        self._heard_at[trial] = time.monotonic()
        folder = Path(trial.config["folder"])
        if "report" in result and self._trials.on_report(folder, result["report"]):
            # Ask through a file, because a stop by a Tune scheduler would not wait for the trial's last evaluation.
            (folder / _STOP_EARLY).touch()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._end(trial, None)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._end(trial, _describe(trial.get_error()))

    def _end(self, trial: Any, error: str | None) -> None:
        folder = Path(trial.config["folder"])
        (folder / _STOP_EARLY).unlink(missing_ok=True)
        self._trials.on_end(folder, error)


def run_experiment(trials: Trials, concurrency: int, cluster: ClusterConfig) -> list[Exception]:
    """Run the trials, and return the errors of those that Tune gave up on.

    `cluster` provides the time limits and the number of restarts.
    """
    with tempfile.TemporaryDirectory(prefix="rlpipe-tune-", ignore_cleanup_errors=True) as storage:
        tuner = tune.Tuner(
            _AskedTrainable,
            tune_config=tune.TuneConfig(
                search_alg=_Ask(trials, concurrency),
                num_samples=-1,
                max_concurrent_trials=concurrency,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="rlpipe",
                storage_path=storage,
                verbose=0,
                callbacks=[_Watch(trials, cluster)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),  # trials write their own
                failure_config=tune.FailureConfig(max_failures=cluster.max_restarts),
            ),
        )
        try:
            return tuner.fit().errors  # `fit` returns normally when a trial fails
        except tune.TuneError as error:
            raise (error.__cause__ if isinstance(error.__cause__, RunError) else error) from None


class _OneTrial:
    def __init__(self, job: Job, show: Callable[[Report], None]) -> None:
        self._left, self._show = [(Path(job.config.run_dir), job)], show

    def start_next(self) -> tuple[Path, Job] | None:
        return self._left.pop() if self._left else None

    def on_report(self, folder: Path, report: Report) -> bool:
        self._show(report)
        return False

    def on_end(self, folder: Path, error: str | None) -> None:
        """Do nothing, since `run_trial` raises the error along with its cause."""


def run_trial(job: Job, on_report: Callable[[Report], None], warn: Callable[[str], None]) -> None:
    cluster = job.config.cluster
    if lack := shortfall(job):
        if not cluster.address:  # Tune would wait for ever
            raise RunError(f"{lack}\nStart Ray with more, or let rlpipe start it.")
        warn(f"{lack} Waiting up to {cluster.placement_timeout_s:g} s for nodes to join.")
    if errors := run_experiment(_OneTrial(job, on_report), 1, cluster):
        raise RunError(_describe(errors[0])) from errors[0]


def shortfall(job: Job) -> str | None:
    """Describe the resources that the connected cluster currently lacks to start the job, or return None."""
    return resources.shortfall(job.config.cluster, ray.cluster_resources())


def _describe(error: Exception) -> str:
    cause = getattr(error, "cause", None)
    return f"the trial's process {f'raised {cause!r}' if cause else 'died'}"
