"""Queues that collect the turns of agents that act at different rates, to cut them into columns of equal length."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlpipe.spec.errors import RunError
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.turns import Rows

_LONGEST_LEAD = 50_000  # the most rows by which one agent may get ahead of another


class Streams:
    """Counts the rows in each of B queues, which become the columns of a fragment.

    An agent holds one queue from its first turn to its last, so the episodes of different agents are never interleaved.
    An agent's newest row is "open", because its reward is known only at that agent's next turn.
    """

    def __init__(self, width: int, length: int) -> None:
        self._length = length
        self.count = np.zeros(width, int)  # including the open row
        self.is_held, self.is_open = np.zeros(width, bool), np.zeros(width, bool)

    @property
    def has_fragment(self) -> bool:
        """Whether enough rows for a fragment are complete in every held stream, and in at least one stream."""
        is_long = self.count - self.is_open >= self._length
        return bool(is_long.any() and is_long[self.is_held].all())

    def hold(self, count: int, most_behind: int | None = None) -> np.ndarray:  # [count]
        """Reserve the `count` shortest free streams for new agents.

        A stream that is more than `most_behind` rows shorter than the longest skips rows, until it is only that far
        behind.
        """
        free = np.flatnonzero(~self.is_held)
        streams = free[np.argsort(self.count[free], kind="stable")[:count]]
        self.is_held[streams] = True
        if most_behind is not None:
            self.count[streams] = np.maximum(self.count[streams], self.count.max() - most_behind)
        return streams

    def lagging(self, lead: int) -> np.ndarray:  # [B] bool
        """The streams that delay the next fragment, once the longest has over `lead` rows more than a fragment."""
        return self.is_held & (self.count <= self._length) & (self.count.max() > self._length + lead)

    def take(self) -> None:
        self.count = np.maximum(0, self.count - self._length)


class Table:
    """Stores the values in the rows of B queues, with one array for each name."""

    def __init__(self, width: int, length: int, **zeros: type) -> None:
        """`zeros` maps names to types, for the columns that `write` leaves at 0 and `amend` fills in later."""
        self._length, self._longest = length, 0
        self._is_written = np.zeros((length, width), bool)
        self._columns: Arrays = {
            name: np.zeros((length, width), kind) for name, kind in zeros.items()
        }  # [rows, B, ...]

    def write(self, at: np.ndarray | int, streams: Rows, row: Mapping[str, np.ndarray]) -> None:
        """Write the values [N, ...] in `row` to the row `at` [N] of each of these streams."""
        self._longest = max(self._longest, 1 + (at if isinstance(at, int) else int(at.max())))
        while self._longest > len(self._is_written):
            self._grow()
        for name, values in row.items():
            if name not in self._columns:
                self._columns[name] = np.zeros(self._is_written.shape + values.shape[1:], values.dtype)
            self._columns[name][at, streams] = values
        self._is_written[at, streams] = True

    def amend(self, at: np.ndarray | int, streams: Rows, **values: Any) -> None:
        for name, value in values.items():
            self._columns[name][at, streams] = value

    def following(self, name: str) -> np.ndarray:  # [B, ...]
        """The values in the row after the next fragment's last, and zeros where there is none yet."""
        column = self._columns[name]
        return column[self._length].copy() if len(column) > self._length else np.zeros_like(column[0])

    def take(self, **padding: Any) -> Arrays:
        """Remove and return the oldest T rows, as arrays [T, B, ...].

        Rows that were never written are filled with the column's value in `padding`. In a column that has none, they
        get copies of written rows' values.
        """
        is_written, self._is_written = self._cut(self._is_written)
        skipped, taken = is_written.size - np.count_nonzero(is_written), {}
        for name, column in self._columns.items():
            taken[name], self._columns[name] = self._cut(column)
            if skipped and is_written.any():
                real = taken[name][is_written]
                taken[name][~is_written] = padding.get(name, real[np.arange(skipped) % len(real)])
        self._longest = max(0, self._longest - self._length)
        return taken

    def _cut(self, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split a column into its first T rows, which are not copied, and a new column that holds the rest."""
        rest, left = np.zeros(column.shape, column.dtype), max(0, self._longest - self._length)
        rest[:left] = column[self._length : self._length + left]
        return column[: self._length], rest

    def _grow(self) -> None:
        if len(self._is_written) > self._length + _LONGEST_LEAD:
            raise RunError(
                f"in one episode, an agent has had over {_LONGEST_LEAD:,} turns more than another.\n"
                "Give the environment a time limit."
            )
        self._is_written = np.concatenate([self._is_written, np.zeros_like(self._is_written)])
        self._columns = {name: np.concatenate([old, np.zeros_like(old)]) for name, old in self._columns.items()}
