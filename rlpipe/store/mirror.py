"""Keeps a copy of a run's folder at its URL. A thread uploads only what has changed."""

import contextlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from rlpipe.store.buckets import REPLAY_FOLDER, Store
from rlpipe.store.locks import check_lease
from rlpipe.store.remote import BLOCKS, blocks_of, is_mirrored, side_by_side
from rlpipe.store.states import replay_in_use

_BLOCK_BYTES = 2**22
_STATE, _SUMMARY = "checkpoints/state-", "summary.json"
_WRITTEN_ONCE = ("checkpoints/snapshot-", "videos/", "wandb/")


class Mirror:
    def __init__(self, folder: Path, url: str, token: str) -> None:
        """Create the mirror before the learners start.

        The replay files that are at the URL now are later deleted unless a state refers to them. So they must not
        include the files of a save that is still in progress.
        """
        self._folder, self._store, self._token = folder, Store(url), token
        self._thread = ThreadPoolExecutor(1, "mirror")
        self._syncing: Future[None] | None = None
        sizes = self._store.sizes()
        self._droppable = {name for name in sizes if name.startswith((_STATE, REPLAY_FOLDER))}
        self._stamps: dict[str, tuple[int, int]] = {}  # the size and modification time of each uploaded file
        for name, (size, time) in self._local_stamps().items():
            if _grows(name) and name in sizes:
                self._stamps[name] = min(size, blocks_of(name, sizes)[1]), 0
            elif name.startswith(_WRITTEN_ONCE) and sizes.get(name) == size:
                self._stamps[name] = size, time

    def begin_sync(self) -> bool:
        """Start a sync, or return False if the previous one is still running. If that one failed, raise its error."""
        if self._syncing and not self._syncing.done():
            return False
        last, self._syncing = self._syncing, self._thread.submit(self._sync)
        if last:
            last.result()
        return True

    def finish(self, joins_blocks: bool) -> None:
        """Upload what remains, after the learners have ended. `joins_blocks` replaces blocks with whole files."""
        self._thread.shutdown()
        self._droppable.update(self._store.names(REPLAY_FOLDER))
        self._sync()
        blocks = [name for name in self._store.names() if BLOCKS in name] if joins_blocks else []
        for name in {block.partition(BLOCKS)[0] for block in blocks}:
            with contextlib.suppress(OSError):  # if this fails, the file can still be read from its blocks
                self._store.upload(name, self._folder / name)
                side_by_side(self._store.delete, [block for block in blocks if block.startswith(name + BLOCKS)])

    def _sync(self) -> None:
        check_lease(self._store, self._token)
        stamps = self._local_stamps()
        kept = {name for name in stamps if name.startswith(_STATE)}
        for name in sorted(stamps, key=lambda name: (name not in kept, name == _SUMMARY)):
            with contextlib.suppress(FileNotFoundError):
                if stamps[name] != self._stamps.get(name):
                    self._send(name)
                    self._stamps[name] = stamps[name]
        self._droppable |= kept
        # If a local state was deleted during this sync, delete nothing, since the bucket may still need its older
        # states.
        with contextlib.suppress(FileNotFoundError):
            kept |= replay_in_use(self._folder / name for name in list(kept))
            self._droppable |= kept
            # Delete states before replay files, so that every state at the URL still has its replay.
            for name in sorted(self._droppable - kept, reverse=True) if kept else []:
                self._store.delete(name)
                self._droppable.remove(name)
                self._stamps.pop(name, None)

    def _send(self, name: str) -> None:
        if not _grows(name):
            self._store.upload(name, self._folder / name)
            return
        with (self._folder / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            sent = min(size, self._stamps.get(name, (0, 0))[0])
            for offset in range(sent - sent % _BLOCK_BYTES, max(1, size), _BLOCK_BYTES):
                file.seek(offset)
                self._store.write(f"{name}{BLOCKS}{offset}" if offset else name, file.read(_BLOCK_BYTES))

    def _local_stamps(self) -> dict[str, tuple[int, int]]:
        stamps = {}
        for name in filter(is_mirrored, Store(self._folder).names()):
            with contextlib.suppress(FileNotFoundError):
                if not (path := self._folder / name).is_symlink():
                    stamps[name] = (stat := path.stat()).st_size, stat.st_mtime_ns
        return stamps


def _grows(name: str) -> bool:
    """Whether the file is only ever appended to. A user's own file may be rewritten, whatever its name."""
    is_wandbs_log = name.startswith("wandb/") and name.endswith((".wandb", ".log"))
    return is_wandbs_log or name.startswith("tensorboard/") or name in ("metrics.jsonl", "evaluations.jsonl")
