"""Copies that step side by side, for a simulator that spends its step waiting, as for another process or a server."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import iterate


class _Begun(gymnasium.Wrapper):
    """Its next `step` or `reset` gives the result of the call that was begun for it."""

    future: Future[Any] | None = None

    def step(self, action: Any) -> Any:
        return self._result()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._result()

    def _result(self) -> Any:
        assert self.future is not None
        return self.future.result()


class ThreadedVectorEnv(SyncVectorEnv):
    """Begins every copy's call on a thread, and leaves gathering the results to Gymnasium."""

    envs: list[_Begun]  # type: ignore[assignment]

    def __init__(self, makers: Sequence[Callable[[], gymnasium.Env]]) -> None:
        self._pool = ThreadPoolExecutor(len(makers), "environment")
        super().__init__([lambda make=make: _Begun(make()) for make in makers])
        self._done = np.zeros(self.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        for index, copy in enumerate(self.envs):
            copy.future = self._pool.submit(copy.env.reset, seed=None if seed is None else seed + index)
        self._done[:] = False
        return super().reset()

    def step(self, actions: Any) -> Any:
        for copy, action, done in zip(self.envs, iterate(self.action_space, actions), self._done, strict=True):
            copy.future = self._pool.submit(copy.env.reset) if done else self._pool.submit(copy.env.step, action)
        outcome: Any = super().step(actions)
        self._done = outcome[2] | outcome[3]
        return outcome

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        super().close_extras(**kwargs)
