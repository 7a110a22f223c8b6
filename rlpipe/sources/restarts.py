"""A copy of an environment that is rebuilt when it raises, while the other copies go on."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from rlpipe.spec.calls import Call
from rlpipe.spec.errors import describe

CRASHED = "rlpipe/crashed"  # a key of `info`: the step crashed, and the observation starts a new episode
CAUSE = "rlpipe/cause"  # a key of `info` that describes the exception, after any restart
_RECOVERED_AFTER = 1000  # a copy also counts as recovered after this many steps, since its episodes may never end


class Restarting(gymnasium.Wrapper):
    """Rebuilds its environment after an exception, up to `limit` times in a row, and then lets the exception through.

    The count of crashes starts again whenever an episode finishes.
    """

    def __init__(
        self, make: Callable[[], gymnasium.Env], limit: int, options: dict[str, Any], first: Any = None
    ) -> None:
        """`options` are passed to every reset. `first` is an existing copy to start with, if there is one."""
        super().__init__(make() if first is None else first)
        self._make, self._limit, self._options = make, limit, options
        self._crashes = self._steps = 0
        self._seeds = np.random.default_rng()
        self._calls: list[Call] = []

    def call_and_remember(self, call: Call) -> None:
        """Apply the call, and keep it so that a rebuilt copy gets it again before its first reset."""
        call.apply(self.env.get_wrapper_attr(call.method))
        self._calls.append(call)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._seeds = np.random.default_rng(seed)
            self._crashes = 0  # an evaluation seeds each episode, and counts the failed ones itself
        try:
            return self.env.reset(seed=seed, options=copy.deepcopy(self._options) if self._options else None)
        except Exception as error:
            return self._restart(error)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        try:
            outcome = self.env.step(action)
        except Exception as error:
            obs, info = self._restart(error)
            return obs, 0.0, False, False, info | {CRASHED: True}
        if self._crashes:
            self._steps += 1
            if outcome[2] or outcome[3] or self._steps >= _RECOVERED_AFTER:
                self._crashes = 0
        return outcome

    def close(self) -> None:
        """This override puts a frame on the stack, so that the watchdog times each copy's `close` separately."""
        self.env.close()

    def _restart(self, error: Exception) -> tuple[Any, dict[str, Any]]:
        while self._crashes < self._limit:
            self._crashes, self._steps = self._crashes + 1, 0
            with contextlib.suppress(Exception):
                self.close()
            try:
                self.env = self._make()
                for call in self._calls:
                    call.apply(self.env.get_wrapper_attr(call.method))
                options = {"options": copy.deepcopy(self._options)} if self._options else {}
                obs, info = self.env.reset(seed=int(self._seeds.integers(2**30)), **options)
                return obs, info | {CAUSE: describe(error)}
            except Exception as another:
                error = another
        raise error
