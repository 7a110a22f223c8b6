"""Finds the user's own classes and functions by their `_target_`."""

import importlib
import pickle
from typing import Any, Self

from rlpipe.core.errors import ConfigError, describe


class Given(str):
    """A `_target_` that brings its object along, for one that workers could not import.

    It is the name in every file, and holds the object only in memory and on the way to a worker. There it is
    unpickled at first use, once the user's folders can be imported from.
    """

    _object: Any = None
    _pickled: bytes

    @classmethod
    def of(cls, key: str, name: str, value: Any) -> Self:
        """`key` is what the user knows it by. Raises ConfigError if it cannot travel."""
        import cloudpickle

        given = cls(name)
        try:
            given._object, given._pickled = value, cloudpickle.dumps(value)
        except Exception as error:
            raise ConfigError(
                f"{key} ({name}) cannot be sent to the workers: {describe(error)}.\n"
                "It refers to something that only this process has. Create open files, locks and connections inside it."
            ) from error
        return given

    def load(self) -> Any:
        if self._object is None:
            self._object = pickle.loads(self._pickled)
        return self._object

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), {"_pickled": self._pickled}

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def as_target(value: Any) -> str:
    """`str` would leave a `Given`'s object behind."""
    return value if isinstance(value, str) else str(value)


def import_target(key: str, target: str) -> Any:
    module, _, name = target.rpartition(".")
    try:
        return target.load() if isinstance(target, Given) else getattr(importlib.import_module(module), name)
    except Exception as error:
        raise ConfigError(
            f"{key}={target} does not import: {describe(error)}.\n"
            "Write it as module.Class, with the module in the working directory or installed."
        ) from error


def import_subclass(key: str, target: str, base: type, public_name: str) -> Any:
    kind = import_target(key, target)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise ConfigError(f"{key}={target} is not a subclass of rlpipe.{public_name}.")
    return kind
