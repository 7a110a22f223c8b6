"""Decides which policy is the best, whether one has reached the goal, and what the run's score is.

The budgets for extra episodes count steps and never seconds, so that an inline run is reproducible from its seed.
docs/scores.md gives an outline.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpipe.runtime.decisions import Decision
from rlpipe.runtime.intervals import ENOUGH_EPISODES, interval, lower_bound
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import RunError
from rlpipe.spec.job import Stream, derive_seed
from rlpipe.spec.reports import Evaluation, EvaluationRequest, Score, Snapshot
from rlpipe.spec.results import Results, Scorecard, no_episode_finishes, varies
from rlpipe.store.best import Champion

# Shares of the env steps of training that may be spent on extra episodes.
_COMPARISON_SHARE, _SCORE_SHARE = 0.2, 0.1
# The limit for one decision. A comparison or a test of the goal may take as many steps as `_FEW_EVALUATIONS`
# evaluations, even if that exceeds this limit.
_MOST_STEPS_PER_COPY = 4000
_FEW_EVALUATIONS = 4
_MOST_EVALUATIONS = 64  # the most evaluations that one policy plays for one purpose
_CLEAR_LEAD = 2.5  # in standard errors; more than the usual 2, since a comparison is tested repeatedly
_GOAL_ERROR_RATE = 0.05  # the total over all goal tests of all policies
_GOAL_TOLERANCE = 0.02  # the allowed shortfall, as a share of the goal or of the returns' range if that is smaller


@dataclass(frozen=True)
class Verdict:
    evaluation: Evaluation  # the policy's first evaluation, which is free of selection bias
    results: Results  # all of its episodes, including the extra ones
    has_reached_goal: bool

    def record(self, with_confirmation: bool = True) -> dict[str, Any]:
        """The row for evaluations.jsonl. A key that would be empty or 0 is left out."""
        evaluation, results = self.evaluation, self.results
        counters = dataclasses.asdict(results.snapshot.counters)
        more = {"episodes": results.episodes, "mean": float(results.returns.mean())}
        optional = {
            "lost_steps": counters.pop("lost_steps"),
            "lost_s": counters.pop("lost_s"),
            "agent_returns": evaluation.agent_returns,
            "policy_returns": evaluation.policy_returns,
            "info": {key: mean if math.isfinite(mean) else None for key, mean in evaluation.info.items()},
            "num_failed_episodes": len(evaluation.failures),
            "confirmation": with_confirmation and results.episodes > len(evaluation.returns) and more,
            "reached_goal": int(self.has_reached_goal),
        }
        record = counters | {"mean": evaluation.mean, "returns": evaluation.returns} | evaluation.duels
        record |= {} if evaluation.success_rate is None else {"success_rate": evaluation.success_rate}
        return record | {key: value for key, value in optional.items() if value}


class Judge:
    def __init__(self, config: Experiment, best: Champion, sides: int = 1) -> None:
        """Each of the run's `sides` has a judge, and they divide the budgets for extra episodes evenly."""
        self._sides = sides
        self._config, self._best, self._batch = config, best, config.evaluation.episodes
        self.scorecard = Scorecard(config.evaluation)
        self.is_hurried = False  # after an interrupt, the judge asks for no extra episodes
        self.is_behind = False  # another policy is waiting, so close comparisons get no extra episodes
        self._first_step = 0  # the step at which this attempt began; the budgets count from there
        self._spent = 0  # the env steps spent on comparisons
        self._looks_at_goal = 0
        self._previous: Results | None = None  # the previous policy's episodes, for the test of the goal
        self._seeds: Iterator[int] = iter(())

    def start_at(self, env_steps: int) -> None:
        self._first_step, self._spent = env_steps, 0

    def assess(self, snapshot: Snapshot) -> Decision[Verdict | None]:
        """Evaluate a policy, and make it the best if it beats the current one.

        Returns None if the decision was cut short before the first evaluation had finished.
        """
        self._seeds = self._seeds_for(Stream.EVALUATION, snapshot.counters.steps)
        # Under self-play, only the first evaluation plays against the pool, to get a rating. In other games with
        # rivals, every episode's merit includes a result against the pool, so extra episodes keep the pool.
        results = Results(dataclasses.replace(snapshot, pool=()) if self._config.env.self_play else snapshot)
        if not (played := (yield EvaluationRequest(snapshot, next(self._seeds), self._batch, self._best.side))):
            return None
        evaluation = self._add(results, played)
        elo = evaluation.duels.get("elo")
        has_reached_goal = yield from self._reaches_goal(results)
        goal, best = self._config.stop.eval_return, self._best
        # The run ends because this policy reached the goal, so it becomes the best even if another has a higher rating.
        # That does not apply with several sides, where the run continues until all of them reach the goal.
        is_first_at_goal = has_reached_goal and goal is not None and best.mean < goal and self.scorecard.ranks_by_return
        if (is_first_at_goal and self._sides == 1) or (yield from self._beats_best(results, elo)):
            best.replace(results, elo)
        self._previous = results
        return Verdict(evaluation, results, has_reached_goal)

    def score(self, env_steps: int) -> Decision[Score | None]:
        """Play the best policy on fresh episodes, at the end of a run that has taken `env_steps`."""
        if not (chosen := self._best.results):
            return None
        self._seeds = self._seeds_for(Stream.SCORING, 1 + env_steps)  # `rlpipe eval` has the index 0
        fresh, spread = Results(dataclasses.replace(chosen.snapshot, pool=())), self.scorecard.merits
        if not (first := (yield from self._play(fresh, max(2, self._batch)))):
            return None
        if not self.scorecard.has_finished_an_episode:
            raise RunError(no_episode_finishes(self._config.evaluation.env_like(self._config.env).name, first))
        if spread.is_noisy and not self.is_hurried:
            steps = min(_SCORE_SHARE / self._sides * (env_steps - self._first_step), self._steps_per_decision)
            if episodes := self._affordable(fresh, steps - fresh.env_steps):
                yield from self._play(fresh, episodes)
        if not len(fresh.merits):
            return None
        possible = np.append(chosen.merits, fresh.merits)
        # All of this policy's episodes had the same result, but the task is noisy. So assume that its next episode
        # could be as bad or as good as any other policy's.
        if spread.is_noisy and not varies(possible):
            possible = np.array([spread.lowest, spread.highest])
        sign = self.scorecard.sign
        low, high = interval(sign * fresh.merits, sign * possible)
        mean = min(high, max(low, float(np.mean(sign * fresh.merits))))  # rounding could put it outside the interval
        return Score(mean, low, high, len(fresh.merits))

    def _reaches_goal(self, results: Results) -> Decision[bool]:
        """Decide whether the policy has reached `stop.eval_return`.

        Its episodes are doubled until their mean falls below the goal, or luck is ruled out, or ruling it out would
        take more episodes than the budget allows. A policy that fails only at times can have a long streak of good
        episodes, so the test assumes that it could do as badly as the previous policy did in its worst episode.
        """
        if (goal := self._config.stop.eval_return) is None or results.failed_returns.all():
            return False
        spread = self.scorecard.returns
        worst = float(self._previous.returns.min()) if self._previous else spread.lowest
        steps = max(self._steps_per_decision, _FEW_EVALUATIONS * results.env_steps)
        while results.returns.mean() >= goal - _rounding(goal):
            if (missing := self._fewest_for_goal(results) - results.episodes) <= 0:
                if not spread.is_noisy or not varies(np.append(results.returns, min(worst, results.returns.min()))):
                    return True
                needed = goal - _GOAL_TOLERANCE * min(abs(goal), spread.highest - spread.lowest)
                if lower_bound(results.returns, error_rate := self._next_error_rate(), worst) >= needed:
                    return True
                more = self._affordable(results, steps - results.env_steps)
                # Give up if the test would still fail after `more` episodes with the same returns as those so far.
                repeated = np.resize(results.returns, results.episodes + more)
                if not more or lower_bound(repeated, error_rate, worst) < needed:
                    return False
                missing = min(more, results.episodes)
            if self.is_hurried or not (yield from self._play(results, missing)):
                return False
        return False

    def _fewest_for_goal(self, results: Results) -> int:
        if varies(results.returns):
            return max(2 * self._batch, ENOUGH_EPISODES)
        return {True: ENOUGH_EPISODES, None: 2, False: 1}[self.scorecard.returns.is_noisy]

    def _next_error_rate(self) -> float:
        """Return the error rate for the next test of the goal. The rates shrink, and add up to `_GOAL_ERROR_RATE`."""
        self._looks_at_goal += 1
        return _GOAL_ERROR_RATE * 10 / ((self._looks_at_goal + 9) * (self._looks_at_goal + 10))

    def _beats_best(self, candidate: Results, elo: float | None) -> Decision[bool]:
        """Decide whether the candidate beats the best policy. A tie goes to the candidate.

        While their means are close, the policy whose mean is less certain plays more episodes.
        """
        best, by_return = self._best, self.scorecard.ranks_by_return
        if not (holder := best.results):
            return True
        if by_return and elo is not None and best.elo is not None:
            return elo >= best.elo
        if holder.snapshot.pool != (pool := candidate.snapshot.pool):  # both must play against the same opponents
            best.earlier_mean = best.mean
            holder = best.results = Results(dataclasses.replace(holder.snapshot, pool=pool))
        if not holder.episodes:  # after a change of the pool or a resume, only its mean return is known
            would_repeat = self.scorecard.merits.is_noisy is False and not pool  # the known mean excludes the pool
            is_known = by_return and (self.is_hurried or would_repeat)
            if is_known or not (yield from self._play(holder, self._batch)):
                return by_return and not pool and candidate.returns.mean() >= best.mean
        share = _COMPARISON_SHARE / self._sides / (2 if pool else 1)  # each episode is played against the pool too
        earned = share * (candidate.snapshot.counters.steps - self._first_step)
        limit = min(earned, self._spent + max(self._steps_per_decision, _FEW_EVALUATIONS * candidate.env_steps))
        while len(candidate.merits) and len(holder.merits):
            lead = candidate.merits.mean() - holder.merits.mean()
            variances = {each: self._variance_of_mean(each) for each in (holder, candidate)}
            is_close = abs(lead) < _CLEAR_LEAD * math.sqrt(sum(variances.values()))
            if is_close and not (self.is_hurried or self.is_behind):
                unsure = max(variances, key=variances.__getitem__)
                before, episodes = unsure.env_steps, min(unsure.episodes, self._affordable(unsure, limit - self._spent))
                if episodes and (yield from self._play(unsure, episodes)):
                    self._spent += unsure.env_steps - before
                    continue
            return lead >= -_rounding(holder.merits.mean())
        if len(candidate.merits) or len(holder.merits):  # only one policy has a value for the metric, so it wins
            return bool(len(candidate.merits))
        return candidate.returns.mean() >= holder.returns.mean()

    def _variance_of_mean(self, results: Results) -> float:
        if varies(results.merits):
            return float(results.merits.var(ddof=1)) / len(results.merits)
        is_certain = self.scorecard.merits.is_noisy is False or len(results.merits) >= ENOUGH_EPISODES
        return 0.0 if is_certain else math.inf

    @property
    def _steps_per_decision(self) -> int:
        """The env steps that one decision may use. They grow with the environment's copies, which step in parallel."""
        return _MOST_STEPS_PER_COPY * min(self._batch, self._config.evaluation.max_copies)

    def _affordable(self, results: Results, env_steps: float) -> int:
        """Return how many more episodes the policy can play in about `env_steps`, rounded down to whole evaluations."""
        episodes = min(env_steps / results.mean_length, _MOST_EVALUATIONS * self._batch - results.episodes)
        return self._batch * max(0, int(episodes / self._batch))

    def _play(self, results: Results, episodes: int) -> Decision[Evaluation | None]:
        evaluation = yield EvaluationRequest(results.snapshot, next(self._seeds), episodes, self._best.side)
        return evaluation and self._add(results, evaluation)

    def _add(self, results: Results, evaluation: Evaluation) -> Evaluation:
        evaluation = self.scorecard.add(results, evaluation)
        if self._best.results:
            self.scorecard.recharge(self._best.results)
        return evaluation

    def _seeds_for(self, stream: Stream, index: int) -> Iterator[int]:
        return (derive_seed(self._config.seed, stream, index, number) for number in itertools.count())


def _rounding(value: float) -> float:
    """Return a tolerance for rounding errors, which can make the means of equal values differ slightly."""
    return 1e-12 * abs(value)
