"""Confidence bounds for the mean of episodes' results, which are often skewed, discrete, or nearly all the same."""

import math

import numpy as np

# From this many episodes on, the lowest and the highest are taken for the limits of what the policy can get.
ENOUGH_EPISODES = 16


def lower_bound(values: np.ndarray, error_rate: float, lowest: float = math.inf) -> float:
    """A number that lies above the true mean with a probability of about `error_rate` at most.

    It is the lower of Student's bound, which suits a few bell-shaped values, and Gaffke's, which suits skewed ones.
    `lowest` is a value that is known to be possible, although `values` may lack it.
    """
    lowest, mean = min(lowest, float(values.min())), float(values.mean())
    if lowest == values.max():
        return lowest
    student = mean - student_margin(values, error_rate)
    if len(values) >= ENOUGH_EPISODES:
        student = max(student, lowest)
    return min(student, _gaffke_bound(np.append(values, lowest), error_rate))


def interval(values: np.ndarray, possible: np.ndarray) -> tuple[float, float]:
    """A 95% interval. `possible` holds values from other episodes, of which only the extremes count."""
    low = lower_bound(values, 0.025, possible.min(initial=math.inf))
    high = -lower_bound(-values, 0.025, -possible.max(initial=-math.inf))
    return float(low), float(high)


def student_margin(values: np.ndarray, error_rate: float) -> float:
    from scipy.special import stdtrit  # late, since it takes a while to load and a deterministic task never needs it

    if len(values) < 2:
        return 0.0
    return float(stdtrit(len(values) - 1, 1 - error_rate) * values.std(ddof=1) / math.sqrt(len(values)))


def _gaffke_bound(values: np.ndarray, error_rate: float) -> float:
    """A quantile of the values' mean under weights that are drawn uniformly from the simplex.

    That mean is approximated by the beta distribution with the same range, mean and variance. For values of two kinds,
    such as wins and losses, this is exact and gives the Clopper-Pearson bound.
    """
    from scipy.special import betaincinv

    lowest, span = values.min(), np.ptp(values)
    shares = (values - lowest) / span
    mean, variance = shares.mean(), shares.var() / (len(values) + 1)
    weight = mean * (1 - mean) / variance - 1
    return float(lowest + span * betaincinv(mean * weight, (1 - mean) * weight, error_rate))
