"""Keeps the copy of a run's folder at its URL, from a thread, by sending only what is new."""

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
        """Make it before the learners, since any replay that no state needs by then is rubbish."""
        self._folder, self._store, self._token = folder, Store(url), token
        self._thread = ThreadPoolExecutor(1, "mirror")
        self._syncing: Future[None] | None = None
        sizes = self._store.sizes()
        self._droppable = {name for name in sizes if name.startswith((_STATE, REPLAY_FOLDER))}
        self._stamps: dict[str, tuple[int, int]] = {}  # of what was sent: its size and time
        for name, (size, time) in self._local_stamps().items():
            if _grows(name) and name in sizes:
                self._stamps[name] = min(size, blocks_of(name, sizes)[1]), 0
            elif name.startswith(_WRITTEN_ONCE) and sizes.get(name) == size:
                self._stamps[name] = size, time

    def begin_sync(self) -> bool:
        """False while the last one is under way. Raises what that one raised."""
        if self._syncing and not self._syncing.done():
            return False
        last, self._syncing = self._syncing, self._thread.submit(self._sync)
        if last:
            last.result()
        return True

    def finish(self, joins_blocks: bool) -> None:
        """Send the rest, once the learners have ended."""
        self._thread.shutdown()
        self._droppable.update(self._store.names(REPLAY_FOLDER))
        self._sync()
        blocks = [name for name in self._store.names() if BLOCKS in name] if joins_blocks else []
        for name in {block.partition(BLOCKS)[0] for block in blocks}:
            with contextlib.suppress(OSError):  # the blocks read as well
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
        with contextlib.suppress(FileNotFoundError):  # a state has gone meanwhile: the bucket may need its older ones
            kept |= replay_in_use(self._folder / name for name in list(kept))
            self._droppable |= kept
            # States first, so that each one at the URL has its replay.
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
    """Whether it is only ever appended to. A user's own file may be rewritten, whatever its name."""
    is_wandbs_log = name.startswith("wandb/") and name.endswith((".wandb", ".log"))
    return is_wandbs_log or name.startswith("tensorboard/") or name in ("metrics.jsonl", "evaluations.jsonl")
