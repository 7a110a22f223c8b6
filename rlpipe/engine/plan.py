"""A plan is the list of native steps, and of calls left to torch, that replaces a recorded function."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from rlpipe.engine.native.compiler import Kernel, Options
from rlpipe.engine.recorder import Call
from rlpipe.engine.views import Buffer, View, views_in


class Unsupported(Exception):
    """No native kernel takes these arguments, so the call is left to torch."""


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    arguments: tuple[Any, ...]  # nested tuples of views, whole numbers and None
    options: Options
    writes: tuple[View, ...]
    count: int  # the number of work items, which threads split into ranges
    cycles: float  # a rough estimate of the step's CPU cycles, which decides how many threads share it
    grain: int = 1  # a thread's range starts at a multiple of this

    has_side_effects = False

    @functools.cached_property
    def views(self) -> tuple[View, ...]:
        return tuple(views_in(self.arguments))


@dataclass(frozen=True)
class Activation:
    """What a kernel applies to its result before it stores it: a ReLU, or the gradient of one."""

    rectifies: bool = False
    gate: View | None = None  # the ReLU's output, laid out like the result; where it is 0, so is the gradient


NO_ACTIVATION = Activation()


@dataclass
class Plan:
    steps: list[Step | Call] = field(default_factory=list)
    readers: Counter[View] = field(default_factory=Counter)  # how many of the recorded calls read each view
    # Each buffer's share of nonzero entries when it was recorded. It affects which kernel is chosen, and so only speed.
    densities: dict[Buffer, float] = field(default_factory=dict)
    # A kernel sets this flag when an index is out of range, and skips that memory access.
    bad_index: View = field(default_factory=lambda: View.holding(torch.zeros((), dtype=torch.int64)))
    _derived: dict[Buffer, dict[Any, View]] = field(default_factory=dict)

    def add(self, step: Step | Call) -> None:
        self.steps.append(step)
        for view in step.writes:
            self._derived.pop(view.buffer, None)

    def density_of(self, view: View) -> float:
        return self.densities.get(view.buffer, 1)

    def derived_from(self, view: View) -> dict[Any, View]:
        """A cache of rearranged copies of the view's buffer. It is cleared when a step writes to that buffer."""
        return self._derived.setdefault(view.buffer, {})

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises Unsupported, suppress the error and remove the steps that the block has added."""
        before = len(self.steps)
        try:
            yield
        except Unsupported:
            if len(self.steps) > before:
                del self.steps[before:]
                self._derived.clear()
