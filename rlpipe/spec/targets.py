"""Finds the user's own classes and functions by their `_target_`."""

import importlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, Self

from rlpipe.spec.errors import ConfigError, describe
from rlpipe.spec.pickling import dumps

LOCAL = "<local>"  # this appears in the name of an object that cannot be imported


class Given(str):
    """A `_target_` string that carries its object with it, for objects that workers could not import.

    Files hold only the string. The object exists in memory, and is pickled when it is sent to a worker. The worker
    unpickles it at its first use, by which time the user's folders are on sys.path.
    """

    _key = "_target_"
    _object: Any = None
    _pickled: bytes | None = None

    @classmethod
    def of(cls, key: str, name: str, value: Any) -> Self:
        """Attach `value` to `name`. `key` is the setting or argument that error messages name."""
        given = cls(name)
        given._key, given._object = key, value
        return given

    def pack(self) -> bytes:
        """Pickle the object for a worker, or raise ConfigError. A run in a single process never needs this."""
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
    """Whether the object exists only in the script or notebook that named it."""
    return target.startswith("__main__.") or LOCAL in target


def as_target(value: Any) -> str:
    """Convert a value to text, but keep a `Given` as it is, since `str` would drop its object."""
    return value if isinstance(value, str) else str(value)


def targets_in(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The key and the `_target_` of each class or function that a config names. The config need not be validated."""
    yield from ((key, holder["_target_"]) for key, holder in holders_in(config))
    opponent = config["evaluation"].get("opponent") if isinstance(config.get("evaluation"), dict) else None
    if isinstance(opponent, str) and "/" not in opponent:  # a name with a slash is a run's folder
        yield "evaluation.opponent", opponent


def holders_in(config: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The key of each `_target_` in a config, and the mapping that holds it.

    A wrapper or callback that is given as a bare name gets a temporary mapping, which is not part of the config.
    """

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
