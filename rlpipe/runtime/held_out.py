"""Chooses and scores the best policy of a run without an environment. docs/from_logs.md describes the rules."""

import numpy as np

from rlpipe.runtime.decisions import Decision
from rlpipe.runtime.intervals import interval, student_margin
from rlpipe.runtime.judge import Judge, Verdict
from rlpipe.spec.reports import EvaluationRequest, Score, Snapshot
from rlpipe.spec.results import Results

_ERROR_RATE = 0.025  # the probability of judging an equally good policy to be worse


class HeldOutJudge(Judge):
    """Takes the newest policy as the best, unless the held-out episodes clearly show that an earlier one was better.

    A policy's merit is its result on a held-out episode. Training longer usually helps, and a few episodes are noisy,
    so simply taking the highest mean merit would often choose an earlier policy that was only lucky.
    """

    _peak: np.ndarray | None = None  # [episodes], the merits of the policy whose mean is the highest so far

    def assess(self, snapshot: Snapshot) -> Decision[Verdict | None]:
        # Evaluate the best policy from before a resume again, since the data may have changed.
        if self._peak is None and (holder := self._best.results):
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
        """Score the best policy on the half of the held-out episodes that played no part in choosing it."""
        if not (chosen := self._best.results):
            return None
        if not (played := (yield EvaluationRequest(chosen.snapshot, 0, 0, is_for_score=True))):
            return None
        low, high = interval(merits := np.array(played.returns), merits)
        return Score(min(high, max(low, played.mean)), low, high, len(merits))

    def _raise_peak(self, results: Results) -> None:
        """Make these merits the peak if their mean is the highest so far.

        Policies from before `fine_tuning.hold_steps` are skipped. A merit that relies on critics means nothing until
        the critics have been fitted to the policy from `init_from`.
        """
        has_critics = results.snapshot.counters.updates >= self._config.fine_tuning.hold_steps
        if has_critics and (self._peak is None or results.merits.mean() > self._peak.mean()):
            self._peak = results.merits


def is_clearly_below(merits: np.ndarray, others: np.ndarray) -> bool:  # [episodes] each, of the same episodes
    gaps = others - merits
    return bool(gaps.mean() > student_margin(gaps, _ERROR_RATE))
