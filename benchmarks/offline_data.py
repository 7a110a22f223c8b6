"""Makes the datasets of benchmarks/offline.py, and keeps those that exist: python benchmarks/offline_data.py [NAME ...]

A medium dataset comes from a run that was stopped part of the way to a good policy. A mixed one has equally many steps
from random play and from several of that run's snapshots, the medium policy among them.
"""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from common import ROOT

import rlpipe
from rlpipe.interop.minari_files import fill_storage, new_storage

FOLDER = Path(os.environ.get("OFFLINE_FOLDER") or ROOT / "outputs" / "offline")
ENVS = {"pendulum": "Pendulum-v1", "lunar": "LunarLander-v3", "hopper": "Hopper-v5"}
STEPS = {"pendulum": 50_000, "lunar": 100_000, "hopper": 100_000}
EPISODES = {"pendulum": 96, "lunar": 192, "hopper": 32}  # that score a policy
NAMES = ("pendulum-noisy", "lunar-medium", "lunar-mixed", "hopper-medium", "hopper-mixed")
TEACHERS = {
    "lunar": "algorithm=apex_dqn stop.eval_return=100 evaluation.episodes=16",
    "hopper": "algorithm=sac stop.eval_return=1000 evaluation.episodes=4",
}
_GAP, _SNAPSHOTS_IN_A_MIX, _COPIES = 10_000, 3, 8
_EPSILON, _TORQUE_NOISE = 0.1, 0.8  # of a teacher with discrete actions, and of the pendulum's controller

Act = Callable[[np.ndarray], np.ndarray]  # [B, ...] -> [B, ...]


def env_of(name: str) -> str:
    return ENVS[name.partition("-")[0]]


def swing_up(obs: np.ndarray) -> np.ndarray:  # [B, 3] -> [B, 1]
    """Pumps energy in until the pendulum is near the top, and then holds it there."""
    cos, sin, speed = obs.T
    energy = speed**2 / 2 + 15 * (cos - 1)
    torque = np.where(cos > 0.85, -10 * np.arctan2(sin, cos) - 2 * speed, -0.1 * energy * np.where(speed < 0, -1, 1))
    return torque[:, None].clip(-2, 2)


def play(env_id: str, act: Act, seed: int, steps: float = np.inf, episodes: float = np.inf) -> list[dict[str, Any]]:
    """Whole episodes, a few side by side, until there are so many steps or episodes."""
    envs, played = [gymnasium.make(env_id) for _ in range(_COPIES)], []
    while sum(len(each["rewards"]) for each in played) < steps and len(played) < episodes:
        firsts = [env.reset(seed=seed + len(played) + index)[0] for index, env in enumerate(envs)]
        going = {env: {"obs": [obs], "actions": [], "rewards": []} for env, obs in zip(envs, firsts, strict=True)}
        played += going.values()
        while going:
            actions = act(np.array([episode["obs"][-1] for episode in going.values()]))
            for (env, episode), action in zip(list(going.items()), actions, strict=True):
                obs, reward, episode["terminated"], is_cut, _ = env.step(action)
                for key, value in (("obs", obs), ("actions", action), ("rewards", reward)):
                    episode[key].append(value)
                if episode["terminated"] or is_cut:
                    del going[env]
    return played


def mean_return(name: str, act: Act) -> dict[str, float]:
    """With its standard error, on episodes that no dataset holds."""
    played = play(env_of(name), act, 0, episodes=EPISODES[name.partition("-")[0]])
    returns = np.array([sum(each["rewards"]) for each in played], float)
    return {"mean": returns.mean(), "error": returns.std(ddof=1) / len(returns) ** 0.5, "episodes": len(returns)}


def at_random(env_id: str, seed: int) -> Act:
    space = gymnasium.make(env_id).action_space
    space.seed(seed)
    return lambda obs: np.array([space.sample() for _ in obs])


def _teacher(task: str) -> Path:
    run_dir = FOLDER / f"{task}-teacher"
    if not run_dir.exists():
        gaps = f"evaluation.every_env_steps={_GAP} checkpoint.snapshot_every_env_steps={_GAP} checkpoint.replay=false"
        rlpipe.train(
            f"cluster=inline logger=none env=gym env.id={ENVS[task]} {TEACHERS[task]} {gaps} run_dir={run_dir}".split()
        )
    elif not (run_dir / "summary.json").exists():
        rlpipe.resume(run_dir)
    return run_dir


def _exploring(task: str, checkpoint: str | int, rng: np.random.Generator) -> Act:
    policy, random = rlpipe.load_policy(_teacher(task), checkpoint), at_random(ENVS[task], 1)

    def act(obs: np.ndarray) -> np.ndarray:
        action = policy.act(obs, stochastic=True)
        return action if action.ndim > 1 else np.where(rng.random(len(obs)) < _EPSILON, random(obs), action)

    return act


def _players(name: str) -> list[Act]:
    (task, _, kind), rng = name.partition("-"), np.random.default_rng(0)
    if kind == "noisy":
        return [lambda obs: (swing_up(obs) + rng.normal(0, _TORQUE_NOISE, (len(obs), 1))).clip(-2, 2).astype("f4")]
    medium = _exploring(task, "best", rng)
    if kind == "medium":
        return [medium]
    last = len(list(_teacher(task).glob("checkpoints/snapshot-*")))
    earlier = [_GAP * max(1, last * (1 + index) // (1 + _SNAPSHOTS_IN_A_MIX)) for index in range(_SNAPSHOTS_IN_A_MIX)]
    return [at_random(ENVS[task], 0), *(_exploring(task, step, rng) for step in earlier), medium]


def dataset(name: str) -> Path:
    if (folder := FOLDER / name).exists():
        return folder
    env, players, episodes = gymnasium.make(env_of(name)), _players(name), []
    for index, act in enumerate(players):
        played = play(env_of(name), act, 100_000 * (1 + index), STEPS[name.partition("-")[0]] / len(players))
        print(f"{name}: {len(played)} episodes, mean return {np.mean([sum(each['rewards']) for each in played]):.1f}")
        episodes += played
    shutil.rmtree(unfinished := folder.with_suffix(".part"), ignore_errors=True)
    unfinished.mkdir(parents=True)
    storage = new_storage(unfinished / "data", name, env.observation_space, env.action_space, {})
    columns = [np.concatenate([each[key] for each in episodes]) for key in ("obs", "actions", "rewards")]
    lengths, ends = zip(*((len(each["rewards"]), each["terminated"]) for each in episodes), strict=True)
    fill_storage(storage, *columns, np.array(lengths), np.array(ends))
    return unfinished.rename(folder)


if __name__ == "__main__":
    for wanted in sys.argv[1:] or NAMES:
        dataset(wanted)
