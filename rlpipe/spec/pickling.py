"""Pickles the user's own classes and functions for a worker, along with the source lines for its tracebacks."""

import contextlib
import io
import linecache
import marshal
import sys
from types import CodeType
from typing import Any

import cloudpickle


def dumps(value: Any) -> bytes:
    module, file = sys.modules.get(getattr(value, "__module__", None) or ""), io.BytesIO()
    with contextlib.ExitStack() as stack:
        if module and not is_findable(module.__name__) and module.__name__ != "__main__":
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(file).dump(value)
    return file.getvalue()


def is_findable(module: str) -> bool:
    """Whether another process could import the module. It could not if this one loaded it from a file's path."""
    top = module.partition(".")[0]
    return top != "__main__" and any(finder.find_spec(top, None) for finder in sys.meta_path)


class _Pickler(cloudpickle.Pickler):
    """Keeps a function's file name, which cloudpickle drops, and its source, since a notebook's cells have no file."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            return _load_code, (marshal.dumps(obj), linecache.getlines(obj.co_filename))
        return super().reducer_override(obj)


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    code = marshal.loads(data)
    if lines:  # with no time stamp, linecache never looks for the file
        linecache.cache.setdefault(code.co_filename, (sum(map(len, lines)), None, lines, code.co_filename))
    return code
