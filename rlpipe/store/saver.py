"""Writes all of a trial's files. A write that fails, as on a full disk or an unreachable bucket, is retried later."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rlpipe.spec.errors import RunError, SaveError
from rlpipe.spec.job import Job
from rlpipe.spec.metrics import Row
from rlpipe.spec.reports import Snapshot
from rlpipe.store.best import Best
from rlpipe.store.checkpoints import CheckpointWriter
from rlpipe.store.folder import History, RunFolder, Status
from rlpipe.store.mirror import Mirror
from rlpipe.store.states import drop_unused_replay, without_replay

PATIENCE_S = 30.0  # how long to retry a write that the run cannot continue without
_RETRY_S = 1.0
_MIRROR_EVERY_S = 30.0

T = TypeVar("T")


class Saver:
    def __init__(self, job: Job, warn: Callable[[str], None]) -> None:
        self._job, self._warn = job, warn
        self._folder = RunFolder(job.config.run_dir)
        self._checkpoints = CheckpointWriter(job)
        self.best = Best(job, self._checkpoints)
        self._waiting: dict[str, Callable[[], None]] = {}  # by the file's name
        self._rows: dict[History, list[Mapping[str, Any]]] = {"metrics": [], "evaluations": []}
        self._mirror: Mirror | None = None
        self._retry_at, self._mirror_at, self._give_up_at = 0.0, 0.0, math.inf

    def open_mirror(self) -> None:
        if self._job.url and not self._mirror:
            try:
                self._mirror = Mirror(self._folder.path, self._job.url, self._job.token)
            except OSError as error:
                raise _unwritten(f"the copy at {self._job.url}", error) from error

    def write(self, name: str, write: Callable[[], None]) -> None:
        """Call `write` now, or as soon as the disk allows. It replaces any pending write with the same name."""
        self._waiting[name] = write
        self.keep_up()

    def append(self, name: History, row: Mapping[str, Any]) -> None:
        def write() -> None:
            self._folder.append(name, *self._rows[name])
            self._rows[name].clear()

        self._rows[name].append(row)
        self.write(f"{name}.jsonl", write)

    def save_snapshot(self, snapshot: Snapshot) -> None:
        name = f"the snapshot at {snapshot.counters.steps} steps"
        self.write(name, functools.partial(self._checkpoints.save_snapshot, snapshot))

    def continue_from(self, env_steps: int) -> None:
        self._checkpoints.continue_from(env_steps)

    def save_state(self, state: Snapshot) -> None:
        """Save a state. If its replay cannot be written, save the state without it and warn.

        If the state itself cannot be written, raise SaveError. It is not queued for a retry, because a later state will
        replace it anyway.
        """
        cause = next(filter(None, [part.pop("unsaved", None) for part in state.parts]), None)
        try:
            if not cause:
                try:
                    self._checkpoints.save_state(state)
                except OSError as error:
                    if self._job.url or not any("files" in part for part in state.parts):
                        raise
                    cause = error.strerror or str(error)
            if cause:
                drop_unused_replay(self._folder.path)
                self._checkpoints.save_state(dataclasses.replace(state, parts=without_replay(state.parts)))
                self._warn(
                    f"a checkpoint was saved without its replay ({cause}), so a resume from it will refill the replay. "
                    "Free some space, or use checkpoint.replay=false"
                )
            if not self._job.url:
                drop_unused_replay(self._folder.path)
        except OSError as error:
            raise _unwritten("a checkpoint", error) from error
        self._mirror_at = 0.0
        self.write("the best policy", self.best.save)

    def keep_up(self) -> None:
        """Retry the pending writes, and start an upload if one is due. This never waits for the bucket."""
        now = time.monotonic()
        try:
            if self._waiting and now >= self._retry_at:
                self._flush()
        except SaveError as error:
            self._retry_at = now + _RETRY_S
            self._warn(f"{error}; training goes on, and it is written once there is room")
        try:
            if self._mirror and now >= self._mirror_at and self._mirror.begin_sync():
                self._mirror_at = now + _MIRROR_EVERY_S
        except OSError as error:
            self._mirror_at = now + _MIRROR_EVERY_S
            self._warn(f"the copy at {self._job.url} could not be written ({type(error).__name__}); training goes on")

    def patiently(self, write: Callable[[], T]) -> T:
        """Retry `write` for up to `PATIENCE_S`. Once a write has used up that time, later writes get only one try."""
        deadline = min(time.monotonic() + PATIENCE_S, self._give_up_at)
        while True:
            try:
                return write()
            except (SaveError, OSError):
                if time.monotonic() >= deadline:
                    self._give_up_at = deadline
                    raise
            time.sleep(min(_RETRY_S, PATIENCE_S))

    def flush(self) -> None:
        self.patiently(self._flush)

    def finish(self, status: Status, reason: str, row: Row) -> None:
        self.patiently(lambda: self._folder.finish(self._job, status, reason, row))

    def finish_mirror(self, status: Status, row: Row) -> None:
        """Upload the run's last files. If that fails, mark the run as failed, since its copy is incomplete."""
        try:
            if self._mirror:
                self.patiently(functools.partial(self._mirror.finish, joins_blocks=status != "interrupted"))
        except (RunError, OSError) as error:
            if status != "failed":
                self.finish("failed", f"the copy at {self._job.url} could not be written: {error}", row)

    def _flush(self) -> None:
        refusal = None
        for name in list(self._waiting):
            write = self._waiting.pop(name)
            try:
                write()
            except OSError as error:  # a smaller file may still fit
                self._waiting[name], refusal = write, error
        if refusal:
            raise _unwritten("a file of the run", refusal) from refusal


def _unwritten(what: str, error: OSError) -> SaveError:
    return SaveError(f"{what} could not be written: {error.strerror or error}")
