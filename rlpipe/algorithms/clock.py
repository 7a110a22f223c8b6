"""The run's progress in env steps and updates, as one worker's algorithm sees it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rlpipe.spec.section import ScheduledSection


class Clock:
    """An algorithm's `run_clock`. rlpipe keeps it up to date, along with the settings that have schedules.

    While `loss` or `decide` is being recorded, these counts and settings are zero-dimensional tensors. So a `traceable`
    class may compute with them, but must not branch on them.

    Attributes:
        env_steps: The run's env steps, over all learners and resumes. A runner has the count that came with its newest
            weights. In a run from a dataset, this counts updates instead, so that schedules follow those.
        updates: The gradient steps so far.
    """

    env_steps: int
    updates: int

    def __init__(self, settings: ScheduledSection) -> None:
        self._settings = settings
        self._tensors: dict[str, Tensor] = {}  # the scheduled settings as tensors, once a recording needs them
        self._counts: dict[str, Tensor] = {}
        self.scheduled: dict[str, float] = {}
        self.env_steps = -1
        self.set(0, 0)

    def set(self, env_steps: int, updates: int) -> None:
        if env_steps != self.env_steps:
            self.scheduled = self._settings.values_at(env_steps)
            vars(self._settings).update(self.scheduled)  # in place, since modules may hold the settings too
            for name, tensor in self._tensors.items():
                tensor.fill_(self.scheduled[name])
            if self._counts:
                self._counts["env_steps"].fill_(env_steps)
        if self._counts:
            self._counts["updates"].fill_(updates)
        self.env_steps, self.updates = env_steps, updates

    @contextlib.contextmanager
    def as_tensors(self, device: str) -> Iterator[None]:
        """Within the block, the counts and scheduled settings are tensors.

        `set` updates those tensors in place, so a recording that was made in the block always reads the current values.
        """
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
    """Whether a loss needs the term that this setting weights. It is False for a constant 0.

    During recording a scheduled setting is a tensor. That always counts as in use, since its value may change later.
    """
    return isinstance(setting, Tensor) or bool(setting)
