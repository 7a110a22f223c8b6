"""Estimates against values that are worked out by hand or by simulation."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces

import rlpipe
from rlpipe.estimates.choices import Choices
from rlpipe.estimates.estimate import check_gamma, estimate
from rlpipe.estimates.task import Task
from rlpipe.sources.episodes import Episodes
from rlpipe.sources.spaces import describe_spaces

STATES = describe_spaces(spaces.Discrete(9), spaces.Discrete(2))
END, CUT = True, False


def logs(*episodes):
    """Each is its observations, actions and rewards, and whether it had a true end."""
    seen, actions, rewards, ends = zip(*episodes, strict=True)
    obs, lengths = np.concatenate(seen), np.array(list(map(len, rewards)))
    reward = np.concatenate(rewards).astype(np.float32)
    return Episodes({"obs": obs.reshape(len(obs), -1)}, np.concatenate(actions), reward, lengths, np.array(ends))


def of_table(policy, *episodes, gamma=0.5):
    """`policy` lists the action in each state."""
    logged = logs(*episodes)
    return estimate(STATES, logged, Choices(np.array(policy)[logged.obs["obs"][:, 0]]), gamma)


def test_the_policys_action_is_taken_at_the_next_state():
    """The action of state 0, taken again in state 1, would give 1 + 2 / 2."""
    found = of_table([0, 1, 0], ([0, 1, 2], [0, 0], [1, 2], END), ([0, 1, 2], [1, 1], [0, 8], END))
    assert (found.value, found.low, found.high, found.coverage) == pytest.approx((5, 5, 5, 1)) and not found.warnings


def test_the_logged_value_is_discounted_like_the_estimate():
    found = of_table([0] * 4, ([0, 1, 2, 3], [0, 0, 0], [8, 8, 8], END))
    assert (found.value, found.logged_value, found.logged_return) == (14, 14, 14)


def test_both_values_go_on_after_a_cut_and_stop_at_a_true_end():
    steps = [0, 0, 0], [0, 0], [1, 1]
    cut, ended = of_table([0], (*steps, CUT)), of_table([0, 0, 0], ([0, 1, 2], *steps[1:], END))
    assert (cut.value, cut.logged_value, cut.logged_return) == pytest.approx((2, 2, 1.5))
    assert (ended.value, ended.logged_value) == (1.5, 1.5)


def test_no_step_leads_into_the_next_episode():
    """After the cut comes state 1, which is worth 4, and not the next episode's first, which is worth 100."""
    found = of_table([0] * 4, ([0, 1], [0], [0], CUT), ([2, 3], [0], [100], END), ([1, 3], [0], [4], END))
    assert (found.value, found.logged_value) == pytest.approx(((2 + 100 + 4) / 3,) * 2)


def test_a_batch_of_a_fixed_length_does_not_end_at_random():
    """With a chance of a third to end at every step, the value would be 1.5."""
    assert of_table([0], *[([0] * 4, [0] * 3, [1] * 3, END)] * 5).value == pytest.approx(1.75)


def test_one_longer_batch_does_not_hide_the_fixed_length():
    usual, longer = ([0] * 4, [0] * 3, [1] * 3, END), ([0] * 5, [0] * 4, [1] * 4, END)
    assert of_table([0], *[usual] * 49, longer).value == pytest.approx(1.75 + 0.125 / 50, abs=1e-3)


def test_the_returns_are_those_of_a_plain_loop():
    rewards = [np.random.default_rng(n).integers(9, size=n) for n in (1, 2, 7, 16, 17)]
    logged = logs(*((np.zeros(len(each) + 1, int), 0 * each, each, CUT) for each in rewards))
    naive = [each[t:] @ 0.9 ** np.arange(len(each) - t) for each in rewards for t in range(len(each))]
    assert Task(STATES, logged, None, 0.9).returns == pytest.approx(naive)


def test_one_unlogged_action_on_the_policys_way_is_enough_for_a_warning():
    """It leaves at step 1. From there on the logged rewards allow anything from -1 / (1 - 0.5) to 6."""
    elsewhere = ([4] * 200 + [3], [0] * 200, [-1] * 200, END)
    found = of_table([0, 1, 0, 0, 0], *[([0, 1, 2], [0, 0], [-1, 6], END)] * 50, elsewhere)
    assert found.coverage == pytest.approx(1 - 0.5 * 50 / 51)
    assert "leaves the data" in found.warnings[0] and "cannot be trusted" in found.warnings[0]
    assert (found.low, found.value, found.high) == pytest.approx((-2, (50 * 2 - 2) / 51, 2), abs=0.01)


def test_an_unlogged_action_off_the_policys_way_does_no_harm():
    found = of_table([0, 1, 0], ([0, 2], [0], [3], END), ([0, 1, 2], [1, 0], [0, 9], END))
    assert (found.value, found.coverage, found.warnings) == (3, 1, [])


def test_a_random_policy_gets_the_mean_over_its_draws():
    logged = logs(([0, 1], [0], [0], END), ([0, 1], [1], [8], END))
    choices = Choices(np.ones(4, int), redraws=[np.zeros(4, int)] * 3)
    assert estimate(STATES, logged, choices, 0.5).value == 2


def test_the_interval_is_that_of_the_steps_with_the_policys_action():
    rewards = np.random.default_rng(0).normal(size=4000)
    found = of_table([1, 0], *(([0, 1], [int(i % 10 == 0)], [r], END) for i, r in enumerate(rewards)))
    assert found.value == pytest.approx(rewards[::10].mean())
    assert found.high - found.value == pytest.approx(1.96 / 400**0.5, rel=0.2)


def test_an_action_that_was_logged_once_is_not_taken_for_certain():
    found = of_table([1, 0], ([0, 1], [1], [0], END), *(([0, 1], [0], [r], END) for r in [-1, 1, -9, 9] + [0] * 161))
    assert (found.low, found.high) == pytest.approx((-1.96, 1.96))


def test_gamma_1_needs_true_ends():
    assert of_table([0] * 3, ([0, 1, 2], [0, 0], [1, 2], END), gamma=1).value == pytest.approx(3, rel=1e-5)
    with pytest.raises(rlpipe.ConfigError, match="--gamma below 1"):
        check_gamma(1, logs(([0, 0], [0], [1], CUT)))


LEVEL = describe_spaces(spaces.Box(-9, 9, (1,)), spaces.Box(-9, 9, (1,)))


def plant(noise, inertia=0.0, count=100, steps=20, end=CUT):
    """The action adds to a level, whose square is the cost. The controller takes a tenth of it away."""
    rng = np.random.default_rng(0)
    levels, actions, change = [rng.uniform(-1, 1, count)], [], 0
    for _ in range(steps):
        actions.append(-0.1 * levels[-1] + rng.normal(0, noise, count))
        change = inertia * change + (1 - inertia) * actions[-1]
        levels.append(levels[-1] + change)
    pairs = zip(np.float32(levels).T, np.float32(actions).T, strict=True)
    return logs(*((level, action[:, None], -np.square(level[:-1]), end) for level, action in pairs))


def test_a_smooth_fit_finds_a_better_policys_value_and_the_controllers_beyond_the_cuts():
    logged = plant(0.3)
    found = estimate(LEVEL, logged, Choices(-0.4 * logged.obs["obs"]), 0.95)
    square = np.square(logged.obs["obs"][logged.rows[logged.starts]]).mean()
    value, controller = -square / (1 - 0.95 * 0.6**2), -(square + 0.09 * 0.95 / 0.05) / (1 - 0.95 * 0.9**2)
    assert found.value == pytest.approx(value, abs=0.1) and found.low < value < found.high
    assert found.logged_value == pytest.approx(controller, rel=0.15) and found.logged_return > 0.75 * controller
    assert (found.method, found.warnings) == ("smooth", []) and found.coverage > 0.95


def test_a_smooth_fit_knows_when_a_batch_of_a_fixed_length_ends():
    logged = plant(0.3, count=200, end=END)
    logged = dataclasses.replace(logged, reward=logged.reward + 1)
    found = estimate(LEVEL, logged, Choices(-0.4 * logged.obs["obs"]), 0.95)
    assert found.value == pytest.approx((1 - 0.95**20) / 0.05 - 1 / 3 / (1 - 0.95 * 0.6**2), rel=0.05)


@pytest.mark.parametrize(("gain", "is_covered"), [(0.1, True), (0.3, False)])
def test_a_controller_without_noise_covers_only_itself(gain, is_covered):
    logged = plant(0)
    found = estimate(LEVEL, logged, Choices(-gain * logged.obs["obs"]), 0.95)
    assert (found.coverage > 0.99, found.coverage < 0.5, not found.warnings) == (is_covered, not is_covered, is_covered)


@pytest.mark.parametrize("gain", [0, 0.1])
def test_usual_actions_that_add_up_to_unlogged_states_get_a_warning(gain):
    """Both policies add 0.05, a sixth of the noise. With a gain the level settles at 0.5, and without it never does."""
    logged = plant(0.3)
    found = estimate(LEVEL, logged, Choices(0.05 - gain * logged.obs["obs"]), 0.99)
    if gain:
        assert found.coverage > 0.99 and not found.warnings and found.low < -24.2 < found.high
    else:  # it passes the highest logged level after about 50 steps, and 1 - 0.99^50 is 0.4
        assert 0.25 < found.coverage < 0.6 and "drifts into states that the logs hardly hold" in found.warnings[0]


def test_a_state_that_the_observation_hides_gets_a_warning():
    logged = plant(0.3, inertia=0.8)
    (warning,) = estimate(LEVEL, logged, Choices(-0.1 * logged.obs["obs"]), 0.95).warnings
    assert "does not hold the whole state" in warning


@pytest.mark.parametrize("second", [0, 1])
def test_choices_in_states_that_do_not_recur(second):
    """The first of two choices earns the observation. The controller draws it at random, and keeps the second at 0."""
    rng = np.random.default_rng(0)
    spec = describe_spaces(spaces.Box(-1, 1, (1,)), spaces.Tuple([spaces.Discrete(2)] * 2))
    steps = zip(rng.uniform(-1, 1, 2000).astype(np.float32), rng.integers(2, size=2000), strict=True)
    logged = logs(*(([x, x], [[a, 0]], [a * x], END) for x, a in steps))
    seen = logged.obs["obs"][:, 0]
    found = estimate(spec, logged, Choices(np.column_stack([seen > 0, np.full(len(seen), second)])), 0.9)
    if second:
        assert found.coverage < 0.1 and found.low < -0.8 and found.high > 0.8
    else:
        assert found.value == pytest.approx(seen.clip(min=0).mean(), abs=0.01) and found.coverage == 1


def test_a_recurrent_policys_memory_is_part_of_the_state():
    """A cue in state 0 or 1 says which action pays in state 2. Without the memory, each would seem to pay half."""
    logged = logs(*[([cue, 2, 3], [0, a], [0, 8 * (a == cue)], END) for cue in (0, 1) for a in (0, 1)] * 5)
    cue = np.repeat(logged.obs["obs"][::3, 0], 3)
    choices = Choices(cue * (logged.obs["obs"][:, 0] == 2), memory=np.float32(cue[:, None]))
    assert estimate(STATES, logged, choices, 0.5).value == pytest.approx(4)


@pytest.mark.parametrize("end", [END, CUT])
def test_a_log_of_one_step_with_an_infinite_reading_gets_a_warning(end):
    logged = logs((np.float32([1, np.inf]), np.float32([[0]]), [3], end))
    found = estimate(LEVEL, logged, Choices(np.zeros((2, 1), np.float32)), 0.5)
    assert (found.value, found.logged_value) == pytest.approx((3, 3) if end else (6, 6))
    assert "have only 1." in found.warnings[-1]
