"""Copies of the metrics for wandb and TensorBoard, both against env steps."""

import functools
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from rlpipe.core import metrics
from rlpipe.core.config import Experiment
from rlpipe.core.errors import describe
from rlpipe.core.metrics import Row
from rlpipe.runs.loggers.wandb_run import WandbRun

_CLOSE_S = 90.0  # a last resort: each logger has shorter limits of its own


class Logger(Protocol):
    def log(self, values: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class Loggers:
    """Gives each logger a thread, so that training never waits for one, nor ends with one."""

    def __init__(self, config: Experiment) -> None:
        self.notes: list[str] = []  # for the user: where the wandb run is, and what failed
        self._threads: list[_LoggerThread] = []
        mode = os.environ.get("WANDB_MODE") if config.logger.mode == "auto" else config.logger.mode
        if config.logger.wandb and mode != "disabled":
            history = Path(config.run_dir) / "metrics.jsonl"
            earlier_bytes = history.stat().st_size if history.exists() else 0  # later rows come through `log`
            self._start("wandb", functools.partial(WandbRun, config, earlier_bytes, self.notes.append))
        if config.logger.tensorboard:
            self._start("TensorBoard", functools.partial(_TensorBoard, config))

    def log(self, row: Row) -> None:
        values = {name: value for name, value in row.items() if value is not None}
        for thread in self._threads:
            if thread.is_alive():
                thread.inbox.put(values)

    def close(self, failed: bool) -> None:
        deadline = time.monotonic() + _CLOSE_S
        for thread in self._threads:
            thread.inbox.put(failed)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                self.notes.append(f"warning: {thread.name} did not finish in {_CLOSE_S:g} s; metrics.jsonl is complete")

    def _start(self, name: str, make: Callable[[], Logger]) -> None:
        self._threads.append(_LoggerThread(name, make, self.notes.append))
        self._threads[-1].start()


class _LoggerThread(threading.Thread):
    def __init__(self, name: str, make: Callable[[], Logger], note: Callable[[str], None]) -> None:
        super().__init__(name=name, daemon=True)
        self.inbox: queue.SimpleQueue[dict[str, float] | bool] = queue.SimpleQueue()  # rows, then `failed`
        self._make, self._note = make, note

    def run(self) -> None:
        try:
            logger = self._make()
            while isinstance(message := self.inbox.get(), dict):
                logger.log(message)
            logger.close(message)
        except Exception as error:
            self._note(f"warning: {self.name} failed with {describe(error)}; metrics.jsonl is complete")


class _TensorBoard:
    def __init__(self, config: Experiment) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(str(Path(config.run_dir) / "tensorboard"), flush_secs=10)

    def log(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            if name != metrics.TIMESTAMP:
                self._writer.add_scalar(name, value, int(values[metrics.SAMPLED]))

    def close(self, failed: bool) -> None:
        self._writer.close()
