"""A CPU prefetch instruction, for compiled loops over a replay that is far larger than the caches.

numba has no public way to emit one.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from rlpipe.compat.fallbacks import drop


def _emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    from llvmlite import ir
    from numba.core import cgutils

    pointer, number = cgutils.voidptr_t, ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
    hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    address = builder.bitcast(builder.gep(data, [arguments[1]]), pointer)
    builder.call(hint, [address, number(0), number(3), number(1)])  # a read, of data, to keep in every cache


def _prefetch(typing: Any, array: Any, index: Any) -> Any:
    """`prefetch(array, index)` starts to load that entry of a contiguous array, and does not wait for it."""

    def generate(context: Any, *others: Any) -> Any:
        try:
            _emit(context, *others)
        except Exception as error:
            drop("prefetching", error)
        return context.get_dummy_value()

    return types.void(array, index), generate


prefetch: Any = intrinsic(_prefetch)
