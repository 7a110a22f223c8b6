"""Decides which policy is the best, whether one has reached the goal, and what the run's score is.

Its budgets count the run's steps and never seconds, so that an inline run repeats from its seed. docs/scores.md
gives an outline.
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
_MOST_STEPS_PER_COPY = 4000  # for one decision, unless a few evaluations take more
_FEW_EVALUATIONS = 4
_MOST_EVALUATIONS = 64  # of one policy, for one purpose
_CLEAR_LEAD = 2.5  # standard errors; above the usual 2, since a comparison looks at its episodes several times
_GOAL_ERROR_RATE = 0.05  # over all looks at all policies
_GOAL_TOLERANCE = 0.02


@dataclass(frozen=True)
class Verdict:
    evaluation: Evaluation  # the first, which no luck has selected
    results: Results  # with the episodes that followed it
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
        self.is_hurried = False  # by an interrupt: it asks for no extra episodes
        self.is_behind = False  # another policy waits for its evaluation, so a close comparison ends
        self._first_step = 0  # of this attempt; the budgets grow from there
        self._spent = 0  # env steps, on comparisons
        self._looks_at_goal = 0
        self._seeds: Iterator[int] = iter(())

    def start_at(self, env_steps: int) -> None:
        self._first_step, self._spent = env_steps, 0

    def assess(self, snapshot: Snapshot) -> Decision[Verdict | None]:
        """Evaluate a policy, and make it the best if it is. None if not even its first episodes were played."""
        self._seeds = self._seeds_for(Stream.EVALUATION, snapshot.counters.steps)
        # Self-play meets the pool once, for its rating. In other games with rivals, every episode's merit includes it.
        results = Results(dataclasses.replace(snapshot, pool=()) if self._config.env.self_play else snapshot)
        if not (played := (yield EvaluationRequest(snapshot, next(self._seeds), self._batch, self._best.side))):
            return None
        evaluation = self._add(results, played)
        elo = evaluation.duels.get("elo")
        has_reached_goal = yield from self._reaches_goal(results)
        goal, best = self._config.stop.eval_return, self._best
        # The run ends because of this policy, so it becomes the best even if another has a higher rating.
        # With several sides it may go on, since all must reach the goal.
        is_first_at_goal = has_reached_goal and goal is not None and best.mean < goal and self.scorecard.ranks_by_return
        if (is_first_at_goal and self._sides == 1) or (yield from self._beats_best(results, elo)):
            best.replace(results, elo)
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
        if spread.is_noisy and not varies(possible):  # its next episode may yet go as another policy's did
            possible = np.array([spread.lowest, spread.highest])
        sign = self.scorecard.sign
        low, high = interval(sign * fresh.merits, sign * possible)
        mean = min(high, max(low, float(np.mean(sign * fresh.merits))))  # or rounding could put it outside
        return Score(mean, low, high, len(fresh.merits))

    def _reaches_goal(self, results: Results) -> Decision[bool]:
        """Double the episodes until the mean falls below the goal, luck is ruled out, or that would take too many."""
        if (goal := self._config.stop.eval_return) is None or results.failed_returns.all():
            return False
        spread = self.scorecard.returns
        steps = max(self._steps_per_decision, _FEW_EVALUATIONS * results.env_steps)
        while results.returns.mean() >= goal - _rounding(goal):
            if (missing := self._fewest_for_goal(results) - results.episodes) <= 0:
                if not varies(results.returns):
                    return True
                needed = goal - _GOAL_TOLERANCE * min(abs(goal), spread.highest - spread.lowest)
                mean, bound = results.returns.mean(), lower_bound(results.returns, self._next_error_rate())
                if bound >= needed:
                    return True
                more = self._affordable(results, steps - results.env_steps)
                if mean - (mean - bound) * math.sqrt(results.episodes / (results.episodes + more)) < needed:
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
        """Each look at the goal is stricter than the last, so that all of them add up to `_GOAL_ERROR_RATE`."""
        self._looks_at_goal += 1
        return _GOAL_ERROR_RATE * 10 / ((self._looks_at_goal + 9) * (self._looks_at_goal + 10))

    def _beats_best(self, candidate: Results, elo: float | None) -> Decision[bool]:
        """While the two are close, the less certain one plays more episodes. A tie goes to the candidate."""
        best, by_return = self._best, self.scorecard.ranks_by_return
        if not (holder := best.results):
            return True
        if by_return and elo is not None and best.elo is not None:
            return elo >= best.elo
        if holder.snapshot.pool != (pool := candidate.snapshot.pool):  # both must have met the same opponents
            best.earlier_mean = best.mean
            holder = best.results = Results(dataclasses.replace(holder.snapshot, pool=pool))
        if not holder.episodes:  # after a change of the pool or a resume, only its mean return is known
            would_repeat = self.scorecard.merits.is_noisy is False and not pool  # that mean leaves out the pool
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
        if len(candidate.merits) or len(holder.merits):  # the episodes of only one have given the metric
            return bool(len(candidate.merits))
        return candidate.returns.mean() >= holder.returns.mean()

    def _variance_of_mean(self, results: Results) -> float:
        if varies(results.merits):
            return float(results.merits.var(ddof=1)) / len(results.merits)
        is_certain = self.scorecard.merits.is_noisy is False or len(results.merits) >= ENOUGH_EPISODES
        return 0.0 if is_certain else math.inf

    @property
    def _steps_per_decision(self) -> int:
        """Copies step side by side, so the time that episodes take depends on the steps of each."""
        return _MOST_STEPS_PER_COPY * min(self._batch, self._config.evaluation.max_copies)

    def _affordable(self, results: Results, env_steps: float) -> int:
        """How many more episodes the policy can play in about that many steps, in whole evaluations."""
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
    """By how much the means of different numbers of equal values can differ."""
    return 1e-12 * abs(value)
