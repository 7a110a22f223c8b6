"""A setting that changes with the run's env steps."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

FORM = "[[STEP,VALUE],...], such as [[0,1e-3],[1e6,1e-5]]"


@dataclass(frozen=True)
class Schedule:
    """A value that is linear between its points, and constant before the first and after the last."""

    steps: tuple[float, ...]
    values: tuple[float, ...]

    @classmethod
    def of(cls, points: Any) -> Self:
        """Parse a list of points. A ValueError's message completes a sentence that begins "the schedule"."""
        if not points:
            raise ValueError("is empty")
        for point in points:
            if not (isinstance(point, list | tuple) and len(point) == 2 and all(map(_is_number, point))):
                raise ValueError(f"has {point!r} in place of a pair of finite numbers")
        steps, values = (tuple(map(float, column)) for column in zip(*points, strict=True))
        if steps[0] < 0:
            raise ValueError("begins at a negative step")
        for earlier, later in pairwise(steps):
            if later <= earlier:
                raise ValueError(f"is not in order: step {later:,.0f} follows step {earlier:,.0f}")
        return cls(steps, values)

    def at(self, env_steps: int) -> float:
        return float(np.interp(env_steps, self.steps, self.values))

    def points(self) -> list[list[float]]:
        return [[int(step) if step.is_integer() else step, v] for step, v in zip(self.steps, self.values, strict=True)]


def _is_number(value: Any) -> bool:
    """Whether the value is a finite number. Text that holds one counts too, since YAML 1.1 reads 1e6 as text."""
    try:
        return not isinstance(value, bool) and math.isfinite(float(value))
    except (TypeError, ValueError):
        return False
