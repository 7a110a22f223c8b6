"""The defaults on tasks of many families, beside Stable-Baselines3 at equal training time. Use a quiet machine.

A score runs from 0 for a random policy to 1 for a good one. It is the mean of 100 fresh episodes of the policy that a
run leaves: rlpipe's best, and Stable-Baselines3's last.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
from common import ROOT, in_process, load, save, train

_EPISODES = 100


@dataclass(frozen=True)
class Task:
    env: str  # overrides
    good: float  # the usual threshold for solving it, or near the best known return


_MINIGRID = "env.id=MiniGrid-DoorKey-5x5-v0"
TASKS = {
    "frozen_lake": Task("env.id=FrozenLake-v1", 0.7),
    "taxi": Task("env.id=Taxi-v3 env.action_mask=info", 7.9),
    "blackjack": Task("env.id=Blackjack-v1", -0.045),
    "acrobot": Task("env.id=Acrobot-v1", -85),
    "mountain_car": Task("env.id=MountainCar-v0", -110),
    "pendulum": Task("env.id=Pendulum-v1", -150),
    "lunar_lander": Task("env.id=LunarLander-v3", 200),
    "door_key_flat": Task(f"{_MINIGRID} env.wrappers=[minigrid.wrappers.FlatObsWrapper]", 0.96),
    "door_key_bare": Task(_MINIGRID, 0.96),
    "inverted_pendulum": Task("env.id=InvertedPendulum-v5", 950),
    "reacher": Task("env.id=Reacher-v5", -3.75),
    "job_shop": Task("env.id=benchmarks.applied:JobShop-v0", -55),
    "inventory": Task("env.id=benchmarks.applied:Inventory-v0", 256),
}


def _overrides(name: str) -> list[str]:
    return ["env=gym", *TASKS[name].env.split()]


def _make(name: str) -> gymnasium.Env:
    """As a user of Stable-Baselines3 would wrap it. An illegal action becomes a random legal one."""
    from rlpipe.config.compose import compose
    from rlpipe.config.environment import take_auto_keys
    from rlpipe.core.config import EnvConfig, parse
    from rlpipe.envs.gym import single_maker

    take_auto_keys(values := compose(_overrides(name))[0])
    env = single_maker(parse(EnvConfig, values["env"]))()
    if isinstance(env.observation_space, gymnasium.spaces.Dict) and "mission" in env.observation_space.spaces:
        env = gymnasium.wrappers.FilterObservation(env, ["image", "direction"])
    if env.has_wrapper_attr("action_masks"):
        legal, rng = env.get_wrapper_attr("action_masks"), np.random.default_rng(0)
        env = gymnasium.wrappers.TransformAction(
            env, lambda action: action if legal()[action] else rng.choice(np.flatnonzero(legal())), None
        )
    return gymnasium.wrappers.FlattenObservation(env)


def _mean_return(env: gymnasium.Env, act: Any) -> float:
    total = 0.0
    for episode in range(_EPISODES):
        obs, done = env.reset(seed=10**6 + episode)[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total, done = total + float(reward), terminated or truncated
    return total / _EPISODES


def _is_continuous(name: str) -> bool:
    return isinstance(_make(name).action_space, gymnasium.spaces.Box)


def peer(name: str, kind: str, seed: int, seconds: float) -> float | None:
    """None where Stable-Baselines3 has no such algorithm for the task's actions."""
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)
    env = _make(name)
    if kind == "ppo":
        envs = VecNormalize(DummyVecEnv([lambda: _make(name)] * 4))
        model, scale = sb3.PPO("MlpPolicy", envs, n_steps=512, seed=seed), envs.normalize_obs
    elif isinstance(env.action_space, gymnasium.spaces.MultiDiscrete):
        return None
    elif _is_continuous(name):
        model, scale = sb3.SAC("MlpPolicy", _make(name), seed=seed), np.asarray
    else:
        # Its exploration falls over a share of the planned steps, which the clock cuts short here.
        options = {"exploration_fraction": 2e4 / 10**9, "target_update_interval": 1000, "learning_rate": 1e-3}
        model, scale = sb3.DQN("MlpPolicy", _make(name), buffer_size=200_000, seed=seed, **options), np.asarray
    end = time.perf_counter() + seconds
    model.learn(10**9, callback=lambda *_: time.perf_counter() < end)
    return _mean_return(env, lambda obs: model.predict(scale(obs), deterministic=True)[0][()])


def ours(name: str, kind: str, seed: int, seconds: float) -> float:
    algorithm = "ppo" if kind == "ppo" else "apex_dpg" if _is_continuous(name) else "apex_dqn"
    limits = [f"stop.time_s={seconds}", "stop.env_steps=null", "logger=none", f"seed={seed}"]
    run_dir, _ = train(f"{name}-{algorithm}-{seed}", [f"algorithm={algorithm}", *_overrides(name), *limits])
    command = [sys.executable, "-m", "rlpipe", "eval", str(run_dir), "--json", f"--episodes={_EPISODES}"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))["mean"]


def table(results: dict[str, Any]) -> str:
    lines, means = ["| Task | Algorithm | rlpipe | Score | Stable-Baselines3 | Score |", "|---" * 6 + "|"], []
    for name, found in results.items():
        for kind in ("off_policy", "ppo"):
            cells = []
            for side in ("rlpipe", "sb3"):
                returns = [value for value in found.get(f"{side} {kind}", []) if value is not None]
                score = (fmean(returns) - found["random"]) / (TASKS[name].good - found["random"]) if returns else None
                cells += [", ".join(f"{value:.3g}" for value in returns), "" if score is None else f"{score:.2f}"]
                means += [min(1.0, score)] if side == "rlpipe" and score is not None else []
            lines.append(f"| {' | '.join([name, kind, *cells])} |")
    return "\n".join(
        [*lines, f"\nrlpipe's mean over {len(means)} pairs, each counted up to 1: {fmean(means or [0]):.2f}"]
    )


def main() -> None:
    sys.path.insert(0, str(ROOT))
    if sys.argv[1:2] == ["--peer"]:  # in a process of its own
        print(json.dumps(peer(sys.argv[2], sys.argv[3], int(sys.argv[4]), float(sys.argv[5]))))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"default: {' '.join(TASKS)}")
    parser.add_argument("--sides", nargs="+", default=["rlpipe", "sb3"], choices=["rlpipe", "sb3"])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"unknown task {unknown.pop()}")
    file = f"suite_{args.seconds:g}s"
    results = (load(file) or {}).get("tasks", {})
    for name in args.tasks or TASKS:
        found, env = results.setdefault(name, {}), _make(name)
        env.action_space.seed(0)
        found["random"] = _mean_return(env, lambda _, space=env.action_space: space.sample())
        for side in args.sides:
            measure = ours if side == "rlpipe" else lambda *given: in_process("suite.py", "--peer", *given)
            for kind in ("off_policy", "ppo"):
                found[f"{side} {kind}"] = [measure(name, kind, seed, args.seconds) for seed in range(args.seeds)]
                save(file, {"tasks": results})
    print(table(results))


if __name__ == "__main__":
    main()
