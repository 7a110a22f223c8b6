"""Tracks the size of a run's rewards: which sizes recur, which are outliers, and whether large ones have stopped.

A reward's size is its absolute value. A reward is large if it is within a factor of `_FAR_SMALLER` of the largest size
that recurs, or above that size. A quiet stretch is a series of fragments without a large reward.
"""

from collections.abc import Sequence

import numpy as np

from rlpipe.algorithms.reward_unit import bulk_size

OUTLYING = 100  # a reward of over this many times the largest recurring size causes a warning
_RECURS = 5  # a size recurs once this many rewards have reached it within `_MEMORY`
# Those rewards must span this many steps of each environment, so that a burst from a single fault does not count.
_APART = 100
_MEMORY = 200_000  # env steps
_FAR_SMALLER, _RARE = 30, 0.02  # a factor between two sizes; the share of the steps below which large rewards are rare
# Large rewards count as having stopped once a quiet stretch is long enough. It needs this many episodes, a minimum
# number of steps, and a share of the steps that came before it. The `_IF_DENSE` values apply if most steps had
# a large reward. `_MEMORY` steps are always enough.
_FEWEST_EPISODES = 20
_STEPS_IF_DENSE, _SHARE_IF_DENSE = 1_000, 0.2
_STEPS_IF_SPARSE, _SHARE_IF_SPARSE = 10_000, 2.0
_FIRST_REWARDS = 64  # the number of episodes whose first reward is compared with the demonstrations'


class _Recurring:
    """Tracks the largest size that rewards have reached repeatedly."""

    def __init__(self, apart: int) -> None:
        self.size, self._apart = 0.0, apart
        self.above = np.zeros((0, 2))  # the larger sizes that have not recurred yet, descending, and their env steps

    def observe(self, sizes: np.ndarray, now: int) -> None:  # [N], none of them 0
        if sizes.max(initial=0) <= self.size:
            return
        self.size = max(self.size, bulk_size(sizes))
        new = [(size, now) for size in np.sort(sizes)[-_RECURS:]]
        above = np.concatenate([self.above[now - self.above[:, 1] <= max(_MEMORY, 10 * self._apart)], new])
        above = above[np.argsort(-above[:, 0])]
        spans = np.maximum.accumulate(above[:, 1]) - np.minimum.accumulate(above[:, 1])
        self.size = above[_RECURS - 1 :, 0][spans[_RECURS - 1 :] >= self._apart].max(initial=self.size)
        self.above = above[above[:, 0] > self.size]


class RewardSizes:
    """Statistics of the rewards that one learner receives.

    Attributes:
        stale_before: The number of steps that were received before the rewards' scale dropped. It is set when large
            rewards stop after most steps had one, which suggests that the environment has changed its unit.
    """

    def __init__(self, num_envs: int = 1, demonstrations: Sequence[np.ndarray] = ()) -> None:
        """`demonstrations` holds each episode's rewards. A size that most of them reach counts as recurring."""
        self.steps, self.earlier_steps = 0, 0  # the steps that this learner has received, and those before a resume
        self.stale_before: int | None = None
        self._apart = _APART * num_envs
        self._shown = float(np.median([np.abs(each).max() for each in demonstrations])) if demonstrations else 0.0
        self._all, self._has_fallen = _Recurring(self._apart), False
        self._since = 0  # the step from which the counts below run
        self._large_steps = self._paid_steps = 0
        self._has_prizes = False
        self._start_quiet_stretch()

    @property
    def large(self) -> float:
        """The largest size that recurs, or 0 while none does."""
        return max(self._all.size, self._shown)

    @property
    def common(self) -> float:
        """Like `large`, but it also counts rewards that came in one burst, up to `OUTLYING` times `large`."""
        above = self._all.above[:, 0]
        return float(above[above <= OUTLYING * self.large][_RECURS - 1 :].max(initial=self.large))

    @property
    def has_jackpots(self) -> bool:
        """Whether the largest rewards that recur are rare among far smaller ones."""
        return 0 < self._large_steps < min(_RARE * (self.steps - self._since), self._paid_steps / 2)

    @property
    def has_only_costs(self) -> bool:
        return not self._has_prizes

    @property
    def is_settled(self) -> bool:
        """Whether enough steps have been seen to conclude that an earlier reward unit has become too large."""
        return self._has_fallen or self.steps >= _patience(self.earlier_steps, is_dense=False)

    def allow(self, reward: float) -> None:
        """Treat the size of `reward` as recurring, even if no step has paid it yet."""
        self._shown = max(self._shown, abs(reward))

    def observe(self, reward: np.ndarray, final: np.ndarray) -> float:  # [T, B] each
        """Update the statistics with a fragment's rewards. Return the reward of the largest size, with its sign."""
        sizes = np.abs(reward[reward != 0])
        self.steps += reward.size
        self._paid_steps, known = self._paid_steps + len(sizes), self._all.size
        self._all.observe(sizes, self.steps)
        if self._all.size > _FAR_SMALLER * known:
            self._since, self._large_steps, self._paid_steps = self.steps - reward.size, 0, len(sizes)
        self._has_prizes = self._has_prizes or bool(((reward > 0) & (reward <= self.large)).any())
        if large := int(np.count_nonzero(_FAR_SMALLER * sizes > self._all.size)):
            self._large_steps += large
            self._start_quiet_stretch()
        else:
            self._quiet.observe(sizes, self.steps)
            self._quiet_episodes += int(np.count_nonzero(final))
            self._end_if_stopped()
        return float(reward.flat[np.abs(reward).argmax()])

    def _end_if_stopped(self) -> None:
        before, quiet = self._quiet_from - self._since, self.steps - self._quiet_from
        is_dense = 2 * self._large_steps > before
        has_episodes = self._quiet_episodes >= _FEWEST_EPISODES or quiet >= _MEMORY
        if self._quiet.size and has_episodes and quiet >= _patience(self.earlier_steps + self._quiet_from, is_dense):
            self._all, self._has_fallen = self._quiet, True
            self._since, self._large_steps, self._paid_steps = self.steps, 0, 0
            self.stale_before = self._quiet_from if is_dense else None
            self._start_quiet_stretch()

    def _start_quiet_stretch(self) -> None:
        self._quiet, self._quiet_from, self._quiet_episodes = _Recurring(self._apart), self.steps, 0


def _patience(steps_before: int, is_dense: bool) -> float:
    least, share = (_STEPS_IF_DENSE, _SHARE_IF_DENSE) if is_dense else (_STEPS_IF_SPARSE, _SHARE_IF_SPARSE)
    return min(max(least, share * steps_before), _MEMORY)


class FirstRewards:
    """Compares the rewards of episodes' first steps with the demonstrations'.

    Later rewards depend on the player's skill, whereas the first step starts from the same states whoever plays.
    """

    def __init__(self, demonstrations: Sequence[np.ndarray]) -> None:
        self._shown = np.array([each[0] for each in demonstrations])
        self._played: list[float] = []

    def observe(self, reward: np.ndarray, first: np.ndarray) -> str | None:  # [T, B] each
        """Returns a warning, at most once."""
        if not len(self._shown) or len(self._played) >= _FIRST_REWARDS:
            return None
        self._played += reward[first].tolist()
        low, high = min(self._played, default=0), max(self._played, default=0)
        margin, shown = max(high - low, 0.1 * abs(high)), float(np.median(self._shown))
        is_apart = (self._shown < low - margin) | (self._shown > high + margin)
        if len(self._played) < _FIRST_REWARDS or is_apart.mean() <= 0.5:
            return None
        return (
            f"the demonstrations' rewards differ from the environment's: a first step pays about {shown:.3g} there, "
            f"and between {low:.3g} and {high:.3g} here. Record them with this run's rewards and wrappers"
        )
