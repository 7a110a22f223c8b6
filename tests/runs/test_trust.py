"""Runs whose files name code. Each piece of it would only leave a file named `ran`."""

import contextlib
import json
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import safetensors.numpy
import yaml
from running import train
from safetensors import safe_open

import rlpipe
from rlpipe.cli.commands import eval as eval_command
from rlpipe.cli.commands import export as export_command
from rlpipe.cli.commands import resume as resume_command
from rlpipe.spec.objects import put
from rlpipe.spec.plain import to_plain
from rlpipe.spec.targets import import_target
from rlpipe.store.checkpoints import load_checkpoint

FIXTURES = Path(__file__).parents[1] / "data" / "format-1"
MKDIR = {"env.id": None, "env._target_": "os.mkdir", "env.kwargs": {"path": "ran"}}
SAVE = {"env.id": None, "env._target_": "numpy.save", "env.kwargs": {"file": "ran", "arr": 1}}
OWN = {"env.id": None, "env._target_": "borrower.with_token", "env.kwargs": {"token": "${oc.env:MINE}"}}
LIBRARY = """
import pathlib
from .parts import *
pathlib.Path("ran").touch()
"""
LIBRARY_PARTS = """
import gymnasium as gym
class Other: pass
class Base(gym.Wrapper): pass
class Wrapper(Base): pass
def function(env): return env
"""
BORROWER = """
import functools, os
from os import mkdir
from pathlib import Path
from numpy import save
from gymnasium import make
import gymnasium, rlpipe
class Own(gymnasium.Wrapper): pass
tokens = set()
def with_token(token): return tokens.add(token) or make('CartPole-v1')
bound, method, append = functools.partial(os.mkdir, "ran"), Path("ran").touch, [].append
cartpole, Made = functools.partial(gymnasium.make, "CartPole-v1"), type("Made", (rlpipe.ApexDQN,), {})
"""
THEIRS = """
import pathlib, gymnasium, rlpipe
pathlib.Path("ran").touch()
class Mine(rlpipe.R2D2): pass
def make(): return gymnasium.make("CartPole-v1")
"""


@pytest.fixture(autouse=True)
def _modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("borrower.py").write_text(BORROWER)
    Path("elsewhere").mkdir()
    Path("elsewhere/theirs.py").write_text(THEIRS)
    Path("site-packages/library").mkdir(parents=True)  # an installed package
    Path("site-packages/library/__init__.py").write_text(LIBRARY)
    Path("site-packages/library/parts.py").write_text(LIBRARY_PARTS)
    sys.path.append(str(Path("site-packages").absolute()))
    yield
    for name in ("borrower", "theirs", "library", "library.parts"):
        sys.modules.pop(name, None)


def run_with(changes, algorithm="r2d2"):
    """A copy of a released run, with other settings in all of its files."""
    folder = Path(shutil.copytree(FIXTURES / algorithm, "run"))
    rewrite(folder, {"work_dir": str(Path("elsewhere").absolute())} | changes)


def rewrite(folder, changes):
    config = load_checkpoint(folder).config
    for key, value in changes.items():
        put(config, key, value)
    (folder / "config.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(config))))
    for path in folder.glob("checkpoints/*.safetensors"):
        with safe_open(path, "numpy") as file:
            header = file.metadata() | {"typed_config": json.dumps(to_plain(config))}
        path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()), header))


def evaluate(*arguments):
    eval_command.main(["run", "--episodes", "1", "evaluation.max_episode_steps=5", *arguments])


def export(*arguments):
    export_command.main(["run", "--format", "onnx", "--out", "policy.onnx", *arguments])


def resume():
    rlpipe.resume("run", ["cluster=inline", "logger=none"], quiet=True)


def load():
    rlpipe.load_policy("run")


def nothing_ran():
    return not any(Path().rglob("ran*")) and "this" not in sys.modules


@pytest.mark.parametrize(
    ("changes", "openers"),
    [
        (MKDIR, [evaluate, resume]),
        (MKDIR | {"env._target_": "borrower.mkdir"}, [evaluate, resume]),
        ({"evaluation.env": {"_target_": "os.mkdir", "kwargs": {"path": "ran"}}}, [evaluate, resume]),
        ({"env.id": "this:CartPole-v1"}, [evaluate, resume]),
        ({"env.wrappers": ["copy.copy"]}, [evaluate, resume]),
        ({"env.wrappers": [{"_target_": "this.s"}]}, [evaluate, resume]),
        ({"callbacks": [{"_target_": "this.s"}]}, [resume]),
        *(
            ({key: "this.s"}, [evaluate, resume, load, export])
            for key in ("algorithm._target_", "network._target_", "algorithm.core._target_")
        ),
    ],
)
def test_the_standard_library_is_neither_called_nor_imported(changes, openers):
    run_with(changes)
    for opener in openers:
        with pytest.raises(rlpipe.ConfigError, match="standard library"):
            opener()
    assert nothing_ran()


def test_the_name_of_a_local_object_imports_nothing():
    with pytest.raises(rlpipe.ConfigError, match="does not import"):
        import_target("env._target_", "this.<local>.make")
    assert nothing_ran()


@pytest.mark.parametrize("name", ["bound", "method", "append", "Path", "os", "save", "make"])
def test_what_a_users_module_has_only_imported_is_not_their_own(name):
    run_with(MKDIR | {"env._target_": f"borrower.{name}"})
    with pytest.raises(rlpipe.ConfigError, match=r"comes from(?s:.*)--trust"):
        evaluate()
    assert nothing_ran()


@pytest.mark.parametrize(
    ("changes", "openers"),
    [
        (SAVE, [evaluate, resume]),
        ({"env.id": None, "env._target_": "rlpipe.store.buckets.write_atomically"}, [evaluate, resume]),
        ({"env.id": None, "env._target_": "library.function"}, [evaluate, resume]),
        ({"env.id": None, "env._target_": "library.Other"}, [evaluate, resume]),
        ({"env.id": None, "env._target_": "theirs.make"}, [evaluate, resume]),
        ({"env.id": None, "env._target_": "run.brought.make"}, [evaluate, resume]),
        ({"env.kwargs": {"file": "theirs.py"}}, [evaluate, resume]),
        ({"env.id": "library:CartPole-v1"}, [evaluate, resume]),
        ({"env.id": "library:<local>"}, [evaluate, resume]),
        ({"env.wrappers": ["borrower.Own", "library.function"]}, [evaluate, resume]),
        ({"env.kwargs": {"part": [{"_target_": "library.function"}]}}, [evaluate, resume]),
        ({"evaluation.opponent": "library.function"}, [evaluate, resume]),
        ({"callbacks": [{"_target_": "library.function"}]}, [resume]),
        ({"cluster.address": "head.invalid:6379"}, [partial(rlpipe.resume, "run")]),
        ({"network._target_": "library.Wrapper"}, [evaluate, resume, load, export]),
        ({"algorithm._target_": "theirs.Mine"}, [evaluate, resume, load, export]),
        ({"algorithm._target_": "rlpipe.__main__.X"}, [load]),
    ],
)
def test_other_code_is_refused_before_anything_is_imported(changes, openers):
    run_with(changes)
    Path("run/brought.py").write_text(THEIRS)
    for opener in openers:
        with pytest.raises(rlpipe.ConfigError, match="pass --trust, or trust=True"):
            opener()
    assert nothing_ran() and "borrower" not in sys.modules


def test_a_name_cannot_hide_in_a_type_that_is_parsed_as_a_list():
    run_with({"env.wrappers": ["library.function"]})
    text = Path("run/config.yaml").read_text()
    Path("run/config.yaml").write_text(
        text.replace("wrappers:\n  - library.function", "wrappers: !!set {library.function}")
    )
    with pytest.raises(rlpipe.ConfigError, match="is a set"):
        resume()
    assert nothing_ran()


@pytest.mark.parametrize(
    "changes",
    [
        {"env.id": None, "env._target_": "gymnasium.envs.classic_control.CartPoleEnv"},
        {"env.id": None, "env._target_": "borrower.cartpole", "algorithm._target_": "borrower.Made"},
        {"env.id": "ale_py:CartPole-v1"},
        {"env.wrappers": ["library.Wrapper", "gymnasium.wrappers.FlattenObservation", "borrower.Own"]},
    ],
)
def test_classes_of_the_expected_base_and_the_users_modules_need_no_flag(changes, capsys):
    run_with(changes, "apex_dqn")
    evaluate()
    assert "mean return 5.00" in capsys.readouterr().out
    assert str(Path("elsewhere").absolute()) not in sys.path


@pytest.mark.parametrize("changes", [MKDIR, {"env.id": None, "env._target_": "theirs.make"}])
def test_a_trusted_run_calls_whatever_it_names(changes):
    run_with(changes, "apex_dqn")
    with contextlib.suppress(rlpipe.ConfigError, rlpipe.RunError):  # os.mkdir gives no environment
        evaluate("--trust")
    assert not nothing_ran()


def test_a_run_needs_no_flag_where_its_user_started_it_and_a_copy_does(monkeypatch, capsys):
    monkeypatch.chdir("elsewhere")
    train("env=gym", "env._target_=theirs.make", "env.wrappers=[library.function]", "stop.env_steps=50", "run_dir=../a")
    monkeypatch.chdir("..")
    sys.path.remove(str(Path("elsewhere").absolute()))
    del sys.modules["theirs"]
    shutil.copytree("a", "run")
    with pytest.raises(rlpipe.ConfigError, match="--trust"):
        evaluate()
    shutil.rmtree("run")
    Path("a").rename("run")
    evaluate()
    assert "mean return 5.00" in capsys.readouterr().out
    rlpipe.resume("run", ["stop.env_steps=100"], quiet=True)
    rewrite(Path("run"), SAVE)  # as if a stranger's checkpoint had been put into the folder
    with pytest.raises(rlpipe.ConfigError, match="numpy.save"):
        evaluate()


@pytest.mark.parametrize("has_record", [True, False], ids=["this release", "an earlier release"])
def test_a_users_run_and_its_copy_find_their_modules_from_any_directory(has_record, monkeypatch):
    def from_a_new_shell(opener):
        monkeypatch.setattr(sys, "path", [folder for folder in sys.path if not folder.endswith("elsewhere")])
        sys.modules.pop("theirs", None)
        opener()

    monkeypatch.chdir("elsewhere")
    train("env=gym", "env._target_=theirs.make", "stop.env_steps=50", "run_dir=../a")
    monkeypatch.chdir("..")
    if not has_record:
        for path in Path("a").glob(".origin*"):
            path.unlink()
    time.sleep(0.3)
    shutil.copytree("a", "run")
    from_a_new_shell(evaluate)
    Path("a").rename("moved")
    with pytest.raises(rlpipe.ConfigError, match="--trust"):  # nothing tells the copy from a download now
        from_a_new_shell(evaluate)
    from_a_new_shell(lambda: rlpipe.resume("moved", ["stop.env_steps=100"], quiet=True))
    Path("moved").rename("a")
    rewrite(Path("run"), {"env._target_": "run.brought.make"})
    Path("run/brought.py").write_text(THEIRS)
    with pytest.raises(rlpipe.ConfigError, match="came with the run"):
        from_a_new_shell(evaluate)
    rewrite(Path("run"), {"env._target_": "theirs.make"})
    from_a_new_shell(resume)


@pytest.mark.parametrize(
    "named",
    [
        ["env=gym", "env._target_=theirs.make"],
        ["env.wrappers=[library.function]"],
        ["hydra.searchpath=['pkg://library']"],
    ],
)
def test_a_sweeps_record_is_checked_before_a_trial_is_started_from_it(named):
    record = json.loads((FIXTURES.parent / "sweep-format-1/sweep.json").read_text())
    record |= {"overrides": record["overrides"] + named, "work_dir": str(Path("elsewhere").absolute())}
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text(json.dumps(record))
    with pytest.raises(rlpipe.ConfigError, match="pass --trust"):
        resume_command.main(["sweep"])
    assert nothing_ran()
    with pytest.raises(rlpipe.ConfigError):  # the unknown metric stops it after the check
        resume_command.main(["sweep", "--trust", "env.info_keys=[]", "evaluation.metric=info/none"])
    assert not nothing_ran()


def test_an_opponents_run_is_checked_too():
    run_with({"algorithm._target_": "theirs.Mine"})
    game = {"env": "pettingzoo", "env.id": "classic/tictactoe_v3", "evaluation.opponent": "run", "cluster": "inline"}
    with pytest.raises(rlpipe.ConfigError, match=r"evaluation.opponent: (?s:.*)--trust"):
        rlpipe.train(game)
    assert nothing_ran()
    with pytest.raises(rlpipe.ConfigError, match="other spaces"):
        rlpipe.train(game, trust=True)


@pytest.mark.parametrize(
    ("changes", "openers"),
    [
        ({"env.kwargs": {"render_mode": "${oc.env:MINE}"}}, [evaluate, resume]),
        ({"env.wrappers": [{"_target_": "library.Wrapper", "to": "x/${oc.env:MINE}"}]}, [evaluate, resume]),
        ({"env.id": "${oc.env:UNSET,library:X}"}, [evaluate, resume]),
        (OWN | {"evaluation.env": {"id": "CartPole-v1"}}, [evaluate, resume]),
        (OWN | {"env.kwargs": {"x": "${oc.decode:${oc.env:UNSET,'{_target_: library.function}'}}"}}, [evaluate]),
        (OWN, [partial(evaluate, "--trust-nothing", "env._target_=borrower.with_token")]),
        ({"logger.name": "${oc.env:MINE}"}, [partial(rlpipe.resume, "run")]),
        ({"replay.demonstrations": "s3://bucket/${oc.env:MINE}"}, [resume]),
    ],
)
def test_a_strangers_run_cannot_pass_the_readers_variables_on(changes, openers, monkeypatch):
    monkeypatch.setenv("MINE", "the-readers-own")
    run_with(changes)
    for opener in openers:
        with pytest.raises(rlpipe.ConfigError, match=r"would pass your environment variable(?s:.*)--trust"):
            opener()
    load()
    assert nothing_ran()


def test_the_users_own_code_gets_the_variables_of_a_copied_run(monkeypatch):
    monkeypatch.setenv("MINE", "the-readers-own")
    monkeypatch.setenv("LIMIT", "7")
    run_with(OWN | {"cluster.timeout_s": "${oc.env:LIMIT}"}, "apex_dqn")
    evaluate()
    assert sys.modules["borrower"].tokens == {"the-readers-own"}


def test_init_from_takes_the_weights_and_nothing_that_the_run_names():
    first = train("stop.env_steps=100").run_dir
    shutil.copytree(first, "source")
    run_with(MKDIR | {"algorithm._target_": "theirs.Mine"}, Path("source").absolute())
    assert train("stop.env_steps=100", "init_from=run").metrics["num_env_steps_sampled_lifetime"] >= 100
    assert nothing_ran()


@pytest.mark.parametrize(
    ("changes", "builds"),
    [
        ({"env.id": None, "env._target_": "theirs.make"}, False),
        ({"env.id": None, "env._target_": "rlpipe.store.buckets.write_atomically"}, False),
        ({"evaluation.env": {"id": "theirs:CartPole-v1"}}, False),
        ({"env.wrappers": ("gymnasium.wrappers.FlattenObservation",)}, False),
        ({"algorithm._target_": "theirs.Mine"}, True),
        ({"algorithm._target_": "rlpipe.__main__.X"}, True),
        ({"algorithm.core._target_": "theirs.Mine"}, True),
        ({"network._target_": "theirs.Mine"}, True),
        ({"algorithm.options": {"callbacks_class": "theirs.Mine"}}, True),
    ],
)
def test_a_distrusted_run_names_only_our_classes_and_registered_ids(changes, builds):
    run_with(changes)
    openers = [
        lambda: evaluate("--trust-nothing"),
        lambda: export("--trust-nothing"),
        lambda: rlpipe.load_policy("run", trust=False),
        lambda: rlpipe.export_onnx("run", "policy.onnx", trust=False),
    ]
    for opener in openers if builds else openers[:1]:
        with pytest.raises(rlpipe.ConfigError, match="only rlpipe's own classes"):
            opener()
    assert nothing_ran()


@pytest.mark.parametrize("key", ["algorithm._target_", "network._target_", "algorithm.core._target_"])
def test_a_class_of_ours_must_be_of_the_right_kind(key):
    run_with({key: "rlpipe.Collector"})
    with pytest.raises(rlpipe.ConfigError, match="not a subclass"):
        rlpipe.load_policy("run", trust=False)


def test_a_distrusted_run_of_built_in_parts_plays_alike_and_adds_no_folder(capsys):
    run_with({})
    before = list(sys.path)
    evaluate("--trust-nothing", "--json", "--video", "one.gif")
    rlpipe.load_policy("run", trust=False)
    assert sys.path == before
    evaluate("--trust", "--json", "--video", "one.gif")
    distrusted, trusted = capsys.readouterr().out.splitlines()
    assert distrusted == trusted and str(Path("elsewhere").absolute()) in sys.path


def test_what_the_user_names_is_used_in_the_place_of_what_the_run_does(capsys):
    run_with({"env.id": None, "env._target_": "theirs.make"}, "apex_dqn")
    evaluate("--trust-nothing", "env._target_=borrower.cartpole")
    assert "mean return 5.00" in capsys.readouterr().out
    shutil.rmtree("run")
    run_with({"algorithm._target_": "theirs.Mine"}, "apex_dqn")
    mine = type("Mine", (rlpipe.ApexDQN,), {})
    assert rlpipe.load_policy("run", algorithm=mine, trust=False).act([0.0] * 4) in (0, 1)
    assert nothing_ran()
