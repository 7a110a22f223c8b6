"""Fits a run to its environment: how actions are numbered, and how many copies a slow or heavy simulator gets."""

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlpipe.config import machine
from rlpipe.core.actions import DiscreteActions
from rlpipe.core.config import Experiment
from rlpipe.core.errors import ConfigError
from rlpipe.core.spec import EnvSpec

if TYPE_CHECKING:
    from rlpipe.envs.probe import Probe

AUTO_KEYS = ("factored_actions", "threaded")

_READ_ACTIONS = ("make_module", "decide", "explore", "loss", "first_priorities", "annotate")
_SLOW_STEP_S, _MOST_CPU_SHARE = 0.02, 0.25  # of a step that is worth a thread
_LONGEST_FRAGMENT_S = 10.0
_FEWEST_COPIES, _SHORTEST_FRAGMENT = 4, 8
_PATIENCE = 5  # times the longest call that a healthy worker makes
_MEMORY_SHARE = 0.5


def take_auto_keys(values: dict[str, Any]) -> list[str]:
    """Those under `env` that say `auto`, which are false until they are settled."""
    env = values["env"] if isinstance(values.get("env"), dict) else {}
    keys = [key for key in AUTO_KEYS if env.get(key) == "auto"]
    env.update(dict.fromkeys(keys, False))
    return keys


def takes_factored_actions(kind: type, first_spec: EnvSpec | None) -> bool:
    """A user's own method may expect one number for an action, as may the weights of `init_from`."""
    is_ours = all(
        getattr(kind, name).__module__.startswith("rlpipe.algorithms.") for name in _READ_ACTIONS if hasattr(kind, name)
    )
    return is_ours and not (first_spec and isinstance(first_spec.actions, DiscreteActions))


def waits(found: "Probe") -> bool:
    return found.step_s > _SLOW_STEP_S and found.step_cpu_s < _MOST_CPU_SHARE * found.step_s


def fit_sizes(values: dict[str, Any], config: Experiment, found: "Probe", warn: Callable[[str], None]) -> None:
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
    from rlpipe.envs.vector import Envs

    if config.evaluation.env:
        with contextlib.closing(Envs(config.evaluation.env_like(config.env), 1)) as envs:
            if difference := spec.difference(envs.spec):
                raise ConfigError(
                    f"the environment of evaluation.env has other spaces than the training one: {difference}.\n"
                    "Change only what leaves the observations' shapes and the actions as they are."
                )
