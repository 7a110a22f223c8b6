"""Runs whose files name code. Each piece of it would only leave a file named `ran`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.numpy
import yaml
from running import train
from safetensors import safe_open

import rlpipe
from rlpipe.cli.commands import eval as eval_command
from rlpipe.cli.commands import export as export_command
from rlpipe.core.objects import put
from rlpipe.core.plain import to_plain
from rlpipe.core.targets import import_target
from rlpipe.runs.checkpoints import load_checkpoint

FIXTURES = Path(__file__).parents[1] / "data" / "format-1"
MKDIR = {"env.id": None, "env._target_": "os.mkdir", "env.kwargs": {"path": "ran"}}
BORROWER = """
import functools, os
from os import mkdir
from pathlib import Path
import gymnasium, rlpipe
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
    yield
    for name in ("borrower", "theirs"):
        sys.modules.pop(name, None)


def run_with(changes, algorithm="r2d2"):
    """A copy of a released run, with other settings in all of its files."""
    folder = Path(shutil.copytree(FIXTURES / algorithm, "run"))
    config = load_checkpoint(folder).config | {"work_dir": str(Path("elsewhere").absolute())}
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
    return not any(Path().rglob("ran")) and "this" not in sys.modules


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


def test_it_is_known_under_any_name_and_a_users_own_code_is_not_taken_for_it():
    sys.path.append(str(Path.cwd()))
    borrowed = [f"borrower.{name}" for name in ("bound", "method", "append", "Path", "os")]
    for target in ["builtins.eval", "posix.mkdir", "os.path.exists", "_ctypes.dlopen", *borrowed]:
        with pytest.raises(rlpipe.ConfigError, match="standard library"):
            import_target("env._target_", target)
    assert all(callable(import_target("env._target_", f"borrower.{name}")) for name in ("cartpole", "Made"))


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
        ({"env.id": None, "env._target_": "rlpipe.core.store.write_atomically"}, False),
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
    evaluate("--json", "--video", "one.gif")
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
