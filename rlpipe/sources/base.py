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

Actions = Mapping[str, Any]  # by policy: [N] or [N, D], an action for each of that policy's turns in the last step


class Source(ABC):
    """Some copies of an environment that are stepped together.

    A source gives encoded observations, and takes actions in rlpipe's form (see `spec.actions`). It raises the
    environment's faults as `RunError`.
    """

    name: str
    count: int  # the number of copies
    lineup: Lineup
    specs: dict[str, EnvSpec]  # by policy
    spaces: dict[str, tuple[Space, Space]]  # the environment's own observation and action spaces, by policy
    is_dense = False  # true if, in training, every stream has exactly one turn at every step
    is_batched = False  # true if one call of the simulator steps all copies
    assumes_next_step = False  # true for a batched simulator that has not declared how it resets
    had_illegal_action = False
    tells_success = False  # true once an `info` has said whether an episode succeeded

    @abstractmethod
    def reset(self, seed: int, episodes: int | None = None, most_steps: float = math.inf) -> Step:
        """Begin new episodes. By default, each copy starts another episode whenever one ends.

        If `episodes` is given, that many copies play a single episode each, of at most `most_steps` steps.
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
        """The first copy, with the user's wrappers but none of ours. For a batched simulator, the whole simulator."""

    @property
    def own_info(self) -> Mapping[str, Any]:
        """The first copy's newest `info`, with all its keys. It is empty for a batched simulator or a game."""
        return {}

    @abstractmethod
    def unused_mask(self) -> str | None:
        """If the environment offers a mask that the run ignores, the value of `env.action_mask` that would use it."""

    @abstractmethod
    def close(self) -> None: ...

    def picture(self) -> Any:
        """What the first copy's `render` gives."""
        return self.own_env.render()
