"""One training run, from overrides to a result."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlpipe.api.console import Console
from rlpipe.api.interrupts import Interrupted, Interrupts
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.core.errors import ConfigError, RunError, warn
from rlpipe.core.job import Job
from rlpipe.core.metrics import Row
from rlpipe.distributed.connect import connect, head_start
from rlpipe.distributed.runtimes import make_workers
from rlpipe.runs.claims import claimed
from rlpipe.runs.folder import new_run_dir
from rlpipe.runs.trial import Trial


@dataclass(frozen=True)
class Result:
    run_dir: Path
    metrics: Row  # the last row of metrics.jsonl


def train(overrides: Sequence[str] = (), *, quiet: bool = False) -> Result:
    """Train as `rlpipe OVERRIDES` does.

    Raises ConfigError before training, RunError if the run fails, and KeyboardInterrupt once an interrupted
    run has saved.
    """
    if isinstance(overrides, str):
        raise ConfigError(f"overrides is a list of strings.\nWrite rlpipe.train({overrides.split()}).")
    return prepare_and_run(*compose(overrides), quiet)


def prepare_and_run(values: dict[str, Any], choices: dict[str, str], quiet: bool = False) -> Result:
    with head_start(values):
        return run(prepare(values, choices, warn), quiet)


def run(job: Job, quiet: bool = False) -> Result:
    if not job.config.run_dir:
        job = replace(job, config=job.config.model_copy(update={"run_dir": new_run_dir(job)}))
    console = Console(job, quiet)
    with claimed(job) as folder, Interrupts(folder.request_stop) as interrupts:
        try:
            with console:
                if job.config.cluster.runtime == "inline":
                    _run_inline(job, console)
                else:
                    _run_on_ray(job, console)
        except BaseException as error:
            if folder.summary() is None:  # the trial could not write it
                aborted = interrupts.signum is not None or isinstance(error, KeyboardInterrupt)
                row = console.last.row if console.last else {}
                with contextlib.suppress(OSError):
                    folder.finish(job, "interrupted" if aborted else "failed", str(error), row)
            if interrupts.signum is not None:
                raise Interrupted(interrupts.signum) from error
            if isinstance(error, OSError):
                raise RunError(f"cannot write to {folder.path}: {error}.\nThe last checkpoint is whole.") from error
            raise
    summary = folder.summary()
    assert summary is not None
    console.conclude(summary)
    if summary["status"] == "failed":
        raise RunError(f"{summary['reason']}\nThe traceback is in {folder.error_file}")
    if summary["status"] == "interrupted" and interrupts.signum is not None:
        raise Interrupted(interrupts.signum)
    return Result(folder.path, summary["metrics"])


def _run_inline(job: Job, console: Console) -> None:
    with contextlib.closing(Trial(job, make_workers)) as trial:
        while not (console.last and console.last.done):
            console.show(trial.step())


def _run_on_ray(job: Job, console: Console) -> None:
    cluster = job.config.cluster
    with connect(job, cluster.num_processes, cluster.num_gpus):
        from rlpipe.distributed.tune import run_trial

        run_trial(job, console.show, warn)
