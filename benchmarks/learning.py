"""Reruns rows of docs/results.md, then redraws their plots and the tables. With no row, only redraws."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from common import ROOT, load, machine, read_rows, save, train
from door_key import DEMONSTRATIONS, write_demonstrations
from tasks import TASKS, Task

_CURVE_POINTS = 100


def run_seed(name: str, task: Task, seed: int) -> dict[str, Any]:
    if DEMONSTRATIONS in task.overrides:
        write_demonstrations(ROOT / DEMONSTRATIONS)
    limits = {"time_s": task.seconds, "env_steps": task.env_steps, "eval_return": task.enough}
    stop = [f"stop.{key}={json.dumps(limit)}" for key, limit in limits.items()]
    # CartPole's row is the bare command, which must end by itself.
    run_dir, wall_s = train(
        f"{name}-{seed}", [*task.overrides.split(), *(stop if task.overrides else []), f"seed={seed}"]
    )
    rows = read_rows(run_dir / "metrics.jsonl")
    exploring = [(row["time_total_s"], row["env_runners/episode_return_mean"]) for row in rows]
    return {
        "seed": seed,
        "machine": machine(),
        "wall_s": round(wall_s, 1),
        **score(run_dir, task.episodes, seed),
        "evaluations": _rounded([(row["time_s"], row["mean"]) for row in read_rows(run_dir / "evaluations.jsonl")]),
        "exploring": _rounded(exploring[:: -(-len(exploring) // _CURVE_POINTS)]),
    }


def score(run_dir: Path, episodes: int, seed: int) -> dict[str, Any]:
    """The best and the latest policy, on episodes that played no part in choosing either."""
    command = [
        sys.executable,
        "-m",
        "rlpipe",
        "eval",
        str(run_dir),
        "--json",
        f"--episodes={episodes}",
        f"--seed={seed}",
    ]
    scorers = {
        which: subprocess.Popen([*command, f"--checkpoint={which}"], stdout=subprocess.PIPE, cwd=ROOT)
        for which in ("best", "latest")
    }
    scores = {which: json.loads(scorer.communicate()[0]) for which, scorer in scorers.items()}
    return {which: {key: round(s[key], 3) for key in ("mean", "time_s", "env_steps")} for which, s in scores.items()}


def _rounded(points: list[tuple[float, float | None]]) -> list[list[float]]:
    return [[round(time, 1), round(value, 3)] for time, value in points if value is not None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=" ".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", help="rerun these seeds, and keep the row's others")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(TASKS):
        parser.error(f"unknown row {unknown.pop()}")
    for name in args.rows:
        kept = (load(name) or {}).get("runs", []) if args.seeds else []
        runs = {run["seed"]: run for run in kept}
        for seed in args.seeds or range(TASKS[name].seeds):
            run = runs[seed] = run_seed(name, TASKS[name], seed)
            print(
                f"{name}, seed {seed}: best {run['best']}, latest {run['latest']}, {run['wall_s']} s in all", flush=True
            )
            save(name, {"runs": [runs[seed] for seed in sorted(runs)]})

    from results_page import redraw

    redraw()


if __name__ == "__main__":
    main()
