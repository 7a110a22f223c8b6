"""The C functions inside the lz4 package, which compiled loops can call without a Python object for each frame."""

import ctypes
import functools
from typing import Any

from rlpipe.compat.fallbacks import drop


@functools.cache
def lz4_functions() -> tuple[Any, Any] | None:
    """The functions that compress and decompress, or None if this build of lz4 does not export them."""
    try:
        from lz4.block import _block

        library = ctypes.CDLL(_block.__file__)
        functions = library.LZ4_compress_default, library.LZ4_decompress_safe
    except Exception as error:
        drop("compressed frames", error)
        return None
    for function in functions:
        function.argtypes, function.restype = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 2, ctypes.c_int
    return functions
