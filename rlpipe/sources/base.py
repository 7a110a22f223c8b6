"""The one interface to everything that can be stepped: copies of an environment, a batched simulator, or a game."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from rlpipe.spec.calls import Call
from rlpipe.spec.lineup import Lineup
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.turns import Step

Actions = Mapping[str, Any]  # by policy: [N] or [N, D], one for each of its last turns


class Source(ABC):
    """Its observations are encoded, its actions count from 0, and its faults are raised as `RunError`."""

    name: str
    count: int  # of copies
    lineup: Lineup
    specs: dict[str, EnvSpec]  # by policy
    spaces: dict[str, tuple[Space, Space]]  # by policy: the environment's own, for an observation and an action
    is_dense = False  # true if, in training, every stream has exactly one turn at every step
    is_batched = False  # true if one call of the simulator steps all copies
    assumes_next_step = False  # true for a batched simulator that has not declared how it resets
    had_illegal_action = False
    tells_success = False  # true once an `info` has said whether an episode succeeded

    @abstractmethod
    def reset(self, seed: int, episodes: int | None = None, most_steps: float = math.inf) -> Step:
        """Begin new episodes, which then follow each other without end.

        With `episodes`, that many copies play one episode each instead, of at most `most_steps`.
        """

    @abstractmethod
    def step(self, actions: Actions) -> Step: ...

    @abstractmethod
    def let_catch_up(self, policy: str, streams: np.ndarray) -> None:  # [N]
        """Bring the episodes of these streams to an end, because other streams are far ahead and wait for them."""

    def spread_episodes(self) -> None:  # noqa: B027
        """From now on, keep the copies' episodes from all ending at the same step, if the simulator allows that."""

    @abstractmethod
    def call(self, call: Call) -> None:
        """Call a method of every copy, and of those that are rebuilt later."""

    @property
    @abstractmethod
    def own_env(self) -> Any:
        """The first copy in the user's wrappers alone, or the whole of a batched simulator."""

    @property
    def own_info(self) -> Mapping[str, Any]:
        """The first copy's newest `info`, whole. A batched simulator and a game give an empty one."""
        return {}

    @abstractmethod
    def unused_mask(self) -> str | None:
        """The value of `env.action_mask` that would take up a mask which the environment has offered."""

    @abstractmethod
    def close(self) -> None: ...

    def picture(self) -> Any:
        """What the first copy's `render` gives."""
        return self.own_env.render()
