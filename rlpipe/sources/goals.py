"""Gymnasium's goal interface, which gives a step's reward for any goal, and says whether that goal ends the episode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rlpipe.sources.arrays import as_numpy
from rlpipe.spec.errors import RunError, describe
from rlpipe.spec.spaces import ObsPart

ACHIEVED, DESIRED = "obs/achieved_goal", "obs/desired_goal"  # the names of their parts

_MOST_DOUBT, _SHARE_OF_ROUNDING = 200, 0.005

Form = Literal["batch", "batch with an info for each", "one by one"]


@dataclass(frozen=True)
class GoalMethod:
    """An environment's `compute_reward` or `compute_terminated`, on goals as the replay stores them."""

    name: str
    method: Callable[[Any, Any, Any], Any]
    form: Form  # how it is called
    info: dict[str, Any]  # the same `info` is passed to every call, since the replay does not keep each step's own
    parts: tuple[ObsPart, ObsPart]  # the parts for the achieved and the desired goal
    dtypes: tuple[Any, Any]  # the dtypes of those parts' spaces

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:  # [N, ...] each -> [N] float64
        count, info = len(achieved), self.info
        achieved, desired = map(_as_given, (achieved, desired), self.parts, self.dtypes)
        try:
            if self.form == "one by one":
                given = [as_numpy(self.method(a, d, info), float) for a, d in zip(achieved, desired, strict=True)]
            else:
                given = self.method(achieved, desired, info if self.form == "batch" else np.full(count, info))
            values = as_numpy(given, float).reshape(count)
        except Exception as error:
            raise RunError(f"{self.name} failed with {describe(error)}") from error
        if not np.isfinite(values).all():
            raise RunError(f"{self.name} gave a value that is NaN or infinite")
        return values


@dataclass
class Goals:
    """What a learner knows about a goal environment, so that it can relabel steps with other goals.

    If the environment has no `compute_terminated`, this class learns whether reaching a goal ends the episode. It does
    so by watching the real steps that reach their goal.
    """

    reward: GoalMethod
    terminated: GoalMethod | None = None
    reward_at_goal: float = np.inf  # a step has reached its goal if `reward` gives it at least this much
    prize: float = 0.0  # the reward with the largest magnitude that the environment gives at a goal
    # The number of steps at a goal that ended their episode, minus the number that did not. The initial value is a
    # guess.
    votes_for_end: float = -0.5
    # A dense reward may end the episode within some distance of the goal. These two show that, and where it begins.
    best_going_on: float = -np.inf  # the most that `reward` has paid for a real step after which the episode went on
    best_ending: float = -np.inf  # the most that it has paid for a real step that terminated short of the goal
    is_exact: bool = False  # whether `reward` matched the real rewards in the start-up check, with no term left out
    doubt: float = 0.0  # rises with each real step that `reward` gets wrong, and falls slowly with the others

    @property
    def is_stale(self) -> bool:
        """Whether the environment has changed its rewards since the check, as a curriculum does."""
        return self.doubt >= _MOST_DOUBT

    def compare(self, paid: np.ndarray, computed: np.ndarray) -> None:  # [N] each
        """Compare the real and the computed rewards of steps that did not end their episode, and update `doubt`.

        A rare mismatch is tolerated, since rounding the stored goals can cause one.
        """
        if self.is_exact and not self.is_stale:
            wrong = np.count_nonzero(~np.isclose(paid, computed, rtol=1e-2, atol=1e-2 * np.abs(paid).max(initial=0)))
            self.doubt = max(0.0, self.doubt + wrong - _SHARE_OF_ROUNDING * len(paid))

    def judge(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [N, ...] -> [N]
        """Each step's reward, and whether its goal ends the episode there."""
        reward = self.reward(achieved, desired)
        return reward, self._ends(achieved, desired, reward)

    def judge_real(
        self, achieved: np.ndarray, desired: np.ndarray, terminated: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Like `judge`, for steps with their real goals. `terminated` [N] is what the environment reported."""
        reward = self.reward(achieved, desired)
        ended = terminated[reward >= self.reward_at_goal]
        self.votes_for_end += 2 * np.count_nonzero(ended) - len(ended)
        self.best_going_on = reward[~terminated].max(initial=self.best_going_on)
        self.best_ending = reward[terminated & (reward < self.reward_at_goal)].max(initial=self.best_ending)
        return reward, self._ends(achieved, desired, reward)

    def _ends(self, achieved: np.ndarray, desired: np.ndarray, reward: np.ndarray) -> np.ndarray:
        if self.terminated:
            return self.terminated(achieved, desired) != 0
        # A crash may look like such an end. Where steps cost something, that mistake draws the agent nearer, which
        # corrects it. Where steps pay, it would keep the agent away for good, so no end is inferred.
        is_near = (reward > self.best_going_on) & (0 >= self.best_ending > self.best_going_on > -np.inf)
        return is_near | ((reward >= self.reward_at_goal) & (self.votes_for_end > 0))


def _as_given(goals: np.ndarray, part: ObsPart, dtype: Any) -> np.ndarray:  # [N, *part.shape] -> [N, *source_shape]
    """A copy in the environment's own layout and type, which undoes `ObsPart.arrange`."""
    shape = (len(goals), *part.source_shape)
    return goals.reshape([shape[axis] for axis in part.axes]).transpose(np.argsort(part.axes)).astype(dtype)
