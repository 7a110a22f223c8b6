"""Env steps per second once learning has begun, beside an earlier commit, the peers, the limit and `rlpipe plan`."""

import functools
import json
import subprocess
import sys
import venv
from collections.abc import Callable, Collection
from statistics import median
from typing import Any

from commits import WORKING_TREE, Code, code_of, has_algorithm
from common import ROOT, in_process, replace_table, spread
from workloads import ALGORITHMS, SMALL_SAC, WORKLOADS, measure_ours

OVERRIDES = WORKLOADS | {"small_sac": SMALL_SAC}
PEERS = {"sb3": "SB3", "rllib": "RLlib", "rejax": "rejax", "rltools": "rltools", "plan": "`rlpipe plan`"}
# A peer is tried in each of its layouts on a workload, and counts with the best.
_USUAL = {"sb3": ["1", "2"], "rllib": ["0,1", "0,2", "1,1"]}
_LAYOUTS = {
    "cartpole": _USUAL | {"rejax": ["1", "2"]},  # it has no Atari, and its convolutions are slow on a CPU
    "minatar": _USUAL,
    "pong": _USUAL | {"sb3": ["1", "2", "2,processes"]},  # the other environments' steps cost less than a message
    "ppo": _USUAL,
    "small_sac": {"rltools": ["1", "2"]},
}
# rejax's pins do not fit beside rlpipe's, and rltools' MKL clashes with torch's.
_OWN_ENVIRONMENTS = {
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", "jax==0.5.3"],
    "rltools": ["rltools[mkl]==2.2.1", "gymnasium", "imageio", "mujoco", "packaging", "-c", f"{ROOT}/constraints.txt"],
}
_HEADLINES = {"cartpole": "CartPole", "pong": "Pong"}  # the workloads that the README shows
_COMMIT = "commit "  # and its hash, as the key of a baseline's rounds

Rates = dict[str, Any]


def measure(
    workload: str, seconds: float, rounds: int, peers: Collection[str] = PEERS, baseline: Code | None = None
) -> dict[str, Any]:
    """The sides take turns, since a shared machine's speed drifts. Every other round runs them in reverse."""
    from limit import Limit  # late, since it loads torch

    overrides, ours = OVERRIDES[workload], code_of(WORKING_TREE)

    def run(code: Code) -> Rates:
        rates = measure_ours(f"{workload}-{code.name}", overrides, seconds, code)
        del rates["config"]
        print(workload, code.name, rates, flush=True)
        return rates

    sides: dict[str, Callable[[], Rates]] = {}
    if baseline and workload in ALGORITHMS and has_algorithm(baseline, ALGORITHMS[workload]):
        sides[_COMMIT + baseline.name] = functools.partial(run, baseline)
    sides |= {"rlpipe": functools.partial(run, ours), "limit": Limit(overrides).measure}
    for peer, layouts in _LAYOUTS.get(workload, {}).items():
        if peer in peers:
            sides[peer] = functools.partial(_measure_peer, peer, workload, list(layouts), seconds)
    if "plan" in peers:
        command = [sys.executable, "-m", "rlpipe", "plan", *overrides, "--json"]
        sides["plan"] = lambda: json.loads(subprocess.check_output(command))
    result: dict[str, Any] = {side: [] for side in sides}
    for number in range(rounds):
        for side in reversed(sides) if number % 2 else sides:
            result[side].append(sides[side]())
    return result | {"code": ours.name}


def _measure_peer(peer: str, workload: str, layouts: list[str], seconds: float) -> Rates:
    """Try the `layouts`, and leave only the fastest in that list for the later rounds."""

    def run(layout: str) -> Rates:
        if peer in _OWN_ENVIRONMENTS:
            return in_process(f"{peer}_peer.py", layout, seconds, python=python_with(peer)) | {"layout": layout}
        return in_process("peers.py", peer, workload, layout, seconds) | {"layout": layout}

    best = max(map(run, layouts), key=lambda rates: rates["steps_per_s"])
    layouts[:] = [best["layout"]]
    return best


@functools.cache
def python_with(peer: str) -> str:
    folder = ROOT / "outputs" / peer
    python = str(folder / "bin" / "python")
    if not folder.exists():
        venv.create(folder, with_pip=True)
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*install, *_OWN_ENVIRONMENTS[peer]], check=True)
    return python


def speed(runs: list[Rates]) -> float:
    return median(rates["steps_per_s"] for rates in runs)


def each_round(runs: list[Rates]) -> str:
    """With the measured samples per insert in brackets."""
    held = [run["samples_per_insert"] for run in runs if "samples_per_insert" in run]
    return ", ".join(f"{run['steps_per_s']:,.0f}" for run in runs) + (f" ({median(held):.1f})" if held else "")


def titles_of(results: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Those of the sides that some workload has."""
    measured = sorted({side for result in results.values() for side in result})
    baselines = {side: side.removeprefix(_COMMIT) for side in measured if side.startswith(_COMMIT)}
    titles = {"rlpipe": "rlpipe", **baselines, **PEERS, "limit": "Limit"}
    return {side: title for side, title in titles.items() if side in measured}


def publish(results: dict[str, dict[str, Any]]) -> None:
    titles = titles_of(results)
    rows = {workload: _row(workload, result, titles) for workload, result in results.items()}
    head = ["Workload", "Env steps/s", *(f"÷ {title}" for title in list(titles.values())[1:])]
    replace_table("performance.md", "throughput", [head, *(list(row.values()) for row in rows.values())])
    headlines = [[title, rows[name]["rlpipe"], rows[name].get("sb3", "")] for name, title in _HEADLINES.items()]
    replace_table("../README.md", "speed", [["Training DQN on", "Env steps/s", "Times Stable-Baselines3"], *headlines])
    _plot(results, {side: title for side, title in titles.items() if side != "plan"})


def _row(workload: str, result: dict[str, Any], titles: dict[str, str]) -> dict[str, str]:
    """By side: rlpipe's rate, and the ratio of its median to each other side's."""
    ours = result["rlpipe"]
    ratios = {side: f"{speed(ours) / speed(result[side]):.2f}" if side in result else "" for side in titles}
    return {"workload": f"`{workload}`"} | ratios | {"rlpipe": spread([rates["steps_per_s"] for rates in ours])}


def _plot(results: dict[str, dict[str, Any]], titles: dict[str, str]) -> None:
    from matplotlib.figure import Figure

    columns = min(4, len(results))
    lines = -(-len(results) // columns)
    figure = Figure(figsize=(3.3 * columns, 2.8 * lines), layout="constrained")
    for place, (workload, result) in enumerate(results.items(), 1):
        axes = figure.add_subplot(lines, columns, place)
        speeds = {side: speed(result[side]) for side in titles if side in result}
        sides = sorted(speeds, key=speeds.__getitem__)
        colours = [{"rlpipe": "C0", "limit": "0.9"}.get(side, "0.65") for side in sides]
        axes.bar([titles[side] for side in sides], [speeds[side] for side in sides], color=colours)
        for bar, side in enumerate(sides):
            axes.plot([bar] * len(result[side]), [rates["steps_per_s"] for rates in result[side]], "k.", markersize=4)
        axes.set(title=workload)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("env steps/s", fontsize=10)
    figure.supxlabel("Bars are medians, and dots are rounds", fontsize=9)
    figure.savefig(ROOT / "docs" / "images" / "throughput.png", dpi=90)
