"""The watchdog's timer process. It interrupts an overdue call into an environment, and ends its parent if that fails.

The parent writes one line at each tick. A number is the time limit of a call that has just begun, and an empty line
means that the same call is still running. No lines arrive while native code holds the parent's GIL. The module delays
most of its imports until a call is overdue.
"""

import contextlib
import os
import select
import sys
import time
from collections.abc import Callable

LastWords = Callable[[str], None]

_LONGEST_TICK_S = 1.0
_SHORTEST_SILENCE_S = 2.0  # on a busy machine, the parent's thread may be this late without any hang
_DEAF_S = 5.0  # the time that native code gets to return to Python, where the signal is handled


def tick_s(timeout_s: float) -> float:
    return min(_LONGEST_TICK_S, timeout_s / 4)


def _watch(timeout_s: float, parent: int, dumps: int, switch: int | None = None) -> None:
    tick, limit_s = tick_s(timeout_s), timeout_s
    waited = silent = 0.0  # these add up ticks, so they leave out any time in which the machine was suspended
    while os.getppid() == parent:
        time.sleep(tick)
        waited, silent = waited + tick, silent + tick
        if select.select([0], [], [], 0)[0]:
            if not (lines := os.read(0, 2**16)):
                return
            silent = 0.0
            if limits := lines.split():
                limit_s, waited = float(limits[-1]), 0.0
        elif _is_stopped(parent):  # by Ctrl-Z or a debugger
            waited = silent = 0.0
        if waited > limit_s and not 0 < silent < _SHORTEST_SILENCE_S:
            from rlpipe.compat.stacks import stacks_of
            from rlpipe.sources.hangs import call_among

            with open(dumps, "rb", closefd=False) as file:
                call = call_among(stacks_of(parent, file))  # the same signal raises `Hung` in the parent
            if call is None:
                waited = 0.0
            elif waited > call.limit_s(limit_s) + _DEAF_S:
                _end(parent, call.overdue(limit_s), dumps, switch)
                return


def _is_stopped(pid: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _end(parent: int, reason: str, dumps: int, switch: int | None) -> None:
    import pickle
    import signal

    from rlpipe.spec.errors import print_error

    print_error(reason)
    with contextlib.suppress(Exception):  # the parent must end whatever happens here
        # The file begins with the pickled function, and pickle ignores the stack dumps that follow it.
        if last_words := pickle.loads(os.pread(dumps, os.fstat(dumps).st_size, 0)):
            last_words(reason)
    if switch is None:
        os.kill(parent, signal.SIGKILL)
    else:
        os.write(switch, b"\n")


if __name__ == "__main__":
    _watch(float(sys.argv[1]), *map(int, sys.argv[2:]))
