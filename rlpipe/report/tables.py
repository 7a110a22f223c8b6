"""The report's tables. The page shows them rounded, and the CSV files hold them in full."""

import csv
import io
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlpipe.report.runs import Run
from rlpipe.report.statistics import Band, Estimate
from rlpipe.report.study import Ranking, Task, differing_keys, normalised, show, success_rate
from rlpipe.spec import metrics

CURVE_COLUMNS = ("task", "setting", "metric", "axis", "x", "mean", "lowest", "highest", "runs")


@dataclass(frozen=True)
class Table:
    rows: list[dict[str, Any]]

    @property
    def columns(self) -> list[str]:
        """The columns that have a value in at least one row."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    def csv(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        return as_csv([columns, *([row.get(name) for name in columns] for row in self.rows)])


def as_csv(lines: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in line] for line in lines)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """Prefix an apostrophe to text that begins like a formula, so that a spreadsheet does not run it."""
    if isinstance(cell, str) and (cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))):
        return f"'{cell}"
    return cell


def scores_table(rankings: Sequence[Ranking]) -> Table:
    return Table(
        [
            {"task": ranking.title, "unit": ranking.unit, "setting": standing.setting, "runs": len(standing.scores)}
            | _with_interval("iqm", standing.iqm)
            | {"mean": statistics.fmean(standing.scores), "median": statistics.median(standing.scores)}
            | _with_interval("behind_first", standing.behind)
            | {"success_rate": standing.success_rate}
            for ranking in rankings
            for standing in ranking.standings
        ]
    )


def _with_interval(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    low, high = estimate.interval if estimate and estimate.interval else (None, None)
    return {name: estimate.value if estimate else None, f"{name}_low": low, f"{name}_high": high}


def settings_table(tasks: Mapping[str, Task]) -> Table:
    keys = [key for key in differing_keys([runs[0] for _, _, runs in _groups(tasks)]) if key != "env"]
    return Table(
        [
            {"task": task, "setting": setting}
            | {key: _cell(runs[0].settings[key]) if key in runs[0].settings else None for key in keys}
            for task, setting, runs in _groups(tasks)
        ]
    )


def runs_table(tasks: Mapping[str, Task]) -> Table:
    return Table(
        [
            {
                "run": run.name,
                "task": task,
                "setting": setting,
                "seed": _cell(run.seed),
                "status": run.status,
                "reason": run.reason or None,
                "env steps": run.last(metrics.SAMPLED),
                "seconds": run.last(metrics.TIME),
                "score": run.fresh and run.fresh.mean,
                "score low": run.fresh and run.fresh.low,
                "score high": run.fresh and run.fresh.high,
                "score episodes": run.fresh and run.fresh.episodes,
                "ranked by": ("score" if run.fresh else "last evaluation") if run.counts else None,
                "last evaluation": run.progress.evaluation.get("mean"),
                "best evaluation": run.progress.best,
                "human-normalised": normalised(run),
                "last success rate": success_rate(run, runs),
                "evaluated": _how_evaluated(run),
            }
            for task, setting, runs in _groups(tasks)
            for run in runs
        ]
    )


def _how_evaluated(run: Run) -> str | None:
    return ", ".join(["held-out"] * bool(run.held_out) + ["stochastic"] * run.is_stochastic) or None


def time_table(tasks: Mapping[str, Task]) -> Table:
    """Means over each setting's runs. The shares are of training time."""
    rows = []
    for task, setting, all_runs in _groups(tasks):
        if runs := [run for run in all_runs if run.status != "failed" and run.last(metrics.TIME)]:
            seconds = sum(run.progress.last[metrics.TIME] for run in runs)
            row: dict[str, Any] = {"task": task, "setting": setting, "seconds": seconds / len(runs)}
            for name, key in (("env steps/s", metrics.SAMPLED), ("updates/s", metrics.UPDATES)):
                row[name] = sum(run.last(key) or 0 for run in runs) / seconds
            measured = sorted({key for run in runs for key in run.progress.shares})
            for key in dict.fromkeys((metrics.RUNNER_WAIT, metrics.LEARNER_WAIT, *measured)):
                shares = [run.progress.shares[key] for run in runs if key in run.progress.shares]
                row[key] = statistics.fmean(shares) if shares else None
            rows.append(row)
    return Table(rows)


def curve_lines(task: str, setting: str, metric: str, axis: str, band: Band) -> str:
    """The band's lines of curves.csv, as text. As a Table, a large sweep's would take hundreds of megabytes."""
    columns = (part.tolist() for part in (band.x, band.mean, band.low, band.high, band.runs))
    return as_csv((task, setting, metric, axis, *values) for values in zip(*columns, strict=True))


def _groups(tasks: Mapping[str, Task]) -> Iterator[tuple[str, str, list[Run]]]:
    return ((name, setting, runs) for name, task in tasks.items() for setting, runs in task.items())


def _cell(value: Any) -> Any:
    return value if type(value) in (int, float) else show(value)
