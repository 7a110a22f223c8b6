"""SAC's defaults beside Stable-Baselines3's SAC with hindsight, at equal steps: parking.py [ENV_STEPS]

It needs highway-env, which no extra of rlpipe installs.
"""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import stable_baselines3 as sb3
from common import new_run_dir

import rlpipe

TASK = "highway_env:parking-v0"


def success_of(act: Callable[[Any], Any], episodes: int = 100) -> float:
    env, successes = gymnasium.make(TASK), 0
    for seed in range(episodes):
        obs, terminated, truncated = env.reset(seed=10_000 + seed)[0], False, False
        while not (terminated or truncated):
            obs, _, terminated, truncated, info = env.step(act(obs))
        successes += bool(info["is_success"])
    return successes / episodes


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 50_000
    task = ["algorithm=sac", "env=gym", f"env.id={TASK}", f"stop.env_steps={steps}"]
    ours = rlpipe.train([*task, "logger=none", f"run_dir={new_run_dir('parking')}"])
    print("rlpipe", success_of(rlpipe.load_policy(ours.run_dir, "latest").act), flush=True)
    # Its buffer samples only whole episodes, so the warm-up must outlast the first one.
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "learning_starts": 1000, "learning_rate": 1e-3}
    peer = sb3.SAC("MultiInputPolicy", gymnasium.make(TASK), gamma=0.95, seed=0, **options).learn(steps)
    print("Stable-Baselines3", success_of(lambda obs: peer.predict(obs, deterministic=True)[0]))
