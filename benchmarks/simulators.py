"""Reruns rows of the tables in docs/batched.md and docs/agents.md: simulators.py ROW ... [--seeds N ...]."""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import ROOT, job_of, load, machine, replace_table, save, train

_POINTS = ["env=gym", "env._target_=benchmarks.simulator_tasks.Points", "cluster.num_envs_per_env_runner=4096"]
_CHEETAH = ["env=gym", "env._target_=envpool.make_gymnasium", "+env.kwargs.task_id=HalfCheetah-v4"]
_SPEAKER, _SPREAD, _TAG = (
    ["env=pettingzoo", f"env.id=mpe2:mpe/simple_{name}-v4"] for name in ("speaker_listener", "spread", "tag")
)
_WEATHER = ["env=pettingzoo", "env._target_=benchmarks.simulator_tasks.Weather"]
_PPO, _BLIND = ["algorithm=ppo"], ["algorithm=ppo", "env.global_state=false"]
_HALF_A_MILLION = ["stop.env_steps=5e5", "cluster=inline"]
_FIVE_MINUTES = ["stop.env_steps=null", "stop.time_s=300"]
_SPEAKER, _SPREAD = [*_SPEAKER, *_FIVE_MINUTES, "stop.eval_return=-18"], [*_SPREAD, *_HALF_A_MILLION]
_FIRST_POLICY = 50_000  # env steps, at which a game is first evaluated
# The page, the task, the algorithm, the budget, and the overrides.
ROWS = {
    "points_apex": ("batched.md", "Points, 4,096 copies", "Ape-X", "1M steps", _POINTS),
    "points_ppo": ("batched.md", "Points, 4,096 copies", "PPO", "1M steps", [*_PPO, *_POINTS]),
    "cheetah": (
        "batched.md",
        "EnvPool's HalfCheetah, 32 copies",
        "PPO",
        "Up to 3,300, or 300 s",
        [*_PPO, *_CHEETAH, *_FIVE_MINUTES, "stop.eval_return=3300"],
    ),
    "speaker_ppo": ("agents.md", "simple_speaker_listener", "PPO", "Up to -18, or 300 s", [*_PPO, *_SPEAKER]),
    "speaker_apex": ("agents.md", "simple_speaker_listener", "Ape-X", "Up to -18, or 300 s", _SPEAKER),
    "spread": ("agents.md", "simple_spread", "PPO", "500k steps, inline", [*_PPO, *_SPREAD]),
    "spread_blind": ("agents.md", "simple_spread", "PPO without the state", "500k steps, inline", [*_BLIND, *_SPREAD]),
    "weather": (
        "agents.md",
        "Weather",
        "PPO",
        "200k steps, inline",
        [*_PPO, *_WEATHER, "stop.env_steps=2e5", "cluster=inline"],
    ),
    "weather_blind": (
        "agents.md",
        "Weather",
        "PPO without the state",
        "200k steps, inline",
        [*_BLIND, *_WEATHER, "stop.env_steps=2e5", "cluster=inline"],
    ),
}


def _train(name: str, seed: int, overrides: list[str]) -> tuple[Path, dict[str, Any]]:
    run_dir, _ = train(f"{name}-{seed}", [*overrides, f"seed={seed}", "logger=none"])
    summary = json.loads((run_dir / "summary.json").read_text())
    return run_dir, {"score": summary["score"], "time_s": summary["metrics"]["time_total_s"], "machine": machine()}


def run_tag(seed: int) -> dict[str, Any]:
    """Each side's first and best policies, against random players and against the other side's best policy."""
    run_dir, run = _train(
        "tag",
        seed,
        [*_TAG, "stop.env_steps=3e5", "cluster=inline", f"checkpoint.snapshot_every_env_steps={_FIRST_POLICY}"],
    )
    for against, opponent in (("random", "null"), ("best", run_dir)):
        for which, checkpoint in (("first", _FIRST_POLICY), ("best", "best")):
            options = ["--json", "--episodes=300", f"--checkpoint={checkpoint}", f"evaluation.opponent={opponent}"]
            output = subprocess.check_output([sys.executable, "-m", "rlpipe", "eval", str(run_dir), *options], cwd=ROOT)
            run[f"{which} against {against}"] = json.loads(output)["policy_returns"]
    return run


def collecting_rate(overrides: list[str], seconds: float = 5) -> float:
    """The env steps a second at which one runner, on one thread, acts and makes fragments."""
    import torch

    from rlpipe.acting.env_runner import EnvRunner

    torch.set_num_threads(1)
    runner = EnvRunner(job_of([*overrides, "cluster=inline"]), 0)
    for _ in range(5):
        runner.sample()
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        steps += runner.sample().env_steps
    return steps / elapsed


def redraw(results: dict[str, Any]) -> None:
    for page in ("batched.md", "agents.md"):
        rows = [["Row", "Task", "Algorithm", "Budget", "Score (95% interval), by seed", "Seconds"]]
        for name, (its_page, *about, _) in ROWS.items():
            if its_page == page and (runs := [run for _, run in sorted(results.get(name, {}).items())]):
                scores = "; ".join("{mean:,.1f} ({low:,.1f} to {high:,.1f})".format(**run["score"]) for run in runs)
                rows.append([f"`{name}`", *about, scores, "; ".join(f"{run['time_s']:.0f}" for run in runs)])
        replace_table(page, "simulators", rows)
    columns = [f"{which} against {against}" for against in ("random", "best") for which in ("first", "best")]
    rows = [["Seed", "Policy", *(column.capitalize() for column in columns)]]
    for seed, run in sorted(results.get("tag", {}).items()):
        rows += [[seed, f"`{name}`", *(f"{run[key][name]:.1f}" for key in columns)] for name in run[columns[0]]]
    replace_table("agents.md", "tag", rows)
    rates = [[name, f"{rate:,.0f}"] for name, rate in results.get("collecting", {}).items()]
    replace_table("batched.md", "collecting", [["Algorithm", "Env steps/s"], *rates])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=[*ROWS, "tag", "collecting"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    for name in args.rows:
        if name == "collecting":
            found = {"Ape-X": collecting_rate(_POINTS), "PPO": collecting_rate([*_PPO, *_POINTS])}
        else:
            run = run_tag if name == "tag" else lambda seed, name=name: _train(name, seed, ROWS[name][-1])[1]
            is_inline = name == "tag" or "cluster=inline" in ROWS[name][-1]  # such a run takes one core
            with ThreadPoolExecutor(os.cpu_count() if is_inline else 1) as pool:
                found = dict(zip(map(str, args.seeds), pool.map(run, args.seeds), strict=True))
        results = load("simulators") or {}
        save("simulators", results | {name: results.get(name, {}) | found})
    redraw(load("simulators") or {})


if __name__ == "__main__":
    main()
