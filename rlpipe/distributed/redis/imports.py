"""Limits the code that a fetched config can make an outside actor import and call."""

import importlib.machinery
import importlib.util
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlpipe.core.config import Experiment
from rlpipe.core.errors import ConfigError
from rlpipe.core.targets import is_local, targets_in


def check_imports(config: Experiment, allowed: Sequence[str]) -> None:
    """Raise ConfigError for a module that is neither built in, `allowed` nor the user's own. Imports none of them."""
    for key, target in targets_in(config.model_dump()):
        if key != "callbacks" and is_local(target):  # callbacks run in the trial alone
            raise ConfigError(
                f"the run's {key} is {target}, which only the script or notebook that started the run has.\n"
                "Move it into a module that this machine has too, and start the run with that."
            )
    for key, module, built_in in _named_modules(config):
        if not _may_import(module, [*built_in, *allowed]):
            raise ConfigError(
                f"the run's {key} names the module {module!r}, which is not in this folder or on PYTHONPATH.\n"
                "Start the actor beside that file, or pass --allow MODULE for an installed one that you trust."
            )


def _named_modules(config: Experiment) -> Iterator[tuple[str, str, list[str]]]:
    """Each key that names code, its module, and the packages that are safe under that key."""
    env, core = config.env, config.algorithm.get("core")
    if env.id and ":" in env.id:
        yield "env.id", env.id.rpartition(":")[0], ["rlpipe.envs", "ale_py"]
    targets = [
        ("algorithm._target_", config.algorithm.get("_target_"), ["rlpipe.algorithms"]),
        ("network._target_", config.network.target, []),
        ("algorithm.core._target_", core.get("_target_") if isinstance(core, dict) else None, []),
        # These two are called with arguments from the config, so any function in their module could be.
        ("env._target_", env.target, []),
        *(("env.wrappers", w if isinstance(w, str) else w.get("_target_"), []) for w in env.wrappers),
    ]
    for key, target, built_in in targets:
        module = str(target).rpartition(".")[0]
        if target is not None and (key, module) != ("env.wrappers", "gymnasium.wrappers"):
            yield key, module, built_in


def _may_import(module: str, packages: list[str]) -> bool:
    if not all(part.isidentifier() and part != "__main__" for part in module.split(".")):
        return False
    if any(f"{module}.".startswith(f"{package}.") for package in packages):
        return True
    top = module.partition(".")[0]
    folders = [str(Path(folder).absolute()) for folder in ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]]
    own = importlib.machinery.PathFinder.find_spec(top, folders)
    if own is None or top == "rlpipe":  # in a clone, rlpipe lies in the working directory too
        return False
    installed = importlib.util.find_spec(top)  # which would be imported in its place
    return installed is None or installed.origin == own.origin
