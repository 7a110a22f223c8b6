"""Finds the user's own classes and functions by their `_target_`."""

import importlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, Self

from rlpipe.spec.errors import ConfigError, describe
from rlpipe.spec.pickling import dumps

LOCAL = "<local>"  # stands in the name of an object that no import can rebuild


class Given(str):
    """A `_target_` that brings its object along, for one that workers could not import.

    It is the name in every file, and holds the object only in memory and on the way to a worker. There it is
    unpickled at first use, once the user's folders can be imported from.
    """

    _key = "_target_"
    _object: Any = None
    _pickled: bytes | None = None

    @classmethod
    def of(cls, key: str, name: str, value: Any) -> Self:
        """`key` is what the user knows it by."""
        given = cls(name)
        given._key, given._object = key, value
        return given

    def pack(self) -> bytes:
        """The object as it travels, which one in a single process never needs to. Raises ConfigError if it cannot."""
        if self._pickled is None:
            try:
                self._pickled = dumps(self._object)
            except Exception as error:
                raise ConfigError(
                    f"{self._key} ({self}) cannot be sent to the workers: {type(error).__name__}: {error}.\n"
                    "It refers to something that only this process has. Create open files, locks and connections "
                    "inside it, when they are first needed, or use cluster=inline."
                ) from error
        return self._pickled

    def load(self) -> Any:
        if self._object is None:
            self._object = pickle.loads(self.pack())
        return self._object

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),), {"_pickled": self.pack()}

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def is_local(target: str) -> bool:
    """Whether only the script or notebook that named it has the object."""
    return target.startswith("__main__.") or LOCAL in target


def as_target(value: Any) -> str:
    """`str` would leave a `Given`'s object behind."""
    return value if isinstance(value, str) else str(value)


def targets_in(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The key and the `_target_` of each class or function that a config names, whether it is checked yet or not."""
    yield from ((key, holder["_target_"]) for key, holder in holders_in(config))
    opponent = config["evaluation"].get("opponent") if isinstance(config.get("evaluation"), dict) else None
    if isinstance(opponent, str) and "/" not in opponent:  # a run's folder has one
        yield "evaluation.opponent", opponent


def holders_in(config: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The same, with the mapping that holds each `_target_`. A wrapper that is a bare name gets a new one."""

    def below(section: str, name: str) -> Any:
        return config[section].get(name) if isinstance(config.get(section), dict) else None

    found = [(f"{section}._target_", config.get(section)) for section in ("algorithm", "network", "env")]
    found.append(("algorithm.core._target_", below("algorithm", "core")))
    for key, entries in [("env.wrappers", below("env", "wrappers")), ("callbacks", config.get("callbacks"))]:
        if isinstance(entries, list):
            found += [(key, {"_target_": entry} if isinstance(entry, str) else entry) for entry in entries]
    return ((key, each) for key, each in found if isinstance(each, dict) and isinstance(each.get("_target_"), str))


def import_target(key: str, target: str) -> Any:
    module, _, name = target.rpartition(".")
    try:
        if isinstance(target, Given):
            return target.load()
        if LOCAL in target:
            raise ImportError("only the process that made it had it")
        return getattr(importlib.import_module(module), name)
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
