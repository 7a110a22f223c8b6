"""Sends the metrics to wandb and TensorBoard from background threads. Both plot them against the run's steps."""

import functools
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from rlpipe.runtime.loggers.tensorboard import TensorBoard
from rlpipe.runtime.loggers.wandb_run import WandbRun
from rlpipe.runtime.loggers.wandb_start import mode_of
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import describe, is_disk_full
from rlpipe.spec.metrics import Row

_CLOSE_S = 90.0  # a last resort: each logger has shorter limits of its own
_RETRY_S = 2.0
_MOST_WAITING = 10_000  # the most rows that are queued for a stuck logger; further rows are dropped


class Logger(Protocol):
    def log(self, values: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class Loggers:
    """Gives each logger a thread, so that a slow logger cannot delay training and a failing one cannot end it."""

    def __init__(self, config: Experiment) -> None:
        self.notes: list[str] = []  # for the user: where the wandb run is, and what failed
        self._threads: list[_LoggerThread] = []
        self._closing = threading.Event()
        history = Path(config.run_dir) / "metrics.jsonl"
        earlier_bytes = history.stat().st_size if history.exists() else 0  # later rows come through `log`

        def wandb() -> Logger | None:
            if mode_of(config) == "disabled":
                return None
            return WandbRun(config, earlier_bytes, self.notes.append, self._closing)

        if config.logger.wandb:
            self._start("wandb", wandb)
        if config.logger.tensorboard:
            self._start("TensorBoard", functools.partial(TensorBoard, Path(config.run_dir), earlier_bytes))

    def log(self, row: Row) -> None:
        values = {name: value for name, value in row.items() if value is not None}
        for thread in self._threads:
            if thread.is_alive() and thread.inbox.qsize() < _MOST_WAITING:
                thread.inbox.put(values)

    def close(self, failed: bool) -> None:
        deadline = time.monotonic() + _CLOSE_S
        self._closing.set()
        for thread in self._threads:
            thread.inbox.put(failed)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                self.notes.append(f"warning: {thread.name} did not finish in {_CLOSE_S:g} s; metrics.jsonl is complete")

    def _start(self, name: str, make: Callable[[], Logger | None]) -> None:
        self._threads.append(_LoggerThread(name, make, self.notes.append, self._closing))
        self._threads[-1].start()


class _LoggerThread(threading.Thread):
    def __init__(
        self, name: str, make: Callable[[], Logger | None], note: Callable[[str], None], closing: threading.Event
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.inbox: queue.SimpleQueue[dict[str, float] | bool] = queue.SimpleQueue()  # rows, then `failed`
        self._make, self._note, self._closing = make, note, closing

    def run(self) -> None:
        try:
            if logger := self._make_when_there_is_room():
                while isinstance(message := self.inbox.get(), dict):
                    logger.log(message)
                logger.close(message)
        except Exception as error:
            self._note(f"warning: {self.name} failed with {describe(error)}; metrics.jsonl is complete")

    def _make_when_there_is_room(self) -> Logger | None:
        while True:
            is_last_try = self._closing.is_set()
            try:
                return self._make()
            except OSError as error:
                if is_last_try or not is_disk_full(error):
                    raise
            self._closing.wait(_RETRY_S)
