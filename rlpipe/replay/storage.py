"""A ring buffer of rows from many streams, in which each row is stored once."""

from collections.abc import Mapping

import numpy as np
from numba import njit
from torch import Tensor

from rlpipe.replay import links
from rlpipe.replay.frames import Frames
from rlpipe.replay.on_device import OnDevice
from rlpipe.replay.sizes import bytes_per_row, is_compressed, plain_columns
from rlpipe.spec.fragment import Arrays, Column, Fragment
from rlpipe.spec.spaces import EnvSpec


class Storage:
    """Rows are overwritten in the order of their arrival, so a slow or dead runner reserves no space.

    Each row is linked to the previous and the next row of its stream. One extra slot after the ring always stays blank.
    It stands in for every row outside an episode: it has zero frames and zero reward, and is marked as final.
    """

    def __init__(
        self, spec: EnvSpec, capacity: int, compress: bool, notes: Mapping[str, Column], device: str | None = None
    ) -> None:
        """With a `device`, observations are stored uncompressed in that device's memory."""
        compress = compress and device is None
        self.spec, self.notes = spec, notes
        self.capacity = self.blank = capacity
        self.num_added = 0
        self.env_steps = 0  # the number of stored rows that are not final
        self.obs: dict[str, np.ndarray | Frames | OnDevice] = {}
        for part in spec.parts:
            if is_compressed(part, compress):
                self.obs[part.name] = Frames(capacity + 1, part.stored_shape)
            else:
                shape = (capacity + 1, *part.stored_shape)
                self.obs[part.name] = OnDevice(shape[0], part, device) if device else np.zeros(shape, part.dtype)
                self.obs[part.name][np.array([self.blank])] = part.newest(part.blank(1))
        self._row_bytes = bytes_per_row(spec, notes, compress)
        plain = {name: column.zeros(capacity + 1) for name, column in plain_columns(spec, notes).items()}
        self.columns = self.obs | plain  # keyed by the names that they have in a saved replay
        self.action, self.reward, self.flags = plain["action"], plain["reward"], plain["flags"]
        self.flags[self.blank] = links.FINAL
        self.earlier = np.zeros(capacity, np.int64)
        self.later = np.zeros(capacity, np.int64)
        # For each runner, the offset that its next fragment should have, and the keys [B] of its last rows.
        self._tails: dict[int, tuple[int, np.ndarray]] = {}

    @property
    def oldest(self) -> int:
        return max(0, self.num_added - self.capacity)

    @property
    def num_rows(self) -> int:
        return self.num_added - self.oldest

    @property
    def nbytes(self) -> int:
        """The memory in use. Slots that were never written do not count, since no memory is committed for them yet."""
        frames = sum(column.nbytes for column in self.obs.values() if isinstance(column, Frames))
        return self.num_rows * self._row_bytes + frames

    def keys_of(self, slots: np.ndarray) -> np.ndarray:
        return links.keys_of(slots, self.oldest, self.capacity)

    def slots_to_lose(self, rows: int) -> np.ndarray:
        """The occupied slots that will be overwritten if this many more rows are added."""
        return np.arange(self.oldest, max(0, self.num_added + rows - self.capacity)) % self.capacity

    def add(self, fragment: Fragment) -> np.ndarray:
        """Copy a fragment in, and return its rows' keys [T, B]."""
        length, width = fragment.final.shape
        if length * width > self.capacity:
            raise ValueError(f"a fragment of {length * width} rows does not fit a replay of {self.capacity}")
        lost = self.slots_to_lose(length * width)
        self.env_steps += fragment.env_steps - int(np.count_nonzero(self.flags[lost] & links.FINAL == 0))
        # Each stream's rows get consecutive slots, so that following the links mostly stays within a few cache lines.
        keys = self.num_added + np.arange(length * width).reshape(width, length).T
        slots = keys % self.capacity
        self.num_added += length * width

        flags = fragment.first * links.FIRST | fragment.terminated * links.TERMINATED | fragment.final * links.FINAL
        arrays = fragment.arrays() | fragment.obs | {"flags": flags}
        for name, column in self.columns.items():
            column[slots] = arrays[name]
        self.earlier[slots] = keys - 1
        self.later[slots] = keys + 1
        self.earlier[slots[0]] = self.later[slots[-1]] = links.NONE

        # Link the fragment to its runner's previous one. After a restart or a lost fragment the offsets disagree, so
        # the two are left unlinked.
        offset, tail = self._tails.get(fragment.runner, (None, keys[0]))
        if offset == fragment.offset:
            stored = tail >= self.oldest
            self.earlier[slots[0]] = tail
            self.later[tail[stored] % self.capacity] = keys[0][stored]
        self._tails[fragment.runner] = (fragment.offset + length, keys[-1])
        return keys

    def windows(self, slots: np.ndarray, before: int, after: int) -> np.ndarray:  # [N] -> [before + 1 + after, N]
        return links.windows(self.earlier, self.later, self.flags, slots, before, after)

    def ahead(self, slots: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [N] each
        """The slots that lie `steps` rows later, and the steps taken to reach them. See `links.ahead`."""
        return links.ahead(self.later, self.flags, self.oldest, slots, steps.astype(np.int64, copy=False))

    def n_steps(self, window: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The n-step returns [B], their discounts [B], and the slots [stack, B] of the frames to bootstrap from.

        `window` [stack + n, B] is a result of `windows`.
        """
        return links.n_steps(self.reward, self.flags, window, self.spec.frame_stack, gamma)

    def ends_at(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # [...] each
        """Whether each row terminated its episode, and whether it is final."""
        flags = self.flags[slots]
        return flags & links.TERMINATED > 0, flags & links.FINAL > 0

    def notes_at(self, slots: np.ndarray) -> Arrays:  # [...] -> [..., *shape]
        return {name: self.columns[f"notes:{name}"][slots] for name in self.notes}

    def observations(self, history: np.ndarray) -> dict[str, np.ndarray | Tensor]:
        """Whole observations [N, ...] from the slots of their frames [frame_stack, N], oldest first."""
        obs: dict[str, np.ndarray | Tensor] = {}
        for part in self.spec.parts:
            stored, slots = self.obs[part.name], history[-part.stack :]
            if part.repeats_first:
                slots = slots.copy()
                for older, newer in zip(slots[-2::-1], slots[:0:-1], strict=True):
                    np.copyto(older, newer, where=older == self.blank)
            if isinstance(stored, OnDevice):
                obs[part.name] = stored.stacks(slots)
                continue
            if isinstance(stored, Frames):  # decompress each frame once, however many stacks contain it
                needed, places = np.unique(slots, return_inverse=True)
                stored, slots = stored[needed], places.reshape(slots.shape)
            if part.stack == 1:
                obs[part.name] = stored.take(slots[0], axis=0)
            else:
                stack = _stack_four if part.stack == 4 and part.dtype == "uint8" else _stack
                stacked = stack(stored.reshape(len(stored), -1), np.ascontiguousarray(slots))
                obs[part.name] = stacked.view(part.dtype).reshape(-1, *part.shape)
        return obs


def _stack(frames: np.ndarray, history: np.ndarray) -> np.ndarray:  # [slots, P], [K, N] -> [N, P, K]
    return np.stack([frames[slots] for slots in history], -1)


@njit(cache=True, nogil=True)
def _stack_four(frames: np.ndarray, history: np.ndarray) -> np.ndarray:
    """A faster `_stack` for four uint8 frames, as on Atari.

    It writes the four bytes of each pixel as one little-endian word, which lets the compiler vectorise the loop.
    """
    words = np.empty((history.shape[1], frames.shape[1]), np.uint32)
    for i in range(history.shape[1]):
        a, b, c, d = frames[history[0, i]], frames[history[1, i]], frames[history[2, i]], frames[history[3, i]]
        out = words[i]
        for p in range(len(out)):
            out[p] = np.uint32(a[p]) | np.uint32(b[p]) << 8 | np.uint32(c[p]) << 16 | np.uint32(d[p]) << 24
    return words
