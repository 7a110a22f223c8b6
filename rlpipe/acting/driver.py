"""The loop that steps a source for training, evaluation, videos, exports and checks, each with its own observers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from rlpipe.sources.base import Source
from rlpipe.spec.stopwatch import Stopwatch
from rlpipe.spec.turns import Step, Turns

ACT, ENVIRONMENT, RECORD = (f"env_runners/{part}" for part in ("act", "environment", "record"))


class Player(Protocol):
    def act(self, turns: Turns) -> Any:  # [N] or [N, D]
        """Return an action for each turn. The turns include agents' last ones, whose actions are ignored."""


class Observer:
    def observe(self, step: Step) -> None:
        """Called with the result of every reset and step of the source."""

    def acted(self, turns: Turns, action: Any) -> None:
        """Called with each batch of turns and its actions, before the source gets them."""


class Driver:
    def __init__(
        self, source: Source, player: Player, observers: Sequence[Observer] = (), watch: Stopwatch | None = None
    ) -> None:
        self._source, self._player, self._observers = source, player, observers
        self._watch = watch or Stopwatch(enabled=False)
        self._turns: Sequence[Turns] = ()

    @property
    def has_actions_to_take(self) -> bool:
        """False if all current turns are their agents' last, so that the next step will execute no action."""
        return not all(turns.done.all() for turns in self._turns)

    def reset(self, seed: int, episodes: int | None = None, most_steps: float = math.inf) -> None:
        self._show(self._source.reset(seed, episodes, most_steps))

    def step(self) -> None:
        actions = {turns.policy: self._player.act(turns) for turns in self._turns}
        for observer in self._observers:
            for turns in self._turns:
                observer.acted(turns, actions[turns.policy])
        self._watch.lap(ACT)
        step = self._source.step(actions)
        self._watch.lap(ENVIRONMENT)
        self._show(step)
        self._watch.lap(RECORD)

    def play(self, seed: int, episodes: int | None = None, most_steps: float = math.inf) -> Iterator[None]:
        """Reset, and step until the episodes are over. It yields after each step, so the caller can pause or stop."""
        self.reset(seed, episodes, most_steps)
        yield
        while self._turns:
            self.step()
            yield

    def _show(self, step: Step) -> None:
        self._turns = step.turns
        for observer in self._observers:
            observer.observe(step)
