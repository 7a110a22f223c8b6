"""Chooses and scores the best policy of a run without an environment. docs/from_logs.md describes the rules."""

import numpy as np

from rlpipe.runtime.decisions import Decision
from rlpipe.runtime.intervals import interval, student_margin
from rlpipe.runtime.judge import Judge, Verdict
from rlpipe.spec.reports import EvaluationRequest, Score, Snapshot
from rlpipe.spec.results import Results

_ERROR_RATE = 0.025  # of taking an equally good policy for a worse one


class HeldOutJudge(Judge):
    """The newest policy is the best, unless the held-out episodes show clearly that an earlier one was better.

    Training longer usually helps, and a few episodes are noisy. So simply taking the highest merit would often go back
    to a policy that had been lucky.
    """

    _peak: np.ndarray | None = None  # [episodes], the merits of the policy whose mean is the highest so far

    def assess(self, snapshot: Snapshot) -> Decision[Verdict | None]:
        if self._peak is None and (holder := self._best.results):  # from before a resume, perhaps on other data
            if not (again := (yield EvaluationRequest(holder.snapshot, 0, 0))):
                return None
            self._add(holder, again)
            self._raise_peak(holder)
        if not (played := (yield EvaluationRequest(snapshot, 0, 0))):
            return None
        evaluation = self._add(results := Results(snapshot), played)
        self._raise_peak(results)
        if self._peak is None or not is_clearly_below(results.merits, self._peak):
            self._best.replace(results, None)
        return Verdict(evaluation, results, has_reached_goal=False)

    def score(self, env_steps: int) -> Decision[Score | None]:
        """On the other half of the held-out episodes."""
        if not (chosen := self._best.results):
            return None
        if not (played := (yield EvaluationRequest(chosen.snapshot, 0, 0, is_for_score=True))):
            return None
        low, high = interval(merits := np.array(played.returns), merits)
        return Score(min(high, max(low, played.mean)), low, high, len(merits))

    def _raise_peak(self, results: Results) -> None:
        """A merit that relies on critics means nothing until they have been fitted to a policy from `init_from`."""
        has_critics = results.snapshot.counters.updates >= self._config.fine_tuning.hold_steps
        if has_critics and (self._peak is None or results.merits.mean() > self._peak.mean()):
            self._peak = results.merits


def is_clearly_below(merits: np.ndarray, others: np.ndarray) -> bool:  # [episodes] each, of the same episodes
    gaps = others - merits
    return bool(gaps.mean() > student_margin(gaps, _ERROR_RATE))
