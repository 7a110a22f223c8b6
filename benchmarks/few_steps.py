"""Reruns rows of the table in docs/choosing.md: few_steps.py ROW ... [--seeds N ...]."""

import argparse
import json
from typing import Any, NamedTuple

from common import load, machine, read_rows, replace_table, save, train

_RECIPE = "experiment=few_steps cluster=inline"


class Row(NamedTuple):
    task: str
    algorithm: str
    target: float
    env_steps: int
    overrides: str


# A run stops early a little above its target, so that its score on fresh episodes still reaches it.
ROWS = {
    "pendulum": Row("Pendulum", "SAC", -200, 4_000, f"{_RECIPE} algorithm=sac env=pendulum stop.eval_return=-180"),
    "cartpole": Row("CartPole", "Ape-X", 475, 10_000, f"{_RECIPE} env=cartpole"),
    "acrobot": Row("Acrobot", "Ape-X", -100, 20_000, f"{_RECIPE} env=gym env.id=Acrobot-v1 stop.eval_return=-92"),
    "lunar_lander": Row(
        "LunarLander", "Ape-X", 200, 100_000, f"{_RECIPE} env=gym env.id=LunarLander-v3 stop.eval_return=220"
    ),
    "half_cheetah": Row("HalfCheetah", "SAC", 6_500, 100_000, f"{_RECIPE} algorithm=sac env=gym env.id=HalfCheetah-v5"),
    "sleepy_pendulum": Row(
        "Pendulum that sleeps 50 ms a step",
        "SAC's defaults, on Ray",
        -200,
        5_000,
        "algorithm=sac env=gym env.id=benchmarks.sleepy:SleepyPendulum-v0",
    ),
}


def run(name: str, seed: int) -> dict[str, Any]:
    row = ROWS[name]
    overrides = [*row.overrides.split(), f"stop.env_steps={row.env_steps}", f"seed={seed}", "logger=none"]
    run_dir, _ = train(f"few-{name}-{seed}", overrides)
    score = json.loads((run_dir / "summary.json").read_text())["score"]
    last = read_rows(run_dir / "evaluations.jsonl")[-1]
    return {"score": score, "env_steps": last["env_steps"], "updates": last["updates"], "machine": machine()}


def redraw(results: dict[str, Any]) -> None:
    rows = [["Row", "Task", "Algorithm", "Target", "Budget", "Score (95% interval), by seed", "Env steps", "Updates"]]
    for name, row in ROWS.items():
        if runs := [run for _, run in sorted(results.get(name, {}).items())]:
            scores = "; ".join("{mean:,.0f} ({low:,.0f} to {high:,.0f})".format(**run["score"]) for run in runs)
            counts = ["; ".join(f"{run[key]:,}" for run in runs) for key in ("env_steps", "updates")]
            rows.append(
                [f"`{name}`", row.task, row.algorithm, f"{row.target:,}", f"{row.env_steps:,}", scores, *counts]
            )
    replace_table("choosing.md", "few_steps", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    for name in args.rows:
        for seed in args.seeds:
            found, results = run(name, seed), load("few_steps") or {}
            save("few_steps", results | {name: results.get(name, {}) | {str(seed): found}})
    redraw(load("few_steps") or {})


if __name__ == "__main__":
    main()
