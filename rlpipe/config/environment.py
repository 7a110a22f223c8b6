"""Adapts a run to its environment: it decides how the spaces are read, and applies what the start-up check finds."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlpipe.config import copies, few_steps, games, offline
from rlpipe.config.compose import Choices
from rlpipe.spec.config import Experiment
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, suggest
from rlpipe.spec.lineup import difference_of, with_critic_only
from rlpipe.spec.section import parse
from rlpipe.spec.spaces import EnvSpec

if TYPE_CHECKING:
    from rlpipe.acting.check import Findings
    from rlpipe.algorithms.base import BaseAlgorithm

_AUTO_KEYS = (
    "env.factored_actions",
    "env.image_stacks",
    "env.float64",
    "env.threaded",
    "env.self_play",
    "env.global_state",
    "env.max_copies",
    "env.action_bounds",
    "network.normalize",
    "algorithm.normalize_rewards",
    "replay.hindsight",
    "fine_tuning.hold_steps",
    "fine_tuning.ramp_steps",
)
_MANY_COPIES = 64  # with at least this many copies, we warn if wrappers prevent batching

Warn = Callable[[str], None]


def take_auto_keys(values: dict[str, Any]) -> list[str]:
    """Remove the keys that are set to `auto`, and return them. Each has its schema's default until it is decided."""
    keys = []
    for key in _AUTO_KEYS:
        section, name = key.split(".")
        if isinstance(values.get(section), dict) and values[section].get(name) == "auto":
            del values[section][name]
            keys.append(key)
    return keys


def settle_for_code(
    values: dict[str, Any], auto: list[str], kind: type["BaseAlgorithm"], first_config: dict[str, Any] | None
) -> None:
    """Decide the `auto` keys that depend on the algorithm.

    `first_config` is the config of the run in `init_from`, if any. Its values win, because its weights need them.
    """
    uses_our_networks = not kind.workers
    wanted = {
        "env.factored_actions": kind.factored_actions,
        "env.image_stacks": uses_our_networks,
        "env.float64": uses_our_networks,  # `fit_to_env` keeps this only if the environment needs it
        "network.normalize": uses_our_networks,
        "algorithm.normalize_rewards": True,
    }
    for key in wanted.keys() & auto:
        section, name = key.split(".")
        values[section][name] = first_config[section].get(name, True) if first_config else wanted[key]
    if "env.global_state" in auto and (first_config or not kind.reads_global_state):
        values["env"]["global_state"] = bool(first_config and first_config["env"].get("global_state"))


def fit_to_env(
    values: dict[str, Any], auto: list[str], choices: Choices, warn: Warn, resumes: bool, sizes: bool, alone: bool
) -> "Findings":
    """Try the environment out, and fill in the settings in `values` that depend on it. Returns what was found."""
    from rlpipe.acting.check import check, describe
    from rlpipe.algorithms.base import algorithm_class

    env, kind = values["env"], algorithm_class(values["algorithm"])
    if (finds_mask := env.get("action_mask", "auto") == "auto") and kind.workers:
        env["action_mask"] = None
    may_widen = "env.float64" in auto and env.pop("float64", False)
    config = parse(Experiment, values)
    if config.env.is_game and kind.workers:
        raise ConfigError(f"{kind.__name__} cannot play several agents.\nUse algorithm=apex_dqn, r2d2 or ppo.")
    if config.env.is_none:
        if may_widen and offline.needs_float64(config):
            env["float64"] = True
            config = parse(Experiment, values)
        return _with_settings(offline.findings(values, config, warn), config, kind, finds_mask, warn)
    tries_two = "env.max_copies" in auto and _shares_a_process(config)
    seeks_mask = not resumes and config.env.mask_beside in (None, "auto")
    trial = config.env.model_copy(update={"mask_beside": "auto"} if seeks_mask else {})
    found = check(trial, config.cluster.timeout_s, tries_two)
    if seeks_mask:
        env["mask_beside"] = (
            found.mask_beside if found.mask_beside or env.get("action_mask", "auto") == "auto" else None
        )
        config = parse(Experiment, values)
    if found.mask_beside is not None:
        found = check(config.env, config.cluster.timeout_s, tries_two)
    if config.env.action_mask == "auto" and found.unused_mask and config.env.is_game:
        env["action_mask"] = found.unused_mask
        found = check(parse(EnvConfig, env, "env"), config.cluster.timeout_s, tries_two)
    _tell_of(found, parse(Experiment, values), resumes, warn)
    if "env.float64" in auto and found.needs_float64 and not may_widen:
        warn(f"{config.env.name} gives values that float32 rounds off. If your code takes float64: env.float64=true")
    if may_widen and found.needs_float64:
        env["float64"] = True
    may_drop_state = "global_state" not in env
    if config.env.is_game:
        games.fit_to_game(values, auto, found, warn)
    if env.get("float64", False) != config.env.float64 or config.env.is_game:
        settled = describe(parse(EnvConfig, env, "env"))
        found.specs, found.lineup = settled.specs, settled.lineup
    if may_drop_state and env.get("global_state") and not _has_use_for_state(parse(Experiment, values), found.specs):
        env["global_state"] = False
        found.specs = describe(parse(EnvConfig, env, "env")).specs
    _fit_copies(values, auto, found, choices, warn, resumes)
    if values["cluster"].get("fit_to_env", True) and env["kind"] != "pettingzoo":
        if not config.is_offline:
            few_steps.fit_to_slow(values, parse(Experiment, values), found, choices, warn, alone)
        if sizes:
            copies.fit_sizes(values, parse(Experiment, values), found, warn)
    if kind.workers and (env.get("max_copies") == 1 or found.own_count or not found.is_dense):
        raise ConfigError(
            f"{kind.__name__} needs to make its own number of copies of {config.env.name}, which reset at the next "
            "step.\nUse one of rlpipe's algorithms, such as algorithm=ppo."
        )
    return _with_settings(found, config, kind, finds_mask, warn)


def _with_settings(
    found: "Findings", config: Experiment, kind: type["BaseAlgorithm"], finds_mask: bool, warn: Warn
) -> "Findings":
    """Apply and check the settings that name something in the observations."""
    found.specs = with_critic_only(found.specs, config.network.critic_only)
    _check_critic_only(config, kind, found.specs)
    _check_reading(config, kind, found.specs, finds_mask, warn)
    return found


def _has_use_for_state(config: Experiment, specs: dict[str, EnvSpec]) -> bool:
    """Whether the algorithm uses a global state. A subclass of PPO may have its own module, which ignores it."""
    from rlpipe.algorithms.base import make_algorithm
    from rlpipe.learning.checks import has_use_for_state

    return all(has_use_for_state(make_algorithm(config.algorithm, spec, config.network)) for spec in specs.values())


def _shares_a_process(config: Experiment) -> bool:
    """Whether any process will have two or more copies of the user's environment open at once."""
    from rlpipe.sources.gym import is_told_count

    if config.env.kind in ("atari", "minatar"):
        return False
    counts = config.cluster.num_envs_per_env_runner, min(config.evaluation.episodes, config.evaluation.max_copies)
    return config.cluster.runtime == "inline" or (max(counts) > 1 and not is_told_count(config.env))


def _tell_of(found: "Findings", config: Experiment, resumes: bool, warn: Warn) -> None:
    from rlpipe.sources.gym import loses_batching

    name = config.env.name
    if found.running_statistics and not resumes:
        raise ConfigError(found.running_statistics)
    if found.assumes_next_step:
        warn(
            f'{name} declares no metadata["autoreset_mode"], so this run assumes that it resets a copy at the step '
            "after its episode's end. If it does so within that step, declare AutoresetMode.SAME_STEP"
        )
    for leaf, its_type in found.unusable.items():
        warn(f"the policy does not see {leaf}, a {its_type}. To use it, wrap the environment to give numbers there")
    if found.wider_bounds and not resumes:
        warn(
            f"the policy's actions stay within {config.env.action_bounds}, the bounds of its logs, and {name} allows "
            f"{found.wider_bounds}. To let it use all of that, import the logs with --action-low and --action-high"
        )
    if config.env.action_mask == "auto" and found.unused_mask:
        warn(f"{name} offers an action mask that this run ignores. To obey it, add env.action_mask={found.unused_mask}")
    if config.cluster.num_envs_per_env_runner >= _MANY_COPIES and not found.is_batched and loses_batching(config.env):
        warn(
            f"{name} has a batched simulator, but env.wrappers are for single environments, so its copies step one by "
            "one. Wrappers from gymnasium.wrappers.vector keep it batched"
        )


def _fit_copies(
    values: dict[str, Any], auto: list[str], found: "Findings", choices: Choices, warn: Warn, resumes: bool
) -> None:
    env, cluster, name = values["env"], values["cluster"], parse(EnvConfig, values["env"], "env").name
    if found.is_batched and (count := found.own_count or env.get("kwargs", {}).get("num_envs")):
        cluster["num_envs_per_env_runner"] = count
    agents = found.lineup.size()  # the setting counts agents, so we round it to a whole number of copies
    cluster["num_envs_per_env_runner"] = max(1, cluster["num_envs_per_env_runner"] // agents) * agents
    if found.only_one and not (found.is_batched and cluster["runtime"] == "ray"):
        env["max_copies"] = 1
        warn(
            f"{name} runs as a single copy, because {found.only_one}. If one copy in each process is safe, this is "
            "faster: cluster=local cluster.num_envs_per_env_runner=1 evaluation.max_copies=1. If its copies "
            "share only a source of noise, env.max_copies=null allows any number"
        )
    is_single = not found.is_batched and env["kind"] != "pettingzoo"
    if "env.threaded" in auto and is_single and copies.waits(found) and env.get("max_copies") != 1:
        env["threaded"] = True
        warn(f"{name} mostly waits, so its copies get threads. If they share state: env.threaded=false")
    copies.keep_to_limit(values, parse(Experiment, values), found, warn)
    # `fit_to_many` raises the number of evaluation episodes, which would cost too much on Atari.
    if cluster.get("fit_to_env", True) and not resumes and env["kind"] not in ("pettingzoo", "atari"):
        copies.fit_to_many(values, parse(Experiment, values), found, choices, warn)


def _check_critic_only(config: Experiment, kind: type["BaseAlgorithm"], specs: dict[str, EnvSpec]) -> None:
    if (config.network.critic_only or config.env.global_state) and not kind.has_critic:
        key = "network.critic_only" if config.network.critic_only else "env.global_state"
        raise ConfigError(f"{key} needs an algorithm with a critic.\nUse algorithm=ppo, sac or apex_dpg.")
    keys = sorted({"/".join(map(str, part.path)) for spec in specs.values() for part in spec.parts} - {""})
    for key in config.network.critic_only:
        if not any(f"{leaf}/".startswith(f"{key}/") for leaf in keys):
            cure = suggest(key, keys) if keys else "Give the environment a Dict observation."
            raise ConfigError(f"network.critic_only names {key}, which is no key of the observations.\n{cure}")
    for spec in specs.values():
        read = {part.name for part in spec.for_actor().parts}
        if not read > set(spec.mask_names):
            raise ConfigError(
                "network.critic_only takes away what the actor needs.\nLeave it the action mask, and at least one key."
            )


def _check_reading(
    config: Experiment, kind: type["BaseAlgorithm"], specs: dict[str, EnvSpec], is_auto: bool, warn: Warn
) -> None:
    """Check the settings that name something in the observations. `is_auto` says if `env.action_mask` was `auto`."""
    if is_auto and any(not spec.action_mask and spec.actions.choices and spec.has_mask_key for spec in specs.values()):
        warn(f"{kind.__name__} ignores the observation's action_mask. Those that obey it include ppo and apex_dqn")
    names, scaled = [part.name for spec in specs.values() for part in spec.parts], config.network.normalize
    if isinstance(scaled, list) and (unknown := [name for name in scaled if name not in names]):
        raise ConfigError(f"network.normalize names {unknown[0]}, which is no leaf.\n{suggest(unknown[0], names)}")


def check_evaluation_env(config: Experiment, specs: dict[str, EnvSpec]) -> None:
    from rlpipe.acting.check import describe
    from rlpipe.runtime.evaluators import opponent_of

    env = config.evaluation.env_like(config.env)
    opponent_of(env, config.evaluation, specs)
    if config.evaluation.env and (difference := difference_of(specs, describe(env).specs)):
        raise ConfigError(
            f"the environment of evaluation.env has other spaces than the training one: {difference}.\n"
            "Change only what leaves the observations' shapes and the actions as they are."
        )
