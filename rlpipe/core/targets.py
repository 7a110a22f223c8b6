"""Finds the user's own classes by their `_target_`."""

import importlib
from typing import Any

from rlpipe.core.errors import ConfigError, describe


def import_target(key: str, target: str) -> Any:
    module, _, name = target.rpartition(".")
    try:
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
