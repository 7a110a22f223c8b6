"""Env steps per second once learning has begun, beside Stable-Baselines3 and RLlib. Use a quiet machine."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from common import load, read_rows, replace_table, save, train
from peers import WORKLOADS

# Each peer is tried in each layout, and counts with its best.
LAYOUTS = {"sb3": ["1", "2"], "rllib": ["0,1", "0,2", "1,1"]}
SAMPLED, TRAINED, TIME = "num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime", "time_total_s"


def measure_ours(workload: str, seconds: float) -> dict[str, float]:
    run_dir, _ = train(f"bench_{workload}", [f"experiment=bench_{workload}", f"stop.time_s={seconds + 8}"])
    first, *_, last = (row for row in read_rows(run_dir / "metrics.jsonl") if row[TRAINED])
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


def table_row(workload: str, result: dict[str, Any]) -> list[str]:
    def cell(rates: dict[str, float]) -> str:
        return f"{rates['steps_per_s']:,.0f} ({rates['samples_per_insert']:.2f})"

    ours, row = result["rlpipe"], [workload, cell(result["rlpipe"])]
    for peer in LAYOUTS:
        best = max(result.get(peer, {}).values(), key=lambda rates: rates["steps_per_s"], default=None)
        row += [cell(best), f"{ours['steps_per_s'] / best['steps_per_s']:.2f}x"] if best else ["not run", ""]
    return [*row, result["machine"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--seconds", type=float, default=15, help="of each measurement")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}")
    for workload in args.workloads or WORKLOADS:
        result: dict[str, Any] = {"rlpipe": measure_ours(workload, args.seconds)}
        for peer in LAYOUTS if workload == "cartpole" else ["sb3"]:
            result[peer] = {layout: measure_peer(peer, workload, layout, args.seconds) for layout in LAYOUTS[peer]}
        save(f"throughput_{workload}", result)
    rows = [["Workload", "rlpipe", "SB3 DQN", "rlpipe ÷ SB3", "RLlib DQN", "rlpipe ÷ RLlib", "Machine"]]
    rows += [table_row(name, saved) for name in WORKLOADS if (saved := load(f"throughput_{name}"))]
    print("\n".join(" | ".join(row) for row in rows))
    replace_table("benchmarks.md", "throughput", rows)


if __name__ == "__main__":
    main()
