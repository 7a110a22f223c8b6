"""If a speed-up depends on a library's private name and that name fails, we warn and continue without the speed-up."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from rlpipe.spec.errors import describe, warn

P = ParamSpec("P")
T = TypeVar("T")

_dropped: dict[str, str] = {}  # maps each speed-up that this process has dropped to its warning


class Untraceable(RuntimeError):
    """Recording failed because of the code being recorded, and not because of the recorder."""


def drop(speed_up: str, error: BaseException) -> None:
    _dropped.setdefault(speed_up, warning_for(speed_up, error))


def warning_for(speed_up: str, error: BaseException) -> str:
    cause = describe(error).strip().partition("\n")[0]
    return f"going on without {speed_up}, which the installed libraries refuse: {cause}"


@contextlib.contextmanager
def optional(speed_up: str) -> Iterator[None]:
    """If the block raises, warn at once and carry on. Use it in the user's process, where a warning is seen."""
    try:
        yield
    except Exception as error:
        warn(warning_for(speed_up, error))


def dropped() -> list[str]:
    """The warnings about the speed-ups that this process has dropped. Workers send them along with their metrics."""
    return list(_dropped.values())


def with_fallback(speed_up: str, fast: Callable[P, T], plain: Callable[P, T]) -> Callable[P, T]:
    """A function that calls `fast` until it first raises, and `plain` from then on.

    `fast` must have no side effects before it raises, since `plain` then repeats the call.
    """

    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if speed_up not in _dropped:
            try:
                return fast(*arguments, **options)
            except Exception as error:
                result = plain(*arguments, **options)  # if this raises too, the fault is the caller's
                drop(speed_up, error)
                return result
        return plain(*arguments, **options)

    return call
