"""The defaults on tasks of many families, beside Stable-Baselines3 at equal training time. Use a quiet machine.

A score runs from 0 for a random policy to 1 for a good one. It is the mean over fresh episodes of the policy that a
run leaves: rlpipe's best, and Stable-Baselines3's last.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

import gymnasium
from common import ROOT, in_process, load, machine, replace_table, save, train
from suite_tasks import HELD_OUT, TASKS, TUNED, Task, make, mean_return

_KINDS = ("off_policy", "ppo")
_SECONDS, _SEEDS = 60, range(2)
_OUR_COLUMNS = 6  # of a table; the others are for Stable-Baselines3

Run = tuple[str, str, int]  # the task, the kind of algorithm and the seed


def _algorithm(name: str, kind: str) -> str:
    is_continuous = isinstance(make(name).action_space, gymnasium.spaces.Box)
    return "ppo" if kind == "ppo" else "apex_dpg" if is_continuous else "apex_dqn"


def ours(runs: list[Run]) -> Iterator[float]:
    """Each run takes the whole machine. It is scored while the next one starts up."""
    with ThreadPoolExecutor(1) as trainer:
        for (name, *_), run_dir in zip(runs, trainer.map(lambda run: _train(*run), runs), strict=True):
            episodes = f"--episodes={TASKS[name].episodes}"
            command = [sys.executable, "-m", "rlpipe", "eval", str(run_dir), "--json", episodes]
            yield json.loads(subprocess.check_output(command, cwd=ROOT))["mean"]


def _train(name: str, kind: str, seed: int) -> Path:
    algorithm, task = _algorithm(name, kind), TASKS[name]
    limits = [f"stop.time_s={_SECONDS}", "stop.env_steps=null", f"stop.eval_return={json.dumps(task.enough)}"]
    overrides = [f"algorithm={algorithm}", *task.overrides, *limits, "logger=none", f"seed={seed}"]
    return train(f"{name}-{algorithm}-{seed}", overrides)[0]


def theirs(runs: list[Run]) -> Iterator[float | None]:
    """Each run takes one core."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(lambda run: in_process("suite_peer.py", *run, _SECONDS), runs)


def measure(side: str, names: list[str], kinds: list[str]) -> None:
    runs, kept = list(product(names, kinds, _SEEDS)), load(f"suite_{side}") or {"returns": {}, "machines": {}}
    for run, found in zip(runs, _SIDES[side](runs), strict=True):
        key = " ".join(map(str, run))
        kept["returns"][key], kept["machines"][key] = found, machine()
        save(f"suite_{side}", kept)


def table(tasks: dict[str, Task]) -> list[list[str]]:
    rows = [["Task", "Random", "Good", "Algorithm", "Returns", "Score", "Stable-Baselines3", "Its score"]]
    sides, scores = [(load(f"suite_{side}") or {}).get("returns", {}) for side in _SIDES], ([], [])
    for name, task in tasks.items():
        env = make(name)
        chance = mean_return(env, lambda _, space=env.action_space: space.sample(), task.episodes)
        for kind in _KINDS:
            row = [name, f"{chance:.3g}", f"{task.good:g}", f"`{_algorithm(name, kind)}`"]
            for side, found in zip(sides, scores, strict=True):
                returns = [side.get(f"{name} {kind} {seed}") for seed in _SEEDS]
                if None in returns:
                    row += ["", ""]
                    continue
                found.append(fmean(min(1.0, (each - chance) / (task.good - chance)) for each in returns))
                row += [", ".join(f"{each:.3g}" if abs(each) < 999 else f"{each:.0f}" for each in returns)]
                row += [f"{found[-1]:.2f}"]
            rows.append(row)
    means = [cell for found in scores for cell in (f"{len(found)} pairs", f"**{fmean(found or [0]):.2f}**")]
    return [*rows, ["Mean", "", "", "", *means]]


_SIDES = {"rlpipe": ours, "sb3": theirs}


def main() -> None:
    sys.path.insert(0, str(ROOT))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"default: {' '.join(TASKS)}")
    parser.add_argument("--sides", nargs="*", default=list(_SIDES), choices=list(_SIDES), help="none redraws the table")
    parser.add_argument("--kinds", nargs="+", default=list(_KINDS), choices=_KINDS)
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"unknown task {unknown.pop()}")
    for side in args.sides:
        measure(side, args.tasks or list(TASKS if side == "rlpipe" else TUNED), args.kinds)
    replace_table("results.md", "suite", table(TUNED))
    replace_table("results.md", "held-out suite", [row[:_OUR_COLUMNS] for row in table(HELD_OUT)])


if __name__ == "__main__":
    main()
