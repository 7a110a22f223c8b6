"""Ends the processes that a run has started, such as an environment's simulators, if the run is killed."""

import contextlib
import os
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rlpipe.compat.environ import variables
from rlpipe.compat.parent import die_with_parent

_private: set[IO[Any]] = set()
_guards = 0  # while this is positive, a child that this process forks dies with it
_forking = threading.local()


@contextlib.contextmanager
def kept_from_forks(file: IO[Any]) -> Iterator[None]:
    """Close the file in forked children, which would otherwise keep it open and locked after this process ends."""
    _private.add(file)
    try:
        yield
    finally:
        _private.discard(file)


@contextlib.contextmanager
def no_orphans() -> Iterator[None]:
    """Kill the processes that are started inside the block if this process is killed.

    They inherit an environment variable, by which the reaper process finds them.
    """
    marker = f"RLPIPE_RUN_{uuid.uuid4().hex}"
    command = [sys.executable, "-P", str(Path(__file__).with_name("reaper.py")), marker]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet) as reaper:
        assert reaper.stdin is not None
        guard_forks(1)
        try:
            with kept_from_forks(reaper.stdin), variables({marker: "1"}):
                yield
        finally:
            guard_forks(-1)
            reaper.kill()


def guard_forks(change: int = 1) -> None:
    """Make the kernel kill forked children when this process dies. A `change` of -1 undoes one call.

    The reaper cannot find such children, because a fork shows only the environment variables that its parent was
    started with.
    """
    global _guards
    _guards += change


def _note_thread() -> None:
    _forking.is_lasting = threading.current_thread().name in ("MainThread", "environment")


def _in_a_fork() -> None:
    global _guards
    # The kernel kills the child when the thread that forked it ends, so only forks from long-lived threads are guarded.
    # The child's own forks are not guarded, because a daemon must be able to outlive its parent.
    if _guards and _forking.is_lasting:
        die_with_parent()
    _guards = 0
    while _private:
        _private.pop().close()


os.register_at_fork(before=_note_thread, after_in_child=_in_a_fork)
