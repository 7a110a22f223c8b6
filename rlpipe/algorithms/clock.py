"""How far the run has come, as one worker's algorithm sees it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rlpipe.spec.section import ScheduledSection


class Clock:
    """An algorithm's `run_clock`. The plumbing sets it, and the scheduled settings with it.

    While `loss` or `decide` is being recorded, these counts and settings are tensors of no dimension. So a
    `traceable` class computes with them, and does not branch on them.

    Attributes:
        env_steps: The run's, over all learners and resumes. A runner has those of its newest weights. In a run from a
            dataset, this counts the updates that the schedules follow.
        updates: The gradient steps so far.
    """

    env_steps: int
    updates: int

    def __init__(self, settings: ScheduledSection) -> None:
        self._settings = settings
        self._tensors: dict[str, Tensor] = {}  # once a recording holds them
        self._counts: dict[str, Tensor] = {}
        self.scheduled: dict[str, float] = {}
        self.env_steps = -1
        self.set(0, 0)

    def set(self, env_steps: int, updates: int) -> None:
        if env_steps != self.env_steps:
            self.scheduled = self._settings.values_at(env_steps)
            vars(self._settings).update(self.scheduled)  # in place, for the modules that hold the settings too
            for name, tensor in self._tensors.items():
                tensor.fill_(self.scheduled[name])
            if self._counts:
                self._counts["env_steps"].fill_(env_steps)
        if self._counts:
            self._counts["updates"].fill_(updates)
        self.env_steps, self.updates = env_steps, updates

    @contextlib.contextmanager
    def as_tensors(self, device: str) -> Iterator[None]:
        """What is recorded in the block reads tensors that `set` changes in place."""
        counts = {"env_steps": self.env_steps, "updates": self.updates}
        if not self._counts:
            self._counts, self._tensors = (
                {name: torch.tensor(value, device=device) for name, value in numbers.items()}
                for numbers in (counts, self.scheduled)
            )
        vars(self).update(self._counts)
        vars(self._settings).update(self._tensors)
        try:
            yield
        finally:
            vars(self).update(counts)
            vars(self._settings).update(self.scheduled)


def in_use(setting: Any) -> bool:
    """False for a constant 0, whose term a loss may leave out. A recording cannot leave out a scheduled one."""
    return isinstance(setting, Tensor) or bool(setting)
