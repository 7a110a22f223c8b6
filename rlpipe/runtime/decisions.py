"""Runs a decision that needs evaluation episodes, while the trial continues with its other work.

A decision is a generator. It yields a request for episodes, and is sent their evaluation. If there is no time left to
play them, it is sent None, and must decide with the episodes that it already has.
"""

import contextlib
from collections.abc import Callable, Generator
from typing import TypeVar

from rlpipe.spec.reports import Evaluation, EvaluationRequest

T = TypeVar("T")
Decision = Generator[EvaluationRequest, Evaluation | None, T]


class Decisions:
    """Runs one decision at a time, since a run has only one evaluator."""

    def __init__(self, ask: Callable[[EvaluationRequest], None]) -> None:
        self._ask = ask
        self._current: Decision[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._current is not None

    def begin(self, decision: Decision[None]) -> None:
        self._current = decision
        self.go_on(None)

    def go_on(self, evaluation: Evaluation | None) -> None:
        """Send the evaluation to the current decision, and start the next evaluation that it requests."""
        assert self._current is not None
        try:
            self._ask(self._current.send(evaluation))
        except StopIteration:
            self._current = None

    def cut_short(self) -> None:
        """End the current decision with the episodes that it has."""
        decision, self._current = self._current, None
        with contextlib.suppress(StopIteration):
            while decision:
                decision.send(None)

    def abandon(self) -> None:
        self._current = None
