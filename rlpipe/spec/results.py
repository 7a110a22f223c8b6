"""The evaluation results of each policy in a run, and how much the task's episodes vary."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlpipe.spec.config import EvaluationConfig
from rlpipe.spec.reports import AGAINST_POOL, Evaluation, Snapshot

_ROUNDING = 1e-9  # a relative tolerance, since summing the same rewards in another order changes the result


def varies(values: np.ndarray) -> bool:
    return len(values) > 1 and bool(np.ptp(values) > _ROUNDING * np.abs(values).max())


@dataclass
class Spread:
    """The range of one quantity over a run's evaluation episodes, and whether chance affects that quantity."""

    lowest: float = math.inf
    highest: float = -math.inf
    is_noisy: bool | None = None  # None until one policy has played two episodes

    def note(self, values: np.ndarray) -> None:
        """Update the range with the values from one policy's episodes."""
        self.lowest = min(self.lowest, values.min(initial=math.inf))
        self.highest = max(self.highest, values.max(initial=-math.inf))
        if len(values) > 1:
            self.is_noisy = self.is_noisy or varies(values)


class Penalty:
    """The value of an episode in which the environment raised: 0, or twice the lowest value if that is negative."""

    def __init__(self) -> None:
        self._lowest = 0.0  # the lowest value of all episodes so far, but at most 0

    def charge(self, values: np.ndarray, failed: np.ndarray) -> np.ndarray:
        self._lowest = values[np.isfinite(values)].min(initial=self._lowest)
        return np.where(failed, self.value, values)

    @property
    def value(self) -> float:
        return 2 * self._lowest


def charge_failures(evaluation: Evaluation, penalty: Penalty) -> Evaluation:
    """Give the penalty to episodes in which the environment raised, so that a policy gains nothing by crashing it."""
    charged = penalty.charge(np.array(evaluation.returns), _failed(evaluation))
    return dataclasses.replace(evaluation, returns=charged.tolist())


def failure_warning(evaluation: Evaluation) -> str:
    return (
        f"in {len(evaluation.failures)} of {len(evaluation.returns)} evaluation episodes the environment raised, such "
        f"as {evaluation.first_failure}. They count against the policy"
    )


def no_episode_finishes(name: str, evaluation: Evaluation) -> str:
    return (
        f"the environment {name} finishes no evaluation episode: each raised, such as {evaluation.first_failure}.\n"
        "Mend the environment, or have it end an episode where it cannot go on."
    )


@dataclass(eq=False)
class Results:
    """All episodes that one policy has played for one purpose, such as choosing the best policy or scoring it."""

    snapshot: Snapshot
    returns: np.ndarray = field(default_factory=lambda: np.zeros(0))
    merits: np.ndarray = field(default_factory=lambda: np.zeros(0))  # `evaluation.metric`, negated under mode=min
    env_steps: int = 0
    # Which of `returns` and of `merits` are penalties, for episodes in which the environment raised.
    failed_returns: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    failed_merits: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean_length(self) -> float:
        return max(1.0, self.env_steps / self.episodes)


class Scorecard:
    """Turns evaluations into `Results`, and keeps the spread of the returns and the merits of all policies."""

    def __init__(self, config: EvaluationConfig) -> None:
        self._metric, self.sign = config.metric, 1 if config.mode == "max" else -1
        self.ranks_by_return = (config.metric, config.mode) == ("return", "max")
        self.returns, self.merits = Spread(), Spread()
        self.has_finished_an_episode = False
        self._return_penalty, self._merit_penalty = Penalty(), Penalty()

    def recall(self, record: Mapping[str, Any]) -> None:
        """Restore the spreads and the penalties from a row of evaluations.jsonl that was written before a resume."""
        returns = np.array(record.get("returns", []), float)
        self.returns.note(returns)
        self.has_finished_an_episode |= len(returns) > record.get("num_failed_episodes", 0)
        if self._metric == "return":
            self.merits.note(self.sign * returns)
        if not record.get("num_failed_episodes"):  # otherwise the penalty would double with each resume
            self._return_penalty.charge(returns, np.zeros(len(returns), bool))
            if self._metric == "return":
                self._merit_penalty.charge(self.sign * returns, np.zeros(len(returns), bool))

    def add(self, results: Results, evaluation: Evaluation) -> Evaluation:
        """Add the evaluation's episodes to `results`, and return the evaluation with penalties for its failures."""
        values = evaluation.returns if self._metric == "return" else evaluation.by_episode.get(self._metric, [])
        if self._metric == "return" and AGAINST_POOL in evaluation.by_episode:
            values = ((np.array(values) + evaluation.by_episode[AGAINST_POOL]) / 2).tolist()
        failed = _failed(evaluation)
        merits = self.sign * np.array(values or [math.nan] * len(failed), float)
        merits = self._merit_penalty.charge(merits, failed)
        evaluation = charge_failures(evaluation, self._return_penalty)
        self.has_finished_an_episode |= not failed.all()
        results.returns = np.append(results.returns, evaluation.returns)
        results.merits = np.append(results.merits, merits[np.isfinite(merits)])
        results.failed_returns = np.append(results.failed_returns, failed)
        results.failed_merits = np.append(results.failed_merits, failed[np.isfinite(merits)])
        results.env_steps += sum(evaluation.lengths)
        self.recharge(results)
        self.returns.note(results.returns)
        self.merits.note(results.merits)
        return evaluation

    def recharge(self, results: Results) -> None:
        """Give earlier failed episodes the current penalty.

        The penalty gets worse as lower returns are seen. Without this, an early failure could count for more than the
        episodes that finished.
        """
        results.returns[results.failed_returns] = self._return_penalty.value
        results.merits[results.failed_merits] = self._merit_penalty.value


def _failed(evaluation: Evaluation) -> np.ndarray:  # [episodes] bool
    return np.isin(np.arange(len(evaluation.returns)), list(evaluation.failures))
