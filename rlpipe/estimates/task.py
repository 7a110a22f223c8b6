"""What every way of fitting is given, and what it gives back."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rlpipe.estimates.choices import Choices
from rlpipe.sources.episodes import Episodes
from rlpipe.spec.spaces import EnvSpec

_STRETCHES = 200


@dataclass(frozen=True)
class Task:
    """E logged episodes with S steps, and a policy's choices in them. A row is an index among the observations."""

    spec: EnvSpec
    episodes: Episodes
    choices: Choices
    gamma: float  # below 1

    @cached_property
    def reward(self) -> np.ndarray:  # [S]
        return self.episodes.reward.astype(np.float64)

    @cached_property
    def discount(self) -> np.ndarray:  # [S], of the value at the next observation. A cut does not change it.
        return self.gamma * ~self.episodes.ends

    @cached_property
    def first_rows(self) -> np.ndarray:  # [E]
        return self.episodes.rows[self.episodes.starts]

    @cached_property
    def last_rows(self) -> np.ndarray:  # [S], the row of the last observation of each step's episode
        return np.repeat(self.first_rows + self.episodes.lengths, self.episodes.lengths)

    @cached_property
    def returns(self) -> np.ndarray:  # [S], the discounted reward that was logged from each step to its episode's end
        returns, left, span = self.reward.copy(), self.last_rows - self.episodes.rows, 1
        while len(going_on := np.flatnonzero(left > span)):  # each pass doubles the steps that a sum holds
            returns[going_on] += self.gamma**span * returns[going_on + span]
            span *= 2
        return returns

    @cached_property
    def last_discount(self) -> np.ndarray:  # [S], of the value at `last_rows`, which `returns` lack after a cut
        is_cut = np.repeat(~self.episodes.terminated, self.episodes.lengths)
        return np.asarray(is_cut * self.gamma ** (self.last_rows - self.episodes.rows))

    @cached_property
    def clock(self) -> np.ndarray | None:  # [S + E], the steps before each observation in its episode
        """None, unless most true ends come after one fixed number of steps, as a batch's do.

        That count is then part of the state, even if the observation lacks it. Otherwise the fit would take the
        ends to come at random, and some of them early.
        """
        lengths, ended = self.episodes.lengths, self.episodes.terminated
        ends = np.bincount(lengths[ended], minlength=1)  # by the episode's length
        if ends.argmax() <= 1 or 2 * ends.max() <= max(2, ended.sum()) or (lengths > ends.argmax()).mean() > 0.05:
            return None
        return np.arange((lengths + 1).sum()) - np.repeat(self.first_rows, lengths + 1)

    def value_range(self, rare: float = 0) -> tuple[float, float]:
        """The values of getting the worst and the best logged reward for ever, or at a true end.

        The share `rare` of the rewards at each extreme is taken to recur no more often than it did in the logs.
        """
        ends = self.episodes.ends
        values = [self.reward[ends]]
        if not ends.all():
            values.append(np.quantile(self.reward[~ends], [rare, 1 - rare]) / (1 - self.gamma))
            values.append(self.returns + self.last_discount * values[-1].mean())
        return float(np.concatenate(values).min()), float(np.concatenate(values).max())


@dataclass(frozen=True)
class Fit:
    """One solution of the policy's Bellman equation.

    Attributes:
        values: `[E]`, the policy's at each first state.
        error: The standard error of their mean that comes from chance in the logged rewards and transitions.
    """

    values: np.ndarray
    error: float


@dataclass(frozen=True)
class Fitted:
    """What a way of fitting has found.

    Attributes:
        fits: Equally good solutions. Their spread shows how much depends on the approximation.
        logged: `[E]`, the logged controller's discounted return in each episode, with a fitted value after a cut.
        leaving: The mean of gamma^t, where t is the step at which the policy first leaves the logs.
        assumed: The part of the fitted value that lies beyond that step, and so rests on no data.
        is_exact: Whether the values are a table's, so that no function was chosen to approximate them.
        doubts: Reasons why the error may be larger than the fits show, as sentences.
    """

    fits: list[Fit]
    logged: np.ndarray
    leaving: float
    assumed: float
    is_exact: bool
    doubts: list[str] = field(default_factory=list)


def variance_of_sum(influence: np.ndarray) -> float:  # [N], each step's share in an estimate's error, in time order
    """What resampling the logs would find. Whole stretches are resampled, since nearby steps may err alike."""
    stretch = np.arange(len(influence)) * _STRETCHES // len(influence)
    return float(np.square(np.bincount(stretch, influence)).sum())
