"""Reads what a report needs from a run's metrics and evaluations. It reads each file once, and keeps no rows."""

import functools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlpipe.report.statistics import thinned
from rlpipe.runtime.reporter import policy_of, without_policy
from rlpipe.spec import metrics
from rlpipe.store.history import Values, rows_backwards

EVALUATION, TRAINING, SUCCESS = "evaluation return", "training return", "evaluation success rate"
WINS, ELO = "evaluation win rate", "Elo rating"

_READ = {
    *(metrics.SAMPLED, metrics.TIME, metrics.UPDATES, metrics.RETURN),
    *(metrics.EVAL_RETURN, metrics.EVAL_STEPS, metrics.EVAL_BEST, metrics.EVAL_SUCCESS),
}


@dataclass(frozen=True)
class Progress:
    last: Values  # the newest row of metrics
    shares: Values  # for each metric that is a share of training time, its mean over the run
    evaluation: Values  # the last evaluation on the run's current task: env_steps, mean and perhaps success_rate
    best: float | None
    tells_success: bool  # whether the environment ever reported success or failure
    curves: dict[tuple[str, str], np.ndarray]  # metric and axis -> [N, 2], thinned
    policies: tuple[str, ...] = ()  # if the run has several; each has the curves that `curve_of` names


def curve_of(policy: str, metric: str) -> str:
    return f"{metric} of {policy}"


def column_of(evaluation_metric: str) -> str:
    """The logged metric that holds each evaluation's value of `evaluation.metric`."""
    return metrics.EVAL_RETURN if evaluation_metric == "return" else f"evaluation/{evaluation_metric}"


def is_share(name: str) -> bool:
    return name in (metrics.RUNNER_WAIT, metrics.LEARNER_WAIT) or name.startswith(metrics.PROFILE_PREFIX)


@functools.cache
def _is_a_policys_return(name: str) -> bool:
    return bool(policy_of(name)) and without_policy(name) in (metrics.RETURN, metrics.EVAL_RETURN)


def read_progress(folder: Path, evaluation_metric: str = "return") -> Progress:
    rows = _Metrics(folder / "metrics.jsonl", _READ | {column_of(evaluation_metric)})
    returns, successes, wins, ratings = _Curve(), _Curve(), _Curve(), _Curve()
    tells_success = metrics.EVAL_SUCCESS in rows.last
    scoring: Values = {}
    best, disowned_until = None, rows.disowned_until
    for row in rows_backwards(folder / "evaluations.jsonl", "env_steps"):
        if "mean" not in row:
            continue
        row["env_steps"] = row["env_steps"] or row.get("updates", 0)  # a run from a dataset counts updates
        steps, time_s = row["env_steps"], row.get("time_s", math.nan)
        if steps > disowned_until or (not scoring and metrics.EVAL_RETURN in rows.last):
            scoring, best = scoring or row, row["mean"] if best is None else max(best, row["mean"])
        if row.get("ranked_anew"):  # the evaluations before it were of another task
            disowned_until = math.inf
        tells_success |= "success_rate" in row
        returns.add(steps, time_s, row["mean"])
        successes.add(steps, time_s, row.get("success_rate", 0))  # an environment may report only its successes
        if "elo" in row:
            wins.add(steps, time_s, row["win_rate"])
            ratings.add(steps, time_s, row["elo"])
    if not returns:  # the folder has no evaluations.jsonl
        returns, successes, scoring, best = rows.returns, rows.successes, rows.scoring, rows.best
    curves = {EVALUATION: returns, TRAINING: rows.training, SUCCESS: successes, WINS: wins, ELO: ratings}
    curves |= {curve_of(policy, metric): curve for (policy, metric), curve in rows.by_policy.items()}
    policies = tuple(sorted({policy for policy, _ in rows.by_policy}))
    by_axis = {(name, axis): points for name, curve in curves.items() for axis, points in curve.by_axis()}
    return Progress(rows.last, rows.shares(), scoring, best, tells_success, by_axis, policies)


class _Curve:
    """Collects a curve's points, newest first, at 24 bytes each."""

    def __init__(self) -> None:
        self._numbers = array("d")

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def add(self, env_steps: float, time_s: float, value: float) -> None:
        self._numbers.extend((env_steps, time_s, value))

    def redate(self, time_s: float) -> None:
        """Change the time of the point that was added last."""
        self._numbers[-2] = time_s

    def by_axis(self) -> Iterable[tuple[str, np.ndarray]]:
        table = np.array(self._numbers).reshape(-1, 3)
        for column, axis in enumerate(("env_steps", "time_s")):
            x, newest = np.unique(table[:, column], return_index=True)
            yield axis, thinned(np.column_stack([x, table[newest, 2]])[np.isfinite(x)])


class _Metrics:
    """Reads metrics.jsonl once, newest row first, and collects its curves, time shares and last evaluation."""

    def __init__(self, path: Path, names: set[str]) -> None:
        self.last: Values = {}
        self.training, self.returns, self.successes = _Curve(), _Curve(), _Curve()
        self.by_policy: dict[tuple[str, str], _Curve] = defaultdict(_Curve)  # by policy, and EVALUATION or TRAINING
        self.scoring: Values = {}
        self.best: float | None = None
        # A resume on another task restarts the ranking of policies. Evaluations up to this step no longer score the
        # run.
        self.disowned_until = -math.inf
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # [share x seconds, seconds]
        self._evaluated_at: float | None = None
        later: Values = {}
        wanted = functools.cache(lambda name: name in names or is_share(name) or _is_a_policys_return(name))
        for row in rows_backwards(path, wanted=wanted):
            self.last = self.last or row
            self._add_shares(later, row.get(metrics.TIME, 0))
            if metrics.RETURN in row:
                self.training.add(row[metrics.SAMPLED], row.get(metrics.TIME, math.nan), row[metrics.RETURN])
            self._add_policies(row)
            if metrics.EVAL_RETURN in row:
                self._add_evaluation(row, later or row)
            later = row
        self._add_shares(later, 0)

    def shares(self) -> Values:
        return {name: total / seconds for name, (total, seconds) in self._sums.items()}

    def _add_shares(self, row: Values, since_s: float) -> None:
        """Weight the row's shares by the training time since the previous row."""
        if (seconds := row.get(metrics.TIME, 0) - since_s) > 0:
            for name in filter(is_share, row):
                sums = self._sums[name]
                sums[0] += row[name] * seconds
                sums[1] += seconds

    def _add_policies(self, row: Values) -> None:
        steps, time_s = row.get(metrics.EVAL_STEPS), row.get(metrics.TIME, math.nan)
        for name in filter(_is_a_policys_return, row):
            if without_policy(name) == metrics.RETURN:
                self.by_policy[policy_of(name), TRAINING].add(row[metrics.SAMPLED], time_s, row[name])
            elif (curve := self.by_policy[policy_of(name), EVALUATION]) and steps == self._evaluated_at:
                curve.redate(time_s)
            elif steps is not None:
                curve.add(steps, time_s, row[name])

    def _add_evaluation(self, row: Values, later: Values) -> None:
        steps, time_s = row.get(metrics.EVAL_STEPS, row[metrics.SAMPLED]), row.get(metrics.TIME, 0)
        if metrics.EVAL_BEST in row and metrics.EVAL_BEST not in later:  # a resume discarded that best policy
            self.disowned_until = max(self.disowned_until, steps)
        if steps == self._evaluated_at:  # the rows repeat each evaluation until the next
            self.returns.redate(time_s)
            self.successes.redate(time_s)
            return
        self._evaluated_at, mean, success = steps, row[metrics.EVAL_RETURN], row.get(metrics.EVAL_SUCCESS, 0)
        self.returns.add(steps, time_s, mean)
        self.successes.add(steps, time_s, success)
        if steps > self.disowned_until:
            self.scoring = self.scoring or {"env_steps": steps, "mean": mean, "success_rate": success}
            self.best = mean if self.best is None else max(self.best, mean)
