"""The config under which a command plays a saved policy."""

import copy
import dataclasses
from collections.abc import Sequence

from rlpipe.config.compose import key_of, read_override
from rlpipe.config.games import locate_opponent
from rlpipe.interop.rllib.registry import adopt
from rlpipe.sources.watchdog import watching
from rlpipe.spec.config import EvaluationConfig
from rlpipe.spec.env_config import EnvConfig, changed_env
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.objects import check_rebuildable, put
from rlpipe.spec.section import parse
from rlpipe.spec.variables import references_in, resolved, values_of
from rlpipe.store.checkpoints import Checkpoint
from rlpipe.store.trust import PLAYING, Trust, admit, admit_opponent

_WITHOUT_THE_ENV = (
    "play with rlpipe.load_policy(run_dir) in your environment, or train on with rlpipe.resume(run_dir, {})"
)


def for_playing(saved: Checkpoint, run_dir: str, overrides: Sequence[str], trust: Trust = None) -> Checkpoint:
    """The checkpoint with the config to play it under.

    Its `env` starts as the training environment. We apply `evaluation.env` to that, and then the user's overrides of
    either.
    """
    evaluation = copy.deepcopy(saved.config["evaluation"])
    for text in overrides:
        key, override = key_of(text), read_override(text)
        if not key.startswith(("env.", "evaluation.")) or override.is_delete():
            raise ConfigError(f"{text} has no effect on a saved policy.\nSet a key under env. or evaluation.")
        put(evaluation, key.removeprefix("evaluation."), override.value())
    locate_opponent(evaluation)
    config = saved.config | {
        "env": changed_env(saved.config["env"], evaluation.get("env") or {}),
        "evaluation": evaluation | {"env": {}},
    }
    vouched = [key.removeprefix("evaluation.") if ".env." in key else key for key in map(key_of, overrides)]
    return dataclasses.replace(saved, config=admit(config, run_dir, trust, PLAYING, vouched))


def acting_overrides(stochastic: bool | None) -> list[str]:
    """What `--stochastic` and `--no-stochastic` stand for."""
    if stochastic is None:
        return []
    return ["evaluation.stochastic=true"] if stochastic else ["evaluation.stochastic=false", "evaluation.epsilon=0"]


def variables_of(saved: Checkpoint) -> dict[str, str]:
    """The values of the environment variables that the checkpoint's config refers to."""
    return values_of(references_in(saved.config).values())


def ready_to_play(saved: Checkpoint, trust: Trust = None) -> Checkpoint:
    """Resolve the variables and import the code that a config from `for_playing` names, or raise ConfigError."""
    config = resolved(saved.config, PLAYING)
    config["cluster"]["timeout_s"] = float(config["cluster"]["timeout_s"])  # a variable's value is text
    env = parse(EnvConfig, config["env"], "env")
    if env.is_none:
        raise ConfigError(
            "this run learnt from logs, and has no environment to play in.\nEstimate its value with `rlpipe estimate`, "
            "or name an environment, as in: rlpipe eval RUN_DIR env.id=Pendulum-v1"
        )
    admit_opponent(parse(EvaluationConfig, config["evaluation"], "evaluation").opponent, trust)
    check_rebuildable(config, ("network", "algorithm"), "play with rlpipe.load_policy(run_dir, {})")
    check_rebuildable(config, ("env",), _WITHOUT_THE_ENV)
    with watching(config["cluster"]["timeout_s"]):  # this imports the environment's module
        adopt(env)
    return dataclasses.replace(saved, config=config)
