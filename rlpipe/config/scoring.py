"""The config under which `rlpipe eval` plays a saved policy."""

import copy
import dataclasses
from collections.abc import Sequence

from rlpipe.config.compose import key_of, read_override
from rlpipe.core.config import EnvConfig, EvaluationConfig, parse
from rlpipe.core.errors import ConfigError
from rlpipe.core.objects import put
from rlpipe.runs.checkpoints import Checkpoint


def for_scoring(saved: Checkpoint, overrides: Sequence[str]) -> Checkpoint:
    """Its `env` is the one to play: the training one, then `evaluation.env`, then the overrides of either."""
    evaluation = copy.deepcopy(saved.config["evaluation"])
    for text in overrides:
        key, override = key_of(text), read_override(text)
        if not key.startswith(("env.", "evaluation.")) or override.is_delete():
            raise ConfigError(f"{text} has no effect on a saved policy.\nSet a key under env. or evaluation.")
        put(evaluation, key.removeprefix("evaluation."), override.value())
    env = parse(EvaluationConfig, evaluation, "evaluation").env_like(parse(EnvConfig, saved.config["env"], "env"))
    played = env.model_dump()
    return dataclasses.replace(saved, config=saved.config | {"env": played, "evaluation": evaluation | {"env": {}}})
