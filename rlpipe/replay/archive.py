"""Saves and loads a replay shard. Rows go into immutable chunks, so that each save writes only the new ones."""

import heapq
import itertools
import secrets
import zlib
from typing import Any

import lz4.frame
import numpy as np
import safetensors.numpy

from rlpipe.replay import links
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.sizes import bytes_per_row
from rlpipe.spec.fragment import Arrays
from rlpipe.store.buckets import REPLAY_FOLDER, Store

_CHUNK_BYTES = 64_000_000  # before compression

Record = dict[str, Any]  # JSON data, whose fields docs/run-folder.md describes


class Archive:
    def __init__(self, buffer: ReplayBuffer, store: Store) -> None:
        self._buffer, self._storage, self._store = buffer, buffer.storage, store
        self._chunks: list[Record] = []

    def save(self) -> Record:
        buffer, storage = self._buffer, self._storage
        oldest, end = storage.oldest, storage.num_added
        self._chunks = [chunk for chunk in self._chunks if chunk["end"] > oldest]
        if not self._store.is_bucket:
            self._forget_lost_chunks()
        step = max(1, _CHUNK_BYTES // bytes_per_row(storage.spec, storage.notes))
        for start in range(self._chunks[-1]["end"] if self._chunks else oldest, end, step):
            self._save_chunk(start, min(end, start + step))
        keys = np.arange(oldest, end)
        earlier = storage.earlier[keys % storage.capacity]
        # The head file is written anew at every save. It holds the priorities, which keep changing, and the links,
        # which `load` needs before it reads any chunk.
        head = self._write(
            "head",
            {
                "mass": buffer.tree.leaves[keys % storage.capacity].astype(np.float32),
                "gap": np.where(earlier >= oldest, keys - earlier, 0),
            },
        )
        return {
            "files": {file["name"]: file["crc32"] for file in (head, *self._chunks)},
            "head": head["name"],
            "chunks": list(self._chunks),
            "oldest": oldest,
            "capacity": storage.capacity,
            "alpha": buffer.alpha,
        }

    def load(self, records: list[Record], rank: int, size: int) -> None:
        """Fill an empty buffer with this learner's share of the saved shards.

        If the number of learners or the capacity has changed, whole streams are redistributed among the learners, and
        each learner keeps the newest rows that it has the capacity for.
        """
        buffer, storage = self._buffer, self._storage
        heads = [self._read(record["head"]) for record in records]
        if len(records) == size and records[rank]["capacity"] == storage.capacity:
            records, heads = [records[rank]], [heads[rank]]
            new_keys = [records[0]["oldest"] + np.arange(len(heads[0]["gap"]))]
            self._chunks = list(records[0]["chunks"])  # the keys are unchanged, so later saves reuse these chunks
        else:
            new_keys = _reshard([head["gap"] for head in heads], rank, size, storage.capacity)
        storage.num_added = max(int(keys.max(initial=-1)) for keys in new_keys) + 1
        for record, head, keys in zip(records, heads, new_keys, strict=True):
            self._load_shard(record, head, keys)
        storage.env_steps = int(np.count_nonzero(storage.flags[: storage.num_rows] & links.FINAL == 0))
        buffer.unsaved_states = set() if self._chunks else set(buffer.states)

    def _load_shard(self, record: Record, head: Arrays, keys: np.ndarray) -> None:
        """`keys` [rows] holds each saved row's new key, or NONE for a row that this learner does not load."""
        buffer, storage, capacity = self._buffer, self._storage, self._storage.capacity
        rows = np.flatnonzero(keys != links.NONE)
        slots, gap = keys[rows] % capacity, head["gap"][rows]
        earlier = np.where(gap > 0, keys[rows - gap], links.NONE)
        storage.earlier[slots], storage.later[slots] = earlier, links.NONE
        storage.later[earlier[earlier != links.NONE] % capacity] = keys[rows][earlier != links.NONE]
        states: dict[int, np.ndarray] = {}
        for chunk in record["chunks"] if len(rows) else []:
            arrays, first = self._read(chunk["name"]), chunk["start"] - record["oldest"]
            within = np.arange(max(0, first), chunk["end"] - record["oldest"])
            within = within[keys[within] != links.NONE]
            for name, column in storage.columns.items():
                column[keys[within] % capacity] = arrays[name][within - first]
            for key, state in zip(arrays.get("state_key", ()), arrays.get("state", ()), strict=True):
                if (row := key - record["oldest"]) >= 0 and keys[row] != links.NONE:
                    states[int(keys[row] % capacity)] = state.copy()
        starts = links.item_starts(storage.earlier, storage.flags, storage.oldest, keys[rows], buffer.window.before, 0)
        is_item = (head["mass"][rows] > 0) & (starts != links.NONE)
        exponent = buffer.alpha / record["alpha"] if record["alpha"] else 0
        buffer.tree.set(slots[is_item], head["mass"][rows][is_item].astype(np.float64) ** exponent)
        buffer.states.update((slot, state) for slot, state in states.items() if buffer.tree.leaves[slot] > 0)

    def _forget_lost_chunks(self) -> None:
        """Forget all chunks from the first missing file on, so that their rows are saved again.

        A file is missing if it was dropped because the disk was full, or if the user has deleted it.
        """
        whole = list(itertools.takewhile(lambda chunk: self._store.exists(chunk["name"]), self._chunks))
        if len(whole) < len(self._chunks):
            self._chunks, self._buffer.unsaved_states = whole, set(self._buffer.states)

    def _save_chunk(self, start: int, end: int) -> None:
        buffer, storage = self._buffer, self._storage
        slots = np.arange(start, end) % storage.capacity
        arrays = {name: column[slots] for name, column in storage.columns.items()}
        # A recurrent state arrives later than its row, whose chunk may already be saved. So new states go into the
        # newest chunk, which is kept at least as long as the chunks of their rows.
        is_newest = end == storage.num_added
        if is_newest and (new := sorted(buffer.unsaved_states & buffer.states.keys())):
            arrays |= {"state_key": storage.keys_of(np.array(new)), "state": np.stack([buffer.states[s] for s in new])}
        self._chunks.append(self._write("rows", arrays) | {"start": start, "end": end})
        if is_newest:
            buffer.unsaved_states.clear()

    def _write(self, kind: str, arrays: Arrays) -> Record:
        name = f"{REPLAY_FOLDER}/{kind}-{secrets.token_hex(8)}.safetensors.lz4"
        data = lz4.frame.compress(safetensors.numpy.save(arrays))
        self._store.write(name, data)
        return {"name": name, "crc32": zlib.crc32(data)}

    def _read(self, name: str) -> Arrays:
        return safetensors.numpy.load(lz4.frame.decompress(self._store.read(name)))


def _reshard(gaps: list[np.ndarray], rank: int, size: int, capacity: int) -> list[np.ndarray]:
    """For each saved shard, the new keys of its rows in this learner's buffer, or NONE for rows that it does not get.

    Every learner computes the same assignment: starting with the longest, each stream goes to the learner that has the
    fewest rows so far.
    """
    roots = [links.stream_roots(gap) for gap in gaps]
    streams = [
        (-length, shard, root)
        for shard, of_rows in enumerate(roots)
        for root, length in zip(*np.unique(of_rows, return_counts=True), strict=True)
    ]
    hands = [(0, learner) for learner in range(size)]
    mine: list[list[int]] = [[] for _ in gaps]
    for minus_length, shard, root in sorted(streams):
        held, learner = hands[0]
        heapq.heapreplace(hands, (held - minus_length, learner))
        if learner == rank:
            mine[shard].append(root)
    taken = [np.flatnonzero(np.isin(of_rows, kept)) for of_rows, kept in zip(roots, mine, strict=True)]
    ages = np.concatenate([rows / max(1, len(gap)) for rows, gap in zip(taken, gaps, strict=True)])
    places = np.argsort(np.argsort(ages, kind="stable")) - max(0, len(ages) - capacity)
    new_keys = [np.full(len(gap), links.NONE) for gap in gaps]
    for keys, rows, these in zip(new_keys, taken, np.split(places, np.cumsum([len(t) for t in taken])), strict=False):
        keys[rows] = np.maximum(these, links.NONE)
    return new_keys
