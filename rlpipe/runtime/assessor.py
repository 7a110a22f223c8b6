"""Decides which of a trial's policies are evaluated and when. At the run's end, it scores and reviews the run."""

import math
from collections.abc import Callable

from rlpipe.runtime.decisions import Decision, Decisions
from rlpipe.runtime.diagnosis import Diagnosis
from rlpipe.runtime.jury import Jury, Ruling
from rlpipe.runtime.reporter import Reporter
from rlpipe.spec import metrics
from rlpipe.spec.job import Job
from rlpipe.spec.reports import EvaluationRequest, Progress, Snapshot
from rlpipe.store.best import Best
from rlpipe.store.folder import RunFolder

_RECALLED_ROWS = 50  # how many rows of each history file a resume reads


class Assessor:
    """Schedules a trial's evaluations.

    `ask` starts an evaluation, and the trial passes its result to `decisions`. `on_ruling` is called with the ruling on
    each evaluated policy.
    """

    def __init__(
        self,
        job: Job,
        best: Best,
        reporter: Reporter,
        ask: Callable[[EvaluationRequest], None],
        on_ruling: Callable[[Ruling], None],
        warn: Callable[[str], None],
    ) -> None:
        self._job, self._best, self._reporter, self._on_ruling, self._warn = job, best, reporter, on_ruling, warn
        self.jury, self.decisions = Jury(job, best), Decisions(ask)
        self._diagnosis = Diagnosis(job.config, is_new=not job.resumes, logged=job.logged)
        self._waiting: Snapshot | None = None  # only the newest policy waits, so no backlog can build up
        self._first: Snapshot | None = None  # the policy from `init_from`
        self._evaluated: tuple[int, int] | None = None  # the env steps and updates of the newest evaluated policy
        self._has_finished = self.has_reached_goal = False

    def recall(self, folder: RunFolder) -> None:
        """On resume, learn from the history how noisy the task is, and whether its rewards have ever differed."""
        if not self._best.exists:
            return
        records = folder.last_rows("evaluations", _RECALLED_ROWS)
        for record in records:
            self.jury.recall(record)
            self._diagnosis.recall(record.get("returns", []))
            if record.get("ranked_anew"):
                break
        first_rows = folder.first_rows("metrics", _RECALLED_ROWS)
        means = [row[metrics.RETURN] for row in first_rows if row.get(metrics.RETURN) is not None]
        self._diagnosis.recall(means, is_start=True)
        if records and self._best.has_same_metric:
            self._evaluated = records[0].get("env_steps", -1), records[0].get("updates", -1)

    def begin(self, first: Snapshot) -> None:
        """Evaluate a policy from `init_from` before it is trained, so that it stays the best until another beats it."""
        if self._job.config.init_from and not (first.counters.kept_steps or self._best.exists):
            self._first = Snapshot(first.counters, first.weights)
            self.decisions.begin(self._evaluate(self._first))

    def add_progress(self, progress: Progress) -> None:
        self._diagnosis.add_progress(progress)
        # Skip a policy from the end of the budget, since the final evaluation is about to follow.
        if progress.to_evaluate and progress.counters.kept_steps < (self._job.config.budget or math.inf):
            self._waiting = progress.to_evaluate

    def evaluate_next(self) -> None:
        if self._waiting and not self.decisions.is_busy:
            snapshot, self._waiting = self._waiting, None
            self.decisions.begin(self._evaluate(snapshot))
        self.jury.set_behind(self._waiting is not None)

    def conclude(self, last: Snapshot, evaluates: bool, has_finished: bool, is_out_of_budget: bool) -> None:
        """Start the final evaluation, the scoring and the review, after training has stopped at the state `last`."""
        self._waiting, self._has_finished = None, has_finished
        self.jury.set_behind(False)
        self.decisions.begin(self._conclude(last, evaluates, is_out_of_budget and not self._job.is_one_round))

    def abandon(self) -> None:
        """Drop all pending evaluations, because the workers were lost and the run goes back to a checkpoint."""
        self._waiting, self._has_finished, self.has_reached_goal = None, False, False
        self.decisions.abandon()

    def _conclude(self, last: Snapshot, evaluates: bool, reviews: bool) -> Decision[None]:
        # The run may have ended while the policy from `init_from` was still being evaluated.
        if self._first and self._has_finished and not self._best.exists:
            yield from self._evaluate(self._first)
        if evaluates and (last.counters.env_steps, last.counters.updates) != self._evaluated:
            yield from self._evaluate(Snapshot(last.counters, last.weights))
        scores = yield from self.jury.score(self._reporter.counters.steps)
        self._reporter.add_gauges(scores)
        for message in (yield from self._diagnosis.review(last, scores, self._best.counters)) if reviews else ():
            self._warn(message)

    def _evaluate(self, snapshot: Snapshot) -> Decision[None]:
        if not (ruling := (yield from self.jury.assess(snapshot))):
            return
        counters = snapshot.counters
        self._evaluated, self.has_reached_goal = (counters.env_steps, counters.updates), ruling.has_reached_goal
        for message in self._diagnosis.warnings(ruling.evaluation, self._best.mean, counters, self._has_finished):
            self._warn(message)
        self._on_ruling(ruling)
