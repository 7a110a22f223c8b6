"""Turns the classes and functions that a Python caller passes in into the `_target_` values of a config."""

import copy
import functools
import hashlib
import sys
from collections.abc import Collection, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rlpipe.spec.errors import ConfigError, describe
from rlpipe.spec.pickling import is_findable
from rlpipe.spec.targets import LOCAL, Given, import_target, is_local, targets_in

# The keyword arguments of the Python interface, and the keys that they set.
KEYS = {
    "env": "env._target_",
    "network": "network._target_",
    "algorithm": "algorithm._target_",
    "core": "algorithm.core._target_",
}
_SETTINGS = {"env": "env.kwargs", "network": "network.kwargs", "algorithm": "algorithm", "core": "algorithm.core"}
_ARGUMENTS = {key: argument for argument, key in KEYS.items()}
_FINGERPRINT_DEPTH = 6


def as_targets(**objects: Any) -> dict[str, str]:
    """The `_target_` for each keyword argument that is not None, under the config key that the argument sets."""
    for argument, value in objects.items():
        if isinstance(value, str):
            raise ConfigError(
                f"{argument}= takes a Python object, and got the text {value!r}.\n"
                f"Names go in the overrides, such as {{'algorithm': 'ppo', 'env': 'gym', 'env.id': 'Acrobot-v1'}}."
            )
    # If the caller has passed a vector environment itself, every worker gets a copy of it in its current state.
    if (vector := sys.modules.get("gymnasium.vector")) and isinstance(objects.get("env"), vector.VectorEnv):
        objects["env"] = _copier_of(objects["env"])
    return {KEYS[name]: target_of(KEYS[name], value) for name, value in objects.items() if value is not None}


def _copier_of(simulator: Any) -> Any:
    try:
        original = copy.deepcopy(simulator)
    except Exception as error:
        raise ConfigError(
            f"every worker needs its own batched simulator, and this one cannot be copied: {describe(error)}.\n"
            "Pass its class, or a function that makes one, as in env=lambda num_envs: make(num_envs)."
        ) from error

    def make() -> Any:
        return copy.deepcopy(original)

    make.__module__, make.__name__ = type(simulator).__module__, type(simulator).__name__
    return make


def target_of(key: str, value: Any) -> str:
    """The import path of a class or function, or a `Given` if workers could not import it."""
    _check_kind(key, value)
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is value:
        return f"{module}.{name}" if is_findable(module) else Given.of(key, f"{module}.{name}", value)
    named = value
    while isinstance(named, functools.partial):
        named = named.func
    named = named if hasattr(named, "__name__") else type(named)
    name = named.__name__.strip("<>")
    if not isinstance(value, type):  # reports must not take `lambda: Maze(5)` and `lambda: Maze(9)` for one setting
        name += "-" + hashlib.sha256(_fingerprint(value, _FINGERPRINT_DEPTH).encode()).hexdigest()[:6]
    return Given.of(key, f"{named.__module__}.{LOCAL}.{name}", value)


def _check_kind(key: str, value: Any) -> None:
    argument, kind = _ARGUMENTS.get(key), type(value).__name__
    takes_functions = key.startswith(("env.", "evaluation."))
    if isinstance(value, type) or (takes_functions and callable(value)):
        return
    due = "a class or a function" if takes_functions else "a class"
    cure = "Pass the class itself" + (f", and put its arguments under {_SETTINGS[argument]}" if argument else "")
    raise ConfigError(
        f"{argument or key} takes {due}, since every worker builds its own, and got an instance of {kind}.\n"
        + (f"Write env={kind}, or env=lambda: {kind}(...)." if argument == "env" else f"{cure}.")
    )


def _fingerprint(value: Any, depth: int) -> str:
    """A text that identifies a function by its code and the values that it has captured.

    It contains no memory address, file name or line number, so it is the same in every process.
    """
    if value is None or isinstance(value, bool | int | float | str | bytes | PurePath | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, type | ModuleType):
        return value.__name__
    inner = [_fingerprint(part, depth - 1) for part in _parts(value)] if depth else []
    return f"{type(value).__name__}({','.join(sorted(inner) if isinstance(value, set | frozenset) else inner)})"


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        if is_findable(value.__module__ or "__main__") and "<" not in value.__qualname__:
            return [value.__qualname__]
        # Reading an empty cell raises an error, so we recognise one by its repr.
        cells = [cell.cell_contents for cell in value.__closure__ or () if not repr(cell).endswith(": empty>")]
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *used]
    return _parts(getattr(value, "__dict__", {}))


def put(config: dict[str, Any], path: str | tuple[str, ...], value: Any) -> None:
    """Set a nested key. A parent that is missing or is no mapping, such as `core: lstm`, becomes a new mapping."""
    *sections, name = path.split(".") if isinstance(path, str) else path
    for section in sections:
        if not isinstance(config.get(section), dict):
            config[section] = {}
        config = config[section]
    config[name] = value


def check_rebuildable(config: Mapping[str, Any], sections: Collection[str], call: str) -> None:
    """Raise ConfigError if a saved run names code in these sections that does not import.

    `call` is the Python call that the error suggests for passing such code in, with {} for its keyword arguments.
    """
    faults, arguments, is_script = [], [], True
    for key, target in targets_in(config):
        if key.partition(".")[0] not in sections or isinstance(target, Given):
            continue
        try:
            import_target(key, target)
        except ConfigError as error:
            cause = describe(error.__cause__ or error)
            is_script &= is_local(target)
            reason = "it was defined in the script or notebook that trained the run" if is_local(target) else cause
            faults.append(f"{key}={target} does not import: {reason}.")
            name = target.rpartition(".")[2]
            argument = f"{_ARGUMENTS.get(key)}={name if name.isidentifier() else '...'}"
            arguments.append(argument if key in _ARGUMENTS else f"overrides={{'{key}': [...]}}")
    if faults:
        cure = "In Python" if is_script else "Keep the module in the working directory, or install it. Or in Python"
        raise ConfigError("\n".join([*faults, f"{cure}, {call.format(', '.join(dict.fromkeys(arguments)))}."]))
