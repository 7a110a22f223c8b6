"""An environment that breaks its interface is refused with what it gave and what was expected."""

import shutil
import subprocess
from pathlib import Path

import gymnasium
import lamps
import numpy as np
import pytest
from builders import make_experiment
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec_wrapper
from running import COMMAND, PATIENCE_S, train

import rlpipe
from rlpipe.acting.check import check

OBS = np.zeros(3, np.float32)


def refusal(form):
    env = {"kind": "gym", "id": None, "_target_": "lamps.Lamps"}
    if form != "single":
        env |= {"kind": "pettingzoo", "_target_": "lamps.Pair", "kwargs": {"of": "Lamps"}}
    if form == "turns":
        env["wrappers"] = ["pettingzoo.utils.conversions.parallel_to_aec_wrapper"]
    with pytest.raises(rlpipe.ConfigError) as raised:
        check(make_experiment(env=env).env, 60, tries_two=False)
    assert len(str(raised.value).splitlines()) == 2, raised.value  # the cause and the cure, and no traceback
    return str(raised.value)


class Old:
    def reset(self): ...

    def step(self): ...


def returns(*values):
    return lambda *_, **__: values


@pytest.mark.parametrize("form", ["single", "game"])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"show": lambda _: np.zeros(4)}, "an array of shape [4] as an observation.\nExpected an array of shape [3]"),
        ({"show": lambda _: None}, "gave None as an observation"),
        ({"show": lambda _: ["1", "2", "3"]}, "gave a list of 3 ('1'; '2'; '3') as an observation"),
        ({"show": lambda _: [1, [2, 3], 4]}, "gave a list of 3 (1; a list of 2 (2; 3); 4) as an observation"),
        ({"show": lambda _: {"x": OBS}}, "gave a dict with the keys ['x'] as an observation"),
        ({"observation_space": Dict(x=Box(0, 1, (3,)), y=Discrete(2)), "show": lambda _: {"x": OBS}}, "has no ['y']"),
        ({"observation_space": Box(0, 1, (4, 4, 3)), "show": lambda _: np.zeros((3, 4, 4))}, "shape [3, 4, 4] as an"),
        ({"observation_space": Discrete(3), "show": lambda _: 3}, "outside its space: 3.\nExpected a member of"),
        ({"step": returns(OBS, 0.0, False, {})}, "returned a tuple of 4"),
        ({"step": returns(OBS, None, False, False, {})}, "gave None as a reward.\nExpected one number"),
        ({"step": returns(OBS, OBS, False, False, {})}, "gave an array of shape [3] as a reward"),
        ({"step": returns(OBS, "1", False, False, {})}, "gave '1' as a reward"),
        ({"step": returns(OBS, 0.0, OBS > 0, False, {})}, "shape [3] as `terminated`.\nExpected True or False"),
        ({"step": returns(OBS, 0.0, False, False, None)}, "None"),
        ({"step": Old.step}, "Expected `step(self, action)`"),
        ({"step": gymnasium.Env.step}, "Define `reset` and `step`"),
        ({"reset": Old.reset}, "Expected `reset(seed=None, options=None)`"),
        ({"action_space": 3}, "gymnasium.spaces"),
        ({"observation_space": None}, "gymnasium.spaces"),
    ],
)
def test_a_wrong_value_is_named(form, changes, words, monkeypatch):
    for name, value in changes.items():
        monkeypatch.setattr(lamps.Lamps, name, value)
    assert words in refusal(form)


BOTH = {"left": OBS, "right": OBS}


@pytest.mark.parametrize(
    ("kind", "name", "value", "words"),
    [
        (lamps.Lamps, "reset", lambda *_, **__: OBS, "returned an array of shape [3].\nExpected (observation, info)"),
        (lamps.Lamps, "reset", lambda *_, **__: None, "returned None.\nExpected (observation, info)"),
        (lamps.Lamps, "step", lambda *_: None, "returned None.\nExpected (observation, reward, terminated"),
        (lamps.Lamps, "action_space", lambda _: Discrete(3), "has a method as its action_space"),
        (lamps.Pair, "action_space", Discrete(3), "Discrete(3) as its action_space.\nDefine the method"),
        (lamps.Pair, "observation_space", ParallelEnv.observation_space, "has no observation_space.\nDefine the"),
        (lamps.Pair, "reset", returns(BOTH, {}), "has no `agents`"),
        (lamps.Pair, "reset", returns([OBS, OBS], {}), "as its observations.\nExpected a dict"),
        (lamps.Pair, "step", returns(BOTH, [0, 0], {}, {}, {}), "a list of 2 (0; 0) as its rewards.\nExpected a dict"),
        (lamps.Pair, "step", returns(BOTH, {}, False, False, {}), "False as its terminations"),
        (lamps.Pair, "step", returns(BOTH, {0: 1, 1: 1}, {}, {}, {}), "Expected its agents' names as the keys"),
        (lamps.Pair, "_by_agent", returns({"left": OBS}, {}), "no observation for 'right'"),
        (parallel_to_aec_wrapper, "reset", lambda self, **_: setattr(self, "agents", ["left"]), "has no `rewards`"),
    ],
)
def test_a_wrong_structure_is_named(kind, name, value, words, monkeypatch):
    monkeypatch.setattr(kind, name, value)
    assert words in refusal({lamps.Lamps: "single", lamps.Pair: "game"}.get(kind, "turns"))


def test_a_fault_that_shows_only_in_the_run_reads_the_same(monkeypatch):
    monkeypatch.setattr(lamps.Lamps, "show", lambda self: np.zeros(4))
    message = refusal("single")
    monkeypatch.setattr(lamps.Lamps, "show", lambda self: np.zeros(3 + (self.t == 5)))
    with pytest.raises(rlpipe.RunError) as raised:
        train("env=gym", "env._target_=lamps.Lamps")
    assert message in str(raised.value)


@pytest.mark.slow
def test_the_command_exits_2_with_two_lines():
    shutil.copy(lamps.__file__, "lamps.py")
    Path("wide.py").write_text("import lamps\nclass Wide(lamps.Lamps):\n    show = lambda self: [0] * 7\n")
    command = [*COMMAND, "logger=none", "env=gym", "env._target_=wide.Wide"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    cause, cure = done.stderr.splitlines()
    assert (done.returncode, cause) == (2, "error: the environment wide.Wide gave a list of 7 as an observation.")
    assert "Expected an array of shape [3]" in cure and not Path("outputs").exists()
