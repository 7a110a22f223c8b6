"""Twelve trials one by one, as one sweep, and with ASHA: sweeps.py [ENV_STEPS]. Writes the table in docs/sweeps.md."""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import yaml
from common import machine, read_rows, replace_table, save, train

RATES = ["1e-5", "1e-4", "3e-4", "1e-3", "3e-3", "3e-2"]
SEEDS = ["0", "1"]
ENV_STEPS = 90_000


def cpu_seconds() -> float:
    """Of the whole machine."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def describe(folders: list[Path], seconds: float) -> dict[str, Any]:
    scores: dict[float, list[float]] = {}
    spans, env_steps, stopped = [], 0, 0
    for folder in folders:
        summary, rows = json.loads((folder / "summary.json").read_text()), read_rows(folder / "metrics.jsonl")
        rate = yaml.safe_load((folder / "config.yaml").read_text())["algorithm"]["lr"]
        scores.setdefault(rate, []).append(summary["metrics"]["evaluation/episode_return_mean"])
        spans.append((rows[-1]["timestamp"] - rows[-1]["time_total_s"], rows[-1]["timestamp"]))
        env_steps += summary["metrics"]["num_env_steps_sampled_lifetime"]
        stopped += summary["reason"] == "stopped early"
    means = {rate: statistics.fmean(values) for rate, values in sorted(scores.items())}
    return {
        "seconds": seconds,
        "most_at_once": max(sum(start <= moment < end for start, end in spans) for moment, _ in spans),
        "env_steps": env_steps,
        "stopped_early": stopped,
        "means": list(means.items()),
    }


def main(env_steps: int) -> None:
    shared = ["cluster=inline", "logger=none", f"stop.env_steps={env_steps}", "stop.eval_return=null"]
    shared += [f"evaluation.every_env_steps={env_steps // 9}", "evaluation.episodes=16"]
    grid = ["-m", *shared, f"algorithm.lr={','.join(RATES)}", f"seed={','.join(SEEDS)}"]
    before = cpu_seconds()
    time.sleep(3)
    result: dict[str, Any] = {"cores_busy_before": (cpu_seconds() - before) / 3, "ways": {}}
    runs = [
        train(f"one-by-one-{rate}-{seed}", [*shared, f"algorithm.lr={rate}", f"seed={seed}"])
        for rate in RATES
        for seed in SEEDS
    ]
    result["ways"]["One by one"] = describe([folder for folder, _ in runs], sum(seconds for _, seconds in runs))
    for way, choice in [("`rlpipe -m`", "grid"), ("`rlpipe -m sweep=asha`", "asha")]:
        folder, seconds = train(f"sweep-{choice}", [*grid, f"sweep={choice}"])
        result["ways"][way] = describe([path.parent for path in folder.glob("*/summary.json")], seconds)

    rows = [["", "Wall time", "Trials at once", "Env steps", "Stopped early", "Best `algorithm.lr`", "Its mean return"]]
    for way, one in result["ways"].items():
        rate, mean = max(one["means"], key=lambda pair: pair[1])
        counts = [f"{one[key]:,}" for key in ("most_at_once", "env_steps", "stopped_early")]
        rows.append([way, f"{one['seconds']:.0f} s", *counts, f"{rate:g}", f"{mean:.0f}"])
    print(f"{machine()}; other work kept {result['cores_busy_before']:.1f} of {os.cpu_count()} busy at the start")
    if env_steps == ENV_STEPS:
        save("sweeps", result)
        replace_table("sweeps.md", "sweeps", rows)
    else:
        print(*(" | ".join(row) for row in rows), sep="\n")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else ENV_STEPS)
