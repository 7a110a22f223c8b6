"""Composes the config of a Python caller, who may give a dict of overrides, classes and an environment's factory."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from rlpipe.config.compose import Choices, compose, is_in_schema, key_of
from rlpipe.config.mapping import Entry, groups, read_entries
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError, suggest
from rlpipe.spec.job import allow_imports_from
from rlpipe.spec.objects import KEYS, put
from rlpipe.spec.targets import as_target, import_subclass, import_target

Overrides = Sequence[str] | Mapping[str, Any]

_DEFAULT_CHOICES = {"algorithm": "apex_dqn", "env": "cartpole"}  # as in conf/config.yaml


def read_overrides(
    overrides: Overrides, targets: Mapping[str, str], for_tune: bool = False
) -> tuple[list[str], list[Entry]]:
    """Split the overrides into strings in the command line's grammar, and entries that hold exact Python values.

    `targets` holds the `_target_` of each class or function that was passed as a keyword argument.
    """
    if isinstance(overrides, str):
        raise ConfigError(f"overrides is a list of strings, or a dict.\nWrite rlpipe.train({overrides.split()}).")
    if isinstance(overrides, Mapping):
        entries = read_entries(overrides, lenient=for_tune)
        words = [entry.as_typed() for entry in entries if entry.is_choice]
        words += [f"~{entry.key}" for entry in entries if entry.sign == "~" and not entry.is_choice]
        entries = [entry for entry in entries if not entry.is_choice and entry.sign != "~"]
    else:
        words, entries = list(overrides), []
        if stray := [word for word in words if not isinstance(word, str)]:
            raise ConfigError(f"{stray[0]!r} is not an override.\nGive a list of 'KEY=VALUE' strings, or one dict.")
    keys = {*map(key_of, words), *(entry.key for entry in entries)}
    for argument, key in KEYS.items():
        if key in targets and key in keys:
            raise ConfigError(f"{argument}= and the override {key} both name the {argument}.\nGive one of them.")
    return words, entries + [Entry(tuple(key.split(".")), target) for key, target in targets.items()]


def compose_from_python(
    overrides: Overrides, targets: Mapping[str, str], for_tune: bool = False
) -> tuple[dict[str, Any], Choices]:
    """Like `compose`. With `for_tune`, text in a dict is parsed as it would be on the command line."""
    words, entries = read_overrides(overrides, targets, for_tune)
    if not entries:
        return compose(words)
    files: dict[str, Any] = {}
    choosing = [word for word in words if key_of(word) in groups()]
    named = {entry.key: entry.value for entry in entries if entry.value is not None}
    kind = None
    if KEYS["algorithm"] in named and not for_tune:
        kind = _algorithm_class(named[KEYS["algorithm"]])
    wanted = {"env": _env_group(named[KEYS["env"]])} if KEYS["env"] in named else {}
    wanted |= {"algorithm": _group_of(kind)} if kind else {}

    base, choices = compose(choosing, resolve=False, files=files)
    is_open = {group: choices[group] == choice for group, choice in _DEFAULT_CHOICES.items()}
    is_open |= dict.fromkeys(map(key_of, choosing), False)
    if implied := [f"{group}={choice}" for group, choice in wanted.items() if is_open[group]]:
        base, choices = compose([*implied, *choosing], resolve=False, files=files)
    if KEYS["env"] in named:
        if base["env"].get("kind") == "atari":
            raise ConfigError(f"env={choices['env']} makes its own games.\nLeave it out, or your own environment.")
        implied.append("++env.id=null")
    if kind:
        words = [f"++{word}" if _is_setting(word.partition("=")[0], kind) else word for word in words]

    for entry in entries:
        if not entry.sign:
            _check_known(entry, base, named.get(KEYS["algorithm"]))
    as_typed = [entry for entry in entries if for_tune and type(entry.value) is str]
    exact = [entry for entry in entries if entry not in as_typed]
    # We also pass each value to Hydra if its key allows that, since other values may be interpolated from it.
    words += [f"++{entry.key}={_text(entry.value)}" for entry in exact if re.fullmatch(r"[\w.]+", entry.key, re.ASCII)]
    words += [f"++{entry.key}={entry.value}" if _needs_plus(entry, base) else entry.as_typed() for entry in as_typed]
    values, choices = compose([*implied, *words], files=files)
    for entry in exact:
        put(values, entry.path, entry.value)
    if kind:
        given = {*map(key_of, words), *(entry.key for entry in entries)}
        for name in _not_inherited(kind, base["algorithm"], is_open["algorithm"] and "experiment" not in is_open):
            if not any(f"{key}.".startswith(f"algorithm.{name}.") for key in given):
                del values["algorithm"][name]
                choices.given = frozenset([*(choices.given or ()), f"algorithm.{name}"])  # the user's class has set it
    return values, choices


def _env_group(target: Any) -> str:
    """The choice of `env` for a target. Only a class can be recognised as PettingZoo's without calling it."""
    with contextlib.suppress(ConfigError):  # the error is reported later, when the environment is made
        bases = getattr(import_target(KEYS["env"], as_target(target)), "__mro__", ())
        if any(base.__module__.startswith("pettingzoo.") for base in bases):
            return "pettingzoo"
    return "gym"


def _algorithm_class(target: Any) -> Any:
    from rlpipe.algorithms.base import BaseAlgorithm

    allow_imports_from(str(Path.cwd()))
    return import_subclass(KEYS["algorithm"], as_target(target), BaseAlgorithm, "OffPolicy or rlpipe.OnPolicy")


@functools.cache
def _built_ins() -> dict[str, str]:
    """The name in conf/algorithm of each built-in algorithm, by its class's import path."""
    found: dict[str, str] = {}
    for file in sorted(resources.files("rlpipe.conf").joinpath("algorithm").iterdir(), key=lambda file: file.name):
        values = yaml.safe_load(file.read_bytes())
        found.setdefault(values.get("algorithm", values).get("_target_"), file.name.removesuffix(".yaml"))
    return found


def _extended(kind: type) -> str | None:
    """The name in conf/algorithm of the nearest built-in algorithm among a class and its bases, or None."""
    names = (f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)
    return next(filter(None, map(_built_ins().get, names)), None)


def _group_of(kind: type) -> str:
    from rlpipe.algorithms.offline import Offline
    from rlpipe.algorithms.on_policy import OnPolicy

    return _extended(kind) or (
        "ppo" if issubclass(kind, OnPolicy) else "bc" if issubclass(kind, Offline) else "apex_dqn"
    )


def _not_inherited(kind: Any, inherited: Mapping[str, Any], is_implied: bool) -> set[str]:
    """The keys of the algorithm's YAML file that must not apply to the user's class.

    These are the keys that its settings lack, unless it extends a built-in algorithm. If we chose the file rather than
    the user (`is_implied`), they also include the keys for which the class declares its own default.
    """
    fields = kind.settings_type.model_fields
    lacking = set() if _extended(kind) else inherited.keys() - {"_target_", *fields}
    own = [base for base in kind.settings_type.__mro__ if not base.__module__.startswith("rlpipe.")]
    declared = {name for base in own for name in inspect.get_annotations(base) if name in fields and name in inherited}
    return lacking | {name for name in declared if is_implied and not fields[name].is_required()}


def _is_setting(key: str, kind: Any) -> bool:
    section, _, name = key.partition(".")
    return section == "algorithm" and name in kind.settings_type.model_fields


def _check_known(entry: Entry, base: dict[str, Any], algorithm: Any) -> None:
    """Refuse a key unless it is in the YAML files, in the config's schema or in the algorithm's own settings."""
    if not _is_new(entry.path, base):
        return
    schema, path, known = Experiment, entry.path, list(_dotted(base))
    if path[0] == "algorithm" and path[1:] != ("_target_",):
        schema, path = _algorithm_class(algorithm or base["algorithm"].get("_target_")).settings_type, path[1:]
        known += [f"algorithm.{name}" for name in schema.model_fields]
    if not is_in_schema(path, schema):
        cure = suggest(entry.key, known, "rlpipe --cfg job lists the keys.")
        raise ConfigError(f"unknown key {entry.key}.\n{cure}")


def _is_new(path: tuple[str, ...], values: Any) -> bool:
    return bool(path) and (not isinstance(values, dict) or path[0] not in values or _is_new(path[1:], values[path[0]]))


def _needs_plus(entry: Entry, base: dict[str, Any]) -> bool:
    return not entry.sign and _is_new(entry.path, base)


def _dotted(values: Any, prefix: str = "") -> Iterator[str]:
    for name, value in values.items() if isinstance(values, dict) else ():
        yield f"{prefix}{name}"
        yield from _dotted(value, f"{prefix}{name}.")


def _text(value: Any) -> str:
    """Write a value in Hydra's grammar, replacing anything unsafe. The exact value is put in after composing."""
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, str):
        return "'" + re.sub(r"['\\$?]", "_", value) + "'"
    return "null" if value is None or isinstance(value, dict) else repr(value)
