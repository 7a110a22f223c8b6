"""One Tune experiment, whose trials are asked for one at a time as places come free."""

import tempfile
import time
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.search import Searcher

from rlpipe.core.config import ClusterConfig
from rlpipe.core.errors import RunError
from rlpipe.core.job import Job
from rlpipe.distributed.calls import start_up_s
from rlpipe.distributed.tune import JobTrainable, bundles, shortfall
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.trial import Report

_STOP_EARLY = ".stop-early"
_SILENT_START_UPS = 12  # a trial reports nothing while it rebuilds its workers, or moves a whole replay


class Trials(Protocol):
    def start_next(self) -> tuple[Path, Job] | None:
        """The next trial's folder and job, or None when no more will come."""

    def on_report(self, folder: Path, report: Report) -> bool:
        """Whether to stop the trial early."""

    def on_end(self, folder: Path, error: str | None) -> None: ...


class _SweepTrainable(JobTrainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return bundles(ray.get(config["job"]), config["share"])

    def make_job(self, config: dict[str, Any]) -> Job:
        return ray.get(self.config["job"])

    def step(self) -> dict[str, Any]:
        if self.iteration and Path(self.config["folder"], _STOP_EARLY).exists():
            super().cleanup()
            return {"done": True}
        return super().step()

    def cleanup(self) -> None:
        """Tune also calls this when it gives up on the sweep, which must not pass for an early stop."""


class _Ask(Searcher):
    def __init__(self, trials: Trials, share: int) -> None:
        super().__init__()
        self._trials, self._share = trials, share
        self._jobs: dict[str, ray.ObjectRef] = {}  # Tune's copies of a reference do not keep its object alive

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles it for a restore of its own, which sweep.json replaces

    def suggest(self, trial_id: str) -> Any:
        started = self._trials.start_next()
        if started is None:
            return Searcher.FINISHED
        folder, job = started
        (folder / _STOP_EARLY).unlink(missing_ok=True)
        # By reference, since a trial's config comes back with each of its reports.
        self._jobs[trial_id] = ray.put(job)
        return {"folder": str(folder), "job": self._jobs[trial_id], "share": self._share}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        del self._jobs[trial_id]


class _Tell(tune.Callback):
    """Forwards reports and endings, and ends the waits that Tune would sit out for ever."""

    def __init__(self, trials: Trials, cluster: ClusterConfig) -> None:
        self._trials, self._cluster = trials, cluster
        self._heard_at: dict[Any, float] = {}  # of each running trial
        self._busy_at = time.monotonic()

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        now, cluster = time.monotonic(), self._cluster
        for trial, heard_at in list(self._heard_at.items()):
            if trial.status != "RUNNING":
                del self._heard_at[trial]
            elif now > heard_at + _SILENT_START_UPS * start_up_s(cluster):
                ray.kill(trial.temporary_state.ray_actor)
        pending = [trial for trial in trials if trial.status == "PENDING"]
        if self._heard_at or not pending or not cluster.address:
            self._busy_at = now
        elif RunFolder(pending[0].config["folder"]).stop_requested:
            raise RunError("interrupted while waiting for the cluster")
        elif now > self._busy_at + cluster.placement_timeout_s:
            reason = shortfall(ray.get(pending[0].config["job"])) or "the cluster has no room for a trial."
            raise RunError(f"{reason}\nAdd nodes or raise cluster.placement_timeout_s, and use rlpipe resume.")

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._heard_at[trial] = time.monotonic()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        self._heard_at[trial] = time.monotonic()
        folder = Path(trial.config["folder"])
        if "report" in result and self._trials.on_report(folder, result["report"]):
            # A scheduler's own stop would not wait for the trial's last evaluation.
            (folder / _STOP_EARLY).touch()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._end(trial, None)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        cause = getattr(trial.get_error(), "cause", None)
        self._end(trial, f"the trial's process {f'raised {cause!r}' if cause else 'died'}")

    def _end(self, trial: Any, error: str | None) -> None:
        folder = Path(trial.config["folder"])
        (folder / _STOP_EARLY).unlink(missing_ok=True)
        self._trials.on_end(folder, error)


def fitting(cluster: ClusterConfig) -> int:
    """How many trials the connected cluster holds with all their env runners."""
    cpus = cluster.num_learners * cluster.cpus_per_learner + cluster.num_env_runners + 1  # the evaluator's
    return max(1, int(ray.cluster_resources().get("CPU", 0) // cpus))


def run_experiment(trials: Trials, concurrency: int, cluster: ClusterConfig) -> None:
    """`cluster` gives the time limits and the number of restarts."""
    with tempfile.TemporaryDirectory(prefix="rlpipe-tune-", ignore_cleanup_errors=True) as storage:
        tuner = tune.Tuner(
            _SweepTrainable,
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
                callbacks=[_Tell(trials, cluster)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),  # trials write their own
                failure_config=tune.FailureConfig(max_failures=cluster.max_restarts),
            ),
        )
        try:
            tuner.fit()
        except tune.TuneError as error:
            raise (error.__cause__ if isinstance(error.__cause__, RunError) else error) from None
