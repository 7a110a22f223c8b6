"""`make bench`: measures, then rewrites the tables and the plot of docs/performance.md. Use a quiet machine."""

import argparse

import parts
import throughput
from common import load, replace_table, save
from peers import WORKLOADS


def main() -> None:
    names = [*WORKLOADS, *parts.PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(names)}")
    parser.add_argument("--seconds", type=float, default=10, help="of each measurement of a whole run")
    parser.add_argument("--rounds", type=int, default=3, help="of those; 0 only rewrites the page")
    args = parser.parse_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"unknown benchmark {unknown.pop()}")
    files = {name: f"throughput_{name}" if name in WORKLOADS else name for name in names}
    for name in (args.names or names) if args.rounds else []:
        size = args.seconds, args.rounds
        save(files[name], throughput.measure(name, *size) if name in WORKLOADS else parts.PARTS[name](*size))
    results = {name: result for name, file in files.items() if (result := load(file))}
    if workloads := {name: results[name] for name in WORKLOADS if name in results}:
        throughput.publish(workloads)
    parts.publish(results)
    machines = sorted({result["machine"] for result in results.values()})
    replace_table("performance.md", "machines", [["Measured on"], *([machine] for machine in machines)])


if __name__ == "__main__":
    main()
