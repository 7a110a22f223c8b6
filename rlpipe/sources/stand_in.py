"""Runs an environment's methods without the environment, so that a learner opens no copy of its own."""

import inspect
import numbers
import pickle
from types import FunctionType, MethodType
from typing import Any

import gymnasium

from rlpipe.spec.pickling import dumps

_KIND, _ORIGINAL = "_stand_in_kind", "_stand_in_original"


class StandIn:
    """A proxy that has an object's methods, and copies each of the object's attributes when a method first reads it.

    Only the copied attributes are pickled. We avoid pickling the environment itself, because it may hold a connection
    or a licence, and because many environments run their constructor when they are unpickled.
    """

    def __init__(self, kind: type, attributes: dict[str, Any], original: Any = None) -> None:
        vars(self).update(attributes, **{_KIND: kind, _ORIGINAL: original})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This lets the object's methods call `super()`."""
        return vars(self)[_KIND]

    def __getattr__(self, name: str) -> Any:
        kind, original = vars(self)[_KIND], vars(self)[_ORIGINAL]
        member = inspect.getattr_static(kind, name, None)
        if isinstance(member, FunctionType | property) and name not in getattr(original, "__dict__", ()):
            return member.__get__(self, kind)
        if original is None:
            return getattr(kind, name)
        vars(self)[name] = stand_in_for(getattr(original, name))
        return vars(self)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name not in (_KIND, _ORIGINAL)}
        return _unpickled, (dumps(vars(self)[_KIND]), attributes)


def stand_in_for(value: Any) -> Any:
    """Replace an environment by its stand-in, or bind a method to its object's stand-in. Other values are unchanged."""
    if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
        return value if isinstance(value.__self__, type) else MethodType(value.__func__, _of(value.__self__))
    return _of(value) if isinstance(value, gymnasium.Env | gymnasium.vector.VectorEnv) else value


def _of(original: Any) -> StandIn:
    """Make a stand-in. Numbers and text are copied at once, in case a method reads some only on a rare branch."""
    own = getattr(original, "__dict__", {})
    plain = {name: value for name, value in own.items() if isinstance(value, numbers.Number | str | None)}
    return StandIn(type(original), plain, original)


def _unpickled(kind: bytes, attributes: dict[str, Any]) -> StandIn:
    return StandIn(pickle.loads(kind), attributes)
