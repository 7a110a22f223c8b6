"""SAC's defaults beside Stable-Baselines3's SAC with hindsight, at equal steps, on highway-env's parking task.

It needs highway-env, which no extra of rlpipe installs.
"""

import argparse
from collections.abc import Callable
from typing import Any

import gymnasium
from common import load, machine, new_run_dir, replace_table, save

import rlpipe

TASK, STEPS, EPISODES = "highway_env:parking-v0", 20_000, 50

Act = Callable[[Any], Any]


def success_of(act: Act) -> float:
    env, successes = gymnasium.make(TASK), 0
    for seed in range(EPISODES):
        obs, terminated, truncated = env.reset(seed=10_000 + seed)[0], False, False
        while not (terminated or truncated):
            obs, _, terminated, truncated, info = env.step(act(obs))
        successes += bool(info["is_success"])
    return successes / EPISODES


def ours() -> Act:
    task = ["algorithm=sac", "env=gym", f"env.id={TASK}", f"stop.env_steps={STEPS}"]
    result = rlpipe.train([*task, "logger=none", f"run_dir={new_run_dir('parking')}"])
    return rlpipe.load_policy(result.run_dir, "latest").act


def theirs() -> Act:
    import stable_baselines3 as sb3

    # Its buffer samples only whole episodes, so the warm-up must outlast the first one.
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "learning_starts": 1000, "learning_rate": 1e-3}
    peer = sb3.SAC("MultiInputPolicy", gymnasium.make(TASK), gamma=0.95, seed=0, **options).learn(STEPS)
    return lambda obs: peer.predict(obs, deterministic=True)[0]


def main() -> None:
    sides = {"rlpipe": ours, "Stable-Baselines3": theirs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="*", default=list(sides), choices=list(sides), help="none redraws the table")
    results = load("parking") or {}
    for side in parser.parse_args().sides:
        results[side] = {"success": success_of(sides[side]()), "machine": machine()}
        save("parking", results)
    rows = [[side, f"{STEPS:,}", f"{results[side]['success']:.0%}"] for side in sides if side in results]
    replace_table("hindsight.md", "parking", [["Side", "Env steps", f"Success in {EPISODES} fresh episodes"], *rows])


if __name__ == "__main__":
    main()
