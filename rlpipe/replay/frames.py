"""A column of individually compressed frames. Compiled loops call liblz4, so a frame needs no Python object."""

import math
from typing import Any

import numpy as np
from numba import njit

from rlpipe.compat.lz4_library import lz4_functions

_BYTES_PER_SLOT = 8 + 4 + 4


class Frames:
    """A replacement for a uint8 NumPy array that is indexed by arrays of slots. Unwritten slots read as zeros.

    The frames of one write share a block of memory, which is freed when the last of them is overwritten.
    """

    def __init__(self, slots: int, shape: tuple[int, ...]) -> None:
        functions = lz4_functions()
        assert functions is not None
        self._compress, self._decompress = functions
        self._shape, self._size = shape, math.prod(shape)
        self._address, self._length = np.zeros(slots, np.uint64), np.zeros(slots, np.int32)
        self._block_of = np.zeros(slots, np.int32)  # each slot's key in `_blocks`, or 0 if it was never written
        self._blocks: dict[int, tuple[np.ndarray, int]] = {}  # each block's memory, and how many slots use it
        self._writes = 0
        self._scratch = np.empty(0, np.uint8)
        self.nbytes = 0

    def __setitem__(self, slots: np.ndarray, frames: np.ndarray) -> None:  # [...], [..., *shape]
        slots, frames = slots.ravel(), np.ascontiguousarray(frames, np.uint8).reshape(-1, self._size)
        if not len(slots):
            return
        most = self._size + self._size // 255 + 16  # LZ4's worst case
        if len(self._scratch) < len(slots) * most:
            self._scratch = np.empty(len(slots) * most, np.uint8)
        ends = _pack(self._compress, frames, self._scratch, most)
        block, lengths = self._scratch[: ends[-1]].copy(), np.diff(ends, prepend=0)
        self._release(slots)
        self._writes = self._writes % (2**31 - 1) + 1
        self._blocks[self._writes] = block, len(slots)
        self._address[slots], self._length[slots] = block.ctypes.data + ends - lengths, lengths
        self._block_of[slots] = self._writes
        self.nbytes += block.nbytes + _BYTES_PER_SLOT * len(slots)

    def __getitem__(self, slots: np.ndarray) -> np.ndarray:  # [N] -> [N, *shape]
        frames = np.empty((len(slots), self._size), np.uint8)
        _unpack(self._decompress, self._address[slots], self._length[slots], frames)
        return frames.reshape(-1, *self._shape)

    def _release(self, slots: np.ndarray) -> None:
        numbers, counts = np.unique(self._block_of[slots], return_counts=True)
        for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            if number:
                block, users = self._blocks.pop(number)
                self.nbytes -= _BYTES_PER_SLOT * count + block.nbytes * (users == count)
                if users > count:
                    self._blocks[number] = block, users - count


@njit(cache=True, nogil=True)
def _pack(compress: Any, frames: np.ndarray, out: np.ndarray, most: int) -> np.ndarray:  # [N, P] -> ends [N]
    ends, end = np.empty(len(frames), np.int64), 0
    for i in range(len(frames)):
        end += compress(frames[i].ctypes.data, out[end:].ctypes.data, frames.shape[1], most)
        ends[i] = end
    return ends


@njit(cache=True, nogil=True)
def _unpack(decompress: Any, addresses: np.ndarray, lengths: np.ndarray, frames: np.ndarray) -> None:
    for i in range(len(frames)):
        if lengths[i] == 0:
            frames[i] = 0
        elif decompress(addresses[i], frames[i].ctypes.data, lengths[i], frames.shape[1]) != frames.shape[1]:
            raise RuntimeError("a stored frame is damaged")
