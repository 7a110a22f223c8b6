"""A time limit for environments that run in the caller's own process, where no supervisor could replace them."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

from rlpipe.core.errors import RunError, print_error

_SIGNAL = signal.SIGVTALRM  # simulators use SIGALRM for limits of their own
_CALLS = ("step", "reset", "close", "_restart", "_step_out")
_LONGEST_TICK_S = 1.0
_DEAF_S = 10.0  # for native code to return to Python, where the signal is handled


class Hung(BaseException):
    """No Exception, so that neither the environment nor its restarts swallow it."""


@contextlib.contextmanager
def watching(timeout_s: float, last_words: Callable[[str], None] = lambda reason: None) -> Iterator[None]:
    """An environment's call that takes longer raises `Hung`, which leaves the block as a RunError.

    If the call cannot be interrupted, `last_words` gets the reason, and the process exits. The main thread's stack is
    sampled, so a step pays nothing. Another thread takes no signals, and has no limit.
    """
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            dog = _Watchdog(timeout_s, last_words)
            stack.callback(signal.signal, _SIGNAL, signal.signal(_SIGNAL, dog.bite) or signal.SIG_DFL)
            dog.start()
            stack.callback(dog.join)
            stack.callback(dog.released.set)
        try:
            yield
        except Hung as error:
            raise RunError(str(error)) from error


class _Watchdog(threading.Thread):
    def __init__(self, timeout_s: float, last_words: Callable[[str], None]) -> None:
        super().__init__(name="watchdog", daemon=True)
        self.released = threading.Event()
        self._timeout_s, self._last_words = timeout_s, last_words
        self._main = threading.get_ident()
        self._call: FrameType | None = None

    def run(self) -> None:
        tick, waited = min(_LONGEST_TICK_S, self._timeout_s / 4), 0.0  # ticks leave out the time of a suspension
        while not self.released.wait(tick):
            frame = sys._current_frames()[self._main]
            call = _call_in(frame)
            self._call, waited = call, waited + tick if call and call is self._call else 0.0
            if waited > self._timeout_s + _DEAF_S:
                with contextlib.suppress(Exception):
                    print_error(self._reason(frame))
                    self._last_words(self._reason(frame))
                os._exit(1)
            if waited >= self._timeout_s:
                signal.pthread_kill(self._main, _SIGNAL)

    def bite(self, signum: int, frame: FrameType | None) -> None:
        if frame and self._call and _call_in(frame) is self._call:
            raise Hung(self._reason(frame))

    def _reason(self, frame: FrameType) -> str:
        assert self._call is not None
        return (
            f"the environment's {self._call.f_code.co_name.lstrip('_')} has not returned for {self._timeout_s:g} s "
            f"({Path(frame.f_code.co_filename).name}:{frame.f_lineno}).\nIf it is only slow, raise cluster.timeout_s."
        )


def _call_in(frame: FrameType | None) -> FrameType | None:
    """The innermost call by which rlpipe has entered an environment, unless a debugger holds it."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module == "bdb" or "pydevd" in module:
            return None
        if module.startswith("rlpipe.envs.") and module != __name__:
            return frame if frame.f_code.co_name in _CALLS else None
        frame = frame.f_back
    return None
