"""Callbacks in one process: what they see, what they may do, and what comes back on a resume."""

import json
import math
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from running import COMMAND, PATIENCE_S, rows_of, summary_of, wandb_records
from tiny_envs import Corridor

import rlpipe
from rlpipe.store.history import settings_of

STEPS = "num_env_steps_sampled_lifetime"
SMALL = {
    "cluster": "inline",
    "logger": "none",
    "network.hidden": [8],
    "algorithm.batch_size": 16,
    "replay.learning_starts": 100,
    "cluster.num_envs_per_env_runner": 4,
    "evaluation": {"episodes": 2, "every_env_steps": 300},
    "stop.env_steps": 1000,
    "run_dir": "run",
}
MODULE = """
import rlpipe

class Count(rlpipe.Callback):
    def __init__(self, by):
        self.by, self.count = by, 0

    def on_evaluation(self, run, evaluation):
        self.count += self.by
        print("counted", self.count)
        run.log({"count": self.count})

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
"""


class Levels(Corridor):
    level = 0

    def set_level(self, level, *, plus=0):
        self.level = level + plus

    def step(self, action):
        return *super().step(action)[:4], {"level": self.level}


class Promote(rlpipe.Callback):
    def __init__(self):
        self.state = {"level": 0, "best": -math.inf, "seen": (np.zeros(2),)}
        self.evaluations, self.rows = [], []

    def on_report(self, run, metrics):
        self.rows.append(metrics)
        run.log({"reports": len(self.rows), "steps seen": np.float32(run.env_steps), "tensor": torch.tensor(2)})

    def on_evaluation(self, run, evaluation):
        self.evaluations.append(evaluation)
        self.state["level"] += 1
        run.call_envs("set_level", self.state["level"], plus=100)
        run.log({"level": self.state["level"]})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def acting(**hooks):
    return type("Acting", (rlpipe.Callback,), hooks)()


def train(*callbacks, **overrides):
    return rlpipe.train(SMALL | {"env.info_keys": ["level"]} | overrides, env=Levels, callbacks=callbacks, quiet=True)


def resume(steps, *callbacks):
    return rlpipe.resume("run", {"stop.env_steps": steps}, env=Levels, callbacks=callbacks, quiet=True)


def test_a_callback_sees_the_run_steers_its_environments_and_comes_back_on_a_resume(capsys):
    first = Promote()
    metrics = train(first).metrics
    evaluations = rows_of("run", "evaluations")
    seen = [(each.env_steps, each.returns, each.mean, each.info) for each in first.evaluations]
    assert seen == [(row["env_steps"], row["returns"], row["mean"], row["info"]) for row in evaluations]
    assert metrics == rows_of("run")[-1] and metrics["level"] == len(evaluations) == 4
    assert (metrics["reports"], metrics["steps seen"], metrics["tensor"]) == (len(first.rows), metrics[STEPS], 2)
    assert metrics["env_runners/info/level"] > 0 == metrics["evaluation/info/level"]

    rows = len(rows_of("run"))
    resume(1400)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "without its callbacks Promote" in warning
    assert {(row["level"], row["env_runners/info/level"]) for row in rows_of("run")[rows:]} == {(4, 104)}

    second = Promote()
    assert resume(1700, second).metrics["level"] == 4 + len(second.evaluations) > 4
    assert second.state["best"] == -math.inf and second.state["seen"][0].tolist() == [0, 0]
    assert capsys.readouterr().err == "" and len(yaml.safe_load(Path("run/config.yaml").read_text())["callbacks"]) == 1


@pytest.mark.parametrize("hook", ["on_report", "on_evaluation"])
def test_stop_finishes_with_a_checkpoint_and_a_last_evaluation(hook):
    metrics = train(acting(**{hook: lambda self, run, _: run.stop()}), **{"stop.env_steps": None}).metrics
    assert [summary_of("run")[key] for key in ("status", "reason")] == ["finished", "run.stop()"]
    assert rows_of("run", "evaluations")[-1]["env_steps"] == metrics[STEPS] > 0
    assert Path(f"run/checkpoints/state-{metrics[STEPS]}.safetensors").exists()


@pytest.mark.parametrize(("hook", "after"), [("on_evaluation", 0), ("on_evaluation", 1000), ("on_report", 0)])
def test_an_exception_fails_the_run_after_a_checkpoint_with_its_own_traceback(hook, after):
    def divide(self, run, _):
        return 1 / (run.env_steps < after)

    promote = Promote()
    with pytest.raises(rlpipe.RunError, match=f"Acting failed in {hook} with ZeroDivisionError") as raised:
        train(promote, acting(**{hook: divide}))
    assert "return 1 / (run.env_steps < after)" in str(raised.value) and str(raised.value).count('File "') == 1
    summary = summary_of("run")
    assert summary["status"] == "failed" and summary["metrics"][STEPS] > after
    assert Path(f"run/checkpoints/state-{summary['metrics'][STEPS]}.safetensors").exists()
    assert len(json.loads(Path("run/callbacks.json").read_text())["calls"]) == promote.state["level"] > 0


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda run: run.log({"level": "high"}), "run.log takes numbers, and level is 'high'"),
        (lambda run: run.log({"level": np.ones(2)}), "run.log takes numbers"),
        (lambda run: run.log({STEPS: 1}), "kept for the built-in metrics"),
        (lambda run: run.log({"learners/q_mean": 1}), "kept for the built-in metrics"),
        (lambda run: run.call_envs("set_level", object()), "args/0 is a object"),
        (lambda run: run.call_envs("set_levle", 1), "(?s)no public method set_levle.*delete a wrong one there"),
        (lambda run: sys.exit(0), "SystemExit"),
    ],
)
def test_a_wrong_use_of_the_run_fails_it_and_is_named(act, message):
    with pytest.raises(rlpipe.RunError, match=message):
        train(acting(on_evaluation=lambda self, run, _: act(run)))


@pytest.mark.parametrize(
    ("callbacks", "entries", "message"),
    [
        ([Promote], [], r"Write callbacks=\[Promote\(\)\]"),
        (Promote(), [], "takes a list"),
        ([print], [], "instances of rlpipe.Callback"),
        ([acting(state_dict=lambda self: {"f": print})], [], "Acting cannot be saved: state/f is a builtin"),
        ([acting(state_dict=lambda self: {"a": 1})], [], "Add load_state_dict"),
        ([], [{"_target_": "nowhere.Promote"}], "callbacks=nowhere.Promote does not import"),
        ([], [{"_target_": Corridor}], "not a subclass of rlpipe.Callback"),
        ([], [{"_target_": Promote, "goal": 1}], "unexpected keyword argument 'goal'"),
        ([], [{"goal": 1}], "names no class"),
        ([], ["a.B"], "list of mappings"),
    ],
)
def test_a_wrong_callback_is_refused_before_training(callbacks, entries, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        rlpipe.train(SMALL | {"callbacks": entries}, callbacks=callbacks)
    assert not Path("run").exists()


def test_a_callback_that_cannot_travel_is_named():
    with pytest.raises(rlpipe.ConfigError, match=r"the callback \(.*Acting\) cannot be sent to the workers"):
        rlpipe.train({"logger": "none"}, callbacks=[acting(lock=threading.Lock())])


def test_a_misspelt_hook_and_a_megabyte_of_calls_get_one_warning_each(capsys):
    def call(self, run, _):
        run.call_envs("get_wrapper_attr", "level")
        run.call_envs("has_wrapper_attr", "x" * 600_000)

    train(acting(on_evaluate=call, on_evaluation=call))
    misspelt, large = capsys.readouterr().err.splitlines()
    assert "Did you mean on_evaluation?" in misspelt and "passed 1 MB" in large


def test_callbacks_in_the_config_are_built_again_and_keep_their_states_apart(capsys):
    Path("counting.py").write_text(MODULE)
    entries = "callbacks=[{_target_:counting.Count,by:1},{_target_:counting.Count,by:10}]"
    small = [f"{key}={value}" for key, value in SMALL.items() if key != "evaluation"]
    assert rlpipe.train([*small, "evaluation.episodes=1", entries], quiet=True).metrics["count"] == 10
    assert rlpipe.resume("run", ["stop.env_steps=1200"], quiet=True).metrics["count"] == 20
    assert capsys.readouterr() == ("counted 1\ncounted 10\ncounted 2\ncounted 20\n", "")
    Path("run/callbacks.json").write_text("{")
    with pytest.raises(rlpipe.RunError, match="callbacks.json is damaged"):
        rlpipe.resume("run", quiet=True)
    assert Path("run/callbacks.json").read_text() == "{"


def test_reports_group_runs_by_their_callbacks_classes_and_arguments():
    def settings(**callbacks):
        return settings_of({"env": {"id": "A"}, "algorithm": {}} | callbacks)

    by_path, as_object = ({"_target_": name} for name in ("mine.Promote", "__main__.<local>.Promote"))
    assert settings() == settings(callbacks=[]) != settings(callbacks=[by_path]) == settings(callbacks=[as_object])
    assert settings(callbacks=[by_path]) != settings(callbacks=[by_path | {"goal": 1}])


def test_the_class_loads_neither_torch_nor_ray():
    script = "import sys, rlpipe.runtime.trial; rlpipe.Callback, rlpipe.Run, rlpipe.Evaluation; print(*sys.modules)"
    assert not {"torch", "ray"} & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_the_curriculum_example_climbs_to_its_last_level(monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "curriculum.py"
    assert len(example.read_text().splitlines()) < 80
    monkeypatch.setattr(sys, "argv", ["curriculum.py", "cluster=inline", "logger=none", "run_dir=run"])
    runpy.run_path(str(example), run_name="__main__")
    summary = summary_of("run")
    assert summary["reason"] == "run.stop()" and summary["metrics"]["level"] == 4
    assert summary["metrics"]["evaluation/episode_return_mean"] >= 0.9
    assert capsys.readouterr().out.count("promoted to level") == 4


@pytest.mark.slow
def test_logged_values_reach_wandb_and_tensorboard():
    train(Promote(), logger="wandb", **{"logger.videos": False})
    logged = {"/".join(item.nested_key) or item.key for record in wandb_records("run") for item in record.history.item}
    assert {"level", "evaluation/info/level"} <= logged
    assert b"reports" in next(Path("run/tensorboard").iterdir()).read_bytes()


@pytest.mark.slow
def test_each_trial_of_a_sweep_has_its_own_callback():
    Path("counting.py").write_text(MODULE)
    small = [f"{key}={value}" for key, value in SMALL.items() if key != "evaluation"]
    words = [*COMMAND, "-m", *small, "evaluation.episodes=1", "seed=0,1", "callbacks=[{_target_:counting.Count,by:3}]"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_S, check=True)
    assert [summary_of(path.parent)["metrics"]["count"] for path in Path("run").glob("*/summary.json")] == [3, 3]
    assert done.stdout.count("counted 3") == 2
