"""Saved run folders of each format open, act as they did, and resume with their replay.

Release 1cd2425 wrote those of format 1. The code that wrote a folder also recorded the expected actions and values. The
folders were then changed in one way: the paths in their configs were made relative. Never write them, or the expected
values, again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlpipe
from rlpipe.store.checkpoints import load_checkpoint
from rlpipe.store.migration import from_format_1

DATA = Path(__file__).parents[1] / "data"
EXPECTED = json.loads((DATA / "format-1" / "expected-1cd2425.json").read_text())
EXPECTED["runs"] |= json.loads((DATA / "format-2" / "expected.json").read_text())
SAMPLED, UPDATES = "num_env_steps_sampled_lifetime", "num_updates_lifetime"


def as_arrays(observation):
    if isinstance(observation, dict):
        return {key: np.array(part) for key, part in observation.items()}
    return np.array(observation)


def play(run_dir, checkpoint, name):
    """The policy's actions and values on the fixed observations and rewards of the run `name`."""
    policy, actions, values = rlpipe.load_policy(run_dir, checkpoint), [], []
    for step in EXPECTED["inputs"][EXPECTED["runs"][name]["inputs"]]:
        actions.append(policy.act(as_arrays(step["observation"]), step["reward"]))
        values.append(policy.last_value)
    return actions, values


def assert_acts_as_recorded(run_dir, checkpoint, name):
    actions, values = play(run_dir, checkpoint, name)
    expected = EXPECTED["runs"][name]["checkpoints"][checkpoint]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    np.testing.assert_allclose(values, expected["values"], atol=1e-4 * np.abs(expected["values"]).max())


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_each_checkpoint_acts_as_it_did_when_it_was_saved(name):
    for checkpoint in EXPECTED["runs"][name]["checkpoints"]:
        assert_acts_as_recorded(DATA / name, checkpoint, name)


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_run_resumes_with_its_replay_and_its_pool(name):
    before = load_checkpoint(shutil.copytree(DATA / name, "run"), "latest")
    counters = before.snapshot.counters
    last = rlpipe.resume("run", [f"stop.env_steps={counters.env_steps + 70}"], quiet=True).metrics
    assert counters.env_steps + 70 <= last[SAMPLED] < 2 * counters.env_steps
    assert last[UPDATES] > counters.updates
    if before.config["replay"]["enabled"]:
        assert last["replay/size"] == last[SAMPLED]
    if name.endswith("self_play"):
        pools = before.snapshot.pool, load_checkpoint("run", "latest").snapshot.pool
        assert {rival.env_steps for rival in pools[0]} & {rival.env_steps for rival in pools[1]}
    assert np.isfinite(play("run", "latest", name)[1]).all()
    if "500" in EXPECTED["runs"][name]["checkpoints"]:
        assert_acts_as_recorded("run", "500", name)


@pytest.mark.slow
def test_a_population_resumes_for_another_round(capsys):
    from rlpipe.api import sweep

    shutil.copytree(DATA / "population-format-1", "population")
    sweep.resume("population", ["stop.env_steps=900"])
    members = sorted(Path("population").glob("*/summary.json"))
    assert [json.loads(path.read_text())["metrics"][SAMPLED] >= 900 for path in members] == [True, True]
    assert "the winner" in capsys.readouterr().out


def test_the_pixels_that_an_old_scaler_counted_become_no_more_steps_than_it_remembers():
    saved = load_checkpoint(DATA / "format-1" / "image")
    name = "encoder.branches.0.numbers."
    arrays = {f"policy/{name}seen": np.full((5, 3), 1e9), f"policy/{name}scale": np.ones(3)}
    from_format_1(saved.config, saved.spec, arrays, [])
    assert arrays[f"policy/{name}seen"][:2, 0].tolist() == [500_000, 1e9]


def test_an_rllib_export_of_format_1_acts_as_it_did():
    import torch
    from safetensors import safe_open

    from rlpipe.interop.rl_module import PolicyModule

    name = "format-1/own_network_ppo"
    with safe_open(DATA / name / "checkpoints" / "best.safetensors", "numpy") as file:
        weights = {key.removeprefix("policy/"): file.get_tensor(key) for key in file.offset_keys()}
        config, spec = json.loads(file.metadata()["config"]), file.metadata()["spec"]
    policy = {key: config[key] for key in ("algorithm", "network", "work_dir")}
    (module := PolicyModule(model_config={"config": policy, "spec": spec})).set_state(weights)
    obs = torch.tensor([step["observation"] for step in EXPECTED["inputs"][EXPECTED["runs"][name]["inputs"]]])
    expected = EXPECTED["runs"][name]["checkpoints"]["best"]["values"]
    np.testing.assert_allclose(module.forward_inference({"obs": obs})["vf_preds"], expected, rtol=1e-4)
