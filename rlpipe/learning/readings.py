"""Running statistics of one part of the observations, which ignore outliers but follow a lasting change of scale.

The observations between two fits form a window. A window's outliers are left out, and the rest is merged into a summary
that slowly forgets old data. If an entry's range stays far wider or far narrower than its summary says for long enough,
the summary restarts. docs/environments.md gives an outline.
"""

import functools
import math

import numpy as np
import torch

from rlpipe.networks.scaling import WIDEST, Standardised
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import ObsPart

_FEWEST_ROWS, _MOST_ROWS, _MOST_NUMBERS = 8, 256, 2**16  # limits on the sample that is taken from each fragment
_MOST_PENDING = 2**20  # numbers in a window, beyond which half of its samples are dropped
_TAIL = 0.1  # the share of a window's rows, at each end, that may be outliers
# Distances as `_distances` measures them. A value beyond the first is an outlier, and one beyond the second is never
# accepted as a rare signal.
_OUTLYING, _FARTHEST_SIGNAL = 15, 1000
_REPORTED = 100  # a value causes a warning if it lies this many times its entry's range outside that range
_MEMORY = 500_000  # env steps
# An entry's summary restarts if its range has been this many times wider or narrower, for this share of the summary's
# steps.
_CHANGE, _LASTING = 30, 0.2
# A narrower range must also outlast the start of an episode, or else this many env steps. Within an episode, a good
# policy may only be holding the entry still.
_LONGEST_STILLNESS = 50_000

_STEPS, _MEAN, _VARIANCE, _LOW, _HIGH = range(5)  # the rows of a summary


def summarise(x: np.ndarray, steps: float, kept: np.ndarray) -> np.ndarray:  # [D, N] each -> [5, D]
    """Each entry's weight, mean, variance, least and greatest value, over the values where `kept` is true.

    The weight is `steps`, the number of env steps that `x` was sampled from.
    """
    low, high = x.min(1, where=kept, initial=np.inf), x.max(1, where=kept, initial=-np.inf)
    return np.stack([np.full(len(x), steps), x.mean(1, where=kept), x.var(1, where=kept), low, high])


def are_usual(x: np.ndarray) -> np.ndarray:  # [N, D] -> [N]
    """For each of N observations, whether none of its D entries is an outlier among these observations."""
    return _distances(_finite(x.T.astype(np.float64))[0], np.zeros((5, x.shape[1]))).max(0) <= _OUTLYING


def _finite(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [D, N] -> [D, N], [D]
    """Replace each entry's infinite values, in place, with repeats of its finite ones.

    Also returns whether each entry has any finite value. An infinite reading, such as that of a lidar beam that hits
    nothing, must not affect the scale of the other readings. The scaler clips it.
    """
    is_infinite = np.isinf(x)
    for entry in np.flatnonzero(is_infinite.any(1)):
        x[entry, is_infinite[entry]] = np.resize(x[entry, ~is_infinite[entry]], is_infinite[entry].sum())
    return x, ~is_infinite.all(1)


def _distances(x: np.ndarray, seen: np.ndarray) -> np.ndarray:  # [D, N], [5, D] -> [D, N]
    """How far each value lies outside its entry's middle interval, in multiples of that interval's width.

    The interval leaves out the share `_TAIL` of the values at each end. Values within the range of `seen` get 0.
    """
    tail = min(math.ceil(_TAIL * x.shape[1]), (x.shape[1] - 1) // 2)
    low, high = np.partition(x, [tail, -1 - tail], axis=1)[:, [tail, -1 - tail]].T
    # If an entry is mostly constant, its interval has no width, so we use the range that it has had before.
    width = np.where(high > low, np.maximum(high - low, 2 * np.sqrt(seen[_VARIANCE])), _range(seen))
    is_known = (seen[_STEPS, :, None] > 0) & (x >= seen[_LOW, :, None]) & (x <= seen[_HIGH, :, None])
    return np.maximum(low[:, None] - x, x - high[:, None]) / np.where(width > 0, width, np.inf)[:, None] * ~is_known


def merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:  # [5, D] each
    """Merge two summaries. The formula (Chan et al., 1979) loses no precision when the mean is large."""
    steps = first[_STEPS] + second[_STEPS]
    share, gap = second[_STEPS] / np.maximum(steps, 1e-30), second[_MEAN] - first[_MEAN]
    variance = (1 - share) * first[_VARIANCE] + share * second[_VARIANCE] + share * (1 - share) * gap**2
    extremes = np.minimum(first[_LOW], second[_LOW]), np.maximum(first[_HIGH], second[_HIGH])
    both = np.stack([steps, first[_MEAN] + share * gap, variance, *extremes])
    return np.where(first[_STEPS] == 0, second, np.where(second[_STEPS] == 0, first, both))


def _faded(seen: np.ndarray) -> np.ndarray:  # [5, D]
    """Cap a summary's weight at `_MEMORY`, and move its extremes towards the mean by the share of the weight lost."""
    steps, mean, variance, low, high = seen
    lost = 1 - _MEMORY / np.maximum(steps, _MEMORY)
    low, high = low + lost * (mean - low), high + lost * (mean - high)
    return np.stack([np.minimum(steps, _MEMORY), mean, variance, low, high])


def _range(summary: np.ndarray) -> np.ndarray:  # [5, D] -> [D]
    return summary[_HIGH] - summary[_LOW]


class Readings:
    """Fits all the scalers of one part. All learners must call `fit` at the same times, and get the same result.

    Attributes:
        steps_since_change: The env steps since the part's scale changed. It is set when the summaries of most entries
            restart at once, which means that the rows from before the change should no longer be trained on.
    """

    def __init__(self, part: ObsPart, scalers: list[Standardised], group: Group) -> None:
        self._part, self._scalers, self._group = part, scalers, group
        self.steps_since_change: int | None = None
        # A summary of the latest windows, for the entries whose range in them is far wider or narrower than usual.
        self._change = np.zeros((5, part.shape[-1]))
        self._is_wider = self._has_varied = np.zeros(part.shape[-1], bool)
        self._steps_since_start = 0.0  # the env steps since the end of the last window in which an episode started
        self._low: np.ndarray
        self._high: np.ndarray  # the extremes of all the window's rows, and not only of the sampled ones
        self._start_window()

    @property
    def has_statistics(self) -> bool:
        return bool(self._scalers[0].seen[_STEPS].any())

    def observe(self, obs: np.ndarray, has_start: bool = True) -> None:  # [T, B, ...]
        """Add observations to the window. `has_start` says whether an episode starts among them."""
        self._has_start |= has_start
        self._steps += obs.shape[0] * obs.shape[1]
        self._rows.append(rows := _some_rows(self._part, obs))
        if len(self._rows) > 1 and len(self._rows) * rows.size > _MOST_PENDING:
            del self._rows[::2]
        if self._part.dtype != "uint8":
            every = obs.reshape(-1, rows.shape[1]) if obs.shape[2:] == self._part.shape else rows
            every = every.T.copy() if every.shape[1] < 32 else every.T  # NumPy reduces short rows slowly
            low, high = every.min(1), every.max(1)
            if np.isinf(low).any() or np.isinf(high).any():
                every = np.where(np.isinf(every), np.nan, every)
                low, high = np.fmin.reduce(every, 1), np.fmax.reduce(every, 1)
            self._low, self._high = np.fmin(self._low, low), np.fmax(self._high, high)

    def fit(self) -> str | None:
        """Merge the window into the statistics, and update the scalers. Return a warning if it had extreme outliers."""
        seen = self._scalers[0].seen.cpu().numpy().copy()
        shared = torch.zeros(self._group.size, 7, seen.shape[1], dtype=torch.float64)
        if self._rows:
            shared[self._group.rank, :6] = torch.from_numpy(np.vstack(self._summarise_window(seen)))
            shared[self._group.rank, 6] = self._has_start
        self._group.all_reduce(shared)
        window, recurs = functools.reduce(merged, shared.numpy()[:, :5]), shared.numpy()[:, 5].sum(0) > 0
        if window[_STEPS].any():
            self._steps_since_start += window[_STEPS].max()
            self._write(seen := self._followed(seen, window, recurs))
            self._steps_since_start *= not shared[:, 6].any()
        outliers = self._describe_outliers(seen)
        self._start_window()
        return outliers

    def _summarise_window(self, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [5, D] -> [5, D], [D]
        """Summarise the window without its outliers. Also return a mask of the entries whose outliers were kept.

        Outliers are kept if they vary within each of two consecutive windows, since they are then a rare signal such as
        a contact force. An outlier that always has the same value, such as -9999, is taken for an error code.
        """
        x, was_read = _finite(np.ascontiguousarray(np.concatenate(self._rows).T, np.float64))
        distances = _distances(x, seen)
        is_far = (distances > _OUTLYING) & (distances <= _FARTHEST_SIGNAL)
        varies = x.max(1, where=is_far, initial=-np.inf) > x.min(1, where=is_far, initial=np.inf)
        recurs, self._has_varied = varies & self._has_varied, varies
        return summarise(x, self._steps, (distances <= _OUTLYING) | (is_far & recurs[:, None])) * was_read, recurs

    def _followed(self, seen: np.ndarray, window: np.ndarray, recurs: np.ndarray) -> np.ndarray:  # [5, D], [5, D], [D]
        is_wider = ~recurs & (_range(seen) > 0) & (_range(merged(seen, window)) > _CHANGE * _range(seen))
        change = merged(self._change * (is_wider == self._is_wider), window)
        change *= is_wider | (_CHANGE * _range(change) < _range(seen))
        has_lasted = (_range(change) > 0) & (change[_STEPS] > np.maximum(_LASTING * seen[_STEPS], window[_STEPS]))
        has_lasted &= is_wider | (change[_STEPS] > min(self._steps_since_start, _LONGEST_STILLNESS))
        if 2 * has_lasted.sum() > np.count_nonzero(_range(seen)):
            self.steps_since_change = int(change[_STEPS, has_lasted].min())
        self._change, self._is_wider = change * ~has_lasted, is_wider
        return _faded(np.where(has_lasted, change, np.where(is_wider, seen, merged(seen, window))))

    def _write(self, seen: np.ndarray) -> None:  # [5, D]
        # An entry that has never varied gets a scale of 1.
        spread = np.where(_range(seen) > 0, np.maximum(np.sqrt(seen[_VARIANCE]), _range(seen) / WIDEST), 1.0)
        scale = 1 / np.maximum(spread, np.finfo(np.float32).tiny)
        for scaler in self._scalers:
            for buffer, value in ((scaler.seen, seen), (scaler.shift, seen[_MEAN]), (scaler.scale, scale)):
                buffer.copy_(torch.from_numpy(value))

    def _describe_outliers(self, seen: np.ndarray) -> str | None:
        below, above = seen[_LOW] - self._low, self._high - seen[_HIGH]
        is_far = (_range(seen) > 0) & (np.maximum(below, above) > _REPORTED * _range(seen))
        (far,) = np.nonzero(is_far & ~self._has_varied)
        if not len(far):
            return None
        first, noun = far[0], "channel" if self._part.kind == "image" else "entry"
        value = (self._low if below[first] > above[first] else self._high)[first]
        more = f" (as far off: {', '.join(f'{noun} {index}' for index in far[1:4])})" if len(far) > 1 else ""
        return (
            f"{noun} {first} of {self._part.name} read {value:.6g}, and usually lies between {seen[_LOW, first]:.3g} "
            f"and {seen[_HIGH, first]:.3g}{more}. The network gets such outliers clipped"
        )

    def _start_window(self) -> None:
        self._rows: list[np.ndarray] = []
        self._steps, self._has_start = 0, False
        self._low, self._high = (np.full(self._part.shape[-1], bound) for bound in (np.inf, -np.inf))


def _some_rows(part: ObsPart, obs: np.ndarray) -> np.ndarray:  # [T, B, ...] -> [N, entries or channels]
    length, width = obs.shape[:2]
    count = min(length * width, _MOST_ROWS, max(_FEWEST_ROWS, _MOST_NUMBERS // math.prod(part.shape)))
    rows = obs[np.divmod(np.linspace(0, length * width - 1, count).astype(int), width)]
    return (rows if rows.shape[1:] == part.shape else part.whole(rows)).reshape(-1, part.shape[-1])
