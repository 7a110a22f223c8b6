"""Follows a Ray job's output.

Ray offers the log either whole or as a stream. We prefer the stream, since a cloud bills for every byte that it sends.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

_LISTEN_S = 0.5
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5.0, 600.0


class Tail:
    def __init__(self, stream: Callable[[], AsyncIterator[str]], whole: Callable[[], str]) -> None:
        self._stream, self._whole = stream, whole
        self._runner = asyncio.Runner()
        self._task: asyncio.Task[None] | None = None
        self._unread: list[str] = []
        self._known = 0  # the number of characters received so far
        self._open_at, self._pause_s = 0.0, _FIRST_PAUSE_S

    def read(self, ended: bool) -> str:
        """The output that has not been read yet."""
        if ended:  # the stream lags behind, so fetch the whole log
            self.close()
            self._take(self._whole(), 0)
        elif self._task or time.monotonic() >= self._open_at:
            loop = self._runner.get_loop()
            self._task = self._task or loop.create_task(self._listen(self._stream()))
            if loop.run_until_complete(asyncio.wait([self._task], timeout=_LISTEN_S))[0]:
                self.close()
                # The stream broke. Wait longer each time before reopening it, since it restarts from the first line.
                self._open_at, self._pause_s = (
                    time.monotonic() + self._pause_s,
                    min(2 * self._pause_s, _LONGEST_PAUSE_S),
                )
                self._take(self._whole(), 0)  # a proxy may block streams altogether
        text, self._unread = "".join(self._unread), []
        return text

    def close(self) -> None:
        """Drop the stream. A later `read` opens another."""
        self._runner.close()
        self._runner, self._task = asyncio.Runner(), None

    async def _listen(self, chunks: AsyncIterator[str]) -> None:
        start = 0
        with contextlib.suppress(Exception):  # a broken stream must not end the job
            async for chunk in chunks:
                self._take(chunk, start)
                start += len(chunk)

    def _take(self, text: str, start: int) -> None:
        self._unread.append(new := text[self._known - start :])
        self._known += len(new)
