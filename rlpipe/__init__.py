"""Distributed deep reinforcement learning that converges, from one command.

The names in `__all__` are the public interface. Everything below them may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlpipe.cli.train import Result, train
    from rlpipe.core.errors import ConfigError, RunError
    from rlpipe.runs.policy import Policy, load_policy

__all__ = ["ConfigError", "Policy", "Result", "RunError", "load_policy", "train"]

# Loaded on first use, so that each worker pays only for the libraries that it needs.
_HOMES = {
    "ConfigError": "rlpipe.core.errors",
    "Policy": "rlpipe.runs.policy",
    "Result": "rlpipe.cli.train",
    "RunError": "rlpipe.core.errors",
    "load_policy": "rlpipe.runs.policy",
    "train": "rlpipe.cli.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlpipe' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
