"""Records in a run's folder which settings the user started it with, in a way that a copy cannot fake.

The record holds the inode and the change time of an empty file next to it. Only the file system sets those. So the
record becomes invalid when the folder is copied or unpacked, and a forger would have to predict both values.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

import yaml

from rlpipe.spec import metrics
from rlpipe.store.buckets import is_url, write_atomically
from rlpipe.store.folder import RunFolder
from rlpipe.store.remote import staging

_STAMP, _RECORD = ".origin", ".origin.json"
_WRITE_DELAY_S = 0.25  # the most seconds between a metrics row's timestamp and its being written to disk


class Origin:
    """A set of facts about a run, such as "the run calls this function". Only their hashes are written to disk."""

    def __init__(self, run_dir: str | Path) -> None:
        self._folder = staging(str(run_dir)) if is_url(run_dir) else Path(run_dir).expanduser()
        self._digests: set[str] = set()
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads((self._folder / _RECORD).read_bytes())
            if record["stamp"] == self._stamp() and (self._folder / _STAMP).lstat().st_uid == os.getuid():
                self._digests = set(record["facts"])

    def __contains__(self, fact: str) -> bool:
        return _digest(fact) in self._digests

    def add(self, facts: Iterable[str]) -> None:
        """Add facts to the record. Earlier facts are kept, since checkpoints from before a resume rely on them."""
        if not self._digests:
            write_atomically(self._folder / _STAMP, b"")
        self._digests |= set(map(_digest, facts))
        record = {"stamp": self._stamp(), "facts": sorted(self._digests)}
        write_atomically(self._folder / _RECORD, json.dumps(record).encode())

    def _stamp(self) -> list[int]:
        status = (self._folder / _STAMP).lstat()
        return [status.st_ino, status.st_ctime_ns]


def was_started_in(work_dir: str, run_dir: str | Path) -> bool:
    """Whether the user has started this run or sweep on this machine, in that directory."""
    if is_url(run_dir) or os.path.lexists((folder := Path(run_dir).expanduser()) / _RECORD):
        return f"work_dir={work_dir}" in Origin(run_dir)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        # For a sweep, check only one trial. Otherwise a forger would get one guess for each trial.
        run = folder if (folder / "config.yaml").exists() else min(folder.glob("*/metrics.jsonl")).parent
        is_same = yaml.safe_load((run / "config.yaml").read_bytes())["work_dir"] == work_dir
        # A relative path is refused, because it could point to wherever the run was unpacked.
        is_fixed = os.path.realpath(work_dir) == work_dir
        return is_same and is_fixed and Path(work_dir).stat().st_uid == os.getuid() and _was_written_here(run)
    return False


def _was_written_here(run: Path) -> bool:
    """Whether a run from an earlier release, which has no record, was written in this folder rather than copied.

    If it was, the change time of metrics.jsonl matches the timestamp of its last row. Copying or unpacking a file sets
    its change time to that moment, which a forger would have to predict.
    """
    history, config = (run / "metrics.jsonl").lstat(), (run / "config.yaml").lstat()
    delay = history.st_ctime - (RunFolder(run).last_row("metrics") or {})[metrics.TIMESTAMP]
    return abs(delay) < _WRITE_DELAY_S and config.st_ctime <= history.st_ctime and history.st_uid == os.getuid()


def _digest(fact: str) -> str:
    return hashlib.sha256(fact.encode(errors="replace")).hexdigest()
