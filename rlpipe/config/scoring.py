"""The config under which a command plays a saved policy."""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from rlpipe.config.compose import key_of, read_override
from rlpipe.config.games import locate_opponent
from rlpipe.core.config import EnvConfig, EvaluationConfig, parse
from rlpipe.core.errors import ConfigError
from rlpipe.core.job import allow_imports_from
from rlpipe.core.objects import check_rebuildable, put
from rlpipe.interop.rllib.registry import adopt
from rlpipe.runs.checkpoints import Checkpoint
from rlpipe.runs.trust import allow_imports_for, distrusted

_NAME_CODE = {"env.id", "env._target_", "env.wrappers", "opponent"}
_WITHOUT_THE_ENV = (
    "play with rlpipe.load_policy(run_dir) in your environment, or train on with rlpipe.resume(run_dir, {})"
)


def for_scoring(saved: Checkpoint, overrides: Sequence[str], trust: bool = True) -> Checkpoint:
    """Its `env` is the one to play: the training one, then `evaluation.env`, then the overrides of either."""
    evaluation = copy.deepcopy(saved.config["evaluation"])
    for text in overrides:
        key, override = key_of(text), read_override(text)
        if not key.startswith(("env.", "evaluation.")) or override.is_delete():
            raise ConfigError(f"{text} has no effect on a saved policy.\nSet a key under env. or evaluation.")
        put(evaluation, key.removeprefix("evaluation."), override.value())
    locate_opponent(evaluation)
    env = parse(EvaluationConfig, evaluation, "evaluation").env_like(parse(EnvConfig, saved.config["env"], "env"))
    played = env.model_dump()
    saved = dataclasses.replace(saved, config=saved.config | {"env": played, "evaluation": evaluation | {"env": {}}})
    if trust:
        return saved
    vouched = {key_of(text).removeprefix("evaluation.") for text in overrides} & _NAME_CODE
    vouched = {"evaluation.opponent" if key == "opponent" else key for key in vouched}
    if vouched:  # the user has named code of their own
        allow_imports_from(str(Path.cwd()))
    return distrusted(saved, vouched, plays=True)


def ready_to_play(saved: Checkpoint) -> None:
    """Find the code that `for_scoring`'s config names, or raise ConfigError."""
    allow_imports_for(saved.config)
    check_rebuildable(saved.config, ("network", "algorithm"), "play with rlpipe.load_policy(run_dir, {})")
    check_rebuildable(saved.config, ("env",), _WITHOUT_THE_ENV)
    adopt(parse(EnvConfig, saved.config["env"], "env"))
