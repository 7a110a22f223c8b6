"""Runs a job as a Ray Tune trial."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import ray
from ray import tune

from rlpipe.core.errors import RunError
from rlpipe.core.job import Job
from rlpipe.distributed.workers import RayWorkers, bundles
from rlpipe.runs.trial import Report, Trial, own_workers


class JobTrainable(tune.Trainable):
    def setup(self, config: dict[str, Any], job: Job, resources: list[dict[str, float]]) -> None:  # type: ignore[override]
        self._trial = Trial(job, own_workers(job) or functools.partial(RayWorkers, resources=resources))

    def step(self) -> dict[str, Any]:
        report = self._trial.step()
        return {**report.row, "done": report.done, "report": report}


class _Forward(tune.Callback):
    def __init__(self, on_report: Callable[[Report], None]) -> None:
        self._on_report = on_report

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks, and a console cannot be

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        self._on_report(result["report"])


def run_trial(job: Job, on_report: Callable[[Report], None]) -> None:
    cluster = job.config.cluster
    if cluster.num_gpus > ray.cluster_resources().get("GPU", 0):  # Tune would wait for them for ever
        raise RunError(f"this run needs {cluster.num_gpus} GPU(s), and the Ray instance that you started has fewer.")
    resources = bundles(cluster)
    trainable = tune.with_parameters(JobTrainable, job=job, resources=resources)
    with tempfile.TemporaryDirectory(prefix="rlpipe-tune-") as storage:
        tuner = tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory(resources)),
            run_config=tune.RunConfig(
                name="rlpipe",
                storage_path=storage,
                verbose=0,
                callbacks=[_Forward(on_report)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),  # the trial writes its own
            ),
        )
        errors = tuner.fit().errors  # `fit` returns normally when a trial fails
    if errors:
        cause = getattr(errors[0], "cause", None)
        raise RunError(f"the trial's process {f'raised {cause!r}' if cause else 'died'}") from errors[0]
