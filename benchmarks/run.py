"""`make bench`: measures, then rewrites the tables and the plot of docs/performance.md. Use a quiet machine."""

import argparse

import parts
import throughput
from commits import code_of
from common import load, save
from throughput import OVERRIDES, PEERS

_EVERY_WORKLOAD = "throughput"


def main() -> None:
    names = [*OVERRIDES, *parts.PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(names)}; {_EVERY_WORKLOAD} is every workload")
    parser.add_argument("--seconds", type=float, default=10, help="of each measurement of a whole run")
    parser.add_argument("--rounds", type=int, default=3, help="of those; 0 only rewrites the page")
    parser.add_argument("--against", metavar="COMMIT", help="also measure the workloads there, in the same rounds")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all")
    args = parser.parse_args()
    chosen = [each for name in args.names or names for each in (OVERRIDES if name == _EVERY_WORKLOAD else [name])]
    if unknown := set(chosen) - set(names):
        parser.error(f"unknown benchmark {unknown.pop()}")
    baseline = code_of(args.against) if args.against else None
    files = {name: f"throughput_{name}" if name in OVERRIDES else name for name in names}
    for name in chosen if args.rounds else []:
        if name in OVERRIDES:
            save(files[name], throughput.measure(name, args.seconds, args.rounds, args.peers, baseline))
        else:
            save(files[name], parts.PARTS[name](args.seconds, args.rounds))
    results = {name: result for name, file in files.items() if (result := load(file))}
    if workloads := {name: results[name] for name in OVERRIDES if name in results}:
        throughput.publish(workloads)
    parts.publish(results)


if __name__ == "__main__":
    main()
