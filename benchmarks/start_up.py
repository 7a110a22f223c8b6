"""Starts the bare command at two commits in turn, and prints how long each takes to act and to train a little.

A first run after an install finds numba's cache empty. The time to train includes compiling the native kernels.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from statistics import median

from commits import WORKING_TREE, Code, code_of
from common import new_run_dir, read_rows, replace_table, save
from workloads import TIME

_STEPS = 5_000  # the warm-up, and some tens of updates
# Both commits get the same work, whatever their defaults would make of so small a budget.
_SHORT = [f"stop.env_steps={_STEPS}", "replay.learning_starts=2001", "evaluation.every_env_steps=null"]
_SHORT += ["evaluation.max_episode_steps=1", "logger.videos=false"]


def start(code: Code, cache: str) -> tuple[float, float]:
    """The seconds from the command's start to its first env step, and to its last update."""
    run_dir, began = new_run_dir("start-up"), time.time()
    command = [sys.executable, "-m", "rlpipe", *_SHORT, f"run_dir={run_dir}"]
    subprocess.run(command, check=True, cwd=code.folder, env=code.environ | {"NUMBA_CACHE_DIR": cache})
    rows = read_rows(run_dir / "metrics.jsonl")
    first_step = min(row["timestamp"] - row[TIME] for row in rows) - began
    return first_step, first_step + rows[-1][TIME]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs=2, metavar="COMMIT", help=f"{WORKING_TREE} is the working tree")
    parser.add_argument("--rounds", type=int, default=3, help="of later runs, after the first one")
    args = parser.parse_args()
    codes = [code_of(commit) for commit in args.commits]
    with tempfile.TemporaryDirectory() as caches:
        rounds = [[start(code, f"{caches}/{code.name}") for code in codes] for _ in range(1 + args.rounds)]
    save("start_up_commits", {"commits": [code.name for code in codes], "rounds": rounds})
    rows = [["Seconds from the command's start", *(code.name for code in codes)]]
    for title, chosen in {"The first run": rounds[:1], "Later runs": rounds[1:]}.items():
        for index, event in enumerate(["the first env step", f"the end of training on {_STEPS:,} steps"]):
            cells = [f"{median(times[index] for times in side):.1f}" for side in zip(*chosen, strict=True)]
            rows.append([f"{title}, to {event}", *cells])
    replace_table("performance.md", "start-up", rows)


if __name__ == "__main__":
    main()
