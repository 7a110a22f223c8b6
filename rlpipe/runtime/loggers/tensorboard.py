"""Writes a TensorBoard event file.

tensorboardX's own writer is not used, because it dies on a full disk and then blocks its caller.
"""

import contextlib
import socket
import struct
import sys
import time
from pathlib import Path
from typing import Any

from rlpipe.runtime.loggers.evaluations import is_evaluation, without_repeat
from rlpipe.spec import metrics
from rlpipe.store.history import Values, rows_since

_MOST_UNWRITTEN_BYTES = 10_000_000  # some hours of rows


class TensorBoard:
    def __init__(self, run_dir: Path, earlier_bytes: int) -> None:
        self._path = run_dir / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._before, _ = rows_since(run_dir / "metrics.jsonl", sys.float_info.max, earlier_bytes, 0)
        self._unwritten = bytearray()
        self._add(wall_time=time.time(), file_version="brain.Event:2")

    def log(self, values: Values) -> None:
        from tensorboardX.summary import scalar

        by_step: dict[int, list[Any]] = {}
        for name, value in without_repeat(values, self._before).items():
            if name != metrics.TIMESTAMP:
                step = values[metrics.EVAL_STEPS] if is_evaluation(name) else metrics.step_of(values)
                by_step.setdefault(int(step), []).extend(scalar(name, value).value)
        self._before = values
        for step, scalars in by_step.items():
            self._add(wall_time=values.get(metrics.TIMESTAMP), step=step, summary={"value": scalars})
        with contextlib.suppress(OSError):  # on a full disk, the bytes are kept and written with a later row
            self._write()

    def close(self, failed: bool) -> None:
        self._write()

    def _add(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        if len(self._unwritten) < _MOST_UNWRITTEN_BYTES:
            event = Event(**fields).SerializeToString()
            for part in (struct.pack("<Q", len(event)), event):  # a TFRecord
                self._unwritten += part + struct.pack("<I", masked_crc32c(part))

    def _write(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            while self._unwritten:
                del self._unwritten[: file.write(bytes(self._unwritten))]
