"""How kernels read and write the entries of tensors."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from rlpipe.engine.native.language import DOUBLE, FLOAT, INTEGER, TRUTH, Value, alike, assign, type_of, write

# The LLVM type in which each dtype is stored. Kernels widen all integers and booleans to int64 to compute with them.
STORED = {
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
    torch.complex64: FLOAT,
    torch.int64: INTEGER,
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i8",
}


def computed_kind(dtype: torch.dtype) -> str:
    return STORED[dtype] if dtype.is_floating_point or dtype.is_complex else INTEGER


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __mul__(self, other: "Complex") -> "Complex":
        real = self.real * other.real - self.imaginary * other.imaginary
        return Complex(real, self.real * other.imaginary + self.imaginary * other.real)

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imaginary)


@dataclass(frozen=True)
class Pointer:
    """The address of `lanes` entries, which lie `step` entries apart. No bound is checked."""

    address: Value
    dtype: torch.dtype
    lanes: int = 1
    step: Any = 1

    def __add__(self, entries: Any) -> "Pointer":
        entry = f"[{self.dtype.itemsize} x i8]"
        return replace(self, address=assign(f"getelementptr {entry}, {self.address}, {alike(entries)[0]}", "ptr"))

    def __getitem__(self, index: Any) -> Any:
        return (self + index).load()

    def __setitem__(self, index: Any, value: Any) -> None:
        (self + index).store(value)

    def wide(self, lanes: int) -> "Pointer":
        """A pointer to the same address that reads and writes `lanes` adjacent entries at once."""
        return replace(self, lanes=lanes, step=1)

    def load(self) -> Any:
        if self.dtype.is_complex:
            return self._load_complex()
        kind = STORED[self.dtype]
        if self._is_packed:
            raw = assign(f"load {type_of(kind, self.lanes)}, {self.address}, align 1", kind, self.lanes)
        elif self.step == 0:
            raw = assign(f"load {kind}, {self.address}", kind).spread(self.lanes)
        else:
            raw = Value("poison", kind, self.lanes)
            for lane in range(self.lanes):
                raw = raw.with_lane(lane, assign(f"load {kind}, {(self + self.step * lane).address}", kind))
        raw = raw.to(TRUTH) if self.dtype == torch.bool else raw
        return raw.to(computed_kind(self.dtype), signed=self.dtype != torch.uint8)

    def store(self, value: Any) -> None:
        if self.dtype.is_complex:
            return self._store_complex(value)
        (raw,) = alike(value)
        raw = raw.to(TRUTH if self.dtype == torch.bool else computed_kind(self.dtype))
        raw = raw.to(STORED[self.dtype]).spread(self.lanes)
        if self._is_packed:
            return write(f"store {raw}, {self.address}, align 1")
        for lane in range(self.lanes):
            write(f"store {raw.lane(lane)}, {(self + self.step * lane).address}")

    @property
    def _is_packed(self) -> bool:
        return self.lanes == 1 or self.step == 1

    def _load_complex(self) -> Complex:
        if not self._is_packed:
            floats = Pointer(self.address, torch.float32, self.lanes, self.step * 2)
            return Complex(floats[0], floats[1])
        both = Pointer(self.address, torch.float32, 2 * self.lanes).load()
        return Complex(*(both.shuffle(both, range(part, both.lanes, 2)) for part in (0, 1)))

    def _store_complex(self, value: Complex) -> None:
        if self.lanes == 1 or not self._is_packed:
            floats = Pointer(self.address, torch.float32, self.lanes, self.step * 2)
            floats[0], floats[1] = value.real, value.imaginary
        else:
            places = [lane + part * self.lanes for lane in range(self.lanes) for part in (0, 1)]
            Pointer(self.address, torch.float32, len(places)).store(value.real.shuffle(value.imaginary, places))
