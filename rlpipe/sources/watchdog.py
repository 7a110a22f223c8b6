"""A time limit for environments that run in the caller's own process, where no supervisor could replace them.

A thread samples the main thread's stack at intervals, so the limit adds no cost to a step. The thread tells the
sentinel, a small separate process, whether the same call is still running. The sentinel measures the time, because
native code that holds the GIL stops every thread in this process.
"""

import contextlib
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import IO

from rlpipe.compat.exit_switch import exit_switch
from rlpipe.compat.stacks import SIGNAL, as_stack, frames_to, new_dump_file, offer_stacks
from rlpipe.sources import sentinel
from rlpipe.sources.hangs import IMPORT, Hung, call_among, call_in
from rlpipe.spec.errors import RunError

_CLEAN_UP_S = 3.0  # the limit for each call after a hang, since an environment that has hung often cannot close


@contextlib.contextmanager
def watching(timeout_s: float, last_words: sentinel.LastWords | None = None) -> Iterator[None]:
    """Limit the time of each call into an environment within the block.

    An overdue call is interrupted with `Hung`, which the block turns into a RunError. If the call cannot be
    interrupted, the sentinel calls a pickled copy of `last_words` with the reason, and makes this process exit with
    status 1. Only the main thread receives signals, so on any other thread there is no limit.
    """
    dog = None
    try:
        with contextlib.ExitStack() as stack:
            is_watched = isinstance(getattr(signal.getsignal(SIGNAL), "__self__", None), _Watchdog)
            if threading.current_thread() is threading.main_thread() and not is_watched:
                dog = _Watchdog(timeout_s)
                stack.enter_context(dog.on_duty(last_words))
            yield
    except Hung as error:
        raise RunError(dog.first_reason if dog and dog.first_reason else str(error)) from error


class _Watchdog:
    def __init__(self, timeout_s: float) -> None:
        self.first_reason = ""
        self._timeout_s = timeout_s
        self._main = threading.get_ident()
        self._released = threading.Event()
        self._call: tuple[FrameType, str] | None = None  # the frame and the kind of the call in the last sample

    @contextlib.contextmanager
    def on_duty(self, last_words: sentinel.LastWords | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            dumps = stack.enter_context(new_dump_file())
            dumps.write(pickle.dumps(last_words))
            stack.callback(signal.signal, SIGNAL, signal.signal(SIGNAL, self._bite) or signal.SIG_DFL)
            offer_stacks(dumps, then_handle=True)
            stack.callback(faulthandler.unregister, SIGNAL)
            self._sentinel = stack.enter_context(self._start_sentinel(dumps))
            stack.callback(self._sentinel.kill)
            thread = threading.Thread(target=self._look, name="watchdog", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._released.set)
            yield

    def _start_sentinel(self, dumps: IO[bytes]) -> subprocess.Popen[bytes]:
        shared = [dumps.fileno(), *filter(None, [exit_switch()])]
        return subprocess.Popen(
            [sys.executable, "-P", "-m", sentinel.__name__, *map(str, [self._timeout_s, os.getpid(), *shared])],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=shared,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # a Ctrl-C is not meant for it
        )

    def _look(self) -> None:
        while not self._released.wait(sentinel.tick_s(self._timeout_s)):
            frames = frames_to(sys._current_frames()[self._main])
            call, before = call_in(as_stack(frames)), self._call
            self._call = (frames[call.depth], call.kind) if call else None
            del frames  # they would keep their variables alive
            if self._call and self._call == before:
                self._tell(None)
            else:
                self._tell(call.limit_s(self._limit_s) if call else self._limit_s)

    @property
    def _limit_s(self) -> float:
        return min(self._timeout_s, _CLEAN_UP_S) if self.first_reason else self._timeout_s

    def _tell(self, limit_s: float | None) -> None:
        """Restart the sentinel's timer with this limit. None tells it that the same call is still running."""
        assert self._sentinel.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._sentinel.stdin.write(f"{limit_s or ''}\n".encode())

    def _bite(self, signum: int, frame: FrameType | None) -> None:
        """Handles the sentinel's signal, in the main thread."""
        frames = frames_to(frame)
        others = [frames_to(each) for thread, each in sys._current_frames().items() if thread != self._main]
        if (call := call_among([*map(as_stack, others), as_stack(frames)])) is None:
            return
        if call.kind == IMPORT and not (self._call and self._call[0] in frames and self._call[1] == IMPORT):
            return  # the import has held the GIL from its start, so the sentinel does not know its longer limit yet
        reason = call.overdue(self._limit_s)
        if not self.first_reason:
            self.first_reason = reason
            self._tell(self._limit_s)
        raise Hung(reason)
