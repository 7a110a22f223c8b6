"""What every source gives at each step: its agents' turns, and the episodes that have ended."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlpipe.spec.spaces import Observation

Rows = np.ndarray | slice  # some of a batch's rows, by their indices
EVERY_ROW = slice(None)
# Maps a key of `info` to a mask [N] of the rows that had it, and their values [N].
Numbers = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclass(slots=True)
class Turns:
    """The turns of N agents that one policy plays.

    An agent has a turn before each of its actions, and one more that shows it the end of its episode.
    """

    policy: str
    stream: np.ndarray  # [N], identifies the agent among its policy's agents, until it leaves
    copy: np.ndarray  # [N], the index of the environment's copy
    seat: np.ndarray  # [N], the agent's index in the source's lineup
    obs: Observation  # [N, ...]
    reward: np.ndarray  # [N], since the agent's last turn
    episode_return: np.ndarray  # [N], the return so far; NaN if a turn is `done` although the episode is not over
    first: np.ndarray  # [N], whether the turn is the first of the agent's episode
    terminated: np.ndarray  # [N]
    truncated: np.ndarray  # [N]
    done: np.ndarray  # [N], terminated or truncated: `obs` is the agent's last, and its action is ignored
    info: Numbers  # `env.info_keys` after an action, and `env.final_info_keys` at an episode's end
    raw: np.ndarray | None = None  # [N] objects: the observations as the environment gave them, if they are kept

    def __len__(self) -> int:
        return len(self.stream)

    def at(self, rows: np.ndarray) -> "Turns":
        """The turns that `rows` selects, by indices or by a mask [N]."""
        where = self.stream[rows], self.copy[rows], self.seat[rows]
        obs = {name: part[rows] for name, part in self.obs.items()}
        outcome = self.reward, self.episode_return, self.first, self.terminated, self.truncated, self.done
        reward, total, first, terminated, truncated, done = (column[rows] for column in outcome)
        info = {key: (given[rows], values[rows]) for key, (given, values) in self.info.items()}
        raw = None if self.raw is None else self.raw[rows]
        return Turns(self.policy, *where, obs, reward, total, first, terminated, truncated, done, info, raw)


@dataclass(slots=True)
class Episodes:
    """E episodes that have ended, each in a different copy of the environment."""

    copy: np.ndarray  # [E]
    returns: np.ndarray  # [E, seats], NaN for a seat whose agent took no part
    length: np.ndarray  # [E], in steps of the environment
    succeeded: np.ndarray  # [E]
    was_cut: np.ndarray  # [E], whether the run ended the episode, rather than the environment
    crashes: dict[int, str] = field(default_factory=dict)  # the exception that ended an episode, by its copy


@dataclass(slots=True)
class Step:
    turns: Sequence[Turns]  # at most one batch for each policy; none once all episodes that were asked for are over
    ended: Episodes | None = None
    restarts: Sequence[str] = ()  # the exception that caused each restart of a copy


@dataclass(slots=True)
class Cue:
    """The part of N turns that an explorer needs to choose their actions."""

    streams: Rows  # [N], the columns of the runner's fragments; a slice if all of them have a turn at every step
    at: np.ndarray | int  # [N], the row of its column that each turn fills
    obs: Observation  # [N, ...]
    reward: np.ndarray  # [N]
    first: np.ndarray  # [N]


@dataclass(frozen=True)
class Question:
    """A runner's request to its inference server. The cue holds only the newest frame of a frame stack."""

    index: int
    restart_count: int
    policy: str
    cue: Cue | None


def as_objects(items: Sequence[object]) -> np.ndarray:  # [N]
    return np.fromiter(items, object, len(items))
