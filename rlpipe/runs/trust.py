"""Opens a stranger's checkpoint without running code that it names."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import optree

from rlpipe.core.config import EnvConfig, parse
from rlpipe.core.errors import ConfigError
from rlpipe.core.job import allow_imports_from
from rlpipe.core.targets import targets_in
from rlpipe.runs.checkpoints import Checkpoint

# Whoever imports one of these checks its base class before calling it.
_OUR_CLASS = re.compile(r"rlpipe\.((algorithms|networks)\.[a-z]\w*\.|interop\.baselines\.)?[A-Z]\w*", re.ASCII)
_REGISTERED_ID = re.compile(r"(rlpipe\.envs\.[a-z]\w*:)?[^:]*", re.ASCII)
_ACTIVATIONS = ("relu", "tanh", "elu", "silu", "swish", "linear")  # RLlib may take other text for a class to import


def distrusted(saved: Checkpoint, vouched: Collection[str] = (), plays: bool = False) -> Checkpoint:
    """With no `work_dir`. `vouched` are the keys that the caller has set; the environment counts if it `plays`."""
    for key, name in _foreign_code(saved.config, plays):
        if key not in vouched:
            own = (
                f"give your own as {key}=..."
                if key.startswith(("env.", "evaluation."))
                else "pass your own class in Python"
            )
            raise ConfigError(
                f"the checkpoint's {key} is {name!r}, and only rlpipe's own classes and registered ids are trusted.\n"
                f"If you trust its author, drop --trust-nothing or trust=False. Otherwise {own}."
            )
    return dataclasses.replace(saved, config=saved.config | {"work_dir": ""})


def allow_imports_for(config: dict[str, Any]) -> None:
    """The user's modules are looked for here first, then where the run was started. A distrusted run adds neither."""
    if config["work_dir"]:
        allow_imports_from(str(Path.cwd()), config["work_dir"])


def _foreign_code(config: dict[str, Any], plays: bool) -> Iterator[tuple[str, str]]:
    for key, target in targets_in({section: config[section] for section in ("algorithm", "network")}):
        if not _OUR_CLASS.fullmatch(target):
            yield key, target
    for value in optree.tree_leaves(config["algorithm"].get("options")):
        if not (isinstance(value, int | float) or str(value) in _ACTIVATIONS):
            yield "algorithm.options", str(value)
    if plays:
        env = parse(EnvConfig, config["env"], "env")
        yield from targets_in({"env": env.model_dump()})
        if not _REGISTERED_ID.fullmatch(env.id or ""):
            yield "env.id", env.name
        if opponent := config["evaluation"].get("opponent"):
            yield "evaluation.opponent", opponent
