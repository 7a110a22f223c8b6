"""Puts a caller's callback objects into the config, and checks all callbacks before training."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from rlpipe.runtime.callbacks import build_callbacks, class_name
from rlpipe.spec.callback import Callback
from rlpipe.spec.errors import ConfigError, describe, suggest
from rlpipe.spec.plain import to_plain
from rlpipe.spec.targets import LOCAL, Given, import_target, is_local

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def add_objects(values: dict[str, Any], callbacks: Sequence[Callback], resumes: bool = False) -> None:
    """Add the objects to the config's `callbacks`. On resume, each replaces a saved entry of the same class."""
    if not isinstance(callbacks, list | tuple):
        raise ConfigError(f"callbacks= takes a list, and got a {type(callbacks).__name__}.\nWrite callbacks=[...].")
    entries = values.setdefault("callbacks", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ConfigError("callbacks is a list of mappings.\nWrite 'callbacks=[{_target_:module.Class,argument:1}]'.")
    vacant = list(range(len(entries))) if resumes else []
    for callback in callbacks:
        if not isinstance(callback, Callback):
            is_class = isinstance(callback, type) and issubclass(callback, Callback)
            cure = f"Write callbacks=[{callback.__name__}()]." if is_class else "Subclass it, and pass an instance."
            raise ConfigError(f"callbacks= takes instances of rlpipe.Callback, and got {callback!r}.\n{cure}")
        kind = type(callback)
        entry = {"_target_": Given.of("the callback", f"{kind.__module__}.{LOCAL}.{kind.__name__}", callback)}
        place = next((index for index in vacant if class_name(entries[index]) == kind.__name__), None)
        if place is None:
            entries.append(entry)
        else:
            entries[place] = entry
            vacant.remove(place)
    for index in vacant:
        _leave_behind_if_gone(entries[index])


def _leave_behind_if_gone(entry: dict[str, Any]) -> None:
    """Treat a saved callback whose class was in another script's `__main__` as an object that was not passed again."""
    target = entry.get("_target_")
    if type(target) is str and is_local(target) and LOCAL not in target:
        try:
            import_target("callbacks", target)
        except ConfigError:
            entry["_target_"] = f"__main__.{LOCAL}.{class_name(entry)}"


def check_callbacks(entries: list[dict[str, Any]], warn: Callable[[str], None]) -> None:
    for name, callback in build_callbacks(entries).items():
        if callback is None:
            continue
        kind = type(callback)
        try:
            state = callback.state_dict()
            json.dumps(to_plain(state, path="state"))
        except Exception as error:
            cause = error if str(error).startswith("state") else describe(error)
            raise ConfigError(
                f"the state_dict of the callback {name} cannot be saved: {cause}.\nReturn plain values from it."
            ) from error
        if not isinstance(state, dict):
            raise ConfigError(f"the state_dict of the callback {name} returned {state!r}.\nReturn a dict.")
        if state and kind.load_state_dict is Callback.load_state_dict:
            raise ConfigError(f"the callback {name} saves a state that it never takes back.\nAdd load_state_dict.")
        for method in dir(kind):
            if method.startswith("on_") and method not in _HOOKS:
                warn(f"rlpipe never calls {name}.{method}. {suggest(method, _HOOKS)}")
