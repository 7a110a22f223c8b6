"""Builds a report: one self-contained HTML page, and its figures and tables as separate files."""

import base64
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import numpy as np

from rlpipe.report import figures, tables
from rlpipe.report.progress import ELO, EVALUATION, SUCCESS, TRAINING, WINS, curve_of, is_share
from rlpipe.report.runs import Run
from rlpipe.report.statistics import band
from rlpipe.report.study import (
    FEW_RUNS,
    Ranking,
    Task,
    rank_across,
    rank_task,
    searched_keys,
    show,
    sort_into_tasks,
    tells_success,
)
from rlpipe.sources.atari_scores import protocol_name
from rlpipe.spec import metrics
from rlpipe.spec.config import HELD_OUT
from rlpipe.spec.env_config import AtariProtocol
from rlpipe.spec.secrets import names_credential
from rlpipe.spec.variables import references_in

_MOST_TIME_BARS, _MOST_KEYS = 30, 24
_LARGEST_CARRIED = 5_000_000  # the most characters in a file that the page embeds for download
# The suffix of each curve's file name.
_CURVES = {EVALUATION: "evaluation", SUCCESS: "success", WINS: "wins", ELO: "elo", TRAINING: "training"}


@dataclass(frozen=True)
class Report:
    html: str
    files: dict[str, str]  # SVG and CSV, by file name


@dataclass
class _Section:
    ranking: Ranking
    colours: dict[str, str]  # the colour of each setting that the section's figures draw
    notes: list[str] = field(default_factory=list)
    scores: str | None = None  # this and `curves` are keys of `Report.files`
    curves: list[str] = field(default_factory=list)


def make_report(runs: Sequence[Run], problems: Sequence[str] = ()) -> Report:
    tasks = sort_into_tasks(runs)
    settings = list(dict.fromkeys(setting for task in tasks.values() for setting in task))
    files: dict[str, str] = {}
    points: list[str] = []
    sections = []
    parts: list[tuple[Ranking, Task | None]] = [(ranking, None) for ranking in rank_across(tasks)]
    parts += [(rank_task(name, task), task) for name, task in tasks.items()]
    for number, (ranking, task) in enumerate(parts, 1):
        stem = f"{number}-{re.sub(r'[^A-Za-z0-9]+', '-', ranking.title)[:60].strip('-')}"
        ranked = list(dict.fromkeys([*(standing.setting for standing in ranking.standings), *(task or ())]))
        section = _Section(ranking, _colours(ranked, settings), _notes(ranking, task, len(ranked), len(settings)))
        if ranking.standings:
            section.scores = f"{stem}-scores.svg"
            files[section.scores] = figures.intervals(ranking, section.colours)
        scored = [run for standing in ranking.standings for run in standing.runs]
        if task and (keys := searched_keys(scored)):
            section.curves.append(f"{stem}-keys.svg")
            files[section.curves[-1]] = figures.scores_by_key(ranking, keys[:_MOST_KEYS], section.colours)
            if len(keys) > _MOST_KEYS:
                section.notes.append(f"The scores are drawn against the first {_MOST_KEYS} of {len(keys)} keys.")
        for metric, ending in _curves_in(task).items() if task else ():
            if svg := _curves(ranking.title, task or {}, metric, section.colours, points):
                section.curves.append(f"{stem}-{ending}.svg")
                files[section.curves[-1]] = svg
        for index, svg in enumerate(_histories(task or {}), 1):
            section.curves.append(f"{stem}-setting-{index}.svg")
            files[section.curves[-1]] = svg
        sections.append(section)

    rankings = [ranking for ranking, _ in parts]
    shown = {
        "settings": tables.settings_table(tasks),
        "time": tables.time_table(tasks),
        "runs": tables.runs_table(tasks),
    }
    if rows := shown["time"].rows[:_MOST_TIME_BARS]:
        labels = [f"{row['task']}: {row['setting']}" if len(tasks) > 1 else row["setting"] for row in rows]
        files["time.svg"] = figures.time_shares(labels, rows)
    all_tables = {"scores": tables.scores_table(rankings), **shown}
    files |= {f"{name}.csv": table.csv() for name, table in all_tables.items() if table.rows}
    if points:
        files["curves.csv"] = "".join([tables.as_csv([tables.CURVE_COLUMNS]), *points])
        points.clear()
    html = _template().render(
        runs=runs,
        num_tasks=len(tasks),
        num_settings=len(settings),
        warnings=[*problems, *_warnings(tasks)],
        sections=sections,
        tables=shown,
        files=files,
        largest_carried=_LARGEST_CARRIED,
    )
    return Report(html, files)


def files_named_in(html: str) -> set[str]:
    """The names of the files that belong to a page that `make_report` wrote."""
    return set(re.findall(r'(?:<a class="file" download|<span class="dim" data-file)="([\w-]+\.(?:csv|svg))"', html))


def _curves_in(task: Task) -> dict[str, str]:
    """Map each curve that the task may have, including those of individual policies, to its file name's suffix."""
    policies = sorted({policy for runs in task.values() for run in runs for policy in run.progress.policies})
    return _CURVES | {
        curve_of(policy, metric): f"policy-{number}-{_CURVES[metric]}"
        for metric in (EVALUATION, TRAINING)
        for number, policy in enumerate(policies, 1)
    }


def _curves(name: str, task: Task, metric: str, colours: Mapping[str, str], points: list[str]) -> str | None:
    """The figure, or None if there is nothing to draw. It also appends the curves' rows of curves.csv to `points`."""

    def curves_of(runs: list[Run], axis: str, failed: bool) -> list[Any]:
        if metric == SUCCESS and not tells_success(runs):
            return []
        chosen = [run for run in runs if (run.status == "failed") == failed]
        return [curve for run in chosen if len(curve := run.progress.curves.get((metric, axis), ()))]

    bands = {
        axis: {setting: band(curves) for setting, runs in task.items() if (curves := curves_of(runs, axis, False))}
        for axis in figures.AXES
    }
    failed = {axis: [c for runs in task.values() for c in curves_of(runs, axis, True)] for axis in figures.AXES}
    for axis, by_setting in bands.items():
        for setting, values in by_setting.items():
            points.append(tables.curve_lines(name, setting, metric, axis, values))
    if not any([*bands.values(), *failed.values()]):
        return None
    is_offline = all(run.settings.get("data.path") for runs in task.values() for run in runs)
    is_held_out = all(run.metric == HELD_OUT for runs in task.values() for run in runs)
    label = "held-out merit" if is_held_out else metric
    return figures.curves(label, bands, failed, colours, "updates" if is_offline else None)


def _histories(task: Task) -> Iterator[str]:
    """A figure for each key that a population perturbs."""
    members = [run for runs in task.values() for run in runs if run.history]
    for key in dict.fromkeys(key for run in members for key in run.history):
        lines = {}
        for run in members:
            if points := run.history.get(key):
                end = max(run.last(metrics.SAMPLED) or 0, points[-1][0])
                lines[run.name] = np.array([*points, (end, points[-1][1])])
        yield figures.histories(key, lines)


def _colours(ranked: list[str], all_settings: list[str]) -> dict[str, str]:
    """Give each setting one colour for the whole page. If there are too few colours, only the best settings get one."""
    if len(all_settings) <= len(figures.COLOURS):
        return {setting: figures.COLOURS[all_settings.index(setting)] for setting in ranked}
    return dict(zip(ranked, figures.COLOURS, strict=False))


def _notes(ranking: Ranking, task: Task | None, num_here: int, num_settings: int) -> list[str]:
    notes = []
    if task is None and num_here < num_settings:
        notes.append(
            f"{num_here} of the {num_settings} settings have a score on every one of these tasks. Only those are "
            "ranked."
        )
    if num_here > len(figures.COLOURS):
        notes.append(
            f"The figures of intervals and curves show the best {len(figures.COLOURS)} of {num_here} settings."
        )
    if task and any(len(standing.scores) < FEW_RUNS for standing in ranking.standings):
        notes.append(
            f"With fewer than {FEW_RUNS} runs an interval is too narrow, and one run's shows only the noise "
            "of its episodes: add seeds."
        )
    lasts = [run.progress.evaluation for standing in ranking.standings for run in standing.runs]
    steps = [last["env_steps"] for last in lasts if last]
    if task and steps and max(steps) > 1.1 * min(steps):
        notes.append(
            f"These runs were scored after different amounts of training: {min(steps):,} to {max(steps):,} env steps."
        )
    runs = [run for seeds in (task or {}).values() for run in seeds]
    protocols = {_protocol(run.settings | run.task) for run in runs}
    if any(run.history for run in runs):
        notes.append(
            "A population's members take each other's weights, so their scores are not independent. "
            "Each is listed under its first settings; a dot on its line marks a takeover."
        )
    notes += [f"Protocol: {protocol}." for protocol in sorted(filter(None, protocols))]
    return notes + _evaluation_notes(runs)


def _evaluation_notes(runs: Sequence[Run]) -> list[str]:
    notes = []
    if held_out := [run.held_out for run in runs if run.held_out]:
        changes = dict.fromkeys(f"{key}={show(value)}" for each in held_out for key, value in each.items())
        notes.append(
            f"Evaluated on a held-out environment, with {', '.join(changes)}: {len(held_out)} of {len(runs)} runs. "
            "Training returns are those of the training environment."
        )
    if opponents := {run.settings.get("evaluation.opponent") for run in runs if run.task.get("env.self_play")}:
        notes.append(f"Evaluated against {', '.join(sorted(name or 'a random player' for name in opponents))}.")
    if opponents := {run.settings.get("evaluation.opponent") for run in runs if run.has_teams}:
        notes.append(
            "The agents' interests differ, so each side was scored by itself against "
            f"{', '.join(sorted(name or 'random players' for name in opponents))}. Scores and evaluation returns are "
            "means over the sides. Training returns come from games among a run's own policies, and do not rank runs."
        )
    if count := sum(run.is_stochastic for run in runs):
        notes.append(f"Evaluated with actions drawn from the policy: {count} of {len(runs)} runs.")
    return notes


def _protocol(settings: Mapping[str, Any]) -> str | None:
    try:
        protocol = AtariProtocol(**{name: settings[f"env.protocol.{name}"] for name in AtariProtocol.model_fields})
        return protocol_name(protocol, settings["evaluation.epsilon"])
    except (KeyError, ValueError):
        return None


def _warnings(tasks: Mapping[str, Task]) -> list[str]:
    groups = [runs for task in tasks.values() for runs in task.values()]
    runs = [run for group in groups for run in group]
    counts = {
        "Failed, and left out of the statistics": sum(run.status == "failed" for run in runs),
        "Not evaluated yet": sum(run.status != "failed" and run.score is None for run in runs),
        "Not finished": sum(run.counts and run.status != "finished" for run in runs),
        "Without a score on fresh episodes, and ranked by the last evaluation": sum(
            run.counts and not run.fresh for run in runs
        ),
        "Repeating another run's setting and seed, and counted as independent": sum(
            len(seeds := [repr(run.seed) for run in group if run.counts]) - len(set(seeds)) for group in groups
        ),
    }
    warnings = [f"{what}: {count} of {len(runs)} runs" for what, count in counts.items() if count]
    pooled = [run.settings for group in groups if len(group) > 1 for run in group]
    unknown = {key for each in pooled for key, value in each.items() if references_in(value)}
    if keys := sorted(key for key in unknown if not any(map(names_credential, key.split(".")))):
        warnings.append(
            f"{', '.join(keys)} came from environment variables, whose values are not saved. "
            "Runs that differ only in those count as seeds of one setting"
        )
    return warnings


def number(value: Any) -> str:
    """Format a number to three significant digits, or as a whole number if it is 100 or more."""
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if abs(value) >= 100 and math.isfinite(value) else f"{value:.3g}"


def _template() -> jinja2.Template:
    def data_url(text: str) -> str:
        return "data:application/octet-stream;base64," + base64.b64encode(text.encode(errors="replace")).decode()

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rlpipe.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "data_url": data_url}
    environment.tests["share"] = is_share
    return environment.get_template("page.html")
