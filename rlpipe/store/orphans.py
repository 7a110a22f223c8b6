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
_guards = 0  # in force in this process
_forking = threading.local()


@contextlib.contextmanager
def kept_from_forks(file: IO[Any]) -> Iterator[None]:
    """A fork would hold the file open, and any lock on it, after this process has gone."""
    _private.add(file)
    try:
        yield
    finally:
        _private.discard(file)


@contextlib.contextmanager
def no_orphans() -> Iterator[None]:
    """A program that is started in the block inherits a variable, by which the reaper knows it."""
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
    """A fork shows only the variables that its parent began with, so the kernel is asked to end it."""
    global _guards
    _guards += change


def _note_thread() -> None:
    _forking.is_lasting = threading.current_thread().name in ("MainThread", "environment")


def _in_a_fork() -> None:
    global _guards
    # The kernel would end it with the thread that forked. Its own forks are left free, as a daemon needs.
    if _guards and _forking.is_lasting:
        die_with_parent()
    _guards = 0
    while _private:
        _private.pop().close()


os.register_at_fork(before=_note_thread, after_in_child=_in_a_fork)
