"""The report's figures, as SVG. Their labels stay text, and are not converted to paths."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from rlpipe.report.statistics import Band
from rlpipe.report.study import Ranking, show
from rlpipe.spec import metrics

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255", "#999933", "#444444")
GREY = "#999999"
AXES = {"env_steps": "env steps", "time_s": "seconds of training"}

_WIDTH = 10  # inches
_PANELS_IN_A_ROW, _MOST_NAMED_VALUES = 3, 4
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rlpipe",  # so that the same runs give the same bytes
    "text.parse_math": False,  # otherwise a $ in a name would start a formula
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,  # otherwise returns of 10,000.1 and 10,000.3 are labelled 0.1 and 0.3
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    # The browser draws the text, so we ignore the warnings about glyphs that matplotlib's font lacks.
    with matplotlib.rc_context(), warnings.catch_warnings(action="ignore", category=UserWarning):
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        yield


@_styled()
def curves(
    label: str,
    bands: Mapping[str, Mapping[str, Band]],  # axis -> setting -> band
    failed: Mapping[str, Sequence[np.ndarray]],  # axis -> curves [N, 2]
    colours: Mapping[str, str],  # of the settings to draw
    steps_label: str | None = None,  # for runs that count something other than env steps
) -> str:
    handles = [
        Line2D([], [], color=colour, label=_label(setting, 70))
        for setting, colour in colours.items()
        if any(setting in by_setting for by_setting in bands.values())
    ]
    if any(failed.values()):
        handles.append(Line2D([], [], color=GREY, linestyle=":", label="a run that failed"))
    lines = sum(str(handle.get_label()).count("\n") + 1 for handle in handles)
    figure = Figure((_WIDTH, 3.1 + 0.1 * lines))
    for axes, (axis, axis_label) in zip(figure.subplots(1, 2, sharey=True), AXES.items(), strict=True):
        for setting, colour in colours.items():
            if band := bands[axis].get(setting):
                _draw_band(axes, band, colour)
        for curve in failed[axis]:
            axes.plot(*curve.T, ":", color=GREY, marker="x", markevery=[-1])
        axes.set(xlabel=axis_label, xlim=(0, None))
        axes.grid()
    figure.axes[0].set(xlabel=steps_label or AXES["env_steps"], ylabel=label)
    figure.axes[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(handles=handles, loc="outside lower center", ncols=2)
    return _svg(figure)


def _draw_band(axes: Any, band: Band, colour: str) -> None:
    whole = max(1, int((band.runs == band.num_curves).sum()))  # the number of points before any run has ended
    axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.15, linewidth=0)
    axes.plot(band.x[:whole], band.mean[:whole], color=colour, marker="o" if whole == 1 else "")
    axes.plot(band.x[whole - 1 :], band.mean[whole - 1 :], "--", color=colour)
    if len(band.x) == 1:
        axes.vlines(band.x, band.low, band.high, color=colour, alpha=0.4)


@_styled()
def intervals(ranking: Ranking, colours: Mapping[str, str]) -> str:
    standings = [standing for standing in ranking.standings if standing.setting in colours]
    figure, (axes,) = _rows([standing.setting for standing in standings], 1)
    for y, standing in enumerate(standings):
        if interval := standing.iqm.interval:
            axes.barh(y, interval[1] - interval[0], 0.6, interval[0], color=colours[standing.setting], alpha=0.3)
        axes.plot(standing.scores, [y] * len(standing.scores), "o", color=colours[standing.setting], markersize=3.5)
        axes.vlines(standing.iqm.value, y - 0.3, y + 0.3, color="black")
    axes.use_sticky_edges = False
    axes.set_xlabel(f"{ranking.unit}: runs, IQM and its 95% interval")
    return _svg(figure)


@_styled()
def scores_by_key(ranking: Ranking, keys: Sequence[str], colours: Mapping[str, str]) -> str:
    """A panel for each key, with each run's score and interval against its value of that key."""
    columns = min(len(keys), _PANELS_IN_A_ROW)
    rows = -(-len(keys) // columns)
    figure = Figure((_WIDTH, 0.4 + 2.6 * rows))
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
    first, *rest = ranking.standings
    kinds = [
        ([run for standing in rest for run in standing.runs], GREY, "o", "a run"),
        (first.runs, colours[first.setting], "D", "a run of the first setting"),
    ]
    for axes, key in zip(panels.flat, keys, strict=False):
        place = _scale_x(axes, [run.settings[key] for runs, *_ in kinds for run in runs if key in run.settings])
        for runs, colour, marker, _ in kinds:
            points = [(place(run.settings[key]), run.score, run.interval) for run in runs if key in run.settings]
            axes.plot(
                [x for x, *_ in points], [y for _, y, _ in points], marker, color=colour, markersize=4.5, alpha=0.8
            )
            if bars := [(x, *interval) for x, _, interval in points if interval]:
                axes.vlines(*zip(*bars, strict=True), color=colour, alpha=0.4)
        axes.set_xlabel(_label(key, 40))
        axes.grid()
    for axes in panels.flat[len(keys) :]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel(_label(ranking.unit, 30))
    handles = [
        Line2D([], [], color=colour, marker=marker, linestyle="", label=label) for _, colour, marker, label in kinds
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=2)
    return _svg(figure)


def _scale_x(axes: Any, values: Sequence[Any]) -> Callable[[Any], float]:
    """Set up the x axis for a key's values, and return a function that maps a value to its position."""
    if all(type(value) in (int, float) and math.isfinite(value) for value in values):
        if values and 0 < 9.99 * min(values) < max(values):
            axes.set_xscale("log")
        if len(set(values)) <= _MOST_NAMED_VALUES:
            axes.set_xticks(sorted(set(values)))
        elif all(type(value) is int for value in values) and axes.get_xscale() == "linear":
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        return float
    names = sorted(set(map(show, values)), key=lambda name: (len(name), name))
    is_crowded = sum(map(len, names)) > 30
    axes.set_xticks(range(len(names)), [_label(name, 20) for name in names], rotation=90 * is_crowded)
    axes.set_xlim(-0.5, len(names) - 0.5)
    return lambda value: names.index(show(value))


@_styled()
def histories(key: str, members: Mapping[str, np.ndarray]) -> str:  # [N, 2] each: env step, and the new value
    """Each population member's value of `key` over time, with a dot where it copied another member's weights."""
    figure = Figure((_WIDTH, 3.1 + 0.1 * min(len(members), len(COLOURS))))
    axes = figure.subplots()
    for index, (name, points) in enumerate(members.items()):
        colour, label = (COLOURS[index], _label(name, 70)) if index < len(COLOURS) else (GREY, None)
        (line,) = axes.step(*points.T, where="post", color=colour, alpha=0.8, marker="o", markevery=slice(1, -1))
        line.set_label(label and f" {label}")  # matplotlib hides a label that begins with an underscore
    values = np.concatenate(list(members.values()))[:, 1]
    scale = "log" if 0 < 9.99 * values.min() < values.max() else "linear"
    axes.set(xlabel=AXES["env_steps"], xlim=(0, None), ylabel=_label(key, 40), yscale=scale)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid()
    figure.legend(loc="outside lower center", ncols=2)
    return _svg(figure)


@_styled()
def time_shares(labels: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    figure, panels = _rows(labels, 2)
    for axes, key, title in zip(
        panels, (metrics.RUNNER_WAIT, metrics.LEARNER_WAIT), ("env runners", "learner"), strict=True
    ):
        waiting = np.array([row[key] for row in rows], float)
        axes.barh(range(len(rows)), 1 - waiting, 0.6, color="#4a6785", label="working")
        axes.barh(range(len(rows)), waiting, 0.6, 1 - waiting, color="#d9dee4", label="waiting")
        axes.set(xlim=(0, 1), xlabel=f"{title}: share of time")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return _svg(figure)


def _rows(names: Sequence[str], panels: int) -> tuple[Figure, Any]:
    """Panels side by side, with a named row for each setting."""
    labels = [_label(name, 50) for name in names]
    height = 0.16 + 0.16 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((_WIDTH, 0.65 + height * len(labels)))
    all_axes = figure.subplots(1, panels, sharey=True, squeeze=False)[0]
    all_axes[0].set_yticks(range(len(labels)), labels)
    all_axes[0].set_ylim(len(labels) - 0.5, -0.5)
    for axes in all_axes:
        axes.grid(axis="x")
    return figure, all_axes


def _label(name: str, width: int) -> str:
    printable = "".join(character if character.isprintable() else " " for character in name)  # XML refuses the rest
    return textwrap.fill(printable, width, max_lines=6, placeholder=" ...", break_on_hyphens=False)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
