"""Turns the first Ctrl-C, SIGTERM or SIGHUP into a request to save and stop, and a later one into an abort."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SAME_INTERRUPT_S = 1.0  # wrappers such as `timeout` send one signal twice


class Interrupted(KeyboardInterrupt):
    def __init__(self, signum: int) -> None:
        super().__init__(signal.Signals(signum).name)
        self.signum = signum


class Interrupts:
    def __init__(self, request_stop: Callable[[], None]) -> None:
        self.signum: int | None = None
        self._request_stop = request_stop
        self._first_at = 0.0
        # Only the main thread may handle signals.
        in_main = threading.current_thread() is threading.main_thread()
        self._callers: dict[int, Any] = {signum: signal.getsignal(signum) for signum in _SIGNALS} if in_main else {}
        if self._callers.get(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            del self._callers[signal.SIGHUP]

    def __enter__(self) -> Self:
        for signum in self._callers:
            signal.signal(signum, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        for signum, handler in self._callers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)

    def _handle(self, signum: int, frame: object) -> None:
        if self.signum is None:
            self.signum, self._first_at = signum, time.monotonic()
            self._request_stop()
            with contextlib.suppress(OSError):  # the same Ctrl-C may have ended a pipe's reader
                os.write(2, b"\nsaving and stopping; interrupt again to abort\n")  # print is not re-entrant
        elif signum != signal.SIGHUP and time.monotonic() > self._first_at + _SAME_INTERRUPT_S:
            raise Interrupted(signum)
