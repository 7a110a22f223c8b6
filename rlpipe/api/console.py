"""Shows a run's progress: a live panel in a terminal, or plain lines in a pipe."""

import datetime
import math
import shlex
import sys
import textwrap
from typing import Any, Self

from rich.console import Console as Terminal
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rlpipe.runtime.callbacks import Printed
from rlpipe.runtime.trial import Report
from rlpipe.spec import metrics as m
from rlpipe.spec.config import Experiment
from rlpipe.spec.console import say
from rlpipe.spec.errors import warn
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import prefix_of
from rlpipe.spec.metrics import Row
from rlpipe.spec.reports import Score
from rlpipe.spec.targets import is_local, targets_in

_PLAIN_LINE_EVERY_S = 10
_WAITS_A_LOT = 0.3
_MOST_POLICIES_SHOWN = 4


class Console:
    def __init__(self, job: Job, quiet: bool) -> None:
        self._job, self._config, self._quiet = job, job.config, quiet
        terminal = Terminal(highlight=False)
        interactive = not quiet and sys.stdout is not None and sys.stdout.isatty() and not terminal.is_dumb_terminal
        self._live = Live(Text("starting workers"), console=terminal, auto_refresh=False) if interactive else None
        self._next_line = 0.0
        self._said: set[str] = set()
        self._profile = m.Tally()
        self._advice: str | None = None
        self.last: Report | None = None

    def __enter__(self) -> Self:
        config, cluster = self._config, self._config.cluster
        self._say(
            f"{config.algorithm['_target_'].rpartition('.')[2]} on {_task(self._job)}, "
            f"{self._job.num_parameters:,} parameters, "
            f"seed {config.seed}, learning on {'GPU' if cluster.num_gpus_per_learner else 'CPU'}\n"
            f"{_lineup(self._job)}run folder: {self._job.storage}"
        )
        if self._job.taken_over:
            self._say(self._job.taken_over)
        if self._live:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, report: Report) -> None:
        row, previous, self.last = report.row, self.last, report
        pass_on(report.printed)
        seconds = (row[m.TIME] or 0) - ((previous.row[m.TIME] or 0) if previous else 0)
        for name, share in row.items():
            if name.startswith(m.PROFILE_PREFIX) and share is not None:
                self._profile.add(name.removeprefix(m.PROFILE_PREFIX), share * seconds, seconds)
        for note in report.notes:
            if note not in self._said:
                self._said.add(note)
                if note.startswith("warning: "):
                    warn(note.removeprefix("warning: "))
                else:
                    self._say(note)
        if self._live:
            self._live.update(self._panel(report), refresh=True)
            return
        just_stopped = not report.training and (previous is None or previous.training)
        if report.done or just_stopped or (report.training and (row[m.TIME] or 0) >= self._next_line):
            self._next_line = (row[m.TIME] or 0) + _PLAIN_LINE_EVERY_S - 1
            fields = " | ".join(f"{name} {value}" for name, value in _fields(self._config, row).items())
            self._say(f"[{self._position(report)}] {fields}")
            if (hint := advice(self._config, row)) and hint != self._advice:
                self._advice = hint
                self._say(hint)

    def conclude(self, summary: dict[str, Any]) -> None:
        row, ending = summary["metrics"], summary["status"]
        if shares := sorted(self._profile.means().items()):
            lines = (f"  {name:26}{share:6.1%}" for name, share in shares)
            self._say("\n".join(["shares of a runner's time, and of a learner's:", *lines]))
        if ending == "finished":
            ending += f" at {summary['reason']}"
        if summary["status"] != "failed":
            steps = f"{m.step_of(row):,} {self._config.clock.replace('_', ' ')}"
            self._say(
                f"{self._next_step()}\n{self._sides(row)}"
                f"{ending}: {steps} in {_clock(row[m.TIME])}, {self._score(summary)}"
            )

    def _sides(self, row: Row) -> str:
        """A line with the score of each side, if there are several."""
        sides, lines = self._job.lineup.sides, ""
        for side in sides if len(sides) > 1 else []:
            if (values := [row.get(prefix_of(side[0]) + name) for name in m.SCORES[:3]])[0] is not None:
                mean, low, high = _told_apart(*(value or 0.0 for value in values))
                opponent = self._config.evaluation.opponent or "random players"
                lines += f"{' and '.join(side)} against {opponent}: score {mean} (95% interval {low} to {high})\n"
        return lines

    def _score(self, summary: dict[str, Any]) -> str:
        metric = self._config.evaluation.metric
        if not (score := Score.from_summary(summary)):
            is_cut_short = summary["status"] == "interrupted"
            return "no time was left for a score" if is_cut_short else f"no score, since no episode gave {metric}"
        mean, low, high = _told_apart(score.mean, score.low, score.high)
        if self._job.logged and self._config.env.is_none:
            return (
                f"held-out score {mean} (95% interval {low} to {high}, {score.episodes:,} episodes), which is "
                f"{self._job.logged.merit_is}"
            )
        measure = "" if metric == "return" else f" in {metric}"
        return f"score {mean}{measure} (95% interval {low} to {high}, {score.episodes:,} fresh episodes)"

    def _next_step(self) -> str:
        """Suggest what to do next. If a script or notebook defines the run's code, suggest Python.

        The command line could not import that code.
        """
        named = targets_in(self._config.model_dump(include={"algorithm", "network", "env"}))
        if any(is_local(target) for _, target in named):
            return f"load it with: rlpipe.load_policy({self._job.storage!r})"
        if self._config.env.is_none:
            data = shlex.quote(self._config.data.path or "")
            return f"estimate its value with: rlpipe estimate {shlex.quote(self._job.storage)} --data {data}"
        return f"score it with: rlpipe eval {shlex.quote(self._job.storage)}"

    def _panel(self, report: Report) -> Group:
        table = Table.grid(padding=(0, 2))
        for name, value in _fields(self._config, report.row).items():
            table.add_row(Text(name, "dim"), value)
        bar = Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(1, _progress(self._config, report.row), width=30), self._position(report))
        return Group(bar, table, Text(advice(self._config, report.row) or "", "yellow"))

    def _position(self, report: Report) -> str:
        elapsed, progress = report.row[m.TIME] or 0, _progress(self._config, report.row)
        if not report.training:
            return f"{_clock(elapsed)}, {'done' if report.done else 'last evaluation and score'}"
        if not progress:
            return _clock(elapsed)
        bound = "at most " if self._config.stop.eval_return is not None else ""
        return f"{progress:.0%}, {_clock(elapsed)}, {bound}{_clock(elapsed * (1 - progress) / progress)} left"

    def _say(self, text: str) -> None:
        if not self._quiet:
            say(f"{text}\n", sys.stdout)


def _task(job: Job) -> str:
    config, cluster, logged = job.config, job.config.cluster, job.logged
    if not logged:
        return f"{config.env.name}: {cluster.num_env_runners} x {cluster.num_envs_per_env_runner} environments"
    judged = f"{logged.held_out_steps:,} steps held out" if config.env.is_none else f"evaluated in {config.env.name}"
    return (
        f"{config.data.path}: {logged.steps:,} steps in {logged.episodes:,} episodes with a mean return of "
        f"{_number(logged.mean_return)}, {judged}"
    )


def _lineup(job: Job) -> str:
    """Return lines that say which agents each policy plays and which teams compete, if there are several."""
    lineup, lines = job.lineup, ""

    def agents(keys: tuple[Any, ...], key: Any) -> str:
        return textwrap.shorten(", ".join(a for a, its in zip(lineup.agents, keys, strict=True) if its == key), 60)

    if len(job.specs) > 1:
        lines += f"policies: {'; '.join(f'{name} plays {agents(lineup.policies, name)}' for name in job.specs)}\n"
    if lineup.has_rivals and not job.config.env.self_play:
        lines += f"teams: {' against '.join(agents(lineup.teams, team) for team in dict.fromkeys(lineup.teams))}\n"
    return lines


def pass_on(printed: Printed) -> None:
    """Show what callbacks have printed in the trial's process."""
    for text, stream in zip(printed, (sys.stdout, sys.stderr), strict=True):
        if text:
            say(text, stream)


def advice(config: Experiment, row: Row) -> str | None:
    """Suggest a setting if the learner or the runners spend much of their time waiting for the other.

    Only settings that leave the amount of training unchanged are suggested.
    """
    learner, runners = row[m.LEARNER_WAIT] or 0, row[m.RUNNER_WAIT] or 0
    if config.cluster.runtime == "inline" or not row[m.UPDATES] or max(learner, runners) < _WAITS_A_LOT:
        return None
    if learner > runners:
        return (
            "The learner waits for the env runners: raise cluster.num_env_runners or cluster.num_envs_per_env_runner."
        )
    if config.replay.enabled and config.replay.samples_per_insert is None:
        return "The env runners wait to hand over their fragments: raise cluster.rollout_fragment_length."
    # The runners are meant to wait for the learner here, and training less on each step would worsen the results.
    return None


def _progress(config: Experiment, row: Row) -> float:
    limits = [
        (m.step_of(row) - (row.get(m.LOST) or 0), config.budget),
        (row[m.UPDATES], None if config.is_offline else config.stop.updates),
        (row[m.TIME], config.stop.time_s),
    ]
    return min(1.0, max((value or 0) / limit if limit else 0 for value, limit in limits))


def _fields(config: Experiment, row: Row) -> dict[str, str]:
    updates = f"{row[m.UPDATES] or 0:,} ({row[m.UPDATE_RATE] or 0:,.0f}/s)"
    if config.is_offline:
        name, metric = ("held-out", m.EVAL_HELD_OUT) if config.env.is_none else ("evaluated return", m.EVAL_RETURN)
        return {"updates": updates, name: _number(row.get(metric)), "loss": _number(row[m.LOSS])}
    returns = {"return": f"{_number(row[m.RETURN])} exploring, {_number(row[m.EVAL_RETURN])} evaluated"}
    if row.get(m.EVAL_ELO) is not None:
        returns = {"wins": f"{row[m.EVAL_WINS]:.0%}, losses {row[m.EVAL_LOSSES]:.0%}", "Elo": f"{row[m.EVAL_ELO]:,.0f}"}
    names = dict.fromkeys(name.split("/")[1] for name in row if name.startswith("policies/"))
    if 1 < len(names) <= _MOST_POLICIES_SHOWN:
        pairs = {name: [_number(row.get(prefix_of(name) + key)) for key in (m.RETURN, m.EVAL_RETURN)] for name in names}
        returns = {
            name: f"{exploring} exploring, {evaluated} evaluated" for name, (exploring, evaluated) in pairs.items()
        }
    return {
        "env steps": f"{row[m.SAMPLED] or 0:,} ({row[m.SAMPLED_RATE] or 0:,.0f}/s)",
        "updates": updates,
        **returns,
        "loss": _number(row[m.LOSS]),
        "waiting": f"runners {row[m.RUNNER_WAIT] or 0:.0%}, learner {row[m.LEARNER_WAIT] or 0:.0%}",
    }


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _told_apart(mean: float, low: float, high: float) -> list[str]:
    """Format the mean and the bounds with enough digits to show the interval's width."""
    size = max(abs(low), abs(high))
    digits = max(3, 1 + math.ceil(math.log10(size / (high - low)))) if high - low > 1e-6 * size else 4
    return [f"{value:,.{max(digits, len(f'{size:.0f}'))}g}" for value in (mean, low, high)]


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
