"""Ties a process's life to its parent's."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1  # from prctl.h


def die_with_parent() -> None:
    """Left to itself, a child of Ray's raylet may wait a minute for a head that is gone, and a fork for ever."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
