"""What the host knows of the device's progress: its waits, its events, and the copies that are still under way."""

import sys
import threading
import warnings
from collections import deque
from pathlib import Path

import torch

_NOT_THE_CALLER = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class Timeline:
    def __init__(self):
        self.debug_mode = 0  # as torch counts: 0 allows a wait, 1 warns of it, and 2 refuses it
        self.capturing = None  # the graph, during its capture
        self.copies_begun = 0
        self._copies = deque()  # the number, the host's tensor and its true values, for each that has yet to arrive
        self._lock = threading.Lock()  # or a thread could read a copy that another has only begun to complete

    def set_debug_mode(self, mode):
        self.debug_mode = mode if isinstance(mode, int) else ("default", "warn", "error").index(mode)

    def wait(self, cause):
        """The host waits for the device as a side effect of `cause`."""
        self.synchronize()
        message = f"called a synchronizing CUDA operation ({cause})"
        if self.debug_mode == 2:
            raise RuntimeError(message)
        if self.debug_mode == 1:
            warnings.warn(message, stacklevel=_levels_to_caller())

    def synchronize(self, until=None):
        """The host waits on purpose, for the first `until` copies or for all."""
        if self.capturing is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        with self._lock:
            while self._copies and (until is None or self._copies[0][0] < until):
                _, tensor, values = self._copies.popleft()
                tensor.data.copy_(values)

    def begin_copy(self, tensor):
        """Hide the values of the host's `tensor` until the host has waited."""
        with self._lock:
            self._copies.append((self.copies_begun, tensor, tensor.detach().clone()))
            self.copies_begun += 1
            spoil(tensor.data)


TIMELINE = Timeline()


class Event:
    def __init__(self, blocking=False):
        self._copies_before = 0

    def record(self):
        self._copies_before = TIMELINE.copies_begun

    def wait(self):
        """The device waits, and it does everything in order anyway."""

    def synchronize(self):
        TIMELINE.synchronize(self._copies_before)


class Stream:
    def wait_stream(self, other):
        """As for `Event.wait`."""

    def synchronize(self):
        TIMELINE.wait("a stream's end")


def spoil(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else 113)


def _levels_to_caller():
    """So that a warning names the line that caused the wait."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame, level = frame.f_back, level + 1
    return level
