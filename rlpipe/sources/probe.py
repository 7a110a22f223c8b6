"""Runs code that calls an environment in a child process, so that a hang or a crash cannot harm this process."""

import contextlib
import multiprocessing
import os
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn, TypeVar

from rlpipe.compat.accelerators import forbid_forking
from rlpipe.compat.parent import die_with_parent
from rlpipe.compat.stacks import new_dump_file, offer_stacks, stacks_of
from rlpipe.sources.hangs import EnvCall, call_among
from rlpipe.spec.errors import RunError

T = TypeVar("T")

_LOOKS = 4  # how many times we poll the child within the time limit
_SILENCE_S = 30.0  # extra time for a child that is not in a call to the environment, or shows no stack


def in_a_child(work: Callable[[], Iterator[T | None]], patience_s: float) -> T | None:
    """Run `work` in a forked child, and return the last value that it yields before it ends, dies or hangs.

    If it hangs and that value is None, this raises RunError. `work` must yield between its calls into the environment,
    since each yield restarts the time limit. We fork because the child then has the user's classes and libraries
    loaded.
    """
    if forbid_forking():
        return deque(work(), maxlen=1).pop()
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with ours, new_dump_file() as dumps:
        with warnings.catch_warnings(action="ignore"):  # Python warns about forking a process that has threads
            child = os.fork()
        if not child:
            _report(work, theirs, dumps)
        theirs.close()
        try:
            return _wait_for(ours, lambda: call_among(stacks_of(child, dumps)), patience_s)
        finally:
            for kill in (os.killpg, os.kill):  # the child may not have made its process group yet
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _wait_for(child: Connection, current_call: Callable[[], EnvCall | None], patience_s: float) -> Any:
    newest, waited = None, 0.0
    while True:
        # We wait in several short polls, so that time in which the command is suspended counts as one poll at most.
        if child.poll(patience_s / _LOOKS):
            try:
                (is_last, value), waited = child.recv(), 0.0
            except EOFError:
                return newest
            if is_last:
                return newest
            newest = value
        elif (waited := waited + patience_s / _LOOKS) >= patience_s:
            if newest is not None:
                return newest
            call = current_call()
            if call and waited >= call.limit_s(patience_s):
                raise RunError(call.overdue(patience_s))
            if waited > patience_s + _SILENCE_S:
                raise RunError(
                    f"a trial copy of the environment gave no answer for {waited:g} s.\n"
                    "If it is only slow, raise cluster.timeout_s."
                )


def _report(work: Callable[[], Iterator[Any]], parent: Connection, dumps: IO[bytes]) -> NoReturn:
    try:
        offer_stacks(dumps)
        os.setpgid(0, 0)  # so that the processes that it starts end with it
        die_with_parent()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # the parent's thread pool does not survive the fork
        with contextlib.suppress(Exception):
            for value in work():
                parent.send((False, value))
        parent.send((True, None))  # a process that the environment has started may keep the pipe open
    finally:
        os._exit(0)  # this skips the exit handlers, which belong to the parent
