"""Env steps per second once learning has begun, beside the peers, the ceiling and `rlpipe plan`."""

import functools
import json
import subprocess
import sys
import venv
from statistics import median
from typing import Any

from common import ROOT, in_process, read_rows, replace_table, train
from matplotlib.figure import Figure

# Each peer is tried in each layout, and counts with its best.
LAYOUTS = {"sb3": ["1", "2"], "rllib": ["0,1", "0,2", "1,1"]}
SIDES = {
    "rlpipe": "rlpipe",
    "sb3": "SB3",
    "rllib": "RLlib",
    "rejax": "rejax",
    "ceiling": "Ceiling",
    "plan": "`rlpipe plan`",
}
_REJAX = ["rejax==0.1.3", "gymnax==0.0.9", "jax==0.5.3"]
SETTLE_S = 7  # for the warm-up, and for the loggers to load
_PONG_SETTLE_S = 20  # a slow machine takes most of that to make the first updates
_FIRST_UPDATES = 16  # the loss is recorded and checked among them
UPDATES = "num_updates_lifetime"
SAMPLED, TRAINED, TIME = "num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime", "time_total_s"


def measure_ours(name: str, overrides: list[str], seconds: float, settle_s: float = SETTLE_S) -> dict[str, float]:
    run_dir, _ = train(name, [*overrides, f"stop.time_s={settle_s + 1 + seconds}", "logger.videos=false"])
    rows = read_rows(run_dir / "metrics.jsonl")
    first, *_, last = (row for row in rows if row[UPDATES] >= _FIRST_UPDATES and row[TIME] > settle_s)
    sampled = last[SAMPLED] - first[SAMPLED]
    return {
        "steps_per_s": sampled / (last[TIME] - first[TIME]),
        "samples_per_insert": (last[TRAINED] - first[TRAINED]) / sampled,
    }


def _measure_peer(peer: str, workload: str, layout: str, seconds: float) -> dict[str, Any]:
    if peer == "rejax":
        return in_process("rejax_peer.py", layout, seconds, python=_python_with_rejax()) | {"layout": layout}
    return in_process("peers.py", peer, workload, layout, seconds) | {"layout": layout}


@functools.cache
def _python_with_rejax() -> str:
    """Its pins do not fit beside rlpipe's."""
    folder = ROOT / "outputs" / "rejax"
    python = str(folder / "bin" / "python")
    if not folder.exists():
        venv.create(folder, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *_REJAX], check=True)
    return python


def measure(workload: str, seconds: float, rounds: int) -> dict[str, Any]:
    """The sides take turns, since a shared machine's speed drifts. The first round picks each peer's layout."""
    layouts, recipe = dict(LAYOUTS), f"experiment=bench_{workload}"
    if workload == "pong":  # the other environments' steps cost less than a message
        layouts["sb3"] = [*layouts["sb3"], "2,processes"]
    if workload == "cartpole":  # it has no Atari, and its convolutions are slow on a CPU
        layouts["rejax"] = ["1", "2"]
    result: dict[str, Any] = {side: [] for side in ["rlpipe", *layouts, "plan", *["ceiling"] * (workload != "ppo")]}
    for _ in range(rounds):
        result["plan"].append(
            json.loads(subprocess.check_output([sys.executable, "-m", "rlpipe", "plan", recipe, "--json"]))
        )
        settle_s = _PONG_SETTLE_S if workload == "pong" else SETTLE_S
        result["rlpipe"].append(measure_ours(f"bench_{workload}", [recipe], seconds, settle_s))
        if "ceiling" in result:
            result["ceiling"].append(in_process("ceiling.py", workload, seconds))
        for peer, candidates in layouts.items():
            tried = [_measure_peer(peer, workload, layout, seconds) for layout in candidates]
            result[peer].append(best := max(tried, key=lambda rates: rates["steps_per_s"]))
            layouts[peer] = [best["layout"]]
    return result


def publish(results: dict[str, dict[str, Any]]) -> None:
    def speed(workload: str, side: str) -> float:
        return median(rates["steps_per_s"] for rates in results[workload][side])

    def rounds(runs: list[dict[str, Any]]) -> str:
        held = [run["samples_per_insert"] for run in runs if "samples_per_insert" in run]
        return ", ".join(f"{run['steps_per_s']:,.0f}" for run in runs) + (f" ({median(held):.1f})" if held else "")

    others = list(SIDES)[1:]
    ratios = [["rlpipe ÷", *(SIDES[side] for side in others)]]
    ratios += [
        [w, *(f"{speed(w, 'rlpipe') / speed(w, s):.2f}" if s in r else "" for s in others)] for w, r in results.items()
    ]
    rates = [["Env steps/s", *SIDES.values()]]
    rates += [[workload, *(rounds(result.get(side, [])) for side in SIDES)] for workload, result in results.items()]
    replace_table("performance.md", "ratios", ratios)
    replace_table("performance.md", "throughput", rates)

    figure = Figure(figsize=(3 * len(results), 2.8), layout="constrained")
    for axes, (workload, result) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        sides = [side for side in ("rllib", "sb3", "rejax", "rlpipe", "ceiling") if side in result]
        colours = [{"rlpipe": "C0", "ceiling": "0.9"}.get(side, "0.65") for side in sides]
        axes.bar([SIDES[side] for side in sides], [speed(workload, side) for side in sides], color=colours)
        for place, side in enumerate(sides):
            axes.plot([place] * len(result[side]), [rates["steps_per_s"] for rates in result[side]], "k.", markersize=4)
        axes.set(title=workload)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("env steps/s", fontsize=10)
    figure.supxlabel("Bars are medians, and dots are rounds", fontsize=9)
    figure.savefig(ROOT / "docs" / "images" / "throughput.png", dpi=90)
