"""Turns the workers' progress into the rows of metrics.jsonl."""

import math
import re
import time

from rlpipe.spec import metrics
from rlpipe.spec.config import HELD_OUT
from rlpipe.spec.lineup import SOLE, prefix_of
from rlpipe.spec.metrics import Row, Tally
from rlpipe.spec.reports import Counters, Evaluation, Progress

EVAL_INFO_PREFIX = "evaluation/info/"
_POLICY = re.compile(r"policies/([^/]+)/")


def policy_of(name: str) -> str:
    """The policy that a metric belongs to. It is empty for a metric of the whole run."""
    return found[1] if (found := _POLICY.match(name)) else SOLE


def without_policy(name: str) -> str:
    return name.removeprefix(prefix_of(policy_of(name)))


def is_optional(name: str) -> bool:
    """Whether it is a metric that only some evaluations have."""
    return name in metrics.EVAL_DUELS or name.startswith((EVAL_INFO_PREFIX, metrics.EVAL_AGENT_RETURN_PREFIX))


class Reporter:
    def __init__(self, num_runners: int) -> None:
        self.row: Row = dict.fromkeys(metrics.IN_EVERY_ROW)  # the most recent row
        self.counters = self._reported = Counters()
        self._tally = Tally()
        self._tells_success = False
        self.has_new_evaluation = False  # true until a row includes the newest evaluation
        self._gauges: Row = {metrics.HEALTHY: num_runners, metrics.REPLAY_SIZE: 0, metrics.REPLAY_BYTES: 0}

    @property
    def warnings(self) -> list[str]:
        return self._tally.warnings

    def continue_from(self, row: Row, best: float) -> None:
        """Continue from the totals in an earlier attempt's last row.

        `best` is the mean return of the best policy, or -inf if none was kept. The row's evaluation metrics are carried
        over only if one was kept.
        """
        time_s, *counts = (row[name] or 0 for name in (metrics.TIME, metrics.SAMPLED, metrics.TRAINED, metrics.UPDATES))
        self.counters = self._reported = Counters(time_s, *map(int, counts))
        self._tally.episodes = int(row[metrics.EPISODES] or 0)
        self._tally.counts = {name: int(row[name] or 0) for name in metrics.EVENTS if name in row}
        if best > -math.inf:
            self._gauges |= {name: x for name, x in row.items() if without_policy(name).startswith("evaluation/")}
            self._gauges[metrics.EVAL_BEST] = None if metrics.EVAL_HELD_OUT in row else best

    def add_event(self, name: str) -> None:
        self._tally.count(name)

    def add_progress(self, progress: Progress) -> None:
        self.counters = progress.counters
        self._tally.merge(progress.tally)
        self._tells_success |= self._tally.sums.pop(metrics.TELLS_SUCCESS, None) is not None
        self._gauges |= progress.gauges

    def add_evaluation(self, evaluation: Evaluation, env_steps: int, best: float) -> None:
        self.has_new_evaluation = True
        if HELD_OUT in evaluation.by_episode:  # no episode was played, so there is no return
            self._gauges |= {metrics.EVAL_HELD_OUT: evaluation.mean, metrics.EVAL_STEPS: env_steps}
            return
        self._gauges |= {prefix_of(name) + metrics.EVAL_RETURN: x for name, x in evaluation.policy_returns.items()}
        self._gauges |= {
            metrics.EVAL_RETURN: evaluation.mean,
            metrics.EVAL_LENGTH: sum(evaluation.lengths) / len(evaluation.lengths),
            metrics.EVAL_FAILED: len(evaluation.failures),
            metrics.EVAL_STEPS: env_steps,
            metrics.EVAL_BEST: best,
        }
        if evaluation.success_rate is not None or self._tells_success or metrics.EVAL_SUCCESS in self._gauges:
            self._gauges[metrics.EVAL_SUCCESS] = evaluation.success_rate or 0.0
        self._gauges |= {name: None for name in self._gauges if is_optional(name)}
        self._gauges |= {metrics.EVAL_AGENT_RETURN_PREFIX + name: x for name, x in evaluation.agent_returns.items()}
        self._gauges |= {f"evaluation/{name}": value for name, value in evaluation.duels.items()}
        self._gauges |= {f"{EVAL_INFO_PREFIX}{key}": mean for key, mean in evaluation.info.items()}

    def add_gauges(self, values: Row) -> None:
        """Add values that appear in every row from the next one on."""
        self._gauges |= values

    def add_logged(self, values: Row) -> None:
        """Add a callback's metrics to the most recent row, which may not be written yet, and to all later rows."""
        self._gauges |= values
        self.row = self.row | values

    def next_row(self, is_training: bool = True) -> Row:
        """Build the next row, with means since the previous one. After training stops, the last means are repeated."""
        now, before = self.counters, self._reported
        row = self.row
        if now.time_s > before.time_s and (is_training or now.steps > before.steps):
            row = dict.fromkeys(row) | {
                metrics.SAMPLED_RATE: (now.env_steps - before.env_steps) / (now.time_s - before.time_s),
                metrics.UPDATE_RATE: (now.updates - before.updates) / (now.time_s - before.time_s),
            }
        means = self._tally.means()
        if not is_training and metrics.RETURN not in self._tally.sums and row.get(metrics.RETURN) is not None:
            means |= {name: row[name] or 0 for name in (metrics.RETURN, metrics.LENGTH)}
        row = row | means | self._tally.counts | self._gauges
        if not self._tells_success:
            row.pop(metrics.SUCCESS, None)
        row |= {
            metrics.TIMESTAMP: time.time(),
            metrics.TIME: now.time_s,
            metrics.SAMPLED: now.env_steps,
            metrics.TRAINED: now.trained_steps,
            metrics.UPDATES: now.updates,
            metrics.EPISODES: self._tally.episodes,
        }
        if now.lost_steps:
            row[metrics.LOST] = now.lost_steps
        self.row = {name: None if value is None or not math.isfinite(value) else value for name, value in row.items()}
        self._reported, self._tally.sums, self.has_new_evaluation = now, {}, False
        return self.row
