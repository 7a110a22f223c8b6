"""The expected values are worked out without the code under test."""

import numpy as np
import pytest

from rlpipe.report.statistics import Estimate, band, difference, estimate, iqm, thinned


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([100, 1, 2, 7, 4, 5, 6, 3], (3 + 4 + 5 + 6) / 4),
        ([1000, 0, 10, 60, 20], (10 + 20 + 60) / 3),
        ([1, 2, 9], 4),  # a quarter of three runs rounds down to none
    ],
)
def test_the_iqm_drops_the_lowest_and_highest_quarter(scores, expected):
    assert estimate([scores]).value == expected


def test_the_interval_is_a_95_percent_one():
    # All three draws are the 1 with probability 1/27 = 3.7%: inside 95%, outside 90%.
    assert estimate([[0, 0, 1]]).interval == (0, 1)
    # The middle four of eight draws hold a 1 if three or more are 1 (6.7%), and two if four or more are (1.1%).
    assert estimate([[0] * 7 + [1]]) == Estimate(0, (0, 0.25))


def test_runs_are_resampled_within_their_task():
    assert estimate([[0, 0], [10, 10]]) == Estimate(5, (5, 5))
    assert estimate([[0, 0, 10, 10]]) == Estimate(5, (0, 10))
    # The middle two are the first task's higher draw (0 or 2) and the second's lower (10 or 14).
    assert estimate([[0, 2], [10, 14]]) == Estimate(6, (5, 8))


def test_a_difference_resamples_both_sides_independently():
    # 10 - 2 and 12 - 0 each come up one time in 16. Paired draws would always give 10.
    assert difference([[10, 12]], [[0, 2]]) == Estimate(10, (8, 12))


def test_resampling_in_parts_draws_what_resampling_at_once_would():
    scores, rng = [[3.0, 1, 4], [1.5, 9, 2, 6, 5]], np.random.default_rng(0)
    whole = iqm(np.concatenate([rng.choice(np.sort(task), (10_000, len(task))) for task in scores], -1))
    assert estimate(scores).interval == tuple(np.percentile(whole, [2.5, 97.5]))


def test_a_thinned_curve_has_the_same_band():
    rng = np.random.default_rng(0)
    curve = np.column_stack([rng.exponential(size=50_000).cumsum(), rng.normal(size=50_000)])
    assert len(thinned(curve)) <= 2000
    assert band([thinned(curve)]).mean.tolist() == band([curve]).mean.tolist()


def test_a_single_run_has_no_interval():
    assert estimate([[1, 3], [5]]) == Estimate(3, None)
    assert difference([[1, 3]], [[5]]) == Estimate(-3, None)


def test_a_band_interpolates_between_points_and_holds_a_run_that_has_ended():
    result = band([np.array([[0, 0], [10, 10], [20, 40]]), np.array([[5, 1], [15, 5]])])
    assert result.x.tolist() == [5, 10, 15, 20]
    assert result.low.tolist() == [1, 3, 5, 5]
    assert result.high.tolist() == [5, 10, 25, 40]
    assert result.mean.tolist() == [3, 6.5, 15, 22.5]
    assert result.runs.tolist() == [2, 2, 2, 1]
