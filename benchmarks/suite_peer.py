"""Stable-Baselines3 on one task of the suite, or a Gymnasium id: suite_peer.py TASK KIND SEED SECONDS."""

import json
import sys
import time

import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from common import ROOT
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from suite_tasks import make, mean_return, task_of


def peer(name: str, kind: str, seed: int, seconds: float) -> float | None:
    """None where it has no such algorithm for the task's actions."""
    torch.set_num_threads(1)
    env, scale = make(name), np.asarray
    obeys_mask = env.has_mask and kind == "ppo"
    if kind == "ppo":
        envs = VecNormalize(DummyVecEnv([lambda: make(name)] * 4))
        model = (MaskablePPO if obeys_mask else sb3.PPO)("MlpPolicy", envs, n_steps=512, seed=seed)
        scale = envs.normalize_obs
    elif isinstance(env.action_space, gymnasium.spaces.MultiDiscrete):
        return None
    elif isinstance(env.action_space, gymnasium.spaces.Box):
        model = sb3.SAC("MlpPolicy", make(name), seed=seed)
    else:
        # Its exploration falls over a share of the planned steps, which the clock cuts short here.
        options = {"exploration_fraction": 2e4 / 10**9, "target_update_interval": 1000, "learning_rate": 1e-3}
        model = sb3.DQN("MlpPolicy", make(name), buffer_size=200_000, seed=seed, **options)
    end = time.process_time() + seconds  # its one thread's own time, so that no other program takes from it
    model.learn(10**9, callback=lambda *_: time.process_time() < end)

    def act(obs: np.ndarray) -> np.ndarray:
        mask = {"action_masks": env.action_masks()} if obeys_mask else {}
        return model.predict(scale(obs), deterministic=True, **mask)[0][()]

    return mean_return(env, act, task_of(name).episodes)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    print(json.dumps(peer(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))))
