"""Ignores errors in writing to the console, so that a closed pipe or a full disk there does not end a run."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_GONE = (errno.EPIPE, errno.EIO, errno.EBADF)  # EIO: a terminal that has hung up


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with _forgiven(self._stream):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with _forgiven(self._stream):
            self._stream.flush()


@contextlib.contextmanager
def forgiving_console() -> Iterator[None]:
    """Ignore write errors on stdout and stderr within the block, including in what the user's own code prints."""
    streams = sys.stdout, sys.stderr  # a stream is None if it was closed when the process began
    out: Any = streams[0] and _Forgiving(streams[0])
    err: Any = streams[1] and _Forgiving(streams[1])
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            for stream in filter(None, streams):
                _settle(stream)


def say(text: str, stream: TextIO) -> None:
    with _forgiven(stream):
        print(text, end="", file=stream, flush=True)


@contextlib.contextmanager
def _forgiven(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _GONE:
            _discard(stream)


def _settle(stream: TextIO) -> None:
    """Flush the stream, or else discard its output. A flush that failed at exit would change the exit status."""
    try:
        stream.flush()
    except OSError:
        _discard(stream)


def _discard(stream: TextIO) -> None:
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())
