"""Pickles the user's own classes and functions for a worker, with what its tracebacks need."""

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
    """Whether another process could import it. One that was loaded from its file's path is known only here."""
    top = module.partition(".")[0]
    return top != "__main__" and any(finder.find_spec(top, None) for finder in sys.meta_path)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle drops a function's file name, and a notebook's cells are in no file."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            return _load_code, (marshal.dumps(obj), linecache.getlines(obj.co_filename))
        return super().reducer_override(obj)


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    code = marshal.loads(data)
    if lines:  # with no time stamp, linecache never looks for the file
        linecache.cache.setdefault(code.co_filename, (sum(map(len, lines)), None, lines, code.co_filename))
    return code
