"""Observations and rewards in any unit, offset and type."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import small
import torch
from builders import DPG, R2D2_SETTINGS, counter_env, gym_env, make_fragment, make_job, pixel_spec, replay_config
from hypothesis import given, settings
from hypothesis import strategies as st
from running import SMALL, train

import rlpipe
from rlpipe.acting.agent import Agent
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, get_weights
from rlpipe.algorithms.reward_unit import typical_size
from rlpipe.core.spec import ObsPart
from rlpipe.learning.learner import Learner
from rlpipe.learning.loop import LearnerLoop
from rlpipe.learning.scales import LargeReward
from rlpipe.networks.encoder import _Numbers
from rlpipe.networks.scaling import Standardised, merged, summarise
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.views import TransitionView
from rlpipe.runs.checkpoints import load_checkpoint
from rlpipe.runs.inline import InlineRunners

RETURN = "evaluation/episode_return_mean"
OLD_RUNS = Path(__file__).parents[1] / "data" / "format-1"


def on(name, algorithm, *overrides):
    quick = ["algorithm.gamma=0", "algorithm.lr=5e-3", *["algorithm.sequence_length=4"] * (algorithm == "r2d2")]
    return train("env=gym", f"env._target_=small.{name}", f"algorithm={algorithm}", *quick, *overrides)


def standardised(rows, dtype="float32"):
    layer = Standardised(ObsPart(name="obs", kind="vector", source_shape=(len(rows[0]),), dtype=dtype))
    layer.take_in(summarise(np.array(rows)))
    return lambda x: layer(torch.tensor([x], dtype=getattr(torch, dtype)), torch.float32)[0].tolist()


def test_an_entry_is_standardised_a_constant_one_is_zero_and_a_rare_one_is_not_blown_up():
    scale = standardised([[1e-9, 7, 0], [3e-9, 7, 0]] * 500 + [[2e-9, 7, 1]])
    assert scale([4e-9, 7, 1]) == pytest.approx([2.001, 0, 7.992], abs=1e-3)
    assert scale([1, 9, -5]) == [10, 2, -10]


def test_wide_numbers_are_centred_before_they_are_narrowed():
    assert standardised([[1e12], [1e12 + 1]], "float64")([1e12 + 1]) == [1]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.lists(st.integers(-5, 5), min_size=1, max_size=9), min_size=1, max_size=5))
def test_merged_summaries_are_that_of_all_rows(pieces):
    total, everything = np.zeros((5, 1)), np.concatenate(pieces)
    for piece in pieces:
        total = merged(total, summarise(1e9 + np.array(piece)[:, None]))
    expected = [len(everything), everything.mean(), everything.var(), everything.min(), everything.max()]
    assert total[:, 0] - [0, 1e9, 0, 1e9, 1e9] == pytest.approx(expected, abs=1e-5)


def test_the_target_and_the_saved_policy_scale_as_the_trained_network_does():
    changes = {"algorithm": {"average_over_updates": 50}, "network": {"normalize": True}, "stop": {"env_steps": 60}}
    job = make_job(env=gym_env("CartPole-v1"), **changes)
    (loop := LearnerLoop(job, InlineRunners(job))).advance(np.inf)
    learner, name = loop.learner, "encoder.branches.0.scale"
    online, *others = (
        each[name] for each in (learner.get_weights(), get_weights(learner.target), learner.get_policy())
    )
    assert online[0] > 5  # by its bounds, the cart's position would count 0.2 times
    np.testing.assert_equal(others, [online, online])


def test_the_typical_reward_leaves_out_zeros():
    assert (typical_size(torch.tensor([0.0, -3, 0, 1])), typical_size(torch.zeros(2))) == (2, 0)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_apex_has_values_in_units_of_reward_and_the_same_loss_and_priorities_at_any_scale(scale):
    def first_update(scale):
        job = make_job(algorithm={"normalize_rewards": True}, env=counter_env(length=1, scale=scale))
        loop = LearnerLoop(job, InlineRunners(job))
        loop.feed.add(EnvRunner(job, 0).sample(), 0)
        learner, sample = loop.learner, loop.feed.sample()
        obs = {"obs": torch.zeros(1, 2)}
        batch = type(sample.batch)(obs, torch.tensor([0]), torch.tensor([2 * scale]), torch.tensor([0.5]), obs)
        learner._calibrate(batch)
        loss = learner.algorithm.loss(learner.module, learner.target, batch, torch.ones(1))
        assert learner.module.reward_unit == learner.target.reward_unit == pytest.approx(2 * scale)
        return [loss.total.item(), loss.priorities.item(), learner.module(obs)[0, 0].item() / scale]

    assert first_update(scale) == pytest.approx(first_update(1), rel=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ({"normalize_rewards": True}, "CartPole-v1"),
        (R2D2_SETTINGS | {"value_rescaling": False}, "CartPole-v1"),
        (DPG, "Pendulum-v1"),
    ],
    ids=["apex_dqn", "r2d2", "apex_dpg"],
)
def test_a_far_larger_reward_changes_the_unit_and_no_networks_values(algorithm, env):
    job = make_job(algorithm=algorithm | {"average_over_updates": 9}, env=gym_env(env))
    learner = Learner(algorithm := algorithm_of(job), 0)
    modules, obs = [learner.module, learner.target, learner._average], {"obs": job.spec.parts[0].blank(1) + 1}
    for module in modules:
        module.has_unit.fill_(True)

    def values():
        return [Agent(algorithm, 1, module=module).decide(obs).value.item() for module in modules]

    before = values()
    assert [learner.scales.fit_reward_unit(size, may_fall=False) for size in (100, 1e6, 2)] == [1, 1e-5, 1]
    assert [module.reward_unit for module in modules] == [1e5] * 3
    assert values() == pytest.approx(before, rel=1e-4)
    assert [learner.scales.fit_reward_unit(size, may_fall=True) for size in (0, 2e3, 2)] == [1, 1, 1]
    assert [module.reward_unit for module in modules] == [2] * 3
    assert values() == pytest.approx([2e-5 * value for value in before], rel=1e-4)


def test_a_reward_is_large_once_it_recurs_and_until_a_whole_stretch_has_gone_without_it():
    large, sizes = LargeReward(), []
    for penalties in (9, 1, 0, 0, 0):
        reward = np.float32([-1e6] * penalties + [0.5] * (5000 - penalties)).reshape(100, 50)
        large.observe(reward, final=np.ones((100, 50), bool))
        sizes.append((large.size, large.has_whole_stretch))
    assert sizes == [(0.5, False), (1e6, True), (1e6, True), (0.5, True), (0.5, True)]


def test_bounds_alone_centre_wide_numbers_without_loss():
    part = ObsPart(name="obs", kind="vector", source_shape=(1,), dtype="float64", shift=(1e12 + 0.5,), scale=(2.0,))
    assert _Numbers(part)(torch.tensor([[1e12 + 1]], dtype=torch.float64), torch.float32).item() == 1


def test_stored_priorities_follow_the_unit_and_stay_above_the_floor():
    buffer = ReplayBuffer(pixel_spec(), replay_config(alpha=0.5), TransitionView(1, 0.5), 0)
    buffer.add(make_fragment(pixel_spec(), "...", range(3), priority=[-1, 4e6, 1e-3]))
    buffer.scale_priorities(1e-6)
    assert buffer.tree.leaves[:3] == pytest.approx([2, 1e-3, 0])


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("Jackpot", "apex_dqn"), ("Jackpot", "r2d2"), ("SteeredJackpot", "apex_dpg"), ("SteeredJackpot", "sac")],
)
def test_values_are_right_after_rewards_grow_a_million_times(name, algorithm):
    copies = "cluster.num_envs_per_env_runner=2"
    result = on(name, algorithm, copies, "replay.capacity=1000", "replay.samples_per_insert=8", "stop.env_steps=5000")
    policy = rlpipe.load_policy(result.run_dir, "latest")
    policy.act(np.float32([0, 1]))
    assert result.metrics[RETURN] == 10 and policy.last_value == pytest.approx(1e6, rel=0.2)


@pytest.mark.parametrize("algorithm", ["apex_dqn", "r2d2", "ppo"])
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
        ("Timestamp", "r2d2"),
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


def test_keys_turn_it_off_and_a_users_own_loss_keeps_errors_in_units_of_reward():
    short = "stop.env_steps=10"
    assert {"seen", "reward_unit"} <= names_of(train(short))
    assert not {"seen", "reward_unit"} & names_of(
        train(short, "network.normalize=false", "algorithm.normalize_rewards=false")
    )
    assert "seen" not in names_of(train(short, "algorithm=ppo", "algorithm.normalize_observations=false"))
    assert "reward_unit" not in names_of(train(short, "algorithm._target_=own_parts.Weighed"))


class Shifting(rlpipe.ApexDQN):
    def make_module(self):
        return super().make_module()


def test_a_users_own_module_gets_no_statistics_and_a_warning_of_digits_that_are_lost(capsys):
    settings = [*SMALL, "cluster=inline", "logger=none", "env=gym", "env._target_=small.Timestamp", "stop.env_steps=10"]
    assert "seen" not in names_of(rlpipe.train(settings, algorithm=Shifting, quiet=True))
    assert "env.float64=true" in capsys.readouterr().err


def test_a_run_that_starts_from_format_1_weights_keeps_their_scaling():
    shutil.copytree(OLD_RUNS / "apex_dqn", "old")
    old = load_checkpoint("old")
    result = train("init_from=old", f"network.hidden={old.config['network']['hidden']}", "stop.env_steps=10")
    np.testing.assert_equal(load_checkpoint(result.run_dir).snapshot.weights, old.snapshot.weights)
