"""Starts a run's workers, watches them, and records what they report."""

import contextlib
import dataclasses
import functools
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from rlpipe.runtime.assessor import Assessor
from rlpipe.runtime.callbacks import Callbacks, Printed
from rlpipe.runtime.jury import Ruling
from rlpipe.runtime.last_words import last_words_for
from rlpipe.runtime.loggers.threads import Loggers
from rlpipe.runtime.reporter import Reporter
from rlpipe.sources.hangs import Hung
from rlpipe.sources.watchdog import watching
from rlpipe.spec import metrics
from rlpipe.spec.config import BUDGETS
from rlpipe.spec.errors import ConfigError, DivergedError, RunError, SaveError, WorkerLost, describe
from rlpipe.spec.job import Job
from rlpipe.spec.metrics import Row
from rlpipe.spec.reports import Counters, Evaluation, Progress, Snapshot, Workers
from rlpipe.spec.variables import hidden
from rlpipe.store.folder import RunFolder, Status
from rlpipe.store.locks import TRIAL_EXIT_S, TRIAL_LOCK, locked
from rlpipe.store.saver import Saver
from rlpipe.store.states import missing_states, newest_state

REPORT_EVERY_S = 2.0
# A run may restart `cluster.max_restarts` times between two checkpoints, and this many times as often in total.
_RESTARTS_IN_ALL = 10
_EVALUATION_AFTER_INTERRUPT_S = 5.0
_MOST_WARNINGS = 100
_FIRST_SAVE_S = 2.0
_OUT_OF_BUDGET = *BUDGETS, "stop.time_s"


@dataclass(frozen=True)
class Report:
    row: Row
    training: bool  # false during the last evaluation
    done: bool
    notes: tuple[str, ...]  # lines for the user; each report repeats the earlier ones
    printed: Printed = ("", "")  # the callbacks' output since the last report, if the trial has its own process


class Trial:
    """Runs one job. Call `step` until its report is done. Every ending, even a failure, is written to summary.json."""

    def __init__(self, job: Job, make_workers: Callable[[Job], Workers], in_caller: bool = False) -> None:
        self._job, self._config = job, job.config
        self._make_workers = make_workers
        self._folder = RunFolder(job.config.run_dir)
        self._saver = Saver(job, self._warn)
        self._reporter = Reporter(job.config.cluster.num_env_runners)
        self._workers: Workers
        self._assessor = Assessor(
            job,
            self._saver.best,
            self._reporter,
            lambda asked: self._workers.evaluate(asked),
            self._on_ruling,
            self._warn,
        )
        self._jury, self._decisions = self._assessor.jury, self._assessor.decisions
        self._loggers: Loggers | None = None
        self._cleanup = contextlib.ExitStack()
        self._held = contextlib.ExitStack()
        self._roster: list[dict[str, int | str]] = []
        self._warnings: list[str] = []
        self._callbacks = Callbacks(job, self._reporter, self._warn, relays=not in_caller)
        self._calls_sent = ""
        self._last_state: Snapshot | None = None  # the state that was saved when training stopped
        self._restarts = self._losses_since_save = 0
        self._has_opened = self._started = self._stops_early = False
        self._ending: tuple[Status, str] | None = None
        self._give_up_at = math.inf
        self._saved_at = self._progressed_at = 0.0

    def step(self) -> Report:
        """Work until the next report."""
        try:
            try:
                self._work()
            except WorkerLost as loss:
                self._recover(loss)
            self._report(self._callbacks.on_report)
            if self._done:
                self._saver.write("callbacks", self._callbacks.save)
                self._saver.flush()
        except (Exception, SystemExit, Hung) as error:
            self._fail(error)
        if self._done:
            self._finish()
        notes = [*self._warnings, *self._reporter.warnings]
        notes = [f"warning: {note}" for note in notes] + (self._loggers.notes if self._loggers else [])
        return Report(
            self._reporter.row,
            self._ending is None,
            self._done,
            tuple(map(self._without_secrets, notes)),
            self._callbacks.take_printed(),
        )

    def stop_early(self) -> None:
        """Save, evaluate and finish now, because a scheduler has stopped the trial early."""
        self._stops_early = True
        while self._has_opened and not self._done:
            self.step()

    def close(self) -> None:
        """Unlock the run folder after an abort, so that this process can resume the run."""
        self._held.close()

    @property
    def _done(self) -> bool:
        return self._ending is not None and not self._decisions.is_busy

    def _work(self) -> None:
        if not self._has_opened:
            self._open()
        if not (self._started or self._ending):
            self._start()
        due = time.monotonic() + REPORT_EVERY_S
        while not self._done and time.monotonic() < due:
            self._advance()

    def _open(self) -> None:
        self._held.enter_context(locked(self._folder.path / TRIAL_LOCK, patience=TRIAL_EXIT_S))
        if self._config.cluster.runtime == "inline":
            self._held.enter_context(watching(self._config.cluster.timeout_s, last_words_for(self._job)))
        self._folder.cut_half_lines()
        try:
            self._saver.best.take_over(self._warn)
        finally:  # restore the totals even after an error, since a failed run also writes a row
            if row := self._folder.last_row("metrics"):
                self._reporter.continue_from(row, self._saver.best.mean)
        self._assessor.recall(self._folder)
        self._callbacks.open()
        self._saver.open_mirror()
        if summary := self._folder.summary():  # the previous process died after the run had ended
            self._ending, self._reporter.row = (summary["status"], summary["reason"]), summary["metrics"]
        self._has_opened = True

    def _start(self) -> None:
        """Build the workers, and continue from the newest state if there is one."""
        state = newest_state(self._job, self._warn)
        if not state and self._reporter.counters.steps:
            raise RunError(missing_states(self._job.storage))
        if state:
            self._tell_of_loss(state.counters)
            state = dataclasses.replace(state, counters=state.counters.continued_to(self._reporter.counters))
            self._jury.start_at(state)
            self._reporter.counters = state.counters
            self._saver.continue_from(state.counters.steps)
        restart_count = self._reporter.counters.steps + self._restarts
        self._workers = self._make_workers(dataclasses.replace(self._job, restart_count=restart_count))
        self._cleanup.callback(lambda: self._workers.close(for_good=self._ending is not None))
        self._workers.wait_until_ready()
        self._note_roster(self._workers.roster())
        first = state or self._saver.patiently(self._save_state)
        self._calls_sent = ""
        self._send_calls()
        self._workers.set_pool(self._jury.training_pool)
        self._workers.start(state)
        self._started = True
        self._saved_at = self._progressed_at = time.monotonic()
        self._loggers = self._loggers or Loggers(self._config)
        self._assessor.begin(first)

    def _tell_of_loss(self, saved: Counters) -> None:
        """Warn if the checkpoint is much older than the save interval, as after a full disk or a deleted file."""
        reached = self._reporter.counters
        if reached.time_s - saved.time_s > 2 * (self._config.checkpoint.every_s or 0) + REPORT_EVERY_S:
            self._warn(
                f"the run goes on from its checkpoint at {saved.describe()}. "
                f"What it learnt from there to {reached.steps:,} is lost, and it takes those steps again"
            )

    def _recover(self, loss: WorkerLost) -> None:
        """Drop all workers. The next step builds new ones, from the last checkpoint."""
        self._restarts += 1
        self._losses_since_save += 1
        limit = self._config.cluster.max_restarts
        if self._losses_since_save > limit or self._restarts > _RESTARTS_IN_ALL * limit:
            raise WorkerLost(
                f"{loss}\nThe workers were restarted {self._restarts - 1} times; see cluster.max_restarts."
            )
        cause = str(loss).splitlines()[0].rstrip(".")
        self._warn(f"{cause}; going back to the last checkpoint (restart {self._restarts})")
        self._reporter.add_event(metrics.LEARNER_RESTARTS)
        self._started, self._ending, self._give_up_at = False, None, math.inf
        self._assessor.abandon()
        self._cleanup.close()
        self._note_roster([])

    def _note_roster(self, roster: list[dict[str, int | str]]) -> None:
        if roster != self._roster:
            self._roster = list(roster)
            self._saver.write("workers", functools.partial(self._folder.write_workers, self._roster))

    def _warn(self, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(message)

    def _without_secrets(self, text: str) -> str:
        """Remove credentials from the text, since an environment's error may quote one."""
        return hidden(text, self._job.secrets)

    def _send_calls(self) -> None:
        if (calls := self._callbacks.run.calls) != self._calls_sent:
            self._workers.call_envs(calls)
            self._calls_sent = calls

    def _advance(self) -> None:
        if self._callbacks.run.stop_requested:
            self._stop("finished", "run.stop()")
        if not self._ending:
            self._send_calls()
        event = self._workers.poll()
        if isinstance(event, Evaluation):
            self._decisions.go_on(event)
        elif event:
            self._on_progress(event)
        if self._assessor.has_reached_goal:
            self._stop("finished", "stop.eval_return", evaluate=False)
        if self._give_up_at == math.inf and self._folder.stop_requested:
            self._jury.hurry()
            self._stop("interrupted", "interrupted")
            self._ending = ("interrupted", "interrupted")
            self._give_up_at = time.monotonic() + _EVALUATION_AFTER_INTERRUPT_S
        if time.monotonic() > self._give_up_at:
            self._decisions.cut_short()
        if self._stops_early:
            self._stop("finished", "stopped early")
        if not self._ending:
            self._note_roster(self._workers.roster())
            self._assessor.evaluate_next()
            self._keep_up()

    def _keep_up(self) -> None:
        now, patience = time.monotonic(), self._config.cluster.placement_timeout_s
        self._save_if_due(now)
        self._saver.keep_up()
        if self._decisions.is_busy and self._config.cluster.runtime == "inline":  # inline runners pause for evaluations
            self._progressed_at = now
        if now - self._progressed_at > patience + self._config.cluster.timeout_s:
            raise RunError(
                f"no env runner has sent anything for {patience:g} s.\n"
                "Bring runners back and resume, or raise cluster.placement_timeout_s."
            )

    def _save_if_due(self, now: float) -> None:
        """Save a state if one is due.

        Early in a run, saves are more frequent than `checkpoint.every_s`, so that a kill loses at most a third of the
        work.
        """
        if (every_s := self._config.checkpoint.every_s) is None:
            return
        counters = self._reporter.counters
        interval = min(every_s, max(_FIRST_SAVE_S, (counters.time_s - counters.lost_s) / 3))
        if now > self._saved_at + interval:
            self._saved_at = now
            try:
                self._save_state()
                self._losses_since_save = 0
            except SaveError as error:
                if interval == every_s:  # do not warn if a bucket cannot keep up with the frequent early saves
                    self._warn(f"{error}; training goes on, and the last checkpoint stands")

    def _on_progress(self, progress: Progress) -> None:
        self._record(progress)
        if progress.stop_reason:
            self._stop("finished", f"stop.{progress.stop_reason}")

    def _record(self, progress: Progress) -> None:
        before, now = self._reporter.counters, progress.counters
        if now.steps > before.steps or (now.updates > before.updates and self._config.replay.samples_per_insert):
            self._progressed_at = time.monotonic()
        self._reporter.add_progress(progress)
        self._assessor.add_progress(progress)
        if progress.to_keep:
            self._saver.save_snapshot(progress.to_keep)

    def _on_ruling(self, ruling: Ruling) -> None:
        if self._reporter.has_new_evaluation:  # write the previous evaluation first, so that each gets a row
            self._report(self._callbacks.on_report)
        evaluation, counters, best = ruling.evaluation, ruling.snapshot.counters, self._saver.best
        if self._jury.enrol(ruling):
            self._workers.set_pool(self._jury.training_pool)
            if self._ending and self._last_state:  # the last state was saved before the pool gained this policy
                with contextlib.suppress(SaveError):
                    self._saver.save_state(dataclasses.replace(self._last_state, pool=self._jury.pool))
        self._saver.write("the best policy", best.save)
        self._reporter.add_evaluation(evaluation, counters.steps, best.mean)
        self._reporter.add_gauges(self._jury.best_by_policy())
        self._saver.append("evaluations", ruling.record | ({"ranked_anew": 1} if best.is_ranked_anew else {}))
        best.is_ranked_anew = False
        self._callbacks.on_evaluation(evaluation)

    def _stop(self, status: Status, reason: str, evaluate: bool = True) -> None:
        if self._ending:
            return
        self._decisions.cut_short()
        self._ending = (status, reason)
        for progress in self._workers.stop_training():
            self._record(progress)
        state = self._last_state = self._saver.patiently(functools.partial(self._save_state, is_last=True))
        self._assessor.conclude(state, evaluate, status == "finished", reason in _OUT_OF_BUDGET)

    def _save_state(self, is_last: bool = False) -> Snapshot:
        state = dataclasses.replace(self._workers.checkpoint(is_last), pool=self._jury.pool)
        self._saver.save_state(state)
        self._saver.write("callbacks", self._callbacks.save)
        self._saved_at = time.monotonic()
        return state

    def _report(self, amend: Callable[[], None] = lambda: None) -> None:
        self._reporter.next_row(is_training=not self._ending)
        amend()
        self._saver.append("metrics", self._reporter.row)
        if self._loggers:
            self._loggers.log(self._reporter.row)

    def _fail(self, error: BaseException) -> None:
        was_training = self._started and not self._ending
        reason = str(error) if isinstance(error, RunError | ConfigError | Hung) else describe(error)
        self._ending = ("failed", self._callbacks.with_cure(reason))
        self._decisions.abandon()
        # Report only the first error. Its cause may make the following steps fail too, so their errors are suppressed.
        with contextlib.suppress(OSError):
            story = self._without_secrets("".join(traceback.format_exception(error)))
            self._folder.error_file.write_text(story, encoding="utf-8")
        if was_training and not isinstance(error, DivergedError | WorkerLost):
            with contextlib.suppress(Exception):
                self._reporter.counters = self._save_state(is_last=True).counters
        elif self._started and not was_training:  # the callbacks may have changed since the last checkpoint
            with contextlib.suppress(Exception):
                self._callbacks.save()
        with contextlib.suppress(Exception):
            self._report()
            self._saver.flush()

    def _finish(self) -> None:
        assert self._ending is not None
        try:
            with contextlib.suppress(Exception):  # write the summary even if an environment fails to close
                self._cleanup.close()
        except Hung as error:
            if self._ending[0] != "failed":
                self._fail(error)
        status, reason = self._ending
        with self._held:
            self._saver.finish(status, reason, self._reporter.row)
            if self._loggers:
                self._loggers.close(failed=status == "failed")
            self._saver.finish_mirror(status, self._reporter.row)
