"""Reads overrides that are given as a dict of Python values, with dotted keys or nested dicts."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import PurePath
from typing import Any

import numpy as np

from rlpipe.spec.errors import ConfigError
from rlpipe.spec.objects import KEYS, target_of

_KEYWORDS = ("kwargs", "options")  # the keys below these belong to the user, so we do not split them at dots


@dataclass(frozen=True)
class Entry:
    path: tuple[str, ...]
    value: Any  # what YAML can hold, and `Given`s
    sign: str = ""  # Hydra's +, ++ or ~, where the key had one

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def is_choice(self) -> bool:
        return self.key in groups()

    def as_typed(self) -> str:
        """The entry as a command-line override. This suits only values that are such text, like a group's choice."""
        return f"{self.sign}{self.key}={'null' if self.value is None else self.value}"


@functools.cache
def groups() -> frozenset[str]:
    folders = (path for path in resources.files("rlpipe.conf").iterdir() if path.is_dir())
    return frozenset(folder.name for folder in folders if not folder.name.startswith("_"))


def read_entries(overrides: Mapping[str, Any], lenient: bool = False) -> list[Entry]:
    """An entry for each value. With `lenient`, a value that a config cannot hold becomes text instead of an error."""
    return list(_entries(overrides, (), "", lenient))


def _entries(mapping: Mapping[Any, Any], above: tuple[str, ...], sign: str, lenient: bool) -> Iterator[Entry]:
    is_users = any(part in _KEYWORDS for part in above)
    for name, value in mapping.items():
        name = _name(name, ".".join(above), lenient)
        bare = name if is_users else name.lstrip("+~")
        path = (*above, bare) if is_users else (*above, *bare.split("."))
        own_sign = name.removesuffix(bare) or sign
        if isinstance(value, Mapping) and not _is_whole(path, value):
            yield from _entries(value, path, own_sign, lenient)
            continue
        key = ".".join(path)
        if key in ("env", "network", "algorithm", "algorithm.core") and not isinstance(value, str | Mapping | None):
            path = tuple(KEYS[path[-1]].split("."))
        yield Entry(path, _plain(value, ".".join(path), lenient), own_sign)


def _is_whole(path: tuple[str, ...], value: Mapping[Any, Any]) -> bool:
    """Whether a mapping replaces the existing value. Most mappings are merged into it instead."""
    return any(part in _KEYWORDS for part in path[:-1]) if not value else len(path) > 1 and "_target_" in value


def _name(name: Any, key: str, lenient: bool) -> str:
    if not (isinstance(name, str) or lenient):
        raise ConfigError(
            f"{key or 'overrides'} has the key {name!r}, and the keys in a run's config.yaml are text.\n"
            "Use text, or pass the value in code, as in env=lambda: Maze(...)."
        )
    return str(name)


def _plain(value: Any, key: str, lenient: bool) -> Any:
    """The value as config.yaml will give it back, so that a resumed run gets what the first one got."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # this gives a string enum's value
    if key.endswith("._target_") or (key == "evaluation.opponent" and callable(value)):
        return target_of(re.sub(r"^(env\.wrappers|callbacks)\._target_$", r"\1", key), value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list | tuple | range):
        return [_plain(item, key, lenient) for item in value]
    if isinstance(value, Mapping):
        return {_name(name, key, lenient): _plain(item, f"{key}.{name}", lenient) for name, item in value.items()}
    if key in ("env.wrappers", "callbacks") and callable(value):
        return {"_target_": target_of(key, value)}
    if isinstance(value, PurePath) or lenient:
        return str(value)
    cure = "Pass it as callbacks=[...]." if key == "callbacks" else "Pass it in code, as in env=lambda: Maze(...)."
    raise ConfigError(
        f"{key} holds a {type(value).__name__}, and a run's config.yaml holds only numbers, text, lists and dicts.\n"
        + cure
    )
