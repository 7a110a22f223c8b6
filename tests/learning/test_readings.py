"""The statistics of observations: what they give, what cannot move them, and what they follow."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlpipe.learning.readings import Readings, merged
from rlpipe.learning.trends import Trends
from rlpipe.networks.encoder import _Numbers
from rlpipe.networks.scaling import Standardised
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import ObsPart


def vector(width, dtype="float32"):
    return ObsPart(name="obs", kind="vector", source_shape=(width,), dtype=dtype)


class Fitted:
    def __init__(self, width=1, dtype="float32"):
        self.scaler, self.dtype = Standardised(part := vector(width, dtype)), dtype
        self.readings = Readings(part, [self.scaler], Group())

    def fit(self, *windows, has_start=True):
        """Each window is a list of rows. Returns the last one's warning."""
        for rows in windows:
            self.readings.observe(np.array(rows, self.dtype).reshape(len(rows), 1, -1), has_start)
            warning = self.readings.fit()
        return warning

    def __call__(self, *row):
        return self.scaler(torch.tensor([row], dtype=getattr(torch, self.dtype)))[0].tolist()


USUAL = [-1, 1] * 100


def test_an_entry_is_standardised_a_constant_one_is_zero_and_a_rare_one_is_not_blown_up():
    assert (scale := Fitted(3)).fit([[1e-9, 7, 0], [3e-9, 7, 0]] * 100 + [[2e-9, 7, 1]]) is None
    assert scale(4e-9, 7, 1) == pytest.approx([2.005, 0, 7.960], abs=1e-3)
    assert scale(1, 9, -5) == [10, 2, -10]


def test_wide_numbers_are_centred_before_they_are_narrowed():
    (scale := Fitted(dtype="float64")).fit([1e12, 1e12 + 1])
    assert scale(1e12 + 1) == [1]


def test_bounds_alone_centre_wide_numbers_without_loss():
    part = vector(1, "float64").model_copy(update={"shift": (1e12 + 0.5,), "scale": (2.0,)})
    assert _Numbers(part)(torch.tensor([[1e12 + 1]], dtype=torch.float64), torch.float32).item() == 1


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.lists(st.integers(-5, 5), min_size=1, max_size=9), min_size=1, max_size=5))
def test_merged_summaries_are_that_of_all_rows(pieces):
    def summary(x):
        return np.array([len(x), x.mean(), x.var(), x.min(), x.max()])

    total = np.zeros((5, 1))
    for piece in pieces:
        total = merged(total, summary(1e9 + np.array(piece))[:, None])
    assert total[:, 0] - [0, 1e9, 0, 1e9, 1e9] == pytest.approx(summary(np.concatenate(pieces)), abs=1e-5)


@pytest.mark.parametrize("before", [0, 3], ids=["first window", "later"])
@pytest.mark.parametrize("outliers", [[-9999], [3e38, -50], [-9999] * 15])
def test_outliers_leave_the_scale_as_it_is_and_are_named(before, outliers):
    warning = (scale := Fitted()).fit(*[USUAL] * before, outliers + USUAL, *[outliers + USUAL] * before)
    assert scale(2) == [2] and scale(-9999) == [-10]
    assert warning.startswith(f"entry 0 of obs read {outliers[0]:g}, and usually lies between -1 and 1.")


def test_an_outlier_in_a_row_that_is_not_sampled_is_named_too():
    assert "entry 0 of obs read 777" in Fitted().fit([0, 777, *np.random.default_rng(0).uniform(-1, 1, 5000)])


@pytest.mark.parametrize(("gain", "offset"), [(1e-3, 0), (1e3, 0), (1, 1e6)])
def test_a_lasting_change_is_followed_and_a_passing_one_is_not(gain, offset):
    changed = [gain * value + offset for value in USUAL]
    (scale := Fitted()).fit(*[USUAL] * 20, *[changed] * 3, USUAL, *[changed] * 3)
    assert 1 <= scale(1)[0] < 1.2 and scale.readings.steps_since_change is None
    scale.fit(*[changed] * 4)
    assert scale(gain + offset) == pytest.approx([1]) and scale.readings.steps_since_change >= 1000


@pytest.mark.parametrize(("rare", "scaled"), [([20, 40, 60, 80], 7.89), ([80] * 4, 10), ([1e5, 2e5] * 2, 10)])
def test_rare_values_that_vary_and_recur_are_a_signal_and_a_code_or_garbage_is_not(rare, scaled):
    (scale := Fitted()).fit(*[USUAL + [2 * value for value in rare]] * 3)
    assert scale(160) == pytest.approx([scaled], abs=0.1)


def test_an_entry_that_is_held_still_within_an_episode_keeps_its_scale():
    scale, still = Fitted(), [0.999, 1] * 100
    scale.fit(USUAL, USUAL)
    scale.fit(still, still, still, has_start=False)
    assert scale.fit(USUAL) is None and scale(-1) == pytest.approx([-1.73], abs=0.01)


def test_a_narrower_range_is_followed_in_the_end_where_no_episode_ever_starts():
    (scale := Fitted()).fit(USUAL)
    scale.fit(*[[-1e-3, 1e-3] * 10_000] * 3, has_start=False)
    assert scale(1e-3) == pytest.approx([1], abs=0.01)


def test_a_flag_is_seen_again_after_an_outlier_that_came_before_it():
    (scale := Fitted()).fit([0] * 199 + [-9999], *[[0] * 199 + [1]] * 2)
    assert scale(1) == pytest.approx([7.96], abs=0.01)


def test_a_slow_drift_is_followed():
    scale = Fitted()
    for half_width, count in ((10, 50), (1, 400)):
        scale.fit(*[half_width * np.random.default_rng(0).choice([-1, 1], 10_000)] * count)
    assert scale(1) == pytest.approx([1], abs=0.15)


@pytest.mark.parametrize(
    ("entry", "warning"),
    [
        (lambda t: t, "entry 1 of obs only grows"),
        (lambda t: -(t // 20), "entry 1 of obs only falls"),
        (lambda t: t % 10, None),  # the episode's own clock
        (lambda t: t // 150, None),  # a curriculum's level
    ],
)
def test_a_clock_is_named_once(entry, warning):
    t = np.arange(400)[:, None]
    obs, trends = np.stack([np.sin(t), entry(t), 0 * t], -1), Trends(vector(3))
    said = [trends.observe(*fragment) for fragment in zip(np.split(obs, 8), np.split(t % 10 == 0, 8), strict=True)]
    assert [each.partition(",")[0] for each in said if each] == [warning] * bool(warning)
