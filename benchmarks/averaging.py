"""Scores the last averaged and raw weights of each run on the same episodes: averaging.py EPISODES RUN_DIR..."""

import sys
from dataclasses import replace

import torch

from rlpipe.config.playing import for_playing
from rlpipe.runtime.scoring import score
from rlpipe.store.checkpoints import load_checkpoint


def main(episodes: int, run_dirs: list[str]) -> None:
    torch.set_num_threads(1)
    for run_dir in run_dirs:
        averaged = load_checkpoint(run_dir, "latest")
        weights = {name: averaged.snapshot.learner[f"online/{name}"] for name in averaged.snapshot.weights}
        raw = replace(averaged, snapshot=replace(averaged.snapshot, weights=weights))
        played = [for_playing(saved, run_dir, [f"evaluation.episodes={episodes}"]) for saved in (raw, averaged)]
        means = [score(saved, seed=0).mean for saved in played]
        print(f"{run_dir}: raw {means[0]:.2f}, averaged {means[1]:.2f}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
