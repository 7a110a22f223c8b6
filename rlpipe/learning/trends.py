"""Detects an entry of the observations that only rises or only falls, even across episodes, as a clock does.

A policy that reads such an entry will be deployed on values that it has never seen.
"""

import numpy as np

from rlpipe.spec.spaces import ObsPart

_FEWEST_EPISODES = 30  # the trend must last for this many episodes
_FEWEST_MOVES = 5  # changes per environment, so that a curriculum's level is not taken for a clock
_WATCHED_STEPS = 200_000


class Trends:
    def __init__(self, part: ObsPart) -> None:
        self._part = part
        self._entries = np.arange(part.shape[0])  # those that have not yet gone both ways
        self._moves = np.zeros((2, len(self._entries)))  # each entry's rises and falls, per environment
        self._steps = self._episodes = 0

    def observe(self, obs: np.ndarray, first: np.ndarray) -> str | None:  # [T, B, D], [T, B]
        """Returns a warning, at most once."""
        if not len(self._entries) or self._steps > _WATCHED_STEPS:
            return None
        self._steps, self._episodes = self._steps + first.size, self._episodes + int(np.count_nonzero(first[1:]))
        x = obs[..., self._entries]
        self._moves += np.stack([(x[1:] > x[:-1]).sum((0, 1)), (x[1:] < x[:-1]).sum((0, 1))]) / first.shape[1]
        is_one_way = ~self._moves.all(0)
        self._entries, self._moves = self._entries[is_one_way], self._moves[:, is_one_way]
        if self._episodes < _FEWEST_EPISODES or self._moves.max(initial=0) < _FEWEST_MOVES:
            return None
        falls, place = np.unravel_index(self._moves.argmax(), self._moves.shape)
        entry, self._entries = self._entries[place], self._entries[:0]
        return (
            f"entry {entry} of {self._part.name} only {'falls' if falls else 'grows'}, across episodes too, as a clock "
            "does. The policy will later meet values that it was never trained on. Leave the entry out, or count it "
            "from the episode's start"
        )
