"""Hands a sweep's trials to Tune, and follows them to their ends."""

import contextlib
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from rlpipe.config.resume import Unresumable
from rlpipe.runtime.trial import Report
from rlpipe.spec.errors import ConfigError, RunError, describe, is_disk_full, warn
from rlpipe.spec.job import Job
from rlpipe.spec.metrics import Row
from rlpipe.spec.variables import hidden
from rlpipe.store.claims import claimed
from rlpipe.store.folder import RunFolder, Status
from rlpipe.store.saver import PATIENCE_S
from rlpipe.sweeps.console import SweepConsole, checking
from rlpipe.sweeps.folder import SweepFolder
from rlpipe.sweeps.jobs import Jobs
from rlpipe.sweeps.ranking import outcome_of, standings
from rlpipe.sweeps.record import Sweep, TrialRecord
from rlpipe.sweeps.search import Tried, next_setting
from rlpipe.sweeps.space import MOST_CHECKED
from rlpipe.sweeps.stopping import EarlyStopping


@dataclass
class _Live:
    trial: TrialRecord
    job: Job
    claim: contextlib.ExitStack
    row: Row = field(default_factory=dict)


class SweepTrials:
    def __init__(self, sweep: Sweep, folder: SweepFolder, jobs: Jobs) -> None:
        self._sweep, self._folder, self._jobs = sweep, folder, jobs
        self.outcomes = {trial.name: outcome_of(folder.path, trial, sweep) for trial in sweep.trials}
        self.console = SweepConsole(sweep, folder.run_dir, folder.path, self.outcomes)
        self._waiting = deque(trial for trial in sweep.trials if self.outcomes[trial.name].status != "finished")
        self._live: dict[str, _Live] = {}
        self._early_stopping: EarlyStopping | None = None
        self._interrupted = False
        self._full_since: float | None = None

    @property
    def num_left(self) -> int:
        return len(self._waiting) + self._sweep.num_trials - len(self._sweep.trials)

    def check_begun(self) -> list[Job]:
        """The jobs of the first few trials that will resume. A trial that cannot resume is marked as failed."""
        jobs = []
        for trial in checking([trial for trial in self._waiting if self._has_begun(trial)][:MOST_CHECKED], self._sweep):
            try:
                jobs.append(self._jobs.resumed(trial, self._folder))
            except Unresumable as error:
                trial.error = str(error)
                self._waiting.remove(trial)
                self._read_outcome(trial)
                self.console.ended(trial.name)
        return jobs

    @property
    def has_new(self) -> bool:
        return self.num_left > sum(map(self._has_begun, self._waiting))

    def next_round(self) -> bool:
        """Called when no trial is waiting or running. Returns whether another round follows, as in a population."""
        return False

    def stop_early_from(self, grace_env_steps: int) -> None:
        config = self._sweep.config.model_copy(update={"metric": self._sweep.logged_metric})
        self._early_stopping = EarlyStopping(config, grace_env_steps)
        for trial in self._sweep.trials:
            self._early_stopping.recall(self._folder.path / trial.name)

    def request_stop(self) -> None:
        """Ask the running trials to stop, and start no more. It is safe to call from a signal handler."""
        self._interrupted = True
        for name in list(self._live):
            with contextlib.suppress(OSError):
                RunFolder(self._folder.path / name).request_stop()

    def start_next(self) -> tuple[Path, Job] | None:
        while not self._interrupted and (trial := self._next_trial()):
            begun, claim = self._has_begun(trial), contextlib.ExitStack()
            try:
                job = (self._jobs.resumed if begun else self._jobs.new)(trial, self._folder)
                self._claim(job, claim)
            except Exception as error:  # for example, two sampled values are incompatible
                trial.error = str(error) if isinstance(error, ConfigError | RunError) else describe(error)
                self._record_end(trial)
                continue
            self._live[trial.name] = _Live(trial, job, claim)
            self._read_outcome(trial)
            if self._interrupted:  # the interrupt came while this trial was being prepared
                self.request_stop()
            self.console.started(trial.name, begun)
            return self._folder.path / trial.name, job
        return None

    def on_report(self, folder: Path, report: Report) -> bool:
        self._live[folder.name].row = report.row
        self.console.progress(folder.name, report)
        lags = self._early_stopping is not None and self._early_stopping.should_stop(folder, report.row)
        return lags and report.training

    def on_end(self, folder: Path, error: str | None) -> None:
        self._end(folder.name, "failed", error or "the trial ended without a summary")

    def abandon(self, reason: str) -> None:
        """Write a summary for each trial that was still running when Tune stopped, and release its folder."""
        for name in list(self._live):
            self._end(name, "interrupted" if self._interrupted else "failed", reason)

    def _claim(self, job: Job, claim: contextlib.ExitStack) -> None:
        """Claim the trial's folder. If the disk is full, wait a while, or every remaining trial would fail at once."""
        while True:
            try:
                claim.enter_context(claimed(job))
            except ConfigError as error:
                if not is_disk_full(error.__cause__) or self._interrupted:
                    raise
                self._full_since = self._full_since or time.monotonic()
                if time.monotonic() > self._full_since + PATIENCE_S:
                    raise
                time.sleep(1)
            else:
                self._full_since = None
                return

    def _next_trial(self) -> TrialRecord | None:
        if not self._waiting:
            busy = [live.trial.setting for live in self._live.values()]
            tried = [
                Tried(one.setting, None, running=True)
                if one.setting in busy
                else Tried(one.setting, one.mean if one.is_complete else None)
                for one in standings(self._sweep, self.outcomes)
            ]
            setting = next_setting(self._sweep, tried)
            if setting is None:
                return None
            self._waiting += self._sweep.add(setting)
            for trial in self._waiting:
                self._read_outcome(trial)
            self._save()
        return self._waiting.popleft()

    def _end(self, name: str, status: Status, reason: str) -> None:
        live, folder = self._live.pop(name), RunFolder(self._folder.path / name)
        reason = hidden(reason, live.job.secrets)
        with live.claim:
            try:
                if folder.summary() is None:  # the trial could not write it
                    folder.finish(live.job, status, reason, live.row)
            except OSError:
                live.trial.error = reason
        live.trial.extend = False
        self._record_end(live.trial)

    def _record_end(self, trial: TrialRecord) -> None:
        self._read_outcome(trial)
        self._save()
        self.console.ended(trial.name)

    def _save(self) -> None:
        try:
            self._folder.save(self._sweep)
        except ConfigError as error:
            warn(
                f"{str(error).splitlines()[0]} The trials continue, and rlpipe will try to save sweep.json again at "
                "the next trial."
            )

    def _read_outcome(self, trial: TrialRecord) -> None:
        self.outcomes[trial.name] = outcome_of(self._folder.path, trial, self._sweep)

    def _has_begun(self, trial: TrialRecord) -> bool:
        return (self._folder.path / trial.name / "config.yaml").exists()
