"""Queues that turn the uneven turns of many agents into the even columns of a fragment."""

import numpy as np

from rlpipe.spec.errors import RunError
from rlpipe.spec.fragment import Arrays

_BACKLOG = 4  # fragments that wait in one stream
_LONGEST_LEAD = 50_000  # rows by which one agent may get ahead of another


class Streams:
    """B queues of rows. An agent holds one from its first turn to its last, so no two share an episode.

    An agent's newest row is open: its reward is known only at that agent's next turn.
    """

    def __init__(self, width: int, length: int) -> None:
        self._length, self._capacity = length, 2 * length
        self._rows: Arrays = {}  # [capacity, B, ...]
        self._count = np.zeros(width, int)  # with the open row
        self._is_held = np.zeros(width, bool)
        self._padding: Arrays = {}

    @property
    def has_fragment(self) -> bool:
        """Whether each agent has a fragment's rows, and some stream has."""
        is_long = self._count - self._is_held >= self._length
        return bool(is_long.any() and is_long[self._is_held].all())

    @property
    def has_backlog(self) -> bool:
        return bool(self._count.max() > _BACKLOG * self._length)

    def hold(self, count: int) -> np.ndarray:  # [count]
        """The shortest of the free streams."""
        free = np.flatnonzero(~self._is_held)
        streams = free[np.argsort(self._count[free], kind="stable")[:count]]
        self._is_held[streams] = True
        return streams

    def open_row(self, streams: np.ndarray, row: Arrays) -> None:  # [N], [N, ...] each
        """A `final` row is whole as it is, and frees its stream."""
        if not self._rows:
            size = self._capacity, len(self._count)
            self._rows = {name: np.zeros(size + x.shape[1:], x.dtype) for name, x in row.items()}
        if self._count[streams].max() == self._capacity:
            self._grow()
        at = self._count[streams]
        for name, values in row.items():
            self._rows[name][at, streams] = values
        self._count[streams] += 1
        self._is_held[streams] = ~row["final"]
        self._padding = row

    def close_row(self, streams: np.ndarray, **values: np.ndarray) -> None:  # [N], [N] each
        for name, value in values.items():
            self._rows[name][self._count[streams] - 1, streams] = value

    def abandon(self, streams: np.ndarray) -> None:  # [N]
        """Their open rows' actions had no result, so those become the episodes' last observations."""
        self.close_row(streams, final=np.ones(len(streams), bool))
        self._is_held[streams] = False

    def take(self) -> tuple[Arrays, Arrays]:
        """The oldest rows [T, B, ...], and those that follow them [B, ...], which mean nothing after a final row.

        A free stream that falls short is filled up with final rows, which are no steps.
        """
        length, following = self._length, {}
        is_missing = np.arange(length + 1)[:, None] >= self._count  # [T + 1, B]
        fill = {name: x[-1] for name, x in self._padding.items()} | {"final": True, "episode_step": 0}
        taken, longest = {}, int(self._count.max())
        for name, column in self._rows.items():
            column[: length + 1][is_missing] = fill[name]
            taken[name], following[name] = column[:length].copy(), column[length].copy()
            column[: longest - length] = column[length:longest]
        self._count = np.maximum(0, self._count - length)
        return taken, following

    def _grow(self) -> None:
        if self._capacity > self._length + _LONGEST_LEAD:
            raise RunError(
                f"in one episode, an agent has had over {_LONGEST_LEAD:,} turns more than another.\n"
                "Give the environment a time limit."
            )
        self._capacity *= 2
        self._rows = {name: np.concatenate([column, np.zeros_like(column)]) for name, column in self._rows.items()}
