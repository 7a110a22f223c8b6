"""Runs a job as a Ray Tune trial."""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import ray
from ray import tune

from rlpipe.compat.ray_local import die_with_parent
from rlpipe.core.errors import RunError
from rlpipe.core.job import Job
from rlpipe.distributed.calls import start_up_s
from rlpipe.distributed.placement import reservations
from rlpipe.distributed.process import enter, is_ray_worker
from rlpipe.distributed.runtimes import make_workers
from rlpipe.runs.folder import RunFolder
from rlpipe.runs.trial import Report, Trial

_SILENT_START_UPS = 12  # a trial reports nothing while it rebuilds its workers, or moves a whole replay


def bundles(job: Job, share: int = 1) -> tune.PlacementGroupFactory:
    """A trial's reservations, with `share` trials side by side."""
    reserved = reservations(job.config.cluster, share)
    if not job.config.cluster.address:
        return tune.PlacementGroupFactory(reserved)
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # the trial writes the caller's run folder
    return tune.PlacementGroupFactory(reserved, bundle_label_selector=[here, *({} for _ in reserved[1:])])


class JobTrainable(tune.Trainable):
    """Tune holds no checkpoint: a trial that it starts again continues from the run folder's."""

    def make_job(self, config: dict[str, Any]) -> Job:
        assert self._given is not None
        return self._given

    def setup(self, config: dict[str, Any], job: Job | None = None) -> None:
        if is_ray_worker():
            die_with_parent()
        self._given = job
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


class _Watch(tune.Callback):
    """Forwards reports, and ends the waits that Tune would sit out for ever."""

    def __init__(self, job: Job, on_report: Callable[[Report], None]) -> None:
        self._job, self._on_report = job, on_report
        self._heard_at = time.monotonic()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, and a console cannot be

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        self._heard_at = time.monotonic()
        self._on_report(result["report"])

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        cluster, silence = self._job.config.cluster, time.monotonic() - self._heard_at
        if cluster.address and all(trial.status == "PENDING" for trial in trials):
            if RunFolder(self._job.config.run_dir).stop_requested:
                raise RunError("interrupted while waiting for the cluster")
            if silence > cluster.placement_timeout_s:
                reason = shortfall(self._job) or "the cluster has no room for this run's learners and evaluator."
                raise RunError(f"{reason}\nAdd nodes, use fewer learners, or raise cluster.placement_timeout_s.")
        elif silence > _SILENT_START_UPS * start_up_s(cluster):
            raise RunError(f"the trial's process gave no answer for {silence:.0f} s.\nContinue with rlpipe resume.")


def shortfall(job: Job) -> str | None:
    """What the cluster lacks for the job to start, as it is now."""
    needed, have = (
        reservations(job.config.cluster, share=2 if job.config.cluster.address else 1),
        ray.cluster_resources(),
    )
    for kind in ("GPU", "CPU"):
        if (total := sum(bundle.get(kind, 0) for bundle in needed)) > have.get(kind, 0) + 1e-6:
            return f"this run needs {total:g} {kind}s to start, and the cluster has {have.get(kind, 0):g}."
    return None


def run_trial(job: Job, on_report: Callable[[Report], None], warn: Callable[[str], None]) -> None:
    cluster = job.config.cluster
    if lack := shortfall(job):
        if not cluster.address:  # Tune would wait for ever
            raise RunError(f"{lack}\nStart Ray with more, or let rlpipe start it.")
        warn(f"{lack} Waiting up to {cluster.placement_timeout_s:g} s for nodes to join.")
    with tempfile.TemporaryDirectory(prefix="rlpipe-tune-") as storage:
        tuner = tune.Tuner(
            tune.with_resources(tune.with_parameters(JobTrainable, job=job), bundles(job)),
            run_config=tune.RunConfig(
                name="rlpipe",
                storage_path=storage,
                verbose=0,
                callbacks=[_Watch(job, on_report)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                failure_config=tune.FailureConfig(max_failures=cluster.max_restarts),
            ),
        )
        try:
            errors = tuner.fit().errors  # `fit` returns normally when a trial fails
        except tune.TuneError as error:
            raise (error.__cause__ if isinstance(error.__cause__, RunError) else error) from None
    if errors:
        cause = getattr(errors[0], "cause", None)
        raise RunError(f"the trial's process {f'raised {cause!r}' if cause else 'died'}") from errors[0]
