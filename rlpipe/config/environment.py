"""Fits a run to its environment: how its spaces are read, and how many copies a slow or heavy simulator gets."""

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlpipe.config import games, machine
from rlpipe.spec.config import EnvConfig, Experiment, parse
from rlpipe.spec.errors import ConfigError, suggest
from rlpipe.spec.spaces import EnvSpec

if TYPE_CHECKING:
    from rlpipe.algorithms.base import BaseAlgorithm
    from rlpipe.sources.probe import Probe

_AUTO_KEYS = (
    "env.factored_actions",
    "env.image_stacks",
    "env.float64",
    "env.threaded",
    "env.self_play",
    "network.normalize",
    "algorithm.normalize_rewards",
)
_SLOW_STEP_S, _MOST_CPU_SHARE = 0.02, 0.25  # of a step that is worth a thread
_LONGEST_FRAGMENT_S = 10.0
_FEWEST_COPIES, _SHORTEST_FRAGMENT = 4, 8
_PATIENCE = 5  # times the longest call that a healthy worker makes
_MEMORY_SHARE = 0.5

Warn = Callable[[str], None]


def take_auto_keys(values: dict[str, Any]) -> list[str]:
    """Those that say `auto`. Each is left out, and so has its schema's default, until it is settled."""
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
    """Settle the keys that depend on the algorithm. The weights of `init_from` need what their run had."""
    uses_our_networks = not kind.workers
    wanted = {
        "env.factored_actions": kind.factored_actions,
        "env.image_stacks": uses_our_networks,
        "env.float64": uses_our_networks,  # and only if the environment needs it
        "network.normalize": uses_our_networks,
        "algorithm.normalize_rewards": True,
    }
    for key in wanted.keys() & auto:
        section, name = key.split(".")
        values[section][name] = first_config[section].get(name, True) if first_config else wanted[key]


def fit_to_env(values: dict[str, Any], auto: list[str], warn: Warn, resumes: bool, sizes: bool) -> tuple[EnvSpec, int]:
    """Try the environment out, and settle in `values` what depends on it. Also returns its number of agents."""
    from rlpipe.algorithms.base import algorithm_class
    from rlpipe.sources.probe import probe
    from rlpipe.sources.vector import Envs

    env, kind = values["env"], algorithm_class(values["algorithm"])
    if (finds_mask := env.get("action_mask", "auto") == "auto") and kind.workers:
        env["action_mask"] = None
    may_widen = "env.float64" in auto and env.pop("float64", False)
    config = parse(Experiment, values)
    if config.env.is_game:
        games.check_can_play(config, kind)
        game = games.fit_to_game(values, auto, warn)
        _check_reading(config, kind, game.spec, finds_mask, warn)
        return game.spec, len(game.agents)
    spec, found = probe(config.env, config.cluster.timeout_s, warn)
    if found.running_statistics and not resumes:
        raise ConfigError(found.running_statistics)
    if "env.float64" in auto and found.needs_float64 and not may_widen:
        warn(f"{config.env.name} gives values that float32 rounds off. If your code takes float64: env.float64=true")
    if may_widen and found.needs_float64:
        env["float64"] = True
        with contextlib.closing(Envs(parse(EnvConfig, env), 1)) as envs:
            spec = envs.spec
    _check_reading(config, kind, spec, finds_mask, warn)
    if "env.threaded" in auto and waits(found):
        env["threaded"] = True
        warn(f"{config.env.name} mostly waits, so its copies get threads. If they share state: env.threaded=false")
    if sizes and config.cluster.fit_to_env:
        fit_sizes(values, config, found, warn)
    return spec, 1


def _check_reading(config: Experiment, kind: type["BaseAlgorithm"], spec: EnvSpec, is_auto: bool, warn: Warn) -> None:
    """Check the settings that name something in the observations. `is_auto` is about `env.action_mask`."""
    if is_auto and not spec.action_mask and spec.actions.choices and spec.has_mask_key:
        warn(f"{kind.__name__} ignores the observation's action_mask. Those that obey it include ppo and apex_dqn")
    names, scaled = [part.name for part in spec.parts], config.network.normalize
    if isinstance(scaled, list) and (unknown := [name for name in scaled if name not in names]):
        raise ConfigError(f"network.normalize names {unknown[0]}, which is no leaf.\n{suggest(unknown[0], names)}")


def waits(found: "Probe") -> bool:
    return found.step_s > _SLOW_STEP_S and found.step_cpu_s < _MOST_CPU_SHARE * found.step_s


def fit_sizes(values: dict[str, Any], config: Experiment, found: "Probe", warn: Warn) -> None:
    """Lower the counts and raise the timeout in `values`, where the environment is too slow or heavy for them."""
    cluster, side_by_side = config.cluster, values["env"].get("threaded")
    copies, length = cluster.num_envs_per_env_runner, cluster.rollout_fragment_length
    evaluating = min(config.evaluation.episodes, config.evaluation.max_copies)
    if found.bytes_per_copy and not cluster.address:
        room = int(_MEMORY_SHARE * machine.memory_bytes() / found.bytes_per_copy)
        if cluster.num_env_runners * copies + evaluating > room:
            evaluating = min(evaluating, max(1, room // 4))
            copies = min(copies, max(1, (room - evaluating) // max(1, cluster.num_env_runners)))
    if found.step_s > _SLOW_STEP_S:
        steps = int(_LONGEST_FRAGMENT_S / found.step_s)  # one after the other
        if not side_by_side:
            copies = min(copies, max(_FEWEST_COPIES, steps // length))
        length = min(length, max(_SHORTEST_FRAGMENT, steps // (1 if side_by_side else copies)))
    longest_call_s = found.step_s * (length if side_by_side else max(length * copies, evaluating))
    timeout_s = math.ceil(_PATIENCE * longest_call_s) if found.step_s > _SLOW_STEP_S else 0
    fitted: dict[tuple[str, str], Any] = {
        ("cluster", "num_envs_per_env_runner"): (cluster.num_envs_per_env_runner, copies),
        ("cluster", "rollout_fragment_length"): (cluster.rollout_fragment_length, length),
        ("cluster", "timeout_s"): (cluster.timeout_s, max(cluster.timeout_s, timeout_s)),
        ("evaluation", "max_copies"): (min(config.evaluation.episodes, config.evaluation.max_copies), evaluating),
    }
    changes = {key: new for key, (old, new) in fitted.items() if new != old}
    for (section, name), value in changes.items():
        values[section][name] = value
    if changes:
        weight = f" and {found.bytes_per_copy / 1e9:.2g} GB a copy" if found.bytes_per_copy else ""
        listed = " ".join(f"{section}.{name}={value:g}" for (section, name), value in changes.items())
        warn(
            f"{config.env.name} takes {found.step_s:.2g} s a step{weight}, so this run uses {listed}. "
            "cluster.fit_to_env=false keeps your own"
        )


def check_evaluation_env(config: Experiment, spec: EnvSpec) -> None:
    from rlpipe.runtime.evaluators import opponent_of
    from rlpipe.sources.games import Games
    from rlpipe.sources.vector import Envs

    env = config.evaluation.env_like(config.env)
    opponent_of(env, config.evaluation, spec)
    if config.evaluation.env:
        with contextlib.closing(Games(env, 1) if env.is_game else Envs(env, 1)) as envs:
            if difference := spec.difference(envs.spec):
                raise ConfigError(
                    f"the environment of evaluation.env has other spaces than the training one: {difference}.\n"
                    "Change only what leaves the observations' shapes and the actions as they are."
                )
