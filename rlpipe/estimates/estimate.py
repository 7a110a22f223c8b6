"""Estimates a policy's value from logs. Its interval allows for sampling error, approximation and missing data."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from rlpipe.estimates.choices import Choices
from rlpipe.estimates.smooth import fit_smooth
from rlpipe.estimates.table import fit_table, recurring_states
from rlpipe.estimates.task import Fitted, Task
from rlpipe.runtime.intervals import interval
from rlpipe.sources.episodes import Episodes
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.spaces import EnvSpec

ENOUGH_COVERAGE = 0.9

_LARGEST_GAMMA = 1 - 1e-6  # with a gamma of 1, the value of a policy that never ends an episode would be undefined
_RARE_REWARDS = 0.01
_ROUNDING = 2e-7  # rewards are stored as float32
# A smooth fit errs towards the controller's value, so the interval extends away from that by this share of the
# estimated difference.
_SHRINKAGE = 0.25


@dataclass(frozen=True)
class Estimate:
    """docs/estimate.md explains each field."""

    value: float
    low: float
    high: float
    logged_value: float
    logged_low: float
    logged_high: float
    logged_return: float
    coverage: float
    method: str
    warnings: list[str]


def check_gamma(gamma: float, episodes: Episodes) -> None:
    if gamma == 1 and not episodes.terminated.any():
        raise ConfigError(
            "gamma is 1 and no logged episode has a true end, so the value is a sum without end.\n"
            "Pass a --gamma below 1, or import the logs with their true ends."
        )


def estimate(spec: EnvSpec, episodes: Episodes, choices: Choices, gamma: float, seed: int = 0) -> Estimate:
    """Estimate the discounted return, from the logged first states, of the policy that made these choices."""
    task = Task(spec, episodes, choices, min(gamma, _LARGEST_GAMMA))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        state = recurring_states(task)
        fitted = fit_smooth(task) if state is None else fit_table(task, state)
    value, low, high = map(float, np.clip(_with_interval(task, fitted), *task.value_range()))
    low, high = low - _ROUNDING * abs(low), high + _ROUNDING * abs(high)
    coverage = float(np.clip(1 - fitted.leaving, 0, 1))
    warnings = [f"the estimate may be further off than its interval says: {doubt}." for doubt in fitted.doubts]
    if coverage < ENOUGH_COVERAGE:
        warnings.insert(
            0,
            f"the policy leaves the data, so the estimate cannot be trusted: its coverage is {coverage:.1%}, and "
            f"{ENOUGH_COVERAGE:.0%} is needed. It takes actions that the logged controller never or hardly ever took "
            "in such states, or it drifts into states that the logs hardly hold. Log such steps, or train a policy "
            "that stays nearer to the logs.",
        )
    logged_return = float(task.returns[episodes.starts].mean())
    logged = float(fitted.logged.mean()), *interval(fitted.logged, fitted.logged)
    method = "table" if fitted.is_exact else "smooth"
    return Estimate(value, low, high, *logged, logged_return, coverage, method, warnings)


def _with_interval(task: Task, fitted: Fitted) -> tuple[float, float, float]:
    """The value and the ends of its interval. Sampling errors add as variances do, and possible biases add in full."""
    fits = sorted(fitted.fits, key=lambda fit: fit.values.mean())
    means, middle = [fit.values.mean() for fit in fits], fits[len(fits) // 2].values
    value, noise = middle.mean(), 1.96 * np.median([fit.error for fit in fits])
    # `interval` measures the error that comes from sampling the first states.
    below, above = (math.hypot(end - value, noise) for end in interval(middle, middle))

    outlying = len(fits) > 1  # we leave out the lowest and the highest fit, since a system may be nearly singular
    below, above = below + value - means[outlying], above + means[-1 - outlying] - value
    if not fitted.is_exact:
        gain = value - fitted.logged.mean()
        below, above = below + _SHRINKAGE * max(0, -gain), above + _SHRINKAGE * max(0, gain)

    worst, best = task.value_range(_RARE_REWARDS)  # after it has left the logs, anything may happen to the policy
    below += max(0, fitted.assumed - fitted.leaving * worst)
    above += max(0, fitted.leaving * best - fitted.assumed)
    return value, value - below, value + above
