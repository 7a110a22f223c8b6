"""Observations and rewards in any unit, offset and type."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import small
from builders import gym_env, make_job
from running import train

import rlpipe
from rlpipe.algorithms.modules import get_weights
from rlpipe.learning.loop import LearnerLoop
from rlpipe.runtime.inline import InlineRunners
from rlpipe.spec.lineup import SOLE
from rlpipe.store.checkpoints import load_checkpoint

RETURN = "evaluation/episode_return_mean"
OLD_RUNS = Path(__file__).parents[1] / "data" / "format-1"


def on(name, algorithm, *overrides):
    quick = ["algorithm.gamma=0", "algorithm.lr=5e-3", *["algorithm.sequence_length=4"] * (algorithm == "r2d2")]
    return train("env=gym", f"env._target_=small.{name}", f"algorithm={algorithm}", *quick, *overrides)


def test_the_target_and_the_saved_policy_scale_as_the_trained_network_does():
    changes = {"algorithm": {"average_over_updates": 50}, "network": {"normalize": True}, "stop": {"env_steps": 60}}
    job = make_job(env=gym_env("CartPole-v1"), **changes)
    (loop := LearnerLoop(job, InlineRunners(job))).advance(np.inf)
    learner, name = loop.trainees[SOLE].learner, "encoder.branches.0.scale"
    online, *others = (
        each[name] for each in (learner.get_weights(), get_weights(learner.target), learner.get_policy())
    )
    assert online[0] > 5  # by its bounds, the cart's position would count 0.2 times
    np.testing.assert_equal(others, [online, online])


def value_of(result):
    policy = rlpipe.load_policy(result.run_dir, "latest")
    policy.act(np.float32([0, 1]))
    return policy.last_value


@pytest.mark.parametrize("algorithm", ["apex_dqn", pytest.param("r2d2", marks=pytest.mark.slow), "ppo"])
def test_an_outlying_reading_and_reward_are_each_named_once_and_do_no_harm(algorithm, capsys):
    result = on("Glitch", algorithm, "stop.env_steps=2500")
    assert (result.metrics[RETURN], value_of(result)) == (10, pytest.approx(1, rel=0.3))
    warnings = capsys.readouterr().err
    assert warnings.count("entry 1 of obs read -9999") == warnings.count("paid a reward of -1e+09") == 1


@pytest.mark.parametrize("algorithm", ["apex_dqn", "ppo"])
def test_values_are_right_after_observations_and_rewards_shrink(algorithm):
    result = on("Shrinks", algorithm, "stop.env_steps=5000")
    assert (result.metrics[RETURN], value_of(result)) == (10, pytest.approx(1, rel=0.25))


@pytest.mark.parametrize("algorithm", ["apex_dqn", "ppo"])
def test_a_rare_jackpot_is_learnt_at_its_true_value(algorithm):
    """Clipped as an outlier, the gamble would be worth 10 at most. With Ape-X's usual bias, it would be worth 200."""
    usual = "cluster.num_envs_per_env_runner=32", "algorithm.batch_size=256", "algorithm.lr=1e-3"
    policy = rlpipe.load_policy(on("Lottery", algorithm, *usual, "stop.env_steps=40000").run_dir, "latest")
    assert policy.act(np.float32([0, 1])) == 1 and policy.last_value == pytest.approx(50, rel=0.5)


def test_a_clock_among_the_observations_is_named(capsys):
    on("Clocked", "ppo", "stop.env_steps=1000")
    assert capsys.readouterr().err.count("entry 2 of obs only grows") == 1


def test_agent57s_curious_policies_heed_rewards_of_any_unit():
    result = on("Scaled", "agent57", "+env.kwargs.k=1e-6", "stop.env_steps=1500")
    assert result.metrics["exploration/policy/1/episode_return_mean"] > 6.5e-6


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("Jackpot", "apex_dqn"),
        pytest.param("Jackpot", "r2d2", marks=pytest.mark.slow),
        pytest.param("SteeredJackpot", "apex_dpg", marks=pytest.mark.slow),
        ("SteeredJackpot", "sac"),
    ],
)
def test_values_are_right_after_rewards_grow_a_million_times(name, algorithm):
    copies = "cluster.num_envs_per_env_runner=2"
    result = on(name, algorithm, copies, "replay.capacity=1000", "replay.samples_per_insert=8", "stop.env_steps=5000")
    policy = rlpipe.load_policy(result.run_dir, "latest")
    policy.act(np.float32([0, 1]))
    assert result.metrics[RETURN] == 10 and policy.last_value == pytest.approx(1e6, rel=0.2)


@pytest.mark.parametrize("algorithm", ["apex_dqn", pytest.param("r2d2", marks=pytest.mark.slow), "ppo"])
@pytest.mark.parametrize("k", [1e-9, 1e6])
def test_any_scale_of_reward_is_learnt(algorithm, k):
    result = on("Scaled", algorithm, f"+env.kwargs.k={k}", "stop.env_steps=2500")
    policy = rlpipe.load_policy(result.run_dir, "latest")
    policy.act(np.float32([0, 1]))
    assert (result.metrics[RETURN], policy.last_value) == (pytest.approx(10 * k, rel=1e-6), pytest.approx(k, rel=0.25))


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("FarFromZero", "apex_dqn"),
        pytest.param("Timestamp", "r2d2", marks=pytest.mark.slow),
        ("Timestamp", "ppo"),
        ("Depth", "ppo"),
        ("LooseBounds", "ppo"),
    ],
)
def test_any_scale_of_observation_is_learnt_and_saved_with_the_policy(name, algorithm):
    result = on(name, algorithm, f"stop.env_steps={15_000 if name == 'LooseBounds' else 2500}")
    policy, env = rlpipe.load_policy(result.run_dir, "latest"), getattr(small, name)()
    obs, total = env.reset(seed=0)[0], 0
    for _ in range(10):
        obs, reward, *_ = env.step(policy.act(obs, total > 0))
        total += reward
    assert total == 10


def test_an_entry_far_outside_its_bounds_is_learnt_from_and_named_once(capsys):
    assert on("OutOfBounds", "apex_dqn", "stop.env_steps=3000").metrics[RETURN] == 10
    assert capsys.readouterr().err.count("entry 1 of obs lies far outside its bounds") == 1


@pytest.mark.parametrize(
    ("wrapper", "setting"), [("NormalizeObservation", "network.normalize"), ("NormalizeReward", "normalize_rewards")]
)
def test_a_wrapper_with_running_statistics_is_refused_and_a_run_that_has_one_resumes(wrapper, setting):
    wrappers = f"env.wrappers=[gymnasium.wrappers.{wrapper}]"
    with pytest.raises(rlpipe.ConfigError, match=f"(?s)wrapped in {wrapper}.*{setting}"):
        on("Level", "ppo", wrappers)
    run_dir = on("Level", "ppo", "stop.env_steps=200").run_dir
    resumed = rlpipe.resume(run_dir, [wrappers, "stop.env_steps=400"], quiet=True)
    assert resumed.metrics["num_env_steps_sampled_lifetime"] >= 400


def names_of(result):
    return {name.rpartition(".")[2] for name in load_checkpoint(result.run_dir).snapshot.weights}


def test_keys_turn_it_off():
    short = "stop.env_steps=10"
    assert {"seen", "reward_unit"} <= names_of(train(short))
    assert not {"seen", "reward_unit"} & names_of(
        train(short, "network.normalize=false", "algorithm.normalize_rewards=false")
    )
    assert "seen" not in names_of(train(short, "algorithm=ppo", "algorithm.normalize_observations=false"))


def test_a_module_without_a_reward_unit_is_named_if_rewards_are_far_from_1(capsys):
    on("Scaled", "apex_dqn", "algorithm._target_=old_parts.OwnModuleAndLoss", "+env.kwargs.k=1e6", "stop.env_steps=400")
    assert "rewards reach 1e+06, and the module of OwnModuleAndLoss has no reward unit" in capsys.readouterr().err


def test_a_run_that_starts_from_format_1_weights_keeps_their_scaling():
    shutil.copytree(OLD_RUNS / "apex_dqn", "old")
    old = load_checkpoint("old")
    result = train("init_from=old", f"network.hidden={old.config['network']['hidden']}", "stop.env_steps=10")
    np.testing.assert_equal(load_checkpoint(result.run_dir).snapshot.weights, old.snapshot.weights)
