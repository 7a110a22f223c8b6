"""Makes a process end when its parent does."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1  # from prctl.h


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies.

    Otherwise a child of Ray's raylet may wait a minute for a head node that is gone, and a forked worker may wait for
    ever.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
