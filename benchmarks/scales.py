"""The env steps that the defaults need with rewards or observations in other units, with outliers, or with a change.

python benchmarks/scales.py [WORD ...] runs only the cases whose algorithm and name hold every word, and saves nothing.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import gymnasium
import numpy as np
from common import read_rows, replace_table, train

import rlpipe

_MOST_STEPS, _SEEDS = 700_000, range(2)
_TASKS = {  # each algorithm's environment, and the return that solves it
    "apex_dqn": ("CartPole-v1", 475),
    "r2d2": ("CartPole-v1", 475),
    "ppo": ("CartPole-v1", 475),
    "sac": ("Pendulum-v1", -200),
}
_CASES: dict[str, dict[str, float]] = {  # the arguments of `Rough`
    "As it is": {},
    "Rewards x 1e-6": {"pay": 1e-6},
    "Rewards x 1e6": {"pay": 1e6},
    "Observations x 1,000 + 1e6": {"gain": 1000, "offset": 1e6},
    "One reading of -9999, in a copy's first step": {"reading": -9999, "at": 1},
    "One reading of -9999, in its step 700": {"reading": -9999, "at": 700},
    "A reading of -9999 every 10,000 steps of the run": {"reading": -9999, "at": 100, "every": 312},
    "One reward of -1e6, in a copy's step 20": {"bonus": -1e6, "at": 20},
    "One reward of -1e9, in a copy's step 20": {"bonus": -1e9, "at": 20},
    "Observations x 1,000 for each copy's first 100 steps": {"early_gain": 1000},
    "Rewards x 1e4 for each copy's first 100 steps": {"early_pay": 1e4},
}
_EARLY_STEPS, _COPIES = 100, 32


class Rough(gymnasium.Wrapper):
    """A task in other units. Outliers strike one training copy, and the early factors all training copies."""

    def __init__(self, task: str, case: dict[str, float], worker_index: int = 0, vector_index: int = 0) -> None:
        super().__init__(gymnasium.make(task))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.env.observation_space.shape)
        self.case, self.steps = case, 0
        self.trains, self.is_faulty = worker_index > 0, (worker_index, vector_index) == (1, 0)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        return self._in_units(obs), info

    def step(self, action: Any) -> tuple[Any, ...]:
        (obs, reward, *rest), case = self.env.step(action), self.case
        self.steps += 1
        obs, reward = self._in_units(obs), float(reward) * case.get("pay", 1)
        if self.trains and self.steps < _EARLY_STEPS:
            obs, reward = obs * case.get("early_gain", 1), reward * case.get("early_pay", 1)
        if self.is_faulty and (self.steps - case.get("at", 0)) % case.get("every", np.inf) == 0:
            reward += case.get("bonus", 0)
            obs[1::2] = case.get("reading", obs[1::2])
        return obs, reward, *rest

    def _in_units(self, obs: np.ndarray) -> np.ndarray:
        return np.float32(self.case.get("gain", 1) * obs + self.case.get("offset", 0))


def steps_to_solve(algorithm: str, name: str, seed: int) -> str:
    (task, solved), case = _TASKS[algorithm], _CASES[name]
    goal, arguments = solved * case.get("pay", 1), ",".join(f"{key}:{value}" for key, value in case.items())
    env = f"env=gym env._target_=scales.Rough +env.kwargs={{task:{task},case:{{{arguments}}}}}"
    stop = f"stop.env_steps={_MOST_STEPS} evaluation.every_env_steps=5000"
    # A run that stopped before its outlier would show nothing, so that case goes on, and counts from there.
    after = _COPIES * case["at"] if case.get("at", 0) > _EARLY_STEPS else 0
    stop += f" callbacks=[{{_target_:scales.StopWhenSolved,goal:{goal},after:{after}}}]"
    overrides = f"algorithm={algorithm} {env} {stop} cluster=inline logger=none seed={seed}"
    run_dir, _ = train(f"scales-{algorithm}-{list(_CASES).index(name)}-{seed}", overrides.split())
    rows = read_rows(run_dir / "evaluations.jsonl")
    steps = [row["env_steps"] for row in rows if row["mean"] >= goal and row["env_steps"] > after]
    print("result:", algorithm, name, seed, steps[:1], flush=True)
    return f"{steps[0] / 1000:.0f}" if steps else "never"


class StopWhenSolved(rlpipe.Callback):
    def __init__(self, goal: float, after: int) -> None:
        self.goal, self.after = goal, after

    def on_evaluation(self, run: Any, evaluation: Any) -> None:
        if evaluation.mean >= self.goal and evaluation.env_steps > self.after:
            run.stop()


def main() -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for `Rough`
    words = sys.argv[1:]
    runs = [run for run in product(_TASKS, _CASES, _SEEDS) if all(word in " ".join(run[:2]) for word in words)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        steps = dict(zip(runs, pool.map(lambda run: steps_to_solve(*run), runs), strict=True))
    if not words:
        rows = [[name, *(", ".join(steps[a, name, seed] for seed in _SEEDS) for a in _TASKS)] for name in _CASES]
        replace_table("results.md", "scales", [["Case", *(f"`{algorithm}`" for algorithm in _TASKS)], *rows])


if __name__ == "__main__":
    main()
