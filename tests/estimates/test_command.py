"""`rlpipe estimate`, on saved policies."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from builders import DPG, PPO, R2D2_SETTINGS, constant_q, gym_env, make_job
from gymnasium import spaces

import rlpipe
from rlpipe.algorithms.modules import algorithm_of, fresh_weights
from rlpipe.estimates.choices import choices_of
from rlpipe.runtime.rebuild import GREEDY
from rlpipe.sources.dataset import Logs
from rlpipe.spec.reports import Counters, Snapshot
from rlpipe.store.checkpoints import CheckpointWriter

# In state 0, action 1 earns 1 and leads to state 1. There action 1 earns 8 and action 0 earns 2.
LOG = "Run,State,Move,Score\n" + "".join(f"a{i},0,1,1\na{i},1,0,2\nb{i},0,1,1\nb{i},1,1,8\n" for i in range(20))
IMPORT = "import log.csv --out plant --episode Run --observation State --action Move --reward Score --discrete"
ESTIMATE = ["estimate", "run", "--data", "plant"]


def save(q=None, env=None, **changes):
    Path("run").mkdir()
    job = make_job(run_dir="run", env=env or gym_env("builders:AnySpaces-v0"), **changes)
    weights = fresh_weights(job) if q is None else constant_q(algorithm_of(job), q)
    CheckpointWriter(job).save_best(Snapshot(Counters(), weights))
    return job, weights


@pytest.fixture
def plant(command):
    Path("log.csv").write_text(LOG)
    assert command(*IMPORT.split(), "--categories", "State", "--all-terminated")[0] == 0


def test_what_it_prints(command, plant):
    save([0, 1])
    assert command(*ESTIMATE) == (
        0,
        """\
Logs        plant: 80 steps in 40 episodes, 0 of them cut
Value       the discounted reward from the logged first states, with gamma 0.5
Policy      5.000 (95% interval: 5.000 to 5.000), for checkpoint best of run
Controller  3.500 (95% interval: 3.014 to 3.986)
Coverage    100.0% of the policy's discounted future stays within the logs
Fit         a table of states and actions
Verdict     the policy is better than the controller
""",
        "",
    )
    found = json.loads(command(*ESTIMATE, "--json", "--gamma", "0.25")[1])
    assert [found[key] for key in ("value", "low", "high", "logged_value", "coverage")] == pytest.approx(
        [3, 3, 3, 2.25, 1]
    )


def test_a_policy_that_leaves_the_data_gets_a_warning_beside_the_json(command, plant):
    save([1, 0])
    status, output, errors = command(*ESTIMATE, "--json")
    assert (status, json.loads(output)["coverage"]) == (0, 0)
    assert errors.startswith("warning: the policy leaves the data, so the estimate cannot be trusted")
    assert "Verdict     none: the policy leaves the data" in command(*ESTIMATE)[1]


def test_the_policy_is_as_random_as_in_the_runs_evaluations(command, plant):
    save([0, 1], evaluation={"epsilon": 1})
    assert json.loads(command(*ESTIMATE, "--json")[1])["coverage"] == pytest.approx(0.5, abs=0.03)
    assert json.loads(command(*ESTIMATE, "--json", "--no-stochastic")[1])["value"] == pytest.approx(5)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--data", "nowhere"], "--data=nowhere is no Minari dataset"),
        (["--data", "log.csv"], "rlpipe import"),
        (["--checkpoint", "7"], "checkpoint"),
        (["--gamma", "1.5"], "--gamma must be from 0 to 1"),
        (["--data", "amounts"], "--categories"),
    ],
)
def test_bad_input_exits_2(command, plant, options, said):
    save([0, 1])
    command(*IMPORT.replace("plant", "amounts").split(), "--all-terminated")
    status, output, errors = command(*ESTIMATE, *options)
    assert (status, output) == (2, "") and said in errors


class Own(rlpipe.ApexDQN):
    pass


def test_it_builds_only_what_is_trusted(command, plant):
    save([0, 1], algorithm={"_target_": f"{__name__}.Own"})
    assert command(*ESTIMATE, "--trust-nothing")[0] == 2
    assert command(*ESTIMATE, "--trust")[0] == 0


MASKED = spaces.Dict(level=spaces.Box(0, 1, (2,)), action_mask=spaces.MultiBinary(12))
KINDS = {
    "continuous": (DPG, spaces.Box(0, 1, (3,)), spaces.Box(2, 5, (2,))),
    "masked": ({}, MASKED, spaces.Discrete(12)),
    "recurrent": (R2D2_SETTINGS, spaces.Box(-9, 9, (2,)), spaces.Discrete(5)),
    "mixed": (PPO, spaces.MultiDiscrete([40, 50]), spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))])),
    "image": ({}, spaces.Box(0, 255, (10, 10, 2), np.uint8), spaces.Discrete(3)),
}


@pytest.mark.parametrize(
    "kind",
    ["masked", "recurrent", "mixed", *(pytest.param(k, marks=pytest.mark.slow) for k in ("continuous", "image"))],
)
def test_a_policy_repeats_its_own_logged_actions_and_gets_their_value(command, kind, monkeypatch):
    """Every step pays 1, and gamma is 0.5."""
    algorithm, observations, actions = KINDS[kind]
    kwargs = {"observation_space": observations, "action_space": actions}
    env = gymnasium.envs.registration.EnvSpec("Kind-v0", "builders:AnySpaces", max_episode_steps=12, kwargs=kwargs)
    monkeypatch.setitem(gymnasium.registry, env.id, env)
    job, weights = save(None, gym_env(env.id), algorithm=algorithm)
    assert command("export", "run", "--format=minari", "--out=plant", "--trust")[::2] == (0, "")
    logged = Logs("--data", "plant").read(job.spec)
    choices = choices_of(algorithm_of(job), weights, GREEDY, logged, np.random.default_rng(0))
    assert choices.action[logged.rows] == pytest.approx(logged.action, abs=1e-5)
    found = json.loads(command(*ESTIMATE, "--json")[1])
    assert (found["value"], found["logged_value"]) == pytest.approx((2, 2))
    assert any("have only 48." in warning for warning in found["warnings"])
