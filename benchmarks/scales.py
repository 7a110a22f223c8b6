"""The env steps that the defaults need to solve CartPole, with its rewards or observations in other units."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import gymnasium
import numpy as np
from common import read_rows, replace_table, train

_SOLVED, _MOST_STEPS, _SEEDS = 475, 500_000, range(2)
_ALGORITHMS = ("apex_dqn", "r2d2", "ppo")
_UNITS = {  # the rewards' factor, and the observations' factor and offset
    "As it is": (1, 1, 0),
    "Rewards x 1e-6": (1e-6, 1, 0),
    "Rewards x 1e6": (1e6, 1, 0),
    "Observations x 1,000 + 1e6": (1, 1000, 1e6),
}


def rescaled(pay: float, gain: float, offset: float) -> gymnasium.Env:
    env: Any = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: pay * reward)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    return gymnasium.wrappers.TransformObservation(env, lambda obs: np.float32(gain * obs + offset), space)


def steps_to_solve(algorithm: str, units: str, seed: int) -> str:
    pay, gain, offset = _UNITS[units]
    env = f"env=gym env._target_=scales.rescaled +env.kwargs={{pay:{pay},gain:{gain},offset:{offset}}}"
    stop = f"stop.env_steps={_MOST_STEPS} stop.eval_return={_SOLVED * pay} evaluation.every_env_steps=5000"
    overrides = f"algorithm={algorithm} {env} {stop} cluster=inline logger=none seed={seed}"
    run_dir, _ = train(f"scales-{algorithm}-{pay}-{gain}-{seed}", overrides.split())
    solved = [row["env_steps"] for row in read_rows(run_dir / "evaluations.jsonl") if row["mean"] >= _SOLVED * pay]
    return f"{solved[0] / 1000:.0f}" if solved else "never"


def main() -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for `rescaled`
    runs = list(product(_ALGORITHMS, _UNITS, _SEEDS))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        steps = dict(zip(runs, pool.map(lambda run: steps_to_solve(*run), runs), strict=True))
    rows = [[f"`{a}`", *(", ".join(steps[a, units, seed] for seed in _SEEDS) for units in _UNITS)] for a in _ALGORITHMS]
    replace_table("results.md", "scales", [["Algorithm", *_UNITS], *rows])


if __name__ == "__main__":
    main()
