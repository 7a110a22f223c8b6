"""Runs a decision that needs episodes, while the trial goes on with its other work.

A decision is a generator. It yields a request for episodes and is sent their evaluation, or None if there is no time
left for them. It then decides with the episodes that it has.
"""

import contextlib
from collections.abc import Callable, Generator
from typing import TypeVar

from rlpipe.spec.reports import Evaluation, EvaluationRequest

T = TypeVar("T")
Decision = Generator[EvaluationRequest, Evaluation | None, T]


class Decisions:
    """One decision at a time, since a run has one evaluator."""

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
        """Hand the current decision its episodes, and ask for those that it wants next."""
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
