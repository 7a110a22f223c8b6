"""What runners and the learner send each other."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from rlpipe.spec.lineup import SOLE, of_policy
from rlpipe.spec.metrics import Tally
from rlpipe.spec.rivals import Rival
from rlpipe.spec.spaces import Observation

Arrays = dict[str, np.ndarray]


def under(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Weights:
    """All that a learner tells its runners."""

    version: int  # the number of updates behind them
    arrays: Arrays
    env_steps: int = 0  # the run's, for schedules
    calls: str = ""  # to the environments, all so far: see `spec.calls`
    rival: Rival | None = None  # the member of self-play's pool that new games may meet
    versions: dict[str, int] = field(
        default_factory=dict
    )  # of each policy, if there are several; `version` is their sum

    def of(self, policy: str) -> "Weights":
        """What concerns one policy."""
        return Weights(self.versions.get(policy, self.version), of_policy(policy, self.arrays), self.env_steps)

    @property
    def age(self) -> tuple[int, int, int]:
        """A version number that grows whenever this learner publishes."""
        return self.version, self.env_steps, len(self.calls)


@dataclass(frozen=True)
class Column:
    """What an algorithm stores with every step, beside the observation, the action and the reward.

    Attributes:
        shape: Of one step's value.
        dtype: NumPy's name for its type, such as `int64` or `bool`.
    """

    shape: tuple[int, ...] = ()
    dtype: str = "float32"

    def zeros(self, rows: int) -> np.ndarray:  # [rows, *shape]
        return np.zeros((rows, *self.shape), self.dtype)


@dataclass(frozen=True)
class Window:
    """The rows that one replay item spans, counted from the row where it starts."""

    before: int  # cut short by the episode's start
    after: int  # cut short by the episode's end


@dataclass
class Fragment:
    """T rows from each of the B streams that one policy has in a runner.

    A row is an observation, the action taken there and the reward that followed. An episode's last
    observation has a row of its own, marked `final`: it is there to bootstrap from, and is no env step. A row that is
    both `first` and `final` only fills up a stream that has fallen behind.
    """

    runner: int
    offset: int  # rows that this runner has sent before; 0 after a restart
    version: int  # of the weights that acted
    obs: Observation  # [T, B, ...], of a frame stack the newest frame alone, unless on-policy
    action: np.ndarray  # [T, B] or [T, B, D]
    reward: np.ndarray  # [T, B]
    first: np.ndarray  # [T, B], the row opens an episode
    terminated: np.ndarray  # [T, B], the row's action ended the episode for good (not a time limit)
    final: np.ndarray  # [T, B]
    # [T, B], of the item that is complete at this row, `Window.after` rows past its start; NO_ITEM if none is
    priority: np.ndarray
    item_state: np.ndarray | None = None  # [items, S], each item's stored recurrent state, in row-major order
    notes: Arrays = field(default_factory=dict)  # [T, B, ...], the algorithm's own columns
    tally: Tally = field(default_factory=Tally)
    policy: str = SOLE  # that acted

    @classmethod
    def of(cls, arrays: Arrays, **others: Any) -> Self:
        """The inverse of `arrays`."""
        own: dict[str, Any] = {name: array for name, array in arrays.items() if ":" not in name}
        return cls(obs=under("obs:", arrays), notes=under("notes:", arrays), **own, **others)

    def arrays(self) -> Arrays:
        """All of them, by flat names."""
        own = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return own | {f"{group}:{name}": x for group in ("obs", "notes") for name, x in getattr(self, group).items()}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())

    @property
    def env_steps(self) -> int:
        return self.final.size - int(np.count_nonzero(self.final))


NO_ITEM = -1.0
UNRATED = 1e30  # the priority of a new item that should get the largest one so far
