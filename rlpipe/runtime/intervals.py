"""Confidence bounds for the mean of episodes' results, which are often skewed, discrete, or nearly all the same."""

import math

import numpy as np

# With at least this many episodes, we assume that the lowest and highest results are the limits of what the policy can
# get.
ENOUGH_EPISODES = 16


def lower_bound(values: np.ndarray, error_rate: float, lowest: float = math.inf) -> float:
    """Return a lower confidence bound, which exceeds the true mean with a probability of at most about `error_rate`.

    It is the lower of Student's bound, which suits a few bell-shaped values, and Gaffke's, which suits skewed ones.
    `lowest` is a value that is known to be possible, although it may not occur in `values`.
    """
    lowest, mean = min(lowest, float(values.min())), float(values.mean())
    if lowest == values.max():
        return lowest
    student = mean - student_margin(values, error_rate)
    if len(values) >= ENOUGH_EPISODES:
        student = max(student, lowest)
    return min(student, _gaffke_bound(np.append(values, lowest), error_rate))


def interval(values: np.ndarray, possible: np.ndarray) -> tuple[float, float]:
    """Return a 95% interval for the mean. `possible` holds results of other episodes, whose extremes can widen it."""
    low = lower_bound(values, 0.025, possible.min(initial=math.inf))
    high = -lower_bound(-values, 0.025, -possible.max(initial=-math.inf))
    return float(low), float(high)


def student_margin(values: np.ndarray, error_rate: float) -> float:
    from scipy.special import stdtrit  # imported here: it loads slowly, and deterministic tasks never need it

    if len(values) < 2:
        return 0.0
    return float(stdtrit(len(values) - 1, 1 - error_rate) * values.std(ddof=1) / math.sqrt(len(values)))


def _gaffke_bound(values: np.ndarray, error_rate: float) -> float:
    """Return a quantile of the values' weighted mean, where the weights are drawn uniformly from the simplex.

    That mean is approximated by the beta distribution with the same range, mean and variance. For values of two kinds,
    such as wins and losses, this is exact and gives the Clopper-Pearson bound.
    """
    from scipy.special import betaincinv

    lowest, span = values.min(), np.ptp(values)
    shares = (values - lowest) / span
    mean, variance = shares.mean(), shares.var() / (len(values) + 1)
    weight = mean * (1 - mean) / variance - 1
    return float(lowest + span * betaincinv(mean * weight, (1 - mean) * weight, error_rate))
