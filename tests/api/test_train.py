"""rlpipe.train, resume and load_policy with dicts, and with classes and functions that no worker could import."""

import enum
import functools
import json
import math
import pickle
import subprocess
import sys
import threading
import traceback
from importlib import metadata
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from running import COMMAND, PATIENCE_S, summary_of
from tiny_envs import Corridor

import rlpipe
from rlpipe import A2C, PPO, R2D2, SAC, ApexDPG
from rlpipe.cli.commands import eval as eval_command
from rlpipe.cli.commands import export as export_command
from rlpipe.config.from_python import compose_from_python
from rlpipe.config.preflight import prepare
from rlpipe.runtime.redis import wire
from rlpipe.runtime.redis.imports import for_actor
from rlpipe.spec.objects import as_targets
from rlpipe.store.history import settings_of

SMALL = {
    "cluster": "inline",
    "logger": "none",
    "algorithm.batch_size": 16,
    "replay.learning_starts": 100,
    "cluster.num_envs_per_env_runner": 4,
    "evaluation.episodes": 2,
    "stop.env_steps": 400,
}


def composed(overrides=(), **objects):
    return compose_from_python(overrides, as_targets(**objects))[0]


def job_of(overrides, **objects):
    return prepare(*compose_from_python({"logger": "none"} | overrides, as_targets(**objects)), warn=print)


def local_network(width=8):
    class Net(rlpipe.Network):
        def __init__(self, spec):
            super().__init__()
            self.layer, self.size = torch.nn.Linear(math.prod(spec.parts[0].shape), width), width

        def forward(self, obs):
            return self.layer(obs["obs"].float() - 11).tanh()

    return Net


def subclass(base):
    return type("Mine", (base,), {})


def test_a_dict_composes_as_the_command_line_does():
    typed = ["algorithm=ppo", "env.id=Acrobot-v1", "network.hidden=[8,4]", "stop.time_s=null", "algorithm.lr=0.5"]
    given = {"algorithm": "ppo", "env.id": "Acrobot-v1", "network": {"hidden": (8, np.int64(4))}}
    assert composed(given | {"stop": {"time_s": None}, "algorithm.lr": np.float32(0.5)}) == composed(typed)
    assert composed(given)["stop"]["eval_return"] is None  # interpolated from env.id
    assert composed({"env.id": "CartPole-v1"})["stop"]["eval_return"] == 495


def test_a_dicts_values_arrive_exactly():
    class Mode(enum.StrEnum):
        HARD = "hard"

    texts = ["a b, c", 'it\'s "so"', "${oops", "${seed}", "???", "null", "1e5", "[a]", "\\", "", "é\nè"]
    kwargs = {f"text{index}": text for index, text in enumerate(texts)}
    kwargs |= {"a.b c": 1, "empty": {}, "nested": {"list": [{"x": None}, texts], "inf": math.inf}}
    values = composed({"env.kwargs": kwargs, "network.kwargs.mode": Mode.HARD, "run_dir": Path("my runs/[1]")})
    assert values["env"]["kwargs"] == kwargs and values["run_dir"] == "my runs/[1]"
    assert yaml.safe_dump(values["network"]["kwargs"]) == "mode: hard\n"
    assert composed({"env.max_restarts": 2})["env"]["max_restarts"] == 2  # in the schema, and in no YAML file


@pytest.mark.parametrize(
    ("overrides", "objects", "message"),
    [
        ({"algorithm.lrr": 1}, {}, r"Did you mean algorithm\.lr"),
        ({"stop": {"env_step": 1}}, {}, r"Did you mean stop\.env_steps"),
        ({"algorithm": "ppoo"}, {}, "Did you mean ppo"),
        ({"env.kwargs.lock": threading.Lock()}, {}, "env.kwargs.lock holds a lock"),
        ({"env.kwargs.prices": {1: 2}}, {}, "has the key 1"),
        ([{"seed": 1}], {}, "not an override"),
        ("seed=1", {}, "list of strings"),
        ({}, {"env": Corridor()}, r"env=lambda: Corridor\(\.\.\.\)"),
        ({}, {"env": "CartPole-v1"}, "Names go in the overrides"),
        ({}, {"network": torch.nn.Linear(1, 1)}, "network takes a class.*\n.*network.kwargs"),
        ({}, {"algorithm": Corridor}, "not a subclass of rlpipe.OffPolicy"),
        ({"env": "atari"}, {"env": Corridor}, "makes its own games"),
        ({"env._target_": "a.B"}, {"env": Corridor}, "Give one of them"),
        ({"env.id": "CartPole-v1"}, {"env": Corridor}, "not both"),
    ],
)
def test_wrong_arguments_are_refused_before_training(overrides, objects, message):
    with pytest.raises(rlpipe.ConfigError, match=message):
        rlpipe.train(overrides, **objects)
    assert not Path("outputs").exists()


def test_a_function_that_gives_the_same_environment_each_time_trains_as_one_copy(capsys):
    one = Corridor()
    assert rlpipe.train(SMALL, env=lambda: one).metrics["evaluation/episode_return_mean"] == 3
    assert "runs as a single copy, because it is the same object" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("base", "group"), [(R2D2, "r2d2"), (PPO, "ppo"), (A2C, "a2c"), (ApexDPG, "apex_dpg"), (SAC, "sac")]
)
def test_a_subclass_gets_the_defaults_of_the_algorithm_that_it_extends(base, group):
    mine, built_in = composed(algorithm=subclass(base)), composed([f"algorithm={group}"])
    assert mine["algorithm"].pop("_target_").endswith(".Mine") and built_in["algorithm"].pop("_target_")
    assert mine == built_in


def test_a_chosen_group_or_experiment_is_respected():
    assert composed({"algorithm": "a2c"}, algorithm=subclass(PPO))["algorithm"]["num_epochs"] == 1
    mine, recipe = composed(["experiment=bench_ppo"], algorithm=subclass(A2C)), composed(["experiment=bench_ppo"])
    assert mine["algorithm"] | {"_target_": None} == recipe["algorithm"] | {"_target_": None}


@pytest.mark.parametrize(("base", "key"), [(rlpipe.OffPolicy, "n_step"), (rlpipe.OnPolicy, "num_epochs")])
def test_an_algorithm_from_scratch_gets_the_defaults_that_it_has_settings_for(base, key):
    class Settings(base.settings_type):
        gamma: float = 0.5
        bonus: float = 0.0

    mine = type("Mine", (base,), {"settings_type": Settings})
    for overrides in [{"algorithm.bonus": 2}, ["algorithm.bonus=2"]]:
        values = composed(overrides, algorithm=mine)["algorithm"]
        del values["_target_"]
        settings = Settings(**values)
        assert (settings.bonus, settings.gamma) == (2, 0.5) and key in values
    with pytest.raises(rlpipe.ConfigError, match=r"Did you mean algorithm\.bonus"):
        composed({"algorithm.bonnus": 2}, algorithm=mine)


def test_a_factory_inherits_nothing_from_cartpole():
    values, plain = composed(env=Corridor), composed(["env=gym", "env._target_=tiny_envs.Corridor"])
    assert values == plain == composed({"env._target_": Corridor}) and values["stop"]["eval_return"] is None


def test_a_local_core_keeps_its_arguments_and_is_passed_again():
    class Leaky(rlpipe.Core):
        def __init__(self, inputs, size, keep):
            super().__init__()
            self.layer, self.state_size, self.keep = torch.nn.Linear(inputs, size), size, keep

        def forward(self, x, state):
            outputs = [state := self.keep * state + self.layer(step).tanh() for step in x]
            return torch.stack(outputs), state

    own = {"algorithm": "r2d2", "algorithm.core": Leaky, "algorithm.core.keep": 0.5}
    run_dir = rlpipe.train(SMALL | own, env=Corridor, quiet=True).run_dir
    with pytest.raises(rlpipe.ConfigError, match="pass core=Leaky to"):
        rlpipe.load_policy(run_dir)
    assert rlpipe.load_policy(run_dir, core=Leaky).act(10) in (5, 6)
    rlpipe.resume(run_dir, {"stop.env_steps": 600}, core=Leaky, quiet=True)
    assert yaml.safe_load((run_dir / "config.yaml").read_text())["algorithm"]["core"]["keep"] == 0.5


def test_names_tell_factories_apart_and_stay_the_same_from_run_to_run():
    def name(factory):
        return settings_of(composed(env=factory))["env"]

    def closure(reward):
        return lambda: Corridor(reward)

    different = [closure(1), closure(2), lambda: Corridor(3), lambda: Corridor(4)]
    different += [functools.partial(Corridor, reward=reward) for reward in (1, 2)]
    assert len(set(map(name, different))) == len(different) and name(closure(1)) == name(different[0])
    script = "from rlpipe.spec.objects import *; s = {'a', 'b', 'c', object()}; print(as_targets(env=lambda: s))"
    assert len({subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)}) == 1


def test_a_run_of_local_objects_trains_resumes_and_loads(capsys):
    class Double(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    lock = threading.Lock()  # inline, nothing has to travel
    parts = {"network": local_network(), "algorithm": subclass(rlpipe.ApexDQN)}
    own = {"env.kwargs.pay": 3, "env.wrappers": [Double], "stop.env_steps": 2000, "algorithm.gamma": 0.5}

    def env(pay):
        with lock:
            return Corridor(pay)

    run_dir = rlpipe.train(SMALL | own, env=env, **parts, quiet=True).run_dir
    assert summary_of(run_dir)["metrics"]["evaluation/episode_return_mean"] == 18
    assert "<local>.Net" in (run_dir / "config.yaml").read_text()

    with pytest.raises(rlpipe.ConfigError, match=r"pass algorithm=Mine, network=Net to rlpipe\.load_policy"):
        rlpipe.load_policy(run_dir)
    with pytest.raises(rlpipe.ConfigError, match=r"load_policy\(run_dir, algorithm=Mine, network=Net\)"):
        eval_command.main([str(run_dir)])
    with pytest.raises(rlpipe.ConfigError, match=r"rlpipe\.export_onnx"):
        export_command.main([str(run_dir), "--format", "onnx", "--out", "policy.onnx"])
    with pytest.raises(rlpipe.ConfigError, match=r"resume\(run_dir, env=\.\.\., overrides=\{'env.wrappers'"):
        rlpipe.resume(run_dir, **parts)
    with pytest.raises(rlpipe.ConfigError, match="do not fit the network: size mismatch"):
        rlpipe.load_policy(run_dir, **parts | {"network": local_network(5)})
    assert rlpipe.load_policy(run_dir, **parts).act(10) == 6

    more = {"stop": {"env_steps": 2400}, "env.wrappers": [Double], "logger": "none"}
    assert rlpipe.resume(run_dir, more, env=env, **parts, quiet=True).metrics["num_env_steps_sampled_lifetime"] >= 2400
    for wrong, message in [({"algorithm": "ppo"}, "keeps its algorithm"), ({"stop.env_step": 1}, "env_steps")]:
        with pytest.raises(rlpipe.ConfigError, match=message):
            rlpipe.resume(run_dir, more | wrong, env=env, **parts)
    assert capsys.readouterr() == ("", "")


def test_importable_classes_need_no_arguments_later(capsys):
    run_dir = rlpipe.train(SMALL, env=Corridor, algorithm=R2D2, quiet=True).run_dir
    eval_command.main([str(run_dir), "--json"])
    assert json.loads(capsys.readouterr().out)["env"] == "tiny_envs.Corridor"
    assert rlpipe.resume(run_dir, ["stop.env_steps=600"], quiet=True).metrics["num_env_steps_sampled_lifetime"] >= 600


def test_the_commands_say_what_to_do_with_a_scripts_environment():
    run_dir = rlpipe.train(SMALL, env=lambda: Corridor(), quiet=True).run_dir
    done = subprocess.run([*COMMAND, "resume", run_dir], capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 2 and "rlpipe.resume(run_dir, env=...)" in done.stderr
    with pytest.raises(rlpipe.ConfigError, match=r"rlpipe\.load_policy\(run_dir\) in your environment"):
        eval_command.main([str(run_dir)])
    filming = [sys.executable, "-m", "rlpipe.runtime.loggers.recorder", run_dir]
    with subprocess.Popen(filming, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as recorder:
        assert (recorder.stderr.read(), recorder.wait()) == (b"", 3)  # which keeps the trial from trying again


@pytest.mark.slow
def test_a_local_network_is_exported():
    import onnxruntime

    network = local_network()
    run_dir = rlpipe.train(SMALL, env=Corridor, network=network, quiet=True).run_dir
    rlpipe.export_onnx(run_dir, "out/policy.onnx", network=network)
    rooms, policy = np.array([10, 11, 12]), rlpipe.load_policy(run_dir, network=network)
    action, value = onnxruntime.InferenceSession("out/policy.onnx").run(None, {"obs": rooms})
    assert action.tolist() == policy.act(rooms).tolist()
    np.testing.assert_allclose(value, policy.last_value, atol=1e-5)


def test_an_object_that_cannot_travel_is_named():
    lock = threading.Lock()
    with pytest.raises(rlpipe.ConfigError, match=r"env._target_ \(.*lambda.*\) cannot be sent to the workers.*lock"):
        rlpipe.train({"logger": "none"}, env=lambda: lock and Corridor())


def test_objects_reach_workers_and_only_their_names_reach_redis():
    job = job_of({}, env=lambda: Corridor(7), network=local_network(), algorithm=subclass(R2D2))
    arrived = pickle.loads(pickle.dumps(job)).config
    assert arrived.env.target.load()().reward == 7
    announced = wire.read_announcement(wire.announce(job), dict).config
    assert announced.env == job.config.env and type(announced.env.target) is str
    with pytest.raises(rlpipe.ConfigError, match="only the script or notebook that started the run has"):
        for_actor(announced.plain(), "rlpipe", ["tests"])


def test_code_from_a_cell_or_a_loaded_file_travels_with_its_source():
    source = "def make():\n    return 1 / 0\n"
    Path("sub").mkdir()
    Path("sub/loaded.py").write_text(source)
    sending = f"""
import importlib.util, linecache, pickle, sys
from rlpipe.spec.objects import as_targets
linecache.cache["<cell 1>"] = 0, None, {source!r}.splitlines(True), "<cell 1>"
exec(compile({source!r}, "<cell 1>", "exec"))
spec = importlib.util.spec_from_file_location("loaded", "sub/loaded.py")
spec.loader.exec_module(sys.modules.setdefault("loaded", importlib.util.module_from_spec(spec)))
sys.stdout.buffer.write(pickle.dumps([as_targets(env=each) for each in (make, sys.modules["loaded"].make)]))
"""
    sent = pickle.loads(subprocess.check_output([sys.executable, "-c", sending]))
    for targets, file in zip(sent, ["<cell 1>", "loaded.py"], strict=True):
        with pytest.raises(ZeroDivisionError) as raised:
            targets["env._target_"].load()()
        assert f'{file}", line 2, in make\n    return 1 / 0' in "".join(traceback.format_exception(raised.value))


def test_an_outside_actor_imports_no_core_that_is_not_allowed():
    config = job_of({"algorithm": "r2d2"}).config
    config.algorithm["core"] = {"_target_": "torch.nn.GRU"}
    with pytest.raises(rlpipe.ConfigError, match=r"algorithm.core._target_ is 'torch.nn.GRU'(?s:.*)--allow"):
        for_actor(config.plain(), "rlpipe")
    for_actor(config.plain(), "rlpipe", ["torch"])


def test_the_version_is_the_packages():
    assert rlpipe.__version__ == metadata.version("rlpipe")
