"""Env steps per second once learning has begun, beside Stable-Baselines3 and RLlib. Use a quiet machine."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from common import load, read_rows, replace_table, save, train
from peers import WORKLOADS

# Each peer is tried in each layout, and counts with its best.
LAYOUTS = {"sb3": ["1", "2"], "rllib": ["0,1", "0,2", "1,1"]}
SETTLE_S = 7  # for the warm-up, and for the loggers to load
SAMPLED, TRAINED, TIME = "num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime", "time_total_s"


def measure_ours(workload: str, seconds: float) -> dict[str, float]:
    run_dir, _ = train(f"bench_{workload}", [f"experiment=bench_{workload}", f"stop.time_s={SETTLE_S + 1 + seconds}"])
    first, *_, last = (row for row in read_rows(run_dir / "metrics.jsonl") if row[TRAINED] and row[TIME] > SETTLE_S)
    sampled = last[SAMPLED] - first[SAMPLED]
    return {
        "steps_per_s": sampled / (last[TIME] - first[TIME]),
        "samples_per_insert": (last[TRAINED] - first[TRAINED]) / sampled,
    }


def measure_peer(peer: str, workload: str, layout: str, seconds: float) -> dict[str, float]:
    command = [sys.executable, str(Path(__file__).with_name("peers.py")), peer, workload, layout, str(seconds)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rates = json.loads(output.splitlines()[-1])
    print(peer, workload, layout, rates, flush=True)
    return rates


def measure(workload: str, seconds: float, rounds: int) -> dict[str, Any]:
    """The sides take turns, since a shared machine's speed drifts. The first round picks each peer's layout."""
    layouts = {peer: LAYOUTS[peer] for peer in (LAYOUTS if workload in ("cartpole", "ppo") else ["sb3"])}
    result: dict[str, Any] = {side: [] for side in ("rlpipe", *layouts)}
    for _ in range(rounds):
        result["rlpipe"].append(measure_ours(workload, seconds))
        for peer, candidates in layouts.items():
            tried = [measure_peer(peer, workload, layout, seconds) | {"layout": layout} for layout in candidates]
            result[peer].append(best := max(tried, key=lambda rates: rates["steps_per_s"]))
            layouts[peer] = [best["layout"]]
    return result


def table_row(workload: str, result: dict[str, Any]) -> list[str]:
    def cell(side: str) -> str:
        ratio = median(rates["samples_per_insert"] for rates in result[side])
        return ", ".join(f"{rates['steps_per_s']:,.0f}" for rates in result[side]) + f" ({ratio:.2f})"

    def speed(side: str) -> float:
        return median(rates["steps_per_s"] for rates in result[side])

    row = [workload, cell("rlpipe")]
    for peer in LAYOUTS:
        row += [cell(peer), f"**{speed('rlpipe') / speed(peer):.2f}**"] if peer in result else ["not run", ""]
    return [*row, result["machine"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--seconds", type=float, default=10, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}")
    for workload in args.workloads or WORKLOADS:
        save(f"throughput_{workload}", measure(workload, args.seconds, args.rounds))
    rows = [["Workload", "rlpipe", "SB3", "rlpipe ÷ SB3", "RLlib", "rlpipe ÷ RLlib", "Machine"]]
    rows += [table_row(name, saved) for name in WORKLOADS if (saved := load(f"throughput_{name}"))]
    print("\n".join(" | ".join(row) for row in rows))
    replace_table("benchmarks.md", "throughput", rows)


if __name__ == "__main__":
    main()
