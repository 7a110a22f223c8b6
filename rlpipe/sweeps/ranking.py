"""Reads how each trial ended, and ranks the settings by their mean over seeds."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlpipe.report.statistics import Estimate, Interval, mean_of
from rlpipe.spec import metrics
from rlpipe.spec.reports import Score
from rlpipe.store.folder import RunFolder
from rlpipe.sweeps.config import SCORE
from rlpipe.sweeps.record import Sweep, TrialRecord
from rlpipe.sweeps.rows import last_value
from rlpipe.sweeps.space import Point

STOPPED_EARLY = "stopped early"


@dataclass(frozen=True)
class Outcome:
    status: str  # the status in summary.json, or `unfinished` if there is no such file
    reason: str = ""
    score: float | None = None  # the value that ranks the trial: its score on fresh episodes, or else `last`
    env_steps: int = 0
    interval: Interval | None = None  # only a score on fresh episodes has one
    last: float | None = None  # the logged metric's last value

    @property
    def estimate(self) -> Estimate | None:
        """The score with its interval, or None unless the trial has finished with a score."""
        return Estimate(self.score, self.interval) if self.status == "finished" and self.score is not None else None


@dataclass(frozen=True)
class Standing:
    setting: Point
    outcomes: list[Outcome]  # one for each seed

    @property
    def scores(self) -> list[float]:
        return [one.estimate.value for one in self.outcomes if one.estimate]

    @property
    def estimate(self) -> Estimate | None:
        return mean_of([one.estimate for one in self.outcomes if one.estimate]) if self.scores else None

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def is_complete(self) -> bool:
        return len(self.scores) == len(self.outcomes)

    @property
    def env_steps(self) -> int:
        return sum(one.env_steps for one in self.outcomes)

    @property
    def num_stopped(self) -> int:
        return sum(one.reason == STOPPED_EARLY for one in self.outcomes)


def outcome_of(folder: Path, trial: TrialRecord, sweep: Sweep) -> Outcome:
    if trial.error:
        return Outcome("failed", trial.error)
    try:
        summary = RunFolder(folder / trial.name).summary() or {}
        status, reason, row = summary["status"], summary["reason"], summary["metrics"]
        score = Score.from_summary(summary) if sweep.config.metric == SCORE else None
    except (KeyError, TypeError, ValueError):  # the summary is missing or damaged; a resume will rewrite it
        return Outcome("unfinished")
    if trial.extend and status == "finished":
        return Outcome("unfinished")
    last, env_steps = row.get(sweep.logged_metric), metrics.step_of(row)
    # A row averages over the time since the previous row, so the last row may contain no episode or update.
    if last is None:
        last = last_value(folder / trial.name / "metrics.jsonl", sweep.logged_metric)
    if score:
        return Outcome(status, reason, score.mean, env_steps, (score.low, score.high), last)
    return Outcome(status, reason, last, env_steps, None, last)


def standings(sweep: Sweep, outcomes: Mapping[str, Outcome]) -> list[Standing]:
    """Each setting's outcomes, in the order in which the settings were tried."""
    return [Standing(trials[0].setting, [outcomes[trial.name] for trial in trials]) for trials in sweep.by_setting()]


def rank(sweep: Sweep, outcomes: Mapping[str, Outcome]) -> list[Standing]:
    """The settings, best first. One with a seed that has no score comes last, since its mean omits the worst case."""
    sign = -sweep.config.sign
    return sorted(
        standings(sweep, outcomes),
        key=lambda one: (not one.is_complete, not one.scores, sign * (one.mean or 0), one.num_stopped, one.env_steps),
    )


def rank_members(sweep: Sweep, outcomes: Mapping[str, Outcome]) -> list[TrialRecord]:
    """A population's members, best first."""
    sign = -sweep.config.sign

    def badness(member: TrialRecord) -> tuple[bool, bool, float]:
        outcome = outcomes[member.name]
        return outcome.status != "finished", outcome.score is None, sign * (outcome.score or 0)

    return sorted(sweep.trials, key=badness)


def rivals(ranked: Sequence[Estimate | None]) -> list[int]:
    """The ranks, counted from 1, of the results whose intervals overlap that of the top result."""
    first, *others = ranked
    return [place for place, other in enumerate(others, 2) if first and other and first.overlaps(other)]
