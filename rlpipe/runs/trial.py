"""Starts a run's workers, watches them, and records what they report. No experience passes through here."""

import contextlib
import dataclasses
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from rlpipe.core.errors import ConfigError, DivergedError, RunError, describe
from rlpipe.core.job import Job
from rlpipe.core.metrics import Row
from rlpipe.core.reports import Evaluation, Progress, Snapshot, Workers
from rlpipe.core.targets import import_target
from rlpipe.runs.checkpoints import CheckpointWriter
from rlpipe.runs.folder import RunFolder, Status
from rlpipe.runs.loggers import Loggers
from rlpipe.runs.reporter import Reporter

REPORT_EVERY_S = 2.0
_EVALUATION_AFTER_INTERRUPT_S = 5.0


@dataclass(frozen=True)
class Report:
    row: Row
    training: bool  # false during the last evaluation
    done: bool
    notes: tuple[str, ...]  # lines for the user, from the loggers


def own_workers(job: Job) -> Callable[[Job], Workers] | None:
    return import_target("workers", job.workers) if job.workers else None


class Trial:
    """Call `step` until its report is done. Every ending, a failure too, is written to summary.json."""

    def __init__(self, job: Job, make_workers: Callable[[Job], Workers]) -> None:
        self._job, self._config = job, job.config
        self._make_workers = make_workers
        self._folder = RunFolder(job.config.run_dir)
        self._checkpoints = CheckpointWriter(job)
        self._reporter = Reporter(job.config.cluster.num_env_runners)
        self._workers: Workers
        self._loggers: Loggers | None = None
        self._cleanup = contextlib.ExitStack()
        self._started = False
        self._ending: tuple[Status, str] | None = None
        self._give_up_at = math.inf
        self._saved_at = 0.0
        self._evaluating: Snapshot | None = None
        self._waiting: Snapshot | None = None  # only the newest waits, so a slow evaluator never falls behind
        self._best = -math.inf

    def step(self) -> Report:
        """Work until the next report."""
        try:
            if not self._started:
                self._start()
            due = time.monotonic() + REPORT_EVERY_S
            while not self._done and time.monotonic() < due:
                self._advance()
            self._report()
        except Exception as error:
            self._fail(error)
        if self._done:
            self._finish()
        notes = tuple(self._loggers.notes) if self._loggers else ()
        return Report(self._reporter.row, self._ending is None, self._done, notes)

    @property
    def _done(self) -> bool:
        return self._ending is not None and self._evaluating is None

    def _start(self) -> None:
        self._workers = self._make_workers(self._job)
        self._cleanup.callback(self._workers.close)
        self._workers.wait_until_ready()
        self._folder.write_workers(self._workers.roster())
        self._save_state()
        self._workers.start()
        self._started = True
        self._loggers = Loggers(self._config)

    def _advance(self) -> None:
        event = self._workers.poll()
        if isinstance(event, Evaluation):
            self._on_evaluation(event)
        elif event:
            self._on_progress(event)
        if self._give_up_at == math.inf and self._folder.stop_requested:
            self._stop("interrupted", "interrupted")
            self._ending = ("interrupted", "interrupted")
            self._give_up_at = time.monotonic() + _EVALUATION_AFTER_INTERRUPT_S
        if time.monotonic() > self._give_up_at:
            self._evaluating = None
        if not self._ending and time.monotonic() > self._saved_at + (self._config.checkpoint.every_s or math.inf):
            self._save_state()

    def _on_progress(self, progress: Progress) -> None:
        self._record(progress)
        if progress.stop_reason:
            self._stop("finished", f"stop.{progress.stop_reason}")
        elif progress.to_evaluate:
            self._evaluate(progress.to_evaluate)

    def _record(self, progress: Progress) -> None:
        self._reporter.add_progress(progress)
        if progress.to_keep:
            self._checkpoints.save_snapshot(progress.to_keep)

    def _on_evaluation(self, evaluation: Evaluation) -> None:
        snapshot, self._evaluating = self._evaluating, None
        assert snapshot is not None
        if evaluation.mean >= self._best:
            self._best = evaluation.mean
            self._checkpoints.save_best(snapshot)
        self._reporter.add_evaluation(evaluation, snapshot.counters.env_steps, self._best)
        record = dataclasses.asdict(snapshot.counters) | {"mean": evaluation.mean, "returns": evaluation.returns}
        self._folder.append("evaluations", record)
        goal = self._config.stop.eval_return
        if goal is not None and evaluation.mean >= goal:
            self._stop("finished", "stop.eval_return", evaluate=False)
        elif self._waiting:
            self._evaluate(self._waiting)

    def _evaluate(self, snapshot: Snapshot) -> None:
        if self._evaluating:
            self._waiting = snapshot
        else:
            self._evaluating, self._waiting = snapshot, None
            self._workers.evaluate(snapshot)

    def _stop(self, status: Status, reason: str, evaluate: bool = True) -> None:
        if self._ending:
            return
        self._ending = (status, reason)
        for progress in self._workers.stop_training():
            self._record(progress)
        state = self._save_state()
        self._evaluating = self._waiting = None
        if evaluate:
            self._evaluate(Snapshot(state.counters, state.weights))

    def _save_state(self) -> Snapshot:
        state = self._workers.checkpoint()
        self._checkpoints.save_state(state)
        self._saved_at = time.monotonic()
        return state

    def _report(self) -> None:
        row = self._reporter.next_row()
        self._folder.append("metrics", row)
        if self._loggers:
            self._loggers.log(row)

    def _fail(self, error: Exception) -> None:
        was_training = self._started and not self._ending
        self._ending = ("failed", str(error) if isinstance(error, RunError | ConfigError) else describe(error))
        self._evaluating = None
        # The first error is the one to tell. What broke may break these steps too.
        with contextlib.suppress(OSError):
            self._folder.error_file.write_text("".join(traceback.format_exception(error)), encoding="utf-8")
        if was_training and not isinstance(error, DivergedError):
            with contextlib.suppress(Exception):
                self._reporter.counters = self._save_state().counters
        with contextlib.suppress(Exception):
            self._report()

    def _finish(self) -> None:
        assert self._ending is not None
        status, reason = self._ending
        with contextlib.suppress(Exception):  # an environment that fails to close must not cost the summary
            self._cleanup.close()
        self._folder.finish(self._job, status, reason, self._reporter.row)
        if self._loggers:
            self._loggers.close(failed=status == "failed")
