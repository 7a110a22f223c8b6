"""Copies that step side by side, for a simulator that spends its step waiting, as for another process or a server."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import iterate


class _OnAThread(gymnasium.Wrapper):
    """Lives on one thread, as a database connection or a graphics context must.

    Its `step` and `reset` give the result of the call that was begun for it.
    """

    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        self._thread = ThreadPoolExecutor(1, "environment")
        self._future: Future[Any] = self._thread.submit(make)
        super().__init__(self._future.result())

    def begin(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Future[Any]:
        self._future = self._thread.submit(call, *arguments, **options)
        return self._future

    def step(self, action: Any) -> Any:
        return self._future.result()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._future.result()

    def close(self) -> None:
        with self._thread:
            self.begin(self.env.close).result()


class ThreadedVectorEnv(SyncVectorEnv):
    """Begins every copy's call on its thread, and leaves gathering the results to Gymnasium."""

    envs: list[_OnAThread]  # type: ignore[assignment]

    def __init__(self, makers: Sequence[Callable[[], gymnasium.Env]]) -> None:
        super().__init__([lambda make=make: _OnAThread(make) for make in makers])
        self._done = np.zeros(self.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        for index, copy in enumerate(self.envs):
            copy.begin(copy.env.reset, seed=None if seed is None else seed + index)
        self._done[:] = False
        return super().reset()

    def step(self, actions: Any) -> Any:
        for copy, action, done in zip(self.envs, iterate(self.action_space, actions), self._done, strict=True):
            if done:
                copy.begin(copy.env.reset)
            else:
                copy.begin(copy.env.step, action)
        outcome: Any = super().step(actions)
        self._done = outcome[2] | outcome[3]
        return outcome
