"""Reads the Python stacks of another process, even while native code in that process holds the GIL."""

import faulthandler
import os
import re
import signal
import tempfile
import time
from traceback import FrameSummary
from types import FrameType
from typing import IO

SIGNAL = signal.SIGVTALRM  # simulators use SIGALRM for limits of their own
_PATIENCE_S, _POLL_S = 2.0, 0.05
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)

Stack = list[FrameSummary]  # outermost first


def new_dump_file() -> IO[bytes]:
    """A file without a name. On Linux it lives in memory, so a full disk does not affect it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rlpipe-stacks"), "w+b", buffering=0)  # noqa: PTH123
    return tempfile.TemporaryFile(buffering=0)


def offer_stacks(file: IO[bytes], then_handle: bool = False) -> None:
    """From now on, `SIGNAL` makes this process append its stacks to `file`.

    With `then_handle`, the signal also reaches the Python handler that is installed for it.
    """
    faulthandler.unregister(SIGNAL)  # a fork inherits its parent's registration
    faulthandler.register(SIGNAL, file, all_threads=True, chain=then_handle)


def stacks_of(pid: int, file: IO[bytes]) -> list[Stack]:
    """The stack of each thread of a process that offers them in `file`, with the main thread's last.

    The list is empty if the process is stopped or gone.
    """
    start, dump = os.fstat(file.fileno()).st_size, b""
    try:
        os.kill(pid, SIGNAL)
    except ProcessLookupError:
        return []
    for _ in range(round(_PATIENCE_S / _POLL_S)):
        time.sleep(_POLL_S)
        earlier, dump = dump, os.pread(file.fileno(), 2**20, start)
        if dump and dump == earlier:
            break
    # faulthandler writes characters beyond ASCII as escapes.
    threads = [_FRAME.findall(text) for text in dump.decode("unicode_escape", "replace").split("\n\n")]
    return [[_summary(path, int(line), name) for path, line, name in reversed(each)] for each in threads if each]


def frames_to(frame: FrameType | None) -> list[FrameType]:
    """The frames of a thread of this process, from its outermost one to `frame`."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def as_stack(frames: list[FrameType]) -> Stack:
    return [_summary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in frames]


def _summary(path: str, line: int, name: str) -> FrameSummary:
    return FrameSummary(path, line, name, lookup_line=False)
