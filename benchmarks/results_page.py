"""Draws benchmarks/results/ into the tables and plots of docs/results.md, and into the README's table of scores."""

from collections import defaultdict
from typing import Any

from common import ROOT, load, replace_table, spread
from matplotlib.figure import Figure
from tasks import TASKS, Task

Runs = list[dict[str, Any]]  # one for each seed

# The table that each of these rows goes into. Any other row joins the table of the row before it in TASKS.
_TABLES = {
    "cartpole": "control",
    "pong_apex": "atari",
    "asterix": "minatar",
    "acrobot": "control",
    "no_velocity": "memory",
    "long_previous": "long memory",
    "no_velocity_ppo": "memory",
    "deep_sea": "sparse",
    "cartpole_r2d2": "dense",
    "dpg_pendulum": "continuous",
    "ppo_cartpole": "on-policy",
    "cue_zero_state": "stored state",
}
_HEADLINES = ["cartpole", "pong_apex", "sticky_pong_apex", "sac_half_cheetah", "door_key"]
_PLOTS = {
    "pong": ["pong_apex", "pong_r2d2"],
    "sticky_pong": ["sticky_pong_apex", "sticky_pong_r2d2"],
    "atari": ["atari_pong", "atari_boxing", "atari_freeway", "atari_breakout"],
    "minatar": ["asterix", "breakout", "freeway", "seaquest", "space_invaders"],
    "control": ["cartpole", "acrobot", "lunar_lander"],
    "memory": ["no_velocity", "repeat_previous", "no_velocity_control", "repeat_previous_control"],
    "long_memory": ["long_previous", "long_first", "long_count", "t_maze"],
    "on_policy_memory": ["no_velocity_ppo", "no_velocity_impala"],
    "sparse": ["deep_sea", "door_key", "key_corridor", "door_key_shown"],
    "misleading": ["noisy_deep_sea", "noisy_door_key", "lock"],
    "sparse_controls": ["deep_sea_control", "door_key_control", "key_corridor_control"],
    "dpg": ["dpg_pendulum", "dpg_half_cheetah", "dpg_hopper"],
    "sac": ["sac_half_cheetah", "sac_hopper"],
    "ppo": ["ppo_cartpole", "ppo_acrobot", "ppo_pendulum", "a2c_cartpole"],
}


def redraw() -> None:
    results = {name: result["runs"] for name in TASKS if (result := load(name))}
    tables, table = defaultdict(list), ""
    for name in TASKS:
        table = _TABLES.get(name, table)
        if name in results:
            tables[table].append(_row(name, results[name]))
    for table, rows in tables.items():
        _write("results.md", table, rows)
    _write("../README.md", "headlines", [_headline(name, results[name]) for name in _HEADLINES])
    for plot, names in _PLOTS.items():
        if measured := [name for name in names if name in results]:
            figure = Figure(figsize=(4 * len(measured), 3.2), layout="constrained")
            panels = figure.subplots(1, len(measured), squeeze=False, sharey=plot.endswith("pong"))[0]
            for axes, name in zip(panels, measured, strict=True):
                _draw(axes, TASKS[name], results[name])
            figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
            figure.savefig(ROOT / "docs" / "images" / f"{plot}.png", dpi=90)


def against_target(target: float | None, runs: Runs) -> str:
    """A target is met only if the best policy of every seed reaches it."""
    if target is None:
        return ""
    missed = sum(run["best"]["mean"] < target for run in runs)
    return f"{target:g}, **missed** by {missed} of {len(runs)}" if missed else f"{target:g}, met"


def _write(page: str, table: str, rows: list[dict[str, str]]) -> None:
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    replace_table(page, table, [columns, *([row[column] for column in columns] for row in rows)])


def _row(name: str, runs: Runs) -> dict[str, str]:
    def each(which: str, key: str) -> list[float]:
        return [run[which][key] for run in runs]

    task = TASKS[name]
    form = ".2f" if all(abs(score) <= 1 for score in each("best", "mean")) else ".1f"
    return {
        "Row": f"`{name}`",
        "Task": task.title,
        "Algorithm": task.algorithm,
        "Limit": f"{task.seconds} s" if task.seconds else f"{task.env_steps:,} steps",
        "Seeds": str(len(runs)),
        "Best policy": spread(each("best", "mean"), form),
        "Target": against_target(task.target, runs),
        "Latest policy": spread(each("latest", "mean"), form),
        "Seconds to best": spread(each("best", "time_s")) if task.seconds else "",
        "1,000 steps to best": spread([steps / 1000 for steps in each("best", "env_steps")]),
    }


def _headline(name: str, runs: Runs) -> dict[str, str]:
    row = _row(name, runs)
    return {
        **{column: row[column] for column in ("Task", "Algorithm", "Seeds")},
        "Score": row["Best policy"],
        "Target": row["Target"],
        "From start to exit": spread([run["wall_s"] for run in runs], unit=" s"),
    }


def _draw(axes: Any, task: Task, runs: Runs) -> None:
    for index, run in enumerate(runs):
        color, labelled = f"C{index}", index == 0
        axes.plot(*zip(*run["evaluations"], strict=True), ".-", color=color, label=labelled * "greedy evaluation")
        if run["exploring"]:
            label = labelled * "last 100 exploring episodes"
            axes.plot(*zip(*run["exploring"], strict=True), color=color, alpha=0.3, label=label)
    if task.target is not None:
        axes.axhline(task.target, color="grey", linestyle="--", linewidth=1, label="target")
    axes.set(
        title=f"{task.title}, {task.algorithm}", xlabel="training time (s), a colour for each seed", ylabel="return"
    )
    axes.title.set_fontsize(10)
    axes.spines[["top", "right"]].set_visible(False)
