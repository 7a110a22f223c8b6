"""The engine's description of a tensor: a buffer, an offset, a shape and strides, without the values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory.

    A held buffer is existing storage, such as a network's weights. For any other buffer, the program assigns memory
    only for the steps during which it is in use.
    """

    nbytes: int
    held: torch.UntypedStorage | None = None


@dataclass(frozen=True, slots=True)
class View:
    """A strided view of a buffer. The offset and the strides count entries, and not bytes."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conjugate: bool = False

    @classmethod
    def of(cls, tensor: Tensor, buffer: Buffer) -> "View":
        offset = int(tensor.storage_offset())
        return cls(buffer, tensor.dtype, offset, tuple(tensor.shape), tensor.stride(), tensor.is_conj())

    @classmethod
    def holding(cls, tensor: Tensor) -> "View":
        storage = tensor.untyped_storage()
        return cls.of(tensor, Buffer(storage.nbytes(), storage))

    @classmethod
    def new(cls, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> "View":
        return cls(Buffer(math.prod(shape) * dtype.itemsize), dtype, 0, tuple(shape), _packed_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[tuple[int, int], ...]:
        """The length and stride of each axis whose length is not 1. Only those axes affect the layout in memory."""
        return tuple((length, stride) for length, stride in zip(self.shape, self.strides, strict=True) if length != 1)

    @property
    def is_contiguous(self) -> bool:
        return self.order == replace(self, strides=_packed_strides(self.shape)).order

    @property
    def is_dense(self) -> bool:
        """Whether it is contiguous in some order of its axes."""
        return self.permute(*sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])).is_contiguous

    @property
    def fills_buffer(self) -> bool:
        return self.size * self.dtype.itemsize == self.buffer.nbytes and self.is_dense

    def may_overlap(self, other: "View") -> bool:
        """False only if the two views surely share no entry."""
        if self.buffer is not other.buffer or self.dtype != other.dtype:
            return self.buffer is other.buffer
        return bool(np.intersect1d(self.offsets() + self.offset, other.offsets() + other.offset).size)

    def offsets(self) -> np.ndarray:  # [size]
        """Each entry's offset in memory, relative to the first entry."""
        offsets = np.zeros(1, np.int64)
        for length, stride in zip(self.shape, self.strides, strict=True):
            offsets = (offsets[:, None] + np.arange(length) * stride).ravel()
        return offsets

    def laid_out(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.buffer, self.dtype, self.offset + shift, tuple(shape), tuple(strides), self.is_conjugate)

    def reshape(self, *shape: int) -> "View":
        assert self.is_contiguous and math.prod(shape) == self.size
        return self.laid_out(shape, _packed_strides(shape))

    def permute(self, *axes: int) -> "View":
        return self.laid_out([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.laid_out(shape, strides, start * self.strides[axis])

    def unsqueeze(self, axis: int) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        axis %= len(shape) + 1
        return self.laid_out([*shape[:axis], 1, *shape[axis:]], [*strides[:axis], 0, *strides[axis:]])

    def expand(self, shape: Sequence[int]) -> "View":
        if shape == self.shape:
            return self
        strides = [0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return self.laid_out(shape, [0] * (len(shape) - len(strides)) + strides)


def _packed_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def views_in(nest: Any) -> Iterator[View]:
    """The views in nested tuples, lists and dicts."""
    if isinstance(nest, View):
        yield nest
    elif isinstance(nest, tuple | list | dict):
        for each in nest.values() if isinstance(nest, dict) else nest:
            yield from views_in(each)


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """Merge the axes of several views of one shape into as few nested loops as possible.

    Returns each loop's length and each view's stride in it, outermost loop first. The loops are ordered by the first
    view's strides.
    """
    axes = [(length, steps) for length, *steps in zip(shape, *strides, strict=True) if length != 1]
    merged: list[tuple[int, tuple[int, ...]]] = []
    for length, steps in sorted(axes, key=lambda axis: -abs(axis[1][0])):
        if merged and all(outer == length * step for outer, step in zip(merged[-1][1], steps, strict=True)):
            length *= merged.pop()[0]
        merged.append((length, tuple(steps)))
    return merged or [(1, (1,) * len(strides))]
