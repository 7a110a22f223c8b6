"""Which sizes of reward recur, which are outliers, and what the learner does about them."""

import numpy as np
import pytest
import torch
from builders import DPG, R2D2_SETTINGS, counter_env, gym_env, make_fragment, make_job, pixel_spec, replay_config

from rlpipe.acting.agent import Agent
from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of, make_module
from rlpipe.algorithms.reward_unit import within_limit
from rlpipe.learning.learner import Learner
from rlpipe.learning.loop import LearnerLoop
from rlpipe.learning.rewards import FirstRewards, RewardSizes
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.views import TransitionView
from rlpipe.runtime.inline import InlineRunners
from rlpipe.spec.lineup import SOLE


def large_after_each(sizes, *fragments):
    """A fragment has 50 rows of 10 environments. It is given as its usual reward, and any others."""
    found = []
    for usual, *others in fragments:
        reward = np.float32(others + [usual] * (500 - len(others))).reshape(50, 10)
        sizes.observe(reward, final=np.arange(500).reshape(50, 10) % 20 == 0)
        found.append(sizes.large)
    return found


def test_a_reward_is_large_once_it_has_come_five_times_and_not_all_at_once():
    assert large_after_each(RewardSizes(10), *[[1, -1e6], [1]] * 5) == [1] * 8 + [1e6] * 2
    assert large_after_each(RewardSizes(10), [1] + [-1e6] * 20, [1, 1e6], [1, 50]) == [1, 1, 50]
    assert large_after_each(RewardSizes(10), [0, 1e6], [0], *[[0, 2]] * 4) == [0] * 5 + [2]


def test_outliers_that_lie_far_apart_never_count_as_recurring():
    assert set(large_after_each(RewardSizes(10), *([[1, -1e6]] + [[1]] * 150) * 8)) == {1}


def test_dense_rewards_that_shrink_are_followed_soon_and_make_the_earlier_steps_stale():
    assert large_after_each(sizes := RewardSizes(10), *[[1e4]] * 4, *[[1]] * 3) == [1e4] * 5 + [1] * 2
    assert sizes.stale_before == 2000


def test_a_penalty_that_is_avoided_stays_large_for_long_and_makes_no_step_stale():
    assert large_after_each(sizes := RewardSizes(10), *[[1, -1e4]] * 20, *[[1]] * 41)[-3:] == [1e4, 1, 1]
    assert sizes.stale_before is None


@pytest.mark.parametrize(
    ("fragment", "has_jackpots"), [([1, 1e3], True), ([1, 10], False), ([0, 1e3], False), ([1] + [1e3] * 30, False)]
)
def test_jackpots_are_rare_and_far_larger_than_the_other_rewards(fragment, has_jackpots):
    large_after_each(sizes := RewardSizes(10), *[fragment] * 8)
    assert sizes.has_jackpots == has_jackpots


def test_the_demonstrations_prize_is_large_and_their_outlier_is_not():
    shown = [np.float32([-1e-5, 1]), np.float32([-1e-5, 1]), np.float32([1e9, 1])]
    assert large_after_each(RewardSizes(10, shown), [-1e-5]) == [1]


@pytest.mark.parametrize(("shown", "differs"), [(-100, True), (0, True), (-1, False), (-1.05, False)])
def test_demonstrations_with_other_rewards_are_named_once(shown, differs):
    compared = FirstRewards([np.float32([shown, 1000])] * 3)
    said = [compared.observe(-np.ones((40, 1)), np.ones((40, 1), bool)) for _ in range(3)]
    assert [bool(each) for each in said] == [False, differs, False]


def test_a_runner_clips_by_its_modules_limit_and_before_it_has_one_by_its_own_fragment():
    module, reward = make_module(algorithm_of(make_job())), np.float32([[-1e9] + [2] * 20])
    assert within_limit(reward, module, 100).min() == -200 and within_limit(reward[:, :3], module, 100).min() == -1e9
    module.reward_limit.fill_(500)
    assert within_limit(reward, module, 100).min() == within_limit(reward[:, :3], module, 100).min() == -500


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("changes", [{}, {"huber_delta": 0.1}, {"_target_": "own_parts.Weighed"}])
def test_apex_has_values_in_units_of_reward_and_the_same_loss_and_priorities_at_any_scale(scale, changes):
    def first_update(scale):
        job = make_job(algorithm={"normalize_rewards": True} | changes, env=counter_env(length=1, scale=scale))
        loop = LearnerLoop(job, InlineRunners(job))
        loop.trainees[SOLE].feed.add(EnvRunner(job, 0).sample(), 0)
        learner, sample = loop.trainees[SOLE].learner, loop.trainees[SOLE].feed.sample()
        obs = {"obs": torch.zeros(1, 2)}
        batch = type(sample.batch)(obs, torch.tensor([0]), torch.tensor([2 * scale]), torch.tensor([0.5]), obs)
        learner._calibrate(batch)
        loss = learner.algorithm.loss_in_units(learner.module, learner.target, batch, torch.ones(1))
        assert learner.module.reward_unit == learner.target.reward_unit == pytest.approx(2 * scale)
        return [loss.total.item(), loss.priorities.item(), learner.module(obs)[0, 0].item() / scale]

    assert first_update(scale) == pytest.approx(first_update(1), rel=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ({"normalize_rewards": True}, "CartPole-v1"),
        (R2D2_SETTINGS | {"value_rescaling": False, "normalize_rewards": True}, "CartPole-v1"),
        (DPG, "Pendulum-v1"),
    ],
    ids=["apex_dqn", "r2d2", "apex_dpg"],
)
def test_a_far_larger_reward_changes_the_unit_and_no_networks_values(algorithm, env):
    job = make_job(algorithm=algorithm | {"average_over_updates": 9}, env=gym_env(env))
    learner, feed = Learner(algorithm := algorithm_of(job), 0), LearnerLoop(job, InlineRunners(job)).trainees[SOLE].feed
    modules, obs = [learner.module, learner.target, learner._average], {"obs": job.spec.parts[0].blank(1) + 1}
    for module in modules:
        module.has_unit.fill_(True)

    def values():
        return [Agent(algorithm, 1, module=module).decide(obs).value.item() for module in modules]

    def unit_after(large, is_settled):
        learner.scales.agree([[large, is_settled, False]])
        learner.scales.fit(0, feed)
        (unit,) = {module.reward_unit.item() for module in modules}
        return unit

    before = values()
    assert [unit_after(size, is_settled=False) for size in (100, 1e6, 2)] == [1, 1e5, 1e5]
    assert values() == pytest.approx(before, rel=1e-4)
    assert [unit_after(size, is_settled=True) for size in (0, 2e3, 2)] == [1e5, 1e5, 2]
    assert values() == pytest.approx([2e-5 * value for value in before], rel=1e-4)
    assert [module.reward_limit for module in modules] == [1e7] * 3


@pytest.mark.parametrize(("scale", "clipped"), [(1, [-96, 96]), (-1, [-96, 800])])
def test_a_batchs_outliers_are_clipped_and_a_first_prize_among_costs_less_so(scale, clipped):
    job = make_job(env=counter_env(length=8, scale=scale), stop={"env_steps": 500})  # a step pays up to 8
    (loop := LearnerLoop(job, InlineRunners(job))).advance(np.inf)
    (sample := loop.trainees[SOLE].feed.sample()).batch.reward[:2] = torch.tensor([-1e9, 1e9])
    assert loop.trainees[SOLE].learner.scales.limited(sample).batch.reward[:2].tolist() == pytest.approx(clipped)


def test_stored_priorities_follow_the_unit_and_stay_above_the_floor():
    buffer = ReplayBuffer(pixel_spec(), replay_config(alpha=0.5), TransitionView(1, 0.5), 0)
    buffer.add(make_fragment(pixel_spec(), "...", range(3), priority=[-1, 4e6, 1e-3]))
    buffer.scale_priorities(1e-6)
    assert buffer.tree.leaves[:3] == pytest.approx([2, 1e-3, 0])


def test_the_replay_forgets_all_but_the_newest_rows_and_never_its_last_item():
    buffer = ReplayBuffer(pixel_spec(), replay_config(alpha=1), TransitionView(1, 0.5), 0)
    buffer.add(make_fragment(pixel_spec(), ".....", range(5), priority=[-1, 1, 2, 3, 4]))
    buffer.forget(newest=3)
    buffer.forget(newest=1)
    assert buffer.tree.leaves[:5].tolist() == [0, 0, 3, 4, 0]
