"""Sets environment variables for the length of a block.

Unlike `mock.patch.dict`, it does not undo the changes that the caller makes in the meantime.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def undone_by(stack: contextlib.ExitStack) -> Iterator[None]:
    """Undo the block's changes to environment variables when `stack` closes, except those changed again by then."""
    before = dict(os.environ)
    try:
        yield
    finally:
        stack.callback(_undo, before, dict(os.environ))


@contextlib.contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with undone_by(stack):
            os.environ.update(values)
        yield


def _undo(before: dict[str, str], after: dict[str, str]) -> None:
    for name in before.keys() | after.keys():
        if before.get(name) != after.get(name) == os.environ.get(name):
            if name in before:
                os.environ[name] = before[name]
            else:
                del os.environ[name]
