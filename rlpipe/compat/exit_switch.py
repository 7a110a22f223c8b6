"""A pipe through which another process can make this one exit with status 1, even while native code holds the GIL.

No Python runs in that state, and a process that a signal kills has no exit status. So glibc is asked to read the pipe
asynchronously, and to call `_exit(1)` once that read completes. Python has no binding for `aio_read`.
"""

import contextlib
import ctypes
import functools
import os
from typing import Any

_SIGEV_THREAD = 2
_in_use: list[Any] = []  # glibc keeps pointers into these for as long as the process lives


class _Request(ctypes.Structure):
    """`struct aiocb` of 64-bit glibc, with the fields of its `struct sigevent` spelt out."""

    _fields_ = (
        ("descriptor", ctypes.c_int),
        ("opcode", ctypes.c_int),
        ("priority", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("argument", ctypes.c_ssize_t),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("zeros", ctypes.c_char * 256),
    )


def exit_switch() -> int | None:
    """The file descriptor that ends this process when a byte is written to it, or None without glibc.

    Never close it, since that also completes the read and ends the process.
    """
    return _switch_of(os.getpid())  # a fork does not inherit the read


@functools.cache
def _switch_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        libc, library = ctypes.CDLL("libc.so.6"), ctypes.CDLL("librt.so.1")
        reading, writing = os.pipe()
        byte, end = ctypes.c_char(), ctypes.cast(libc._exit, ctypes.c_void_p)
        request = _Request(reading, 0, 0, ctypes.addressof(byte), 1, 1, 0, _SIGEV_THREAD, end)
        _in_use.extend([byte, request])
        if ctypes.sizeof(ctypes.c_void_p) == 8 and library.aio_read(ctypes.byref(request)) == 0:
            return writing
    return None
