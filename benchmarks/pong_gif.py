"""Records docs/images/pong.gif from the best policy of a Pong run: pong_gif.py RUN_DIR."""

import sys

import ale_py
import gymnasium
import numpy as np
from common import ROOT
from PIL import Image

import rlpipe

_FIRST_STEP, _STEPS = 300, 300


def main(run_dir: str) -> None:
    policy = rlpipe.load_policy(run_dir)
    # The vector environment cannot render, so a second emulator takes the same actions. Neither is random.
    played = ale_py.AtariVectorEnv("pong", 1, noop_max=0, use_fire_reset=False)
    shown = gymnasium.make("ALE/Pong-v5", repeat_action_probability=0)
    stack, reward, frames = played.reset(seed=0)[0], 0.0, []
    shown.reset(seed=0)
    for _ in range(_FIRST_STEP + _STEPS):
        action = policy.act(stack[0], reward)
        stack = played.step(np.array([action]))[0]
        screen, reward, *_ = shown.step(action)
        frames.append(Image.fromarray(screen))
    first, *rest = frames[_FIRST_STEP:]
    first.save(ROOT / "docs" / "images" / "pong.gif", save_all=True, append_images=rest, duration=40, loop=0)


if __name__ == "__main__":
    main(sys.argv[1])
