"""Records in a run's folder what its user has started it with, in a way that no copy or download can claim.

The record holds the inode and the change time of an empty file beside it. Only the file system sets those, so the
record is void wherever the folder is unpacked or copied to, and whoever forges one would have to predict both.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from rlpipe.core.store import is_url, write_atomically
from rlpipe.runs.remote import staging

_STAMP, _RECORD = ".origin", ".origin.json"


class Origin:
    """A set of facts, such as "the run calls this function". Only their digests are written."""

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
        """Earlier facts stay, since the checkpoints from before a resume still rely on them."""
        if not self._digests:
            write_atomically(self._folder / _STAMP, b"")
        self._digests |= set(map(_digest, facts))
        record = {"stamp": self._stamp(), "facts": sorted(self._digests)}
        write_atomically(self._folder / _RECORD, json.dumps(record).encode())

    def _stamp(self) -> list[int]:
        status = (self._folder / _STAMP).lstat()
        return [status.st_ino, status.st_ctime_ns]


def _digest(fact: str) -> str:
    return hashlib.sha256(fact.encode(errors="replace")).hexdigest()
