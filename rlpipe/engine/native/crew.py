"""Runs a list of compiled tasks without Python. Helper threads share the steps that are split into several tasks.

The calling thread is the leader, and runs every task that no helper has claimed. So a helper whose core is busy with a
runner causes no delay, unless it is preempted in the middle of a task. To make that rare, a helper yields its core
before each task. The tasks of a step write to different entries, so the result does not depend on which thread ran
which task.
"""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch

from rlpipe.engine.native.compiler import Kernel, address_of
from rlpipe.engine.native.language import (
    INTEGER,
    TRUTH,
    Value,
    Variable,
    alike,
    assign,
    call,
    constant,
    repeat,
    when,
    write,
)
from rlpipe.engine.native.memory import Pointer

_WORDS = 5  # a task is 5 int64s: its kernel, its arguments' address, its start and stop, and its step's task count
# Offsets into the board, an int64 array that the threads share. Each counter has a cache line of its own. The first
# three count the tasks that were claimed, released and finished, and only ever grow. A task's ticket is its number in
# that count, and `_ORIGIN` holds the address that the task with ticket 0 would have. `_BOARD` is the array's length.
_CLAIMED, _RELEASED, _DONE, _SLEEPERS, _ORIGIN, _BOARD = 0, 16, 32, 48, 64, 80
_POLLS = 60_000  # some tens of microseconds, after which the waiting leader sleeps between polls
_NAP_US = 30
_YIELDS = 2_000  # about a millisecond without a task, after which a helper sleeps
_LEAST_CYCLES = 12_000  # a shorter task is not worth moving its data to another core
_MOST_CYCLES = 100_000  # a longer one would keep the others waiting at the step's end

Task = tuple[int, int, int, int, int]
_Native = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # the call releases the GIL


class Crew:
    """A group of threads that run tasks. If it has helpers, only one thread at a time may run tasks on it."""

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self._board, self._bell = np.zeros(_BOARD, np.int64), -1

    def tasks_of(self, kernel: int, arguments: int, count: int, cycles: float, grain: int = 1) -> list[Task]:
        """Split a step of `count` items and about `cycles` CPU cycles into tasks, at multiples of `grain` items."""
        wanted = max(min(self.threads, cycles // _LEAST_CYCLES), cycles // _MOST_CYCLES) if self.threads > 1 else 1
        parts = max(1, min(int(wanted), count // grain))
        edges = [count // grain * part // parts * grain for part in range(parts)] + [count]
        return [(kernel, arguments, start, stop, parts) for start, stop in pairwise(edges)]

    def runner(self, tasks: list[Task]) -> Callable[[], None]:
        """A function that runs the tasks. The caller keeps their arguments alive."""
        if self._bell < 0 and any(task[-1] > 1 for task in tasks):
            self._hire()
        return _bound(_lead, [self._board, np.array(tasks, np.int64)], self._bell, len(tasks) * _WORDS, self)

    def _hire(self) -> None:
        """Start the helper threads.

        An idle helper sleeps by reading from a pipe, which works on every system. It exits when the crew closes the
        pipe.
        """
        listening, self._bell = os.pipe()
        weakref.finalize(self, os.close, self._bell).atexit = False
        for _ in range(self.threads - 1):
            own = os.dup(listening)
            work = _bound(_help, [self._board], own, 0, None)
            threading.Thread(target=_serve, args=(work, own), name="learner", daemon=True).start()
        os.close(listening)


def _serve(work: Callable[[], None], pipe: int) -> None:
    work()
    os.close(pipe)


def _bound(kernel: Kernel, arrays: list[np.ndarray], pipe: int, stop: int, owner: Crew | None) -> Callable[[], None]:
    words = np.array([*(array.ctypes.data for array in arrays), pipe], np.int64)
    native = _Native(address_of(kernel, (*[torch.int64] * len(arrays), int)))
    bound = functools.partial(native, words.ctypes.data, 0, stop)
    vars(bound)["kept_alive"] = words, arrays, owner
    return bound


def _lead(start: Value, stop: Value, board: Pointer, tasks: Pointer, bell: Value) -> None:
    at = Variable(start)
    with repeat(lambda: at.value < stop):
        task = tasks + at.value
        count = task[_WORDS - 1]
        with when(count.equals(1)):
            _run(task)
        with when(count > 1):
            first = _read(board + _RELEASED)
            board[_ORIGIN] = assign(f"ptrtoint {(task + first * -_WORDS).address} to i64", INTEGER)
            _change("add", board + _RELEASED, count)
            with when(_read(board + _SLEEPERS) > 0):  # one byte, of any value, wakes one helper
                call("write", INTEGER, bell.to("i32"), board.address, _change("xchg", board + _SLEEPERS, 0))
            with repeat(lambda: _claim_task(board)):
                pass
            polls = Variable(0)
            with repeat(lambda: _read(board + _DONE) < first + count):
                polls.value += 1
                with when(polls.value > _POLLS):  # a helper was probably preempted, so we free this core for it
                    call("usleep", "i32", constant(_NAP_US, "i32"))
        at.value += count * _WORDS


def _help(start: Value, stop: Value, board: Pointer, pipe: Value) -> None:
    heard = Variable(1)
    with repeat(lambda: heard.value.differs(0)):
        idle = Variable(0)
        with repeat(lambda: idle.value < _YIELDS):
            idle.value += 1
            call("sched_yield", "i32")
            with when(_claim_task(board)):
                idle.value = 0
        _change("add", board + _SLEEPERS, 1)
        heard.value = call("read", INTEGER, pipe.to("i32"), (board + (_BOARD - 1)).address, constant(1, INTEGER))


def _claim_task(board: Pointer) -> Value:
    """Try to claim the next task and run it. Return whether there was one, even if another thread claimed it first."""
    ticket = _read(board + _CLAIMED)
    with when(is_open := ticket < _read(board + _RELEASED)):
        swap = assign(f"cmpxchg {(board + _CLAIMED).address}, {ticket}, {ticket + 1} seq_cst seq_cst", "{i64, i1}")
        with when(assign(f"extractvalue {swap}, 1", TRUTH)):
            _run(Pointer(_as_address(board[_ORIGIN]), torch.int64) + ticket * _WORDS)
            _change("add", board + _DONE, 1)
    return is_open


def _run(task: Pointer) -> None:
    write(f"call void {_as_address(task[0]).text}({_as_address(task[1])}, {task[2]}, {task[3]})")


def _as_address(word: Value) -> Value:
    return assign(f"inttoptr {word} to ptr", "ptr")


def _read(counter: Pointer) -> Value:
    return assign(f"load atomic i64, {counter.address} seq_cst, align 8", INTEGER)


def _change(how: str, counter: Pointer, operand: Value | int) -> Value:
    """Apply the atomic operation `how` to a counter, and return the counter's previous value."""
    return assign(f"atomicrmw {how} {counter.address}, {alike(operand)[0]} seq_cst", INTEGER)
