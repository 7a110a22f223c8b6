"""One training run, from overrides to a result."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from rlpipe.api.console import Console
from rlpipe.api.interrupts import Interrupted, Interrupts
from rlpipe.config.callbacks import add_objects
from rlpipe.config.compose import Choices
from rlpipe.config.from_python import Overrides, compose_from_python, read_overrides
from rlpipe.config.preflight import prepare
from rlpipe.config.resume import resumed_job
from rlpipe.runtime.callbacks import hand_back_states
from rlpipe.runtime.ray.connect import connect, head_start
from rlpipe.runtime.runtimes import make_workers
from rlpipe.runtime.trial import Trial
from rlpipe.spec.callback import Callback
from rlpipe.spec.console import forgiving_console
from rlpipe.spec.errors import ConfigError, RunError, warn
from rlpipe.spec.job import Job, in_work_dir
from rlpipe.spec.metrics import Row
from rlpipe.spec.objects import as_targets
from rlpipe.spec.reports import Score
from rlpipe.spec.resources import num_gpus, num_processes
from rlpipe.store.claims import claimed
from rlpipe.store.folder import RunFolder, Status, new_run_dir
from rlpipe.store.orphans import no_orphans
from rlpipe.store.trust import Trust


@dataclass(frozen=True)
class Result:
    """A run that has ended.

    Attributes:
        run_dir: Its folder, which `load_policy` and `resume` take.
        metrics: The last row of its metrics.jsonl.
        score: The result of its `best` policy on fresh episodes, with a 95% interval, as in its summary.json. It is
            None if the run ended before any policy was scored.
    """

    run_dir: Path
    metrics: Row
    score: Score | None = None


def train(
    overrides: Overrides = (),
    *,
    env: Callable[..., Any] | None = None,
    network: type | None = None,
    algorithm: type | None = None,
    core: type | None = None,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    trust: bool | None = None,
) -> Result:
    """Train as `rlpipe OVERRIDES` does. The classes and functions may come from a script or a notebook.

    Args:
        overrides: A dict with dotted keys or nested dicts, or a list of "KEY=VALUE" as on the command line.
        env: A class or function that makes one `gymnasium.Env`. It is called with `env.kwargs`.
        network: A subclass of `Network`, in place of the built-in encoder.
        algorithm: An algorithm's class. It gets the defaults of the built-in one that it extends.
        core: The class of a recurrent core, for an algorithm that has `algorithm.core`.
        callbacks: Instances of `Callback`. They are called after those of the config, in order.
        quiet: Print only warnings, and what the callbacks print.
        trust: As for `load_policy`, for the run that `evaluation.opponent` names.

    Returns:
        The run's folder, last metrics and score.

    Raises:
        ConfigError: A setting or an argument is wrong. Nothing has been trained.
        RunError: The run started and failed.
        KeyboardInterrupt: The run was interrupted, and has saved.
    """
    targets = as_targets(env=env, network=network, algorithm=algorithm, core=core)
    values, choices = compose_from_python(overrides, targets)
    add_objects(values, callbacks)
    return prepare_and_run(values, choices, quiet, trust)


def resume(
    run_dir: str | Path,
    overrides: Overrides = (),
    *,
    env: Callable[..., Any] | None = None,
    network: type | None = None,
    algorithm: type | None = None,
    core: type | None = None,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    trust: bool | None = None,
) -> Result:
    """Continue a killed, interrupted or finished run from its last checkpoint, as `rlpipe resume` does.

    Args:
        run_dir: The run's folder or URL.
        overrides: The settings to change, such as {"stop.env_steps": 2e6}, in either form that `train` takes.
        env: The run's environment factory, if it cannot be imported.
        network: The run's `Network` class, if it cannot be imported.
        algorithm: The run's algorithm class, if it cannot be imported.
        core: The class of the run's recurrent core, if it cannot be imported.
        callbacks: Instances of `Callback`. Each gets the state that the run's callback of the same class has saved. If
            one that was passed to `train` is missing here, the run warns and continues without it.
        quiet: Print only warnings, and what the callbacks print.
        trust: As for `load_policy`.

    Returns:
        The run's folder, last metrics and score.

    Raises:
        ConfigError: There is no such run, a class or an environment variable is missing, the run names code that is
            not trusted, or an override does not fit the checkpoint.
        RunError: The run started and failed.
        KeyboardInterrupt: The run was interrupted, and has saved.
    """
    targets = as_targets(env=env, network=network, algorithm=algorithm, core=core)
    words, entries = read_overrides(overrides, targets)
    with forgiving_console(), no_orphans():
        return run(resumed_job(str(run_dir), words, entries, callbacks, trust), quiet)


def prepare_and_run(values: dict[str, Any], choices: Choices, quiet: bool = False, trust: Trust = None) -> Result:
    with forgiving_console(), no_orphans(), head_start(values):
        return run(prepare(values, choices, warn, trust=trust), quiet)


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
            _give_up(job, folder, error, interrupts.signum)
    if (summary := folder.summary()) is None:
        raise RunError(f"{folder.path} has lost its summary.json.\nWrite it again with rlpipe resume.")
    console.conclude(summary)
    if summary["status"] == "failed":
        raise RunError(f"{summary['reason']}\nThe traceback is in {folder.error_file}")
    if summary["status"] == "interrupted" and interrupts.signum is not None:
        raise Interrupted(interrupts.signum)
    return Result(folder.path, summary["metrics"], Score.from_summary(summary))


def _give_up(job: Job, folder: RunFolder, error: BaseException, signum: int | None) -> NoReturn:
    """Record the error in summary.json, and raise it. If the trial has already recorded a failure, raise that one."""
    summary = folder.summary() or {}
    if summary.get("status") == "failed":
        raise RunError(summary["reason"]) from error
    status: Status = "interrupted" if signum is not None or isinstance(error, KeyboardInterrupt) else "failed"
    with contextlib.suppress(OSError):
        folder.finish(job, status, str(error), folder.last_row("metrics") or {})
    if signum is not None:
        raise Interrupted(signum) from error
    if isinstance(error, OSError):
        raise RunError(f"cannot write to {folder.path}: {error}.\nThe last checkpoint is whole.") from error
    raise RunError(str(error)) if isinstance(error, ConfigError) else error


def _run_inline(job: Job, console: Console) -> None:
    with in_work_dir(job.config.work_dir), contextlib.closing(Trial(job, make_workers, in_caller=True)) as trial:
        while not (console.last and console.last.done):
            console.show(trial.step())


def _run_on_ray(job: Job, console: Console) -> None:
    cluster = job.config.cluster
    with connect(job, num_processes(cluster), num_gpus(cluster)):
        from rlpipe.runtime.ray.tune import run_trial

        try:
            run_trial(job, console.show, warn)
        finally:
            hand_back_states(job)
