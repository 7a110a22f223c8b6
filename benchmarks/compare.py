"""Runs two commits in turn on the throughput workloads, and prints how fast the second is beside the first."""

import argparse
from typing import Any

from commits import WORKING_TREE, Code, code_of, has_algorithm
from common import markdown
from throughput import each_round, speed
from workloads import ALGORITHMS, WORKLOADS, measure_ours

_PLACES = ("run_dir", "work_dir")  # they differ between any two runs


def compare(workload: str, codes: list[Code], seconds: float, rounds: int) -> list[list[dict[str, float]]]:
    """The rounds of each commit. The two take turns to go first, so that a drift in speed favours neither."""
    runs: list[list[dict[str, float]]] = [[], []]
    configs: list[dict[str, Any]] = [{}, {}]
    for number in range(rounds):
        for side in (1, 0) if number % 2 else (0, 1):
            rates = measure_ours(f"{workload}-{codes[side].name}", WORKLOADS[workload], seconds, codes[side])
            configs[side] = rates.pop("config")
            runs[side].append(rates)
            print(f"{workload}, round {number + 1}, {codes[side].name}: {each_round([rates])}", flush=True)
    for key, (first, second) in differences(*configs).items():
        print(f"{workload}: {key} is {first} at {codes[0].name}, and {second} at {codes[1].name}")
    return runs


def differences(first: dict[str, Any], second: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The settings that both configs have, with other values. They may mean that the work differs."""
    found = {}
    for key in (key for key in first if key in second and key not in _PLACES):
        if isinstance(first[key], dict) and isinstance(second[key], dict):
            found |= {f"{key}.{inner}": pair for inner, pair in differences(first[key], second[key]).items()}
        elif first[key] != second[key]:
            found[key] = first[key], second[key]
    return found


def table_of(result: dict[str, Any]) -> list[list[str]]:
    first, second = result["commits"]
    rows = [["Env steps/s", first, second, f"{second} ÷ {first}"]]
    for workload, runs in result["workloads"].items():
        rows.append([workload, *map(each_round, runs), f"{speed(runs[1]) / speed(runs[0]):.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs=2, metavar="COMMIT", help=f"{WORKING_TREE} is the working tree")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--seconds", type=float, default=10, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="of each commit on each workload")
    args = parser.parse_intermixed_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    codes = [code_of(commit) for commit in args.commits]
    result: dict[str, Any] = {"commits": [code.name for code in codes], "workloads": {}}
    for workload in args.workloads or WORKLOADS:
        if lacking := [code.name for code in codes if not has_algorithm(code, ALGORITHMS[workload])]:
            print(f"{workload} is left out, because {lacking[0]} does not have its algorithm")
        else:
            result["workloads"][workload] = compare(workload, codes, args.seconds, args.rounds)
    print(markdown(table_of(result)))


if __name__ == "__main__":
    main()
