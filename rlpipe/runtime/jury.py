"""Runs one judge for each side of a run, and keeps the pool of earlier policies that serve as opponents.

A side is the policies that play in the same team. Most runs have only one, and then the jury just forwards to its
judge.
"""

import dataclasses
import math
import statistics
from dataclasses import dataclass
from typing import Any

from rlpipe.runtime.decisions import Decision
from rlpipe.runtime.held_out import HeldOutJudge
from rlpipe.runtime.judge import Judge, Verdict
from rlpipe.spec import metrics
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import prefix_of
from rlpipe.spec.metrics import Row
from rlpipe.spec.reports import Evaluation, Score, Snapshot
from rlpipe.spec.rivals import Pool, Rival, joined
from rlpipe.store.best import Best


@dataclass(frozen=True)
class Ruling:
    """The result of evaluating one snapshot. With several sides, it combines the episodes of all of them."""

    snapshot: Snapshot
    evaluation: Evaluation
    has_reached_goal: bool  # true only if every side has reached it
    record: dict[str, Any]  # for evaluations.jsonl


class Jury:
    def __init__(self, job: Job, best: Best) -> None:
        self._config, self._best, self._has_rivals = job.config, best, job.lineup.has_rivals
        kind = HeldOutJudge if job.config.env.is_none else Judge
        self._judges = [kind(job.config, champion, len(best.champions)) for champion in best.champions]
        self.pool: Pool = ()

    @property
    def training_pool(self) -> Pool:
        """The pool that the runners play against. It is empty except under self-play."""
        return self.pool if self._config.env.self_play else ()

    def start_at(self, state: Snapshot) -> None:
        size = self._config.env.pool_size * self._has_rivals
        self.pool = self.pool or state.pool[max(0, len(state.pool) - size) :]
        for judge in self._judges:
            judge.start_at(state.counters.steps)

    def recall(self, record: dict[str, Any]) -> None:
        """Read a row of evaluations.jsonl from before a resume. It lists the episodes one side at a time."""
        returns = record.get("returns", [])
        size = len(returns) // len(self._judges)
        for index, judge in enumerate(self._judges):
            judge.scorecard.recall(record | {"returns": returns[index * size : (index + 1) * size]})

    def hurry(self) -> None:
        for judge in self._judges:
            judge.is_hurried = True

    def set_behind(self, is_behind: bool) -> None:
        for judge in self._judges:
            judge.is_behind = is_behind

    def assess(self, snapshot: Snapshot) -> Decision[Ruling | None]:
        """Have each judge assess the snapshot. Return None if that was cut short before every side was evaluated."""
        verdicts: list[Verdict] = []
        for judge in self._judges:
            if not (verdict := (yield from judge.assess(dataclasses.replace(snapshot, pool=self.pool)))):
                return None
            verdicts.append(verdict)
        whole = verdicts[0]
        if len(verdicts) > 1:
            has_reached_goal = all(each.has_reached_goal for each in verdicts)
            whole = Verdict(_together([each.evaluation for each in verdicts]), whole.results, has_reached_goal)
        record = whole.record(with_confirmation=len(verdicts) == 1)
        return Ruling(snapshot, whole.evaluation, whole.has_reached_goal, record)

    def enrol(self, ruling: Ruling) -> bool:
        """Add the evaluated policy to the pool if it is due, and return whether it was added.

        Under self-play, every evaluated policy is added, with its rating. In other games, the best policies must be
        evaluated again whenever the pool changes. So a policy is added only when the run's env steps have doubled since
        the last one, and never if `evaluation.opponent` is set.
        """
        steps, elo = ruling.snapshot.counters.env_steps, ruling.evaluation.duels.get("elo")
        has_doubled = steps >= 2 * (self.pool[-1].env_steps if self.pool else 0)
        is_due = self._config.env.self_play or (has_doubled and not self._config.evaluation.opponent)
        if not (self._has_rivals and is_due):
            return False
        rival = Rival(steps, None if self._config.evaluation.opponent else elo, ruling.snapshot.weights)
        self.pool = joined(self.pool, rival, self._config.env.pool_size)
        return True

    def best_by_policy(self) -> Row:
        return {prefix_of(p) + metrics.EVAL_BEST: each.mean for each in self._best.champions for p in each.side if p}

    def score(self, env_steps: int) -> Decision[Row]:
        """Return the run's score as metrics, along with the score of each named policy's side."""
        scores, row = [], Row()
        for judge, champion in zip(self._judges, self._best.champions, strict=True):
            if not (score := (yield from judge.score(env_steps))):
                return row
            scores.append(score)
            for policy in filter(None, champion.side):
                row |= _as_row(score, prefix_of(policy))
        return row | _as_row(scores[0] if len(scores) == 1 else _mean_of(scores), "")


def _as_row(score: Score, prefix: str) -> Row:
    return {prefix + metrics.SCORE_PREFIX + name: value for name, value in score.items()}


def _mean_of(scores: list[Score]) -> Score:
    """Average the sides' scores. The sides play different episodes, so their errors are independent."""
    mean = statistics.fmean(score.mean for score in scores)
    below = math.hypot(*(score.mean - score.low for score in scores)) / len(scores)
    above = math.hypot(*(score.high - score.mean for score in scores)) / len(scores)
    return Score(mean, mean - below, mean + above, sum(score.episodes for score in scores))


def _together(sides: list[Evaluation]) -> Evaluation:
    """Combine the sides' evaluations into one. All sides must have played the same number of episodes."""
    size, rates = len(sides[0].returns), [side.success_rate for side in sides if side.success_rate is not None]
    keys = dict.fromkeys(key for side in sides for key in side.info)
    columns = dict.fromkeys(key for side in sides for key in side.by_episode)
    return Evaluation(
        [value for side in sides for value in side.returns],
        [length for side in sides for length in side.lengths],
        sides[0].env_steps,
        {key: statistics.fmean(side.info[key] for side in sides if key in side.info) for key in keys},
        success_rate=statistics.fmean(rates) if rates else None,
        num_cut=sum(side.num_cut for side in sides),
        agent_returns={agent: mean for side in sides for agent, mean in side.agent_returns.items()},
        policy_returns={policy: mean for side in sides for policy, mean in side.policy_returns.items()},
        failures={n * size + index: cause for n, side in enumerate(sides) for index, cause in side.failures.items()},
        by_episode={key: [x for side in sides for x in side.by_episode.get(key, [math.nan] * size)] for key in columns},
    )
