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
    """The message that a learner sends to its runners: its weights, and everything else that they need from it."""

    version: int  # the number of updates that produced these weights
    arrays: Arrays
    env_steps: int = 0  # the env steps of the whole run, which schedules need
    calls: str = ""  # all calls to the environments so far; see `spec.calls`
    rival: Rival | None = None  # the policy from self-play's pool that may be the opponent in new games
    # If there are several policies, this holds the version of each, and `version` is their sum.
    versions: dict[str, int] = field(default_factory=dict)

    def of(self, policy: str) -> "Weights":
        """The weights and the version of one policy, with the run's env steps."""
        return Weights(self.versions.get(policy, self.version), of_policy(policy, self.arrays), self.env_steps)

    @property
    def age(self) -> tuple[int, int, int]:
        """A version number that grows whenever this learner publishes."""
        return self.version, self.env_steps, len(self.calls)


@dataclass(frozen=True)
class Column:
    """What an algorithm stores with every step, beside the observation, the action and the reward.

    Attributes:
        shape: The shape of one step's value.
        dtype: NumPy's name for its type, such as `int64` or `bool`.
    """

    shape: tuple[int, ...] = ()
    dtype: str = "float32"

    def zeros(self, rows: int) -> np.ndarray:  # [rows, *shape]
        return np.zeros((rows, *self.shape), self.dtype)


@dataclass(frozen=True)
class Window:
    """The rows that one replay item spans, counted from the row where it starts."""

    before: int  # an item has fewer if its episode began less than this many rows earlier
    after: int  # an item has fewer if its episode ends sooner


@dataclass
class Fragment:
    """T rows from each of the B streams that one policy has in a runner.

    A row is an observation, the action taken there and the reward that followed. An episode's last observation has a
    row of its own, marked `final`. That row exists only to bootstrap from, and does not count as an env step. A row
    that is both `first` and `final` is padding for a stream that has fallen behind the others.
    """

    runner: int
    offset: int  # the number of rows that this runner has sent before; 0 after a restart
    version: int  # the version of the weights that acted
    obs: Observation  # [T, B, ...]; only the newest frame of a frame stack, unless the algorithm is on-policy
    action: np.ndarray  # [T, B] or [T, B, D]
    reward: np.ndarray  # [T, B]
    first: np.ndarray  # [T, B], whether the row is the first of an episode
    terminated: np.ndarray  # [T, B], whether the row's action led to a terminal state (a time limit does not count)
    final: np.ndarray  # [T, B]
    # [T, B], the priority of the item that this row completes, which starts `Window.after` rows earlier. It is NO_ITEM
    # if the row completes no item.
    priority: np.ndarray
    item_state: np.ndarray | None = None  # [items, S], each item's stored recurrent state, in row-major order
    notes: Arrays = field(default_factory=dict)  # [T, B, ...], the algorithm's own columns
    tally: Tally = field(default_factory=Tally)
    policy: str = SOLE  # the policy that acted

    @classmethod
    def of(cls, arrays: Arrays, **others: Any) -> Self:
        """The inverse of `arrays`."""
        own: dict[str, Any] = {name: array for name, array in arrays.items() if ":" not in name}
        return cls(obs=under("obs:", arrays), notes=under("notes:", arrays), **own, **others)

    def arrays(self) -> Arrays:
        """All of the fragment's arrays, in one flat dict."""
        own = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return own | {f"{group}:{name}": x for group in ("obs", "notes") for name, x in getattr(self, group).items()}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())

    @property
    def env_steps(self) -> int:
        return self.final.size - int(np.count_nonzero(self.final))


NO_ITEM = -1.0
UNRATED = 1e30  # as a priority, this asks the replay to give the new item the largest priority so far
