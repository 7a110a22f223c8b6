"""The inputs and the results that the tabular fit and the smooth fit share."""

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
    def discount(self) -> np.ndarray:  # [S], the discount on the next observation's value; 0 only at a terminal state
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
        while len(going_on := np.flatnonzero(left > span)):  # each pass doubles the number of steps in each sum
            returns[going_on] += self.gamma**span * returns[going_on + span]
            span *= 2
        return returns

    @cached_property
    def last_discount(self) -> np.ndarray:  # [S]
        """The discount on the value at `last_rows`, which completes `returns` after a truncation. Otherwise it is 0."""
        is_cut = np.repeat(~self.episodes.terminated, self.episodes.lengths)
        return np.asarray(is_cut * self.gamma ** (self.last_rows - self.episodes.rows))

    @cached_property
    def clock(self) -> np.ndarray | None:  # [S + E]
        """Each observation's step count within its episode, or None if the state does not need it.

        If most episodes terminate after the same fixed number of steps, as a batch process does, the count is part of
        the state even if the observation lacks it. Without it, the fit would assume that episodes end at random, and so
        that some end early.
        """
        lengths, ended = self.episodes.lengths, self.episodes.terminated
        ends = np.bincount(lengths[ended], minlength=1)  # by the episode's length
        if ends.argmax() <= 1 or 2 * ends.max() <= max(2, ended.sum()) or (lengths > ends.argmax()).mean() > 0.05:
            return None
        return np.arange((lengths + 1).sum()) - np.repeat(self.first_rows, lengths + 1)

    def value_range(self, rare: float = 0) -> tuple[float, float]:
        """The lowest and the highest value that the logged rewards allow.

        A policy could get the worst or the best logged reward for ever, or the reward of a terminal step once. We
        assume that the share `rare` of the rewards at each extreme recurs no more often than it did in the logs.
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
        values: `[E]`, the policy's value at each first state.
        error: The standard error of their mean that comes from chance in the logged rewards and transitions.
    """

    values: np.ndarray
    error: float


@dataclass(frozen=True)
class Fitted:
    """The result of the tabular or the smooth fit.

    Attributes:
        fits: Equally good solutions. Their spread shows how much depends on the approximation.
        logged: `[E]`, the controller's discounted return in each episode, plus a fitted value after a truncation.
        leaving: The mean of gamma^t, where t is the step at which the policy first leaves the logs.
        assumed: The part of the fitted value that lies beyond that step, and so rests on no data.
        is_exact: Whether the values come from a table, and so involve no function approximation.
        doubts: Reasons why the error may be larger than the fits show, as sentences.
    """

    fits: list[Fit]
    logged: np.ndarray
    leaving: float
    assumed: float
    is_exact: bool
    doubts: list[str] = field(default_factory=list)


def variance_of_sum(influence: np.ndarray) -> float:  # [N], each step's share in an estimate's error, in time order
    """The variance that a block bootstrap would find. It uses blocks because nearby steps have correlated errors."""
    stretch = np.arange(len(influence)) * _STRETCHES // len(influence)
    return float(np.square(np.bincount(stretch, influence)).sum())
