"""Prepares the user's own classes and functions for the workers, and refuses those that cannot be sent to them."""

from collections.abc import Mapping
from typing import Any

from rlpipe.spec.targets import Given, holders_in, import_target, targets_in


def bring_along(values: dict[str, Any]) -> None:
    """Turn each `_target_` in `__main__` into a `Given`, because a worker's `__main__` is a different module."""
    env = values.get("env")
    if isinstance(env, dict) and isinstance(env.get("wrappers"), list):
        env["wrappers"] = [{"_target_": entry} if _is_in_main(entry) else entry for entry in env["wrappers"]]
    evaluation = values.get("evaluation")
    if isinstance(evaluation, dict) and _is_in_main(name := evaluation.get("opponent", "")):
        evaluation["opponent"] = Given.of("evaluation.opponent", name, import_target("evaluation.opponent", name))
    for key, holder in holders_in(values):
        if _is_in_main(target := holder["_target_"]):
            holder["_target_"] = Given.of(key, target, import_target(key, target))


def _is_in_main(target: Any) -> bool:
    return type(target) is str and target.rpartition(".")[0] == "__main__"


def check_travels(values: Mapping[str, Any]) -> None:
    """Raise ConfigError if an object that must be sent to the workers cannot be pickled."""
    for _, target in targets_in(values):
        if isinstance(target, Given):
            target.pack()
