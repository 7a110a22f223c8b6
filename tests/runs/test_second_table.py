"""A policy that learnt from one table meets another, in `rlpipe estimate`, `init_from` and a resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from logs import BRIEF, learn

import rlpipe
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.sources.dataset import Logs
from rlpipe.spec.errors import ConfigError
from rlpipe.store.checkpoints import load_checkpoint


@pytest.fixture
def table(command):
    def write(name, actions, observed="x y", header="x,y", options=""):
        rows = (f"{i},{i % 7 / 7},{i % 5 / 5},{actions[i % len(actions)]},1\n" for i in range(200))
        Path("log.csv").write_text(f"e,{header},Valve,r\n" + "".join(rows))
        words = f"import log.csv --out {name} --episode e --observation {observed} --action Valve --reward r {options}"
        assert command(*words.split(), "--all-terminated")[0] == 0

    return write


def continued(run_dir, *words):
    warnings = []
    prepare(*compose([*BRIEF, f"init_from={run_dir}", *words]), warnings.append)
    return "\n".join(warnings)


ON_THE_SECOND = "algorithm=bc", "env=none", "data.path=second"


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"observed": "y x"}, "its observation's columns are y, x, and the policy's are x, y"),
        ({"actions": [0, 25, 50]}, "its values of valve are 0, 25, 50, and the policy's are 0, 50, 100"),
    ],
)
def test_equal_spaces_that_mean_something_else_are_refused(table, command, second, cause):
    table("plant", [0, 50, 100], options="--discrete")
    table("second", **{"actions": [0, 50, 100]} | second, options="--discrete")
    run_dir = learn("bc", updates=2).run_dir
    status, _, errors = command("estimate", str(run_dir), "--data", "second")
    assert status == 2 and cause in errors
    with pytest.raises(ConfigError, match=cause):
        continued(run_dir, *ON_THE_SECOND)
    shutil.rmtree("plant")
    Path("second").rename("plant")
    with pytest.raises(ConfigError, match="has other spaces or columns"):
        rlpipe.resume(run_dir, ["stop.updates=4"])


def test_a_few_actions_beyond_the_first_tables_are_clipped_and_many_are_refused(table):
    table("plant", [10, 20, 30])
    table("second", [31, *[20] * 199], "X Y", "X,Y")
    table("third", [31, *[20] * 9])
    spec = load_checkpoint(run_dir := learn("bc", updates=2).run_dir).spec
    np.testing.assert_equal(Logs("--data", "second").read(spec).action[:2, 0], [1, 0])
    assert not continued(run_dir, *ON_THE_SECOND)
    with pytest.raises(ConfigError, match=r"has 10% of its actions outside the policy's bounds, \[10.0\] to \[30.0\]"):
        Logs("--data", "third").read(spec)


def test_choices_that_an_environment_numbers_otherwise_get_a_warning(table):
    table("plant", [1, 2, 3], options="--discrete")
    warnings = continued(learn("bc", updates=2).run_dir, "algorithm=ppo", "env=gym", "env.id=MountainCar-v0")
    assert "count from [1] and this run's from [0]" in warnings


@pytest.mark.slow
def test_an_onnx_file_says_what_its_numbers_mean(table, command):
    table("plant", [0, 50, 100], options="--discrete")
    assert command("export", str(learn("bc", updates=2).run_dir), "--format", "onnx", "--out", "p.onnx")[0] == 0
    columns = json.loads(onnxruntime.InferenceSession("p.onnx").get_modelmeta().custom_metadata_map["rlpipe_columns"])
    assert (columns["observation"], columns["choices"]) == (["x", "y"], {"Valve": ["0", "50", "100"]})


def test_actions_at_a_bound_that_float32_rounds_are_not_outside_it(table):
    table("plant", [0.1, 0.7])
    spec = load_checkpoint(learn("bc", updates=2).run_dir).spec
    np.testing.assert_allclose(Logs("--data", "plant").read(spec).action[:2, 0], [-1, 1], rtol=1e-6)
