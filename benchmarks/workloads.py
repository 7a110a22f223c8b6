"""The throughput workloads, and one measurement of rlpipe on any of them."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import yaml
from commits import WORKING_TREE, Code, code_of
from common import new_run_dir

ALGORITHMS = {"cartpole": "apex_dqn", "minatar": "apex_dqn", "pong": "apex_dqn", "ppo": "ppo"}
ALGORITHMS |= {"r2d2": "r2d2", "sac": "sac"}
WORKLOADS = {name: [f"experiment=bench_{name}"] for name in ALGORITHMS}
# SAC with the default network, batch and ratio of rltools. It serves only to compare the two.
SMALL_SAC = [
    *("experiment=bench_sac", "network.hidden=[64,64]", "network.layer_norm=false", "network.normalize=false"),
    *("algorithm.batch_size=100", "replay.samples_per_insert=100"),
]

UPDATES = "num_updates_lifetime"
SAMPLED, TRAINED, TIME = "num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime", "time_total_s"
_SETTLE_S = 5  # for the loggers to load
_FIRST_UPDATES = 16  # the loss is recorded and checked among them
_HALF_A_ROW_S = 1  # a run writes a row every two seconds
_PATIENCE_S = 300  # for those first updates
_POLL_S = 0.2
# A young run saves every few seconds, which a long one does not. The rest only makes the run's end short.
_ONLY_TRAINING = [
    *("checkpoint.every_s=null", "checkpoint.replay=false"),
    *("evaluation.max_episode_steps=1", "logger.videos=false"),
]

Row = dict[str, Any]


def measure_ours(name: str, overrides: list[str], seconds: float, code: Code | None = None) -> dict[str, Any]:
    """Run `rlpipe` as a user would, and interrupt it once it has learnt steadily for `seconds`."""
    code, run_dir = code or code_of(WORKING_TREE), new_run_dir(name)
    settings = [*overrides, *_ONLY_TRAINING, f"stop.time_s={_PATIENCE_S + seconds}", f"run_dir={run_dir}"]
    with subprocess.Popen([sys.executable, "-m", "rlpipe", *settings], cwd=code.folder, env=code.environ) as command:
        try:
            while not (window := steady_window(_whole_rows(run_dir / "metrics.jsonl"), seconds)):
                if command.poll() is not None:
                    sys.exit(f"{name} at {code.name} ended before it had learnt for {seconds:g} s.\nSee {run_dir}.")
                time.sleep(_POLL_S)
        finally:
            command.send_signal(signal.SIGINT)
    config = yaml.safe_load((run_dir / "config.yaml").read_text())
    replay = config["replay"]
    return rates_between(*window, replay["samples_per_insert"] if replay["enabled"] else None) | {"config": config}


def steady_window(rows: list[Row], seconds: float) -> tuple[Row, Row] | None:
    """The first row after the run's start-up, and the one that follows it by about `seconds`."""
    steady = [row for row in rows if row[UPDATES] >= _FIRST_UPDATES and row[TIME] > _SETTLE_S]
    for row in steady[1:]:
        if row[TIME] - steady[0][TIME] > seconds - _HALF_A_ROW_S and row[SAMPLED] > steady[0][SAMPLED]:
            return steady[0], row
    return None


def rates_between(first: Row, last: Row, ratio: float | None) -> dict[str, float]:
    """Under a replay's `ratio`, the env steps are those that the updates have paid for.

    The sampled ones arrive in whole fragments, and one fragment of Pong is a tenth of a window.
    """
    sampled, trained, seconds = (last[key] - first[key] for key in (SAMPLED, TRAINED, TIME))
    return {"steps_per_s": (trained / ratio if ratio else sampled) / seconds, "samples_per_insert": trained / sampled}


def _whole_rows(path: Path) -> list[Row]:
    """The run may be writing the last line."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
