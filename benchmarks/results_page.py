"""Draws benchmarks/results/ into the tables and plots of docs/results.md."""

from string import ascii_uppercase
from typing import Any

from common import ROOT, load, replace_table
from matplotlib.figure import Figure
from tasks import TASKS, Task

_PLOTS = {
    "pong": ["pong_apex", "pong_r2d2"],
    "sticky_pong": ["sticky_pong_apex", "sticky_pong_r2d2"],
    "atari": ["atari_boxing", "atari_freeway", "atari_breakout"],
    "minatar": ["asterix", "breakout", "freeway", "seaquest", "space_invaders"],
    "control": ["cartpole", "acrobot", "lunar_lander"],
    "memory": ["no_velocity", "repeat_previous", "no_velocity_control", "repeat_previous_control"],
    "long_memory": ["long_previous", "long_first", "long_count"],
    "on_policy_memory": ["no_velocity_ppo", "no_velocity_impala"],
    "sparse": ["deep_sea", "door_key", "key_corridor", "door_key_shown"],
    "sparse_controls": ["deep_sea_control", "door_key_control", "key_corridor_control"],
    "dpg": ["dpg_pendulum", "dpg_half_cheetah", "dpg_hopper"],
    "sac": ["sac_half_cheetah", "sac_hopper"],
    "ppo": ["ppo_cartpole", "ppo_acrobot", "ppo_pendulum", "a2c_cartpole"],
}


def redraw() -> None:
    results = {name: result for name in TASKS if (result := load(name))}
    machines = sorted({run["machine"] for result in results.values() for run in result["runs"]})
    letters = dict(zip(machines, ascii_uppercase, strict=False))
    rows = [_row(name, result["runs"], letters) for name, result in results.items()]
    replace_table("results.md", "learning", [list(rows[0]), *(list(row.values()) for row in rows)])
    replace_table("results.md", "machines", [["Machine", "Is"], *([letters[name], name] for name in machines)])
    for plot, names in _PLOTS.items():
        if measured := [name for name in names if name in results]:
            figure = Figure(figsize=(4 * len(measured), 3.2), layout="constrained")
            panels = figure.subplots(1, len(measured), squeeze=False, sharey=plot.endswith("pong"))[0]
            for axes, name in zip(panels, measured, strict=True):
                _draw(axes, TASKS[name], results[name]["runs"])
            figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
            figure.savefig(ROOT / "docs" / "images" / f"{plot}.png", dpi=90)


def _row(name: str, runs: list[dict[str, Any]], letters: dict[str, str]) -> dict[str, str]:
    def each(which: str, key: str, form: str, unit: int = 1) -> str:
        return ", ".join(format(run[which][key] / unit, form) for run in runs)

    task = TASKS[name]
    form = ".2f" if all(abs(run["best"]["mean"]) <= 1 for run in runs) else ".1f"
    return {
        "Row": f"`{name}`",
        "Task": task.title,
        "Algorithm": task.algorithm,
        "Target": "" if task.target is None else f"{task.target:g}",
        "Limit": f"{task.seconds} s" if task.seconds else f"{task.env_steps:,} steps",
        "Seeds": ", ".join(str(run["seed"]) for run in runs),
        "Machine": ", ".join(letters[run["machine"]] for run in runs),
        "Best policy": each("best", "mean", form),
        "Latest policy": each("latest", "mean", form),
        "Best reached at (s)": each("best", "time_s", ".0f"),
        "After (1,000 steps)": each("best", "env_steps", ".0f", 1000),
    }


def _draw(axes: Any, task: Task, runs: list[dict[str, Any]]) -> None:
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
