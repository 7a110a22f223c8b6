"""A speed-up that rests on a private name is dropped, with a warning, when that name fails."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from rlpipe.spec.errors import describe, warn

P = ParamSpec("P")
T = TypeVar("T")

_dropped: dict[str, str] = {}  # in this process: the speed-up, and its warning


class Untraceable(RuntimeError):
    """The code that was to be recorded is at fault, and not the recorder."""


def drop(speed_up: str, error: BaseException) -> None:
    _dropped.setdefault(speed_up, warning_for(speed_up, error))


def warning_for(speed_up: str, error: BaseException) -> str:
    cause = describe(error).strip().partition("\n")[0]
    return f"going on without {speed_up}, which the installed libraries refuse: {cause}"


@contextlib.contextmanager
def optional(speed_up: str) -> Iterator[None]:
    """For the user's own process: a block that raises is left out, with a warning there and then."""
    try:
        yield
    except Exception as error:
        warn(warning_for(speed_up, error))


def dropped() -> list[str]:
    """The warnings for this process. Workers pass them on with their metrics."""
    return list(_dropped.values())


def with_fallback(speed_up: str, fast: Callable[P, T], plain: Callable[P, T]) -> Callable[P, T]:
    """`fast` until it raises, and `plain` from then on. `fast` must change nothing before it raises."""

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
