"""rlpipe.Trainable in a user's own Tuner, on an environment that only their script has registered."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_envs
from running import PATIENCE_S, rows_of, summary_of

import rlpipe

SCRIPT = """
import json, maze, rlpipe
from ray import tune
from rlpipe.compat.ray_local import local_ray

tune.register_env("mine", lambda config: maze.Troubled(**config))
space = {
    "env": "gym", "env.id": "mine", "logger": "none", "network.hidden": [16], "replay.learning_starts": 200,
    "algorithm": "apex_dqn", "algorithm.lr": tune.choice([0.004]), "evaluation": {"episodes": 2},
    "stop.env_steps": 3000, "algorithm.batch_size": 32, "algorithm.gamma": 0.5,
}
def fit(more, **settings):
    run = tune.RunConfig(name="mine", storage_path=__file__ + "-results", verbose=0, **settings)
    results = tune.Tuner(rlpipe.Trainable, param_space=space | more, run_config=run).fit()
    return [(result.metrics.get("run_dir"), result.metrics.get("evaluation/episode_return_mean"), str(result.error))
            for result in results]
with local_ray(2, 0):
    with open("out.json", "w") as file:
        json.dump(%s, file)
"""


def fit(call):
    shutil.copy(tiny_envs.__file__, "maze.py")
    Path("script.py").write_text(SCRIPT % call)
    subprocess.run([sys.executable, Path("script.py").absolute()], check=True, timeout=2 * PATIENCE_S)
    return json.loads(Path("out.json").read_text())


@pytest.mark.slow
def test_trials_learn_in_folders_of_their_own_and_a_failed_one_is_an_error():
    faults = 'tune.grid_search([None, "undefined"])'
    good, bad = fit(f'fit({{"cluster": "inline", "env.kwargs.fault": {faults}}})')
    assert good[1:] == [3, "None"] and Path(good[0]).parent == Path("outputs/mine").absolute()
    assert "lr: 0.004" in Path(good[0], "config.yaml").read_text() and rlpipe.load_policy(good[0]).act(10) == 6
    assert "returned a reward that is NaN" in bad[2]
    assert sorted(summary_of(run)["status"] for run in Path("outputs/mine").iterdir()) == ["failed", "finished"]


@pytest.mark.slow
def test_a_trial_on_ray_workers_saves_when_tune_stops_it():
    stop = 'stop={"num_updates_lifetime": 10}'
    ((run_dir, _, error),) = fit(f'fit({{"stop.env_steps": None, "run_dir": "runs"}}, {stop})')
    assert (error, Path(run_dir).parent.name, summary_of(run_dir)["reason"]) == ("None", "runs", "stopped early")
    steps = rows_of(run_dir)[-1]["num_env_steps_sampled_lifetime"]
    assert Path(run_dir, f"checkpoints/state-{steps}.safetensors").exists()


def test_a_trial_that_is_built_again_continues_and_takes_over_no_other():
    space = {"cluster": "inline", "logger": "none", "stop": {"env_steps": None, "eval_return": None}}
    space |= {"run_dir": "runs", "evaluation.episodes": 1, "env": "gym", "env.id": "tiny_envs:Corridor-v0"}
    first = rlpipe.Trainable(space | {"env.kwargs.reward": 2})
    first.train()
    checkpoint = first.save("pointer")
    first.stop()
    saved = summary_of("runs/default")["metrics"]["num_env_steps_sampled_lifetime"]
    second = rlpipe.Trainable(space)
    second.restore(checkpoint)
    result = second.train()
    Path("pointer/run_dir.txt").write_text("another")
    with pytest.raises(rlpipe.ConfigError, match="PBT"):
        second.restore(checkpoint)
    second.stop()
    steps = [row["num_env_steps_sampled_lifetime"] for row in rows_of(result["run_dir"])]
    assert steps == sorted(steps) and steps[-1] > saved > 0
    assert "reward: 2" in Path("runs/default/config.yaml").read_text()


def test_a_wrong_override_is_refused_in_the_callers_process():
    with pytest.raises(rlpipe.ConfigError, match=r"Did you mean algorithm\.lr"):
        rlpipe.Trainable.default_resource_request({"algorithm.lrr": 0.1})
