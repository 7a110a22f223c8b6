"""Statistics over seeds: the mean, the interquartile mean (Agarwal et al., 2021), their intervals, and bands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Scores = Sequence[Sequence[float]]  # for each task, one score for each run
Interval = tuple[float, float]  # 95%

_RESAMPLES = 10_000
_POINTS = 200
_KEPT_PLACES = 5 * (_POINTS - 1) + 1  # a multiple of the band's grid, so thinning does not change one run's band


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # None if the spread is unknown, as with a single run's last evaluation

    def overlaps(self, other: "Estimate") -> bool:
        """An estimate without an interval counts as its value."""
        (low, high), (other_low, other_high) = (one.interval or (one.value, one.value) for one in (self, other))
        return low <= other_high and other_low <= high

    def widened(self, runs: Sequence["Estimate"]) -> "Estimate":
        """Widen the interval to cover the noise of the runs' own episodes, since a few seeds may agree by chance."""
        if not (
            margins := [(run.value - run.interval[0], run.interval[1] - run.value) for run in runs if run.interval]
        ):
            return self
        below, above = (math.hypot(*side) / len(runs) for side in zip(*margins, strict=True))
        low, high = self.interval or (self.value, self.value)
        return Estimate(self.value, (min(low, self.value - below), max(high, self.value + above)))


@dataclass(frozen=True)
class Band:
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: np.ndarray  # how many runs reached each x; the others count with their last value
    num_curves: int


def mean_of(runs: Sequence[Estimate]) -> Estimate:
    """The mean over seeds, with a Student's t interval. A single run keeps its own interval."""
    if len(runs) == 1:
        return runs[0]
    from scipy.special import stdtrit  # imported late, since it takes a while to load

    values = np.array([run.value for run in runs])
    mean, margin = (
        float(values.mean()),
        float(stdtrit(len(runs) - 1, 0.975) * values.std(ddof=1)) / math.sqrt(len(runs)),
    )
    return Estimate(mean, (mean - margin, mean + margin)).widened(runs)


def iqm(scores: np.ndarray) -> np.ndarray:  # [..., N] -> [...]
    """The interquartile mean: the mean without the lowest N // 4 and the highest N // 4 scores."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def estimate(scores: Scores) -> Estimate:
    return Estimate(float(iqm(np.concatenate(scores))), _interval(_resampled(scores, 0), scores))


def difference(first: Scores, second: Scores) -> Estimate:
    """The first's IQM minus the second's. The two are resampled independently."""
    value = float(iqm(np.concatenate(first)) - iqm(np.concatenate(second)))
    return Estimate(value, _interval(_resampled(first, 0) - _resampled(second, 1), [*first, *second]))


def _resampled(scores: Scores, seed: int) -> np.ndarray:  # [_RESAMPLES]
    """The IQM of each bootstrap resample. Runs are drawn within each task, so the mix of tasks stays the same."""
    rng = np.random.default_rng(seed)
    # A hundredth at a time, since all resamples of a thousand runs would take some hundred megabytes.
    picks = [
        [rng.integers(count, size=(_RESAMPLES // 100, count)).astype(np.min_scalar_type(count)) for _ in range(100)]
        for count in map(len, scores)
    ]
    ordered = [np.sort(task) for task in scores]
    parts = (np.concatenate(list(map(np.take, ordered, part)), -1) for part in zip(*picks, strict=True))
    return np.concatenate([iqm(part) for part in parts])


def _interval(resampled: np.ndarray, scores: Scores) -> Interval | None:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return (float(low), float(high)) if min(map(len, scores)) > 1 else None


def thinned(curve: np.ndarray) -> np.ndarray:  # [N, 2] -> [at most 2,000, 2]
    """Keep only the points on either side of evenly spaced x values, so the curve is unchanged at those values."""
    if len(curve) <= 2 * _KEPT_PLACES:
        return curve
    after = np.searchsorted(curve[:, 0], np.linspace(curve[0, 0], curve[-1, 0], _KEPT_PLACES))
    return curve[np.union1d(np.maximum(after - 1, 0), after)]


def band(curves: Sequence[np.ndarray]) -> Band:  # each [N, 2]: x, ascending, and y
    """The mean and range of curves with different x values. It starts where all of the curves have begun."""
    ends = np.array([curve[-1, 0] for curve in curves])
    x = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    x = x[x >= max(curve[0, 0] for curve in curves)]
    if len(x) > _POINTS:
        x = np.union1d(np.linspace(x[0], x[-1], _POINTS), ends[ends >= x[0]])
    y = np.stack([np.interp(x, curve[:, 0], curve[:, 1]) for curve in curves])  # [runs, X]
    return Band(x, y.mean(0), y.min(0), y.max(0), (ends[:, None] >= x).sum(0), len(curves))
