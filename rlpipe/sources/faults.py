"""Turns an environment's faults into messages for the user, whether it has one agent or several."""

import contextlib
import reprlib
import traceback
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any

import gymnasium
import numpy as np

from rlpipe.spec.errors import ConfigError, RunError, describe, users_traceback

_BAD_ARGUMENTS = (TypeError, ValueError, KeyError, AssertionError, ImportError, gymnasium.error.Error)
_RETURNS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}


class InterfaceError(RunError):
    """The environment has violated its interface or given an invalid mask. A restart would not help."""


class UndeclaredMask(InterfaceError):
    """The observations hold an action mask that their space omits. The message is the value for `env.mask_beside`."""


class MaskError(RunError):
    """An invalid mask. The message completes the sentence "the environment has a wrong action mask: ..."."""


@contextlib.contextmanager
def creating(name: str) -> Iterator[None]:
    """Turn an exception from an environment's module, constructor or wrappers into our error, with its traceback."""
    try:
        yield
    except InterfaceError as error:
        raise ConfigError(str(error)) from None
    except ConfigError as error:
        if error.__cause__ is None:
            raise
        raise type(error)(with_traceback(str(error), error.__cause__)) from error.__cause__  # an import has failed
    except (Exception, SystemExit) as error:
        cause = as_first_raised(error)
        message = f"the environment {name} could not be created: {describe(cause)}"
        if isinstance(cause, _BAD_ARGUMENTS):
            cure = "Check env.kwargs and the packages that it needs."
            raise ConfigError(with_traceback(f"{message}\n{cure}", cause)) from cause
        raise RunError(with_traceback(message, cause)) from cause


def as_first_raised(error: BaseException) -> BaseException:
    """Recover the TypeError that an environment's constructor raised.

    Gymnasium replaces that error with one that lacks its traceback and quotes every argument.
    """
    if " was raised from the environment creator" not in str(error) or error.__context__ is None:
        return error
    first = as_first_raised(error.__context__)
    joined = first.__traceback__
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))[:-1]):  # both have the last frame
        joined = TracebackType(joined, frame, -1, line)
    return first.with_traceback(joined)


def with_traceback(message: str, error: BaseException) -> str:
    """Append the traceback to a message, since before a run starts there is no folder to hold an error.txt."""
    return f"{message}\n{users_traceback(error)}".rstrip()


def unpacked(given: Any, method: str, name: str) -> Any:
    """Return the result of `reset` or `step`, after checking that it has the right length and ends with a dict."""
    items = _RETURNS[method]
    if isinstance(given, tuple | list) and len(given) == len(items) and isinstance(given[-1], Mapping):
        return given
    is_old = method == "reset" or (isinstance(given, tuple | list) and len(given) == len(items) - 1)
    raise InterfaceError(
        f"the {method} of {name} returned {described(given)}.\n"
        f"Expected ({', '.join(items)}), with a dict as the info." + " Gym's old interface had fewer." * is_old
    )


def described(value: Any, depth: int = 2) -> str:
    """The type and shape of something that an environment has returned, for a message."""
    kind = type(value).__name__
    if getattr(value, "shape", None):
        return f"{'an array' if isinstance(value, np.ndarray) else f'a {kind}'} of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a {kind} with the keys {reprlib.repr(list(value))}"
    if isinstance(value, tuple | list):
        shown = f" ({'; '.join(described(item, depth - 1) for item in value)})" if depth and 0 < len(value) < 7 else ""
        return f"a {kind} of {len(value)}{shown}"
    return reprlib.repr(value)
