"""Logged episodes as a few long arrays, and their division into those to learn from and those that are held out."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlpipe.spec.spaces import Observation

FEWEST_STEPS = 20  # a dataset needs this many steps before some can be held out
# Simulated logs are often drawn with a seed such as 0. The same random numbers would hold out only alike episodes.
_SPLIT_SEED = int.from_bytes(b"held out")
_FEWEST_EPISODES, _PIECES = 20, 40  # a dataset with fewer episodes is cut into about this many pieces
_FEWEST_HELD_OUT = 4  # episodes; the halves for choosing and for scoring each need two to estimate a variance
_MOST_HELD_OUT_STEPS = 100_000


@dataclass(frozen=True)
class Episode:
    obs: Observation  # [T + 1, ...]
    action: np.ndarray  # [T] or [T, D], in rlpipe's form
    reward: np.ndarray  # [T]
    terminated: bool


@dataclass(frozen=True)
class Episodes:
    """E episodes with S steps in all, concatenated. Each has at least one step, and one more observation than steps."""

    obs: Observation  # [S + E, ...]
    action: np.ndarray  # [S] or [S, D], in rlpipe's form
    reward: np.ndarray  # [S]
    lengths: np.ndarray  # [E]
    terminated: np.ndarray  # [E]

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Episode]:
        for index, (start, length) in enumerate(zip(self.starts.tolist(), self.lengths.tolist(), strict=True)):
            steps, rows = slice(start, start + length), slice(start + index, start + index + length + 1)
            obs = {name: part[rows] for name, part in self.obs.items()}
            yield Episode(obs, self.action[steps], self.reward[steps], bool(self.terminated[index]))

    @functools.cached_property
    def starts(self) -> np.ndarray:  # [E], each episode's first step
        return np.asarray(self.lengths.cumsum() - self.lengths)

    @functools.cached_property
    def rows(self) -> np.ndarray:  # [S]
        """The index in `obs` of each step's observation. Its next observation is in the following row."""
        return np.arange(len(self.reward)) + np.repeat(np.arange(len(self)), self.lengths)

    @property
    def ends(self) -> np.ndarray:  # [S], whether the step led to a terminal state
        ends = np.zeros(len(self.reward), bool)
        ends[self.starts + self.lengths - 1] = self.terminated
        return ends

    @property
    def returns(self) -> np.ndarray:  # [E]
        return np.add.reduceat(self.reward, self.starts, dtype=np.float64)

    def select(self, chosen: np.ndarray) -> "Episodes":  # [N] indices
        return self._stretches(self.starts[chosen], self.lengths[chosen], self.terminated[chosen])

    def cut(self, longest: int) -> "Episodes":
        """Cut the episodes into pieces of at most this length. Only an episode's last piece can be `terminated`."""
        counts = -(-self.lengths // longest)
        offsets = longest * _ranges(np.zeros(len(self), int), counts)
        left = np.repeat(self.lengths, counts) - offsets
        terminated = np.repeat(self.terminated, counts) & (left <= longest)
        return self._stretches(np.repeat(self.starts, counts) + offsets, np.minimum(left, longest), terminated)

    def _stretches(self, starts: np.ndarray, lengths: np.ndarray, terminated: np.ndarray) -> "Episodes":
        steps, rows = _ranges(starts, lengths), _ranges(self.rows[starts], lengths + 1)
        obs = {name: part[rows] for name, part in self.obs.items()}
        return Episodes(obs, self.action[steps], self.reward[steps], lengths, terminated)


@dataclass(frozen=True)
class Split:
    """The indices of the episodes that are used for training, for choosing the best policy, and for scoring it."""

    episodes: Episodes
    training: np.ndarray
    choosing: np.ndarray
    scoring: np.ndarray

    @classmethod
    def of(cls, episodes: Episodes, share: float) -> "Split":
        """Hold out this share of the episodes. No run's seed affects which, so all runs on a dataset are comparable."""
        if len(episodes) < _FEWEST_EPISODES:
            episodes = episodes.cut(max(1, len(episodes.reward) // _PIECES))
        share = min(share, _MOST_HELD_OUT_STEPS / len(episodes.reward))
        count = max(_FEWEST_HELD_OUT, round(share * len(episodes)))
        # An episode gets the same random number even if more episodes are appended to the dataset. So the split of the
        # earlier episodes hardly changes.
        order = np.random.default_rng(_SPLIT_SEED).random(len(episodes)).argsort()
        choosing, scoring, training = map(np.sort, np.split(order, [count // 2, count]))
        return cls(episodes, training, choosing, scoring)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:  # [N], [N] -> [sum of lengths]
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
