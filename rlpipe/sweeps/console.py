"""A sweep's console output: a line when each trial starts and ends, and the final ranking."""

import contextlib
import shlex
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rlpipe.config.compose import is_sweep_setting, key_of
from rlpipe.report.statistics import Estimate
from rlpipe.runtime.trial import Report
from rlpipe.spec import metrics
from rlpipe.spec.console import say
from rlpipe.spec.errors import ConfigError
from rlpipe.store.checkpoints import DamagedError, read_checkpoint
from rlpipe.store.lineage import Takeover
from rlpipe.store.remote import local_copy
from rlpipe.sweeps import space
from rlpipe.sweeps.config import SCORE
from rlpipe.sweeps.pbt import as_of, as_schedules
from rlpipe.sweeps.ranking import STOPPED_EARLY, Outcome, Standing, rank, rank_members, rivals
from rlpipe.sweeps.record import Sweep, TrialRecord

_PROGRESS_EVERY_S, _CHECKING_EVERY_S = 30, 3
_OFFLINE_NOTE = "wandb: offline;"  # this note is hidden, since one command at the end uploads all trials
_BEST = "checkpoints/best.safetensors"
_INTERVAL, _UNSCORED = "95% interval", "by the last evaluation, for lack of a score"

T = TypeVar("T")


class SweepConsole:
    def __init__(self, sweep: Sweep, run_dir: str, folder: Path, outcomes: Mapping[str, Outcome]) -> None:
        self._sweep, self._run_dir, self._folder, self._outcomes = sweep, run_dir, folder, outcomes
        self._next_line: dict[str, float] = {}
        self._notes_shown: set[tuple[str, str]] = set()

    def begin(self, concurrency: int, on_gpus: bool) -> None:
        sweep, config = self._sweep, self._sweep.config
        stopping = " with early stopping" if config.early_stopping else ""
        _say(
            f"{config.search} search{stopping}: {_count(sweep.num_settings, 'setting')} x "
            f"{_count(max(1, len(sweep.seeds)), 'seed')}, {_count(concurrency, 'trial')} at a time, "
            f"learning on {'GPU' if on_gpus else 'CPU'}\n"
            f"sweep folder: {self._run_dir}"
        )

    def started(self, name: str, resumed: bool) -> None:
        self._next_line[name] = time.monotonic() + _PROGRESS_EVERY_S
        self._about(name, "resumed" if resumed else "started")

    def progress(self, name: str, report: Report) -> None:
        for line in "".join(report.printed).splitlines():
            self._about(name, line)
        for note in report.notes:
            if (name, note) not in self._notes_shown and not note.startswith(_OFFLINE_NOTE):
                self._notes_shown.add((name, note))
                self._about(name, note)
        if time.monotonic() > self._next_line[name] and not report.done:
            self._next_line[name] = time.monotonic() + _PROGRESS_EVERY_S
            score = _number(report.row.get(self._sweep.logged_metric))
            self._about(name, f"{score} at {metrics.step_of(report.row):,} {self._sweep.unit}")

    def ended(self, name: str) -> None:
        outcome = self._outcomes[name]
        if outcome.status == "failed":
            self._about(name, f"failed: {' '.join(outcome.reason.splitlines())}")
        else:
            ending = STOPPED_EARLY if outcome.reason == STOPPED_EARLY else outcome.status
            self._about(name, f"{ending} with {_with_interval(outcome)} at {outcome.env_steps:,} {self._sweep.unit}")

    def conclude(self) -> None:
        self._rank()
        if any(outcome.env_steps for outcome in self._outcomes.values()):
            _say(f"compare them with: rlpipe report {shlex.quote(self._run_dir)}")
        if any(self._folder.glob("*/wandb/offline-run-*")):
            _say(f"upload them with: wandb sync {shlex.quote(str(self._folder))}/*/wandb/offline-run-*")

    def interrupted(self) -> None:
        _say(f"continue it with: rlpipe resume {shlex.quote(self._run_dir)}")

    def _rank(self) -> None:
        sweep, ranking = self._sweep, rank(self._sweep, self._outcomes)
        keys = [axis.key for axis in sweep.axes]
        rows = [["rank", *(key.lstrip("+") for key in keys), "mean", _INTERVAL, "std", "seeds", sweep.unit, ""]]
        for place, one in enumerate(ranking, 1):
            rows.append([str(place), *map(sweep.shown(one.setting).__getitem__, keys), *self._cells(one)])
        self._table(", averaged over seeds", rows)
        if ranking and ranking[0].is_complete:
            _say(f"rerun the best with: {rerun_command(sweep, ranking[0].setting)}")
            if len(ranking) > 1:
                _say(_verdict([one.estimate for one in ranking], len(ranking[0].scores)))

    def _cells(self, standing: Standing) -> list[str]:
        scores, outcomes = standing.scores, standing.outcomes
        remarks = {
            STOPPED_EARLY: standing.num_stopped,
            "failed": sum(one.status == "failed" for one in outcomes),
            "unfinished": sum(one.status not in ("finished", "failed") for one in outcomes),
            "without a score": sum(one.status == "finished" and one.score is None for one in outcomes),
            _UNSCORED: sum(map(self._is_unscored, outcomes)),
        }
        return [
            _number(standing.mean),
            _interval(standing.estimate),
            _number(statistics.stdev(scores) if len(scores) > 1 else None),
            f"{len(scores)}/{len(outcomes)}",
            f"{standing.env_steps:,}",
            ", ".join(f"{count} {remark}" for remark, count in remarks.items() if count),
        ]

    def _is_unscored(self, outcome: Outcome) -> bool:
        return self._sweep.config.metric == SCORE and outcome.estimate is not None and outcome.interval is None

    def _table(self, remark: str, rows: list[list[str]]) -> None:
        config, title = self._sweep.config, f"the {self._sweep.evaluation_metric} of each best policy on fresh episodes"
        if config.metric != SCORE:  # a metric's last value has no confidence interval
            title, dropped = f"the last {config.metric}", rows[0].index(_INTERVAL)
            rows = [row[:dropped] + row[dropped + 1 :] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        _say(f"\n{title}{remark}, {'highest' if config.mode == 'max' else 'lowest'} first")
        for row in rows:
            _say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
        _say("")

    def _about(self, name: str, text: str) -> None:
        ended = sum(outcome.status in ("finished", "failed") for outcome in self._outcomes.values())
        _say(f"[{ended}/{self._sweep.num_trials}] {name}: {text}")


class PopulationConsole(SweepConsole):
    lr_factor: Any = 1  # the members' `algorithm.lr_factor`, if they all have the same one

    def begin(self, concurrency: int, on_gpus: bool) -> None:
        rounds = self._sweep.rounds
        assert rounds is not None
        inherited = [axis.key for axis in self._sweep.axes if axis.key not in rounds.perturbed]
        _say(
            f"population-based training: {self._sweep.num_trials} members, {concurrency} at a time, in rounds of "
            f"{rounds.interval_env_steps:,} {self._sweep.unit}, learning on {'GPU' if on_gpus else 'CPU'}\n"
            + (
                f"these keys take no schedule, so members copy them and do not perturb them: {', '.join(inherited)}\n"
                * bool(inherited)
            )
            + f"sweep folder: {self._run_dir}"
        )

    def started(self, name: str, resumed: bool) -> None:
        self._next_line[name] = time.monotonic() + _PROGRESS_EVERY_S

    def played(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._about(name, f"{_number(value)} against other members and a random player")

    def taken_over(self, name: str, takeover: Takeover) -> None:
        setting = " ".join(space.overrides_of(self._sweep.shown(takeover.setting)))
        self._about(name, f"takes the weights of {takeover.source}, and goes on with {setting}")

    def ended(self, name: str) -> None:
        if (outcome := self._outcomes[name]).status == "finished":
            self._about(name, f"{_with_interval(outcome)} at {outcome.env_steps:,} {self._sweep.unit}")
        else:
            super().ended(name)

    def _rank(self) -> None:
        sweep, members = self._sweep, rank_members(self._sweep, self._outcomes)
        keys = [axis.key for axis in sweep.axes]
        rows = [["rank", "member", *(f"last {key.lstrip('+')}" for key in keys), "score", _INTERVAL, sweep.unit, ""]]
        outcomes = [self._outcomes[member.name] for member in members]
        for place, (member, one) in enumerate(zip(members, outcomes, strict=True), 1):
            remark = _UNSCORED * self._is_unscored(one) if one.status == "finished" else one.status
            cells = [_number(one.score), _interval(one.estimate), f"{one.env_steps:,}", remark]
            rows.append([str(place), member.name, *map(sweep.shown(member.current).__getitem__, keys), *cells])
        self._table("", rows)
        if members and outcomes[0].status == "finished":
            schedules = as_schedules(sweep, self._as_ranked(members[0]), self.lr_factor)
            _say(f"the winner: {self._run_dir}/{members[0].name}")
            _say(f"rerun its history with: {rerun_command(sweep, schedules)}")
            _say(_verdict([one.estimate for one in outcomes], num_seeds=None))

    def _as_ranked(self, member: TrialRecord) -> TrialRecord:
        """Drop the takeovers that came after the member's best policy, since its score is that policy's."""
        if member.takeovers and self._outcomes[member.name].interval:
            with contextlib.suppress(ConfigError, DamagedError, OSError):  # the user may have deleted its checkpoints
                best = read_checkpoint(local_copy(f"{self._run_dir}/{member.name}", _BEST) / _BEST)
                return as_of(member, best.snapshot.counters.steps)
        return member

    def _about(self, name: str, text: str) -> None:
        _say(f"{name}: {text}")


def checking(samples: Sequence[T], sweep: Sweep) -> Iterator[T]:
    """Yield the samples, and print a progress line every few seconds if checking them takes long."""
    if sweep.num_settings > space.MOST_CHECKED and samples:
        _say(f"checking {len(samples)} of the {sweep.num_trials:,} trials; the others are checked as they start")
    due = time.monotonic() + _CHECKING_EVERY_S
    for done, sample in enumerate(samples):
        if time.monotonic() > due:
            due = time.monotonic() + _CHECKING_EVERY_S
            _say(f"checked {done} of {len(samples)}")
        yield sample


def rerun_command(sweep: Sweep, setting: space.Point) -> str:
    """The command that trains `setting` in a single run. It uses the sweep's first seed, unless `setting` has one."""
    flags = {"--config-dir": sweep.config_dir, "--config-name": sweep.config_name}
    overrides = sweep.overrides_at(setting | ({"seed": setting.get("seed", sweep.seeds[0])} if sweep.seeds else {}))
    words = [word for flag, value in flags.items() if value for word in (flag, value)]
    words += [
        space.shown_override(word) for word in overrides if not is_sweep_setting(word) and key_of(word) != "run_dir"
    ]
    return shlex.join(["rlpipe", *words])


def _verdict(ranked: Sequence[Estimate | None], num_seeds: int | None) -> str:
    """A sentence that says whether the top-ranked result is clearly ahead of the others.

    `num_seeds` is None for a population, which ranks trained policies and does not average over seeds.
    """
    scored, close = [one for one in ranked if one], rivals(ranked)
    if len(scored) < 2:
        return "no other has a result to compare it with."
    if not all(one.interval for one in scored) and not close:
        return "its lead may be chance: a single evaluation or logged value has no interval."
    if close:
        places = f"rank {close[0]}" if len(close) == 1 else f"{len(close)} others, down to rank {close[-1]}"
        cure = " More seeds may tell them apart." if num_seeds else ""
        return f"no clear winner: the first's 95% interval overlaps with {places}.{cure}"
    if num_seeds == 1:
        return "its policy is clearly ahead, but another seed may rank the settings otherwise. Add seed=0,1,2."
    return "it is clearly ahead: its 95% interval overlaps with no other."


def _with_interval(outcome: Outcome) -> str:
    return f"{_number(outcome.score)} {_interval(outcome.estimate)}".removesuffix(" -")


def _interval(estimate: Estimate | None) -> str:
    return f"[{', '.join(map(_number, estimate.interval))}]" if estimate and estimate.interval else "-"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _say(text: str) -> None:
    say(f"{space.without_passwords(text)}\n", sys.stdout)
