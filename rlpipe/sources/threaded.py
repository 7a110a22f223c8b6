"""Steps copies on separate threads, for a simulator that mostly waits for something such as a process or a server."""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import gymnasium

from rlpipe.sources.arrays import row_of
from rlpipe.sources.singles import Singles


class _OnAThread(gymnasium.Wrapper):
    """A copy that is made and called on a single thread, as a database connection or a graphics context requires.

    `begin` starts a call on that thread. `step` and `reset` only wait for the result of the call that was begun last.
    """

    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        # We use a daemon thread instead of an executor, since at exit Python would wait for an executor's hung call.
        threading.Thread(target=self._work, name="environment", daemon=True).start()
        super().__init__(self.begin(make).result())

    def begin(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Future[Any]:
        self._future: Future[Any] = Future()
        self._calls.put((self._future, functools.partial(call, *arguments, **options)))
        return self._future

    def step(self, action: Any) -> Any:
        return self._future.result()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._future.result()

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.begin(method, *arguments).result()

    def close(self) -> None:
        closing = self.begin(self.env.close)
        self._calls.put(None)
        closing.result()

    def _work(self) -> None:
        for future, call in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)


class ThreadedVectorEnv(Singles):
    """Starts every copy's call on its own thread, and then lets the base class collect the results."""

    envs: list[_OnAThread]

    def __init__(self, makers: Sequence[Callable[[], gymnasium.Env]]) -> None:
        super().__init__([functools.partial(_OnAThread, make) for make in makers])

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        for index, copy in enumerate(self.envs):
            copy.begin(copy.env.reset, seed=seed + index)
        return super().reset(seed=seed)

    def step(self, actions: Any) -> Any:
        for index, copy in enumerate(self.envs):
            if self._done[index]:
                copy.begin(copy.env.reset)
            else:
                copy.begin(copy.env.step, row_of(actions, index))
        return super().step(actions)
