"""Vector instructions for compiled loops. numba would not find these itself, and has no public way to ask for them.

Their arrays are contiguous, and no bound is checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic

LANES, BITS = 16, 64


def _address(context: Any, builder: Any, signature: Any, arguments: Any, array: int, index: int, count: int) -> Any:
    """Of `count` entries, in the argument numbered `array` from that numbered `index`."""
    kind = signature.args[array]
    data = context.make_array(kind)(context, builder, arguments[array]).data
    vector = ir.VectorType(context.get_data_type(kind.dtype), count)
    return builder.bitcast(builder.gep(data, [arguments[index]]), vector.as_pointer())


def _add_scaled(typing: Any, target: Any, at: Any, source: Any, start: Any, factor: Any) -> Any:
    """`target[at:][:LANES] += factor * source[start:][:LANES]`, in float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        into, out_of = (_address(context, builder, signature, arguments, i, i + 1, LANES) for i in (0, 2))
        factors = builder.insert_element(ir.VectorType(ir.FloatType(), LANES)(None), arguments[4], ir.IntType(32)(0))
        factors = builder.shuffle_vector(factors, factors, ir.VectorType(ir.IntType(32), LANES)(None))
        product = builder.fmul(factors, builder.load(out_of, align=4), flags=["contract"])
        builder.store(builder.fadd(builder.load(into, align=4), product, flags=["contract"]), into, align=4)
        return context.get_dummy_value()

    return types.void(target, types.int64, source, types.int64, types.float32), generate


def _differing(typing: Any, pixels: Any, usual: Any, at: Any) -> Any:
    """A number whose bit i says whether the byte `pixels[at + i]` differs from the float32 `usual[at + i]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        found, expected = (
            builder.load(_address(context, builder, signature, arguments, i, 2, BITS), align=1) for i in (0, 1)
        )
        return builder.bitcast(
            builder.fcmp_unordered("!=", builder.uitofp(found, expected.type), expected), ir.IntType(BITS)
        )

    return types.uint64(pixels, usual, types.int64), generate


add_scaled: Any = intrinsic(_add_scaled)
differing: Any = intrinsic(_differing)
trailing_zeros: Any = numbers.trailing_zeros
