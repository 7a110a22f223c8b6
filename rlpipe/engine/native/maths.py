"""Maths functions for kernels. Each propagates NaN, as torch does, so that a diverged loss is noticed."""

import math
from typing import Any

from rlpipe.engine.native.language import FLOAT, Value, alike, call, intrinsic, select

_ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest whole number in the lowest bits
_LOG_2_HEAD = 0.693359375  # it has so few bits that its product with any exponent is exact


def multiply_add(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c` for floats, in one instruction where the CPU has one."""
    return intrinsic("fmuladd", a, b, c)


def at_least(x: Value, floor: Any) -> Value:
    return select(x < floor, floor, x)


def at_most(x: Value, ceiling: Any) -> Value:
    return select(x > ceiling, ceiling, x)


def maximum(a: Value, b: Value) -> Value:
    """The larger value. Unlike `at_least`, it also propagates a NaN in its second argument."""
    return select((a < b) | b.differs(b), b, a)


def minimum(a: Value, b: Value) -> Value:
    return select((a > b) | b.differs(b), b, a)


def absolute(x: Value) -> Value:
    return intrinsic("fabs", x) if x.is_float else select(x < 0, -x, x)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def from_c(name: str, *operands: Any) -> Value:
    """Call a function of the C library on each lane in turn."""
    first, *_ = values = alike(*operands)
    name += "f" * (first.kind == FLOAT)
    result = Value("poison", first.kind, first.lanes)
    for lane in range(first.lanes):
        found = call(name, first.kind, *(each.lane(lane) for each in values))
        result = found if first.lanes == 1 else result.with_lane(lane, found)
    return result


def exp(x: Value) -> Value:
    if x.kind != FLOAT:
        return from_c("exp", x)
    rest, exponent = _split(at_most(at_least(x, -110), 89))
    half = exponent >> 1  # 2 ** exponent may not fit a float32, so it is applied in two halves
    return (rest + 1) * _power_of_two(half) * _power_of_two(exponent - half)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    """Compute tanh from `exp(2 x) - 1`, which is evaluated like `expm1` so that it keeps its precision near 0."""
    if x.kind != FLOAT:
        return from_c("tanh", x)
    rest, exponent = _split(2 * at_most(at_least(x, -10), 10))
    scale = _power_of_two(exponent)
    growth = multiply_add(rest, scale, scale - 1)
    return growth / (growth + 2)


def _split(x: Value) -> tuple[Value, Value]:
    """A float `rest` and an int32 `exponent`, such that `exp(x) = (1 + rest) * 2 ** exponent`."""
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    small = multiply_add(whole, _LOG_2_HEAD - math.log(2), multiply_add(whole, -_LOG_2_HEAD, x))
    series: Any = 1 / math.factorial(7)
    for power in range(6, 0, -1):
        series = multiply_add(small, series, 1 / math.factorial(power))
    return series * small, shifted.bits_as("i32") - alike(x, _ROUNDER)[1].bits_as("i32")


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bits_as(FLOAT)
