"""Whole runs on Ray, whose workers only a real GPU can reach."""

import shutil
import subprocess

import pytest
import tiny_envs
from running import COMMAND, PATIENCE_S, SMALL

import rlpipe

pytestmark = pytest.mark.gpu(only="real")


@pytest.mark.parametrize("algorithm", ["apex_dqn", "r2d2", "ppo"])
@pytest.mark.parametrize("learners", [1, 2])
def test_learners_and_runners_share_a_gpu(algorithm, learners):
    shutil.copy(tiny_envs.__file__, "maze.py")
    gpus = ["cluster.num_gpus_per_learner=0.25", "cluster.num_gpus_per_env_runner=0.25", "logger=none"]
    gpus += [f"cluster.num_learners={learners}", f"cluster.num_env_runners={learners}"]
    settings = [f"algorithm={algorithm}", "env=gym", "env.id=maze:Corridor-v0", "stop.env_steps=2e4", "run_dir=run"]
    subprocess.run([*COMMAND, *SMALL, "cluster=gpu", *gpus, *settings], check=True, timeout=PATIENCE_S)
    assert rlpipe.load_policy("run").act(10) == 6
