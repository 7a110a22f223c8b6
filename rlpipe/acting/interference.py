"""Detects copies of an environment that share state, so that stepping one copy changes how another behaves.

The generators here yield after each step, so that their caller can tell a slow environment from one that hangs.
"""

import contextlib
import random
import sys
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from rlpipe.acting.driver import Driver, Observer
from rlpipe.acting.players import RandomPlayer
from rlpipe.sources.base import Source
from rlpipe.spec.errors import RunError
from rlpipe.spec.job import seed_global_generators
from rlpipe.spec.turns import Turns

# The interference must show this many times, since an unseeded environment may repeat an episode by chance.
_CONFIRMATIONS = 8


def is_disturbed(first: Source, second: Source, alone: list[np.ndarray], steps: int) -> Generator[None, None, bool]:
    for _ in range(_CONFIRMATIONS):
        if are_equal(alone, (yield from trace_of(first, second, steps))):
            return False
        if not are_equal(alone, (yield from trace_of(first, None, steps))):  # it varies even when alone
            return False
    return True


class _Trace(Observer):
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def acted(self, turns: Turns, action: Any) -> None:
        self.arrays += [*turns.obs.values(), turns.reward, turns.done]


def trace_of(source: Source, other: Source | None, steps: int) -> Generator[None, None, Any]:
    """Play `source` with seeded random actions, and step `other`, if given, between its steps.

    Returns the observations, rewards and `done` flags of `source`, or None if it raised.
    """
    trace = _Trace()
    playing = Driver(source, RandomPlayer(source, np.random.default_rng(2)), [trace]).play(0)
    disturbing = other and Driver(other, RandomPlayer(other, np.random.default_rng(3))).play(1)
    with _generators_kept():
        seed_global_generators(0)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(0)
        try:
            for _ in zip(range(steps), playing, strict=False):
                # Sharing the global random generators does not count as interference, so we restore them. A crash of
                # the other copy does not count either.
                with _generators_kept(), contextlib.suppress(RunError):
                    next(disturbing or iter(()), None)
                yield None
        except RunError:
            return None
    return trace.arrays


def are_equal(first: list[np.ndarray], second: list[np.ndarray] | None) -> bool:
    return second is not None and len(first) == len(second) and all(map(np.array_equal, first, second))


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
        yield
