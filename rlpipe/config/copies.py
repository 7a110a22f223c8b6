"""Adapts the numbers of copies, and the lengths that depend on them, to a simulator's speed, size and limits."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlpipe.compat import machine
from rlpipe.config.compose import Choices
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError

if TYPE_CHECKING:
    from rlpipe.acting.check import Findings

Warn = Callable[[str], None]
_Sizes = dict[tuple[str, str], Any]  # by a config's section and key

# A copy gets a thread if its step takes longer than SLOW_STEP_S, and uses the CPU for less than this share of that
# time.
SLOW_STEP_S, _MOST_CPU_SHARE = 0.02, 0.25
_LONGEST_FRAGMENT_S = 10.0
_FEWEST_COPIES, _SHORTEST_FRAGMENT = 4, 8
_PATIENCE = 5  # the timeout is at least this multiple of the longest call that a healthy worker makes
_MEMORY_SHARE = 0.5

_MANY_COPIES = 256  # in one batched simulator
_STEPS_PER_FRAGMENT = 16_384
_LONGEST_WARM_UP = 32  # steps of each copy
_FRAGMENTS_PER_EVALUATION, _EVALUATION_EPISODES = 2, 256


def waits(found: "Findings") -> bool:
    return found.step_s > SLOW_STEP_S and found.step_cpu_s < _MOST_CPU_SHARE * found.step_s


def fit_sizes(values: dict[str, Any], config: Experiment, found: "Findings", warn: Warn) -> None:
    """Lower the counts and raise the timeout in `values`, where the environment is too slow or heavy for them."""
    cluster, side_by_side = config.cluster, config.env.threaded or found.is_batched
    copies, length = cluster.num_envs_per_env_runner, cluster.rollout_fragment_length
    evaluating = asked_for = min(config.evaluation.episodes, config.evaluation.max_copies)
    if found.bytes_per_copy and not (cluster.address or found.is_batched):
        room = int(_MEMORY_SHARE * machine.memory_bytes() / found.bytes_per_copy)
        if cluster.num_env_runners * copies + evaluating > room:
            evaluating = min(evaluating, max(1, room // 4))
            copies = min(copies, max(1, (room - evaluating) // max(1, cluster.num_env_runners)))
    if found.step_s > SLOW_STEP_S:
        steps = int(_LONGEST_FRAGMENT_S / found.step_s)  # how many consecutive steps a fragment has time for
        if not side_by_side:
            copies = min(copies, max(_FEWEST_COPIES, steps // length))
        length = min(length, max(_SHORTEST_FRAGMENT, steps // (1 if side_by_side else copies)))
    longest_call_s = found.step_s * (length if side_by_side else max(length * copies, evaluating))
    timeout_s = math.ceil(_PATIENCE * longest_call_s) if found.step_s > SLOW_STEP_S else 0
    fitted: _Sizes = {
        ("cluster", "num_envs_per_env_runner"): copies,
        ("cluster", "rollout_fragment_length"): length,
        ("cluster", "timeout_s"): max(cluster.timeout_s, timeout_s),
        ("evaluation", "max_copies"): evaluating if evaluating < asked_for else config.evaluation.max_copies,
    }
    if listed := change(values, config, fitted):
        weight = f" and {found.bytes_per_copy / 1e9:.2g} GB a copy" if found.bytes_per_copy else ""
        warn(
            f"{config.env.name} takes {found.step_s:.2g} s a step{weight}, so this run uses {listed}. "
            "cluster.fit_to_env=false keeps your own"
        )


def fit_to_many(values: dict[str, Any], config: Experiment, found: "Findings", choices: Choices, warn: Warn) -> None:
    """Adapt the defaults to a batched simulator with very many copies.

    With thousands of copies, a fragment of the usual length would be a large part of the whole run.
    """
    copies, streams = config.cluster.num_envs_per_env_runner, config.cluster.num_envs
    if not found.is_batched or copies < _MANY_COPIES:
        return
    length = config.cluster.rollout_fragment_length
    if choices.is_default("cluster.rollout_fragment_length"):
        length = min(length, max(_SHORTEST_FRAGMENT, _STEPS_PER_FRAGMENT // copies))
    # All copies start together, so early data holds only the first steps of episodes. The warm-up is made long enough
    # to include later ones.
    warm_up = streams * min(found.fixed_length or _SHORTEST_FRAGMENT, _LONGEST_WARM_UP)
    gap = config.evaluation.every_env_steps
    fitted: _Sizes = {
        ("cluster", "rollout_fragment_length"): length,
        ("cluster", "weight_sync_steps"): min(config.cluster.weight_sync_steps, length),
        ("evaluation", "every_env_steps"): max(gap, _FRAGMENTS_PER_EVALUATION * streams * length) if gap else None,
        ("evaluation", "episodes"): _EVALUATION_EPISODES,
        ("evaluation", "max_copies"): _EVALUATION_EPISODES,
    }
    if config.replay.enabled:
        most = min(config.replay.capacity, config.stop.env_steps or math.inf) // 2
        fitted["replay", "learning_starts"] = int(max(config.replay.learning_starts, min(warm_up, most)))
    untouched = {key: value for key, value in fitted.items() if choices.is_default(".".join(key))}
    if listed := change(values, config, untouched):
        warn(f"with {copies:,} copies in a batch, this run uses {listed}. cluster.fit_to_env=false turns that off")


def keep_to_limit(values: dict[str, Any], config: Experiment, found: "Findings", warn: Warn) -> None:
    """Lower the counts so that at most `env.max_copies` are open. A batched simulator counts as one copy."""
    if (limit := config.env.max_copies) is None:
        return
    cluster, agents = config.cluster, found.lineup.size()
    each = 1 if found.is_batched else cluster.num_envs_per_env_runner // agents
    evaluating = 1 if found.is_batched else min(config.evaluation.episodes, config.evaluation.max_copies)
    has_videos = config.logger.wandb and config.logger.videos  # recording one opens another copy
    if limit > 1 and cluster.num_env_runners * each + evaluating + has_videos <= limit:
        return
    evaluating = min(evaluating, max(1, limit // 4))
    runners = min(cluster.num_env_runners, max(1, limit - evaluating))
    fitted: _Sizes = {("cluster", "num_env_runners"): runners}
    if has_videos:
        fitted["logger", "videos"] = False
    if not found.is_batched:
        each = min(each, max(1, (limit - evaluating) // max(1, runners)))
        fitted |= {("cluster", "num_envs_per_env_runner"): each * agents, ("evaluation", "max_copies"): evaluating}
    if limit == 1:
        _check_can_lend(config, found.only_one)
        fitted["cluster", "runtime"] = "inline"
    if runners < min(cluster.num_learners, cluster.num_env_runners):
        raise ConfigError(f"env.max_copies={limit} leaves a learner without a runner.\nLower cluster.num_learners.")
    if listed := change(values, config, fitted):
        warn(f"to keep to env.max_copies={limit}, this run uses {listed}")


def _check_can_lend(config: Experiment, reason: str | None) -> None:
    cause = "with env.max_copies=1, evaluations borrow the training copy, so the whole run is one process"
    cause = f"{config.env.name} needs env.max_copies=1, because {reason}; and {cause}" if reason else cause
    if config.cluster.address or config.transport.kind == "redis":
        raise ConfigError(f"{cause}.\nUse cluster=local and transport=ray, or raise env.max_copies.")
    if config.evaluation.env:
        raise ConfigError(f"{cause}.\nLeave evaluation.env out, and give it to `rlpipe eval` afterwards.")


def _value(config: Experiment, key: tuple[str, str]) -> Any:
    section = getattr(config, key[0])
    return section.get(key[1]) if isinstance(section, dict) else getattr(section, key[1])


def change(values: dict[str, Any], config: Experiment, fitted: _Sizes) -> str:
    """Write the `fitted` settings into `values`. Returns those that changed, as a text of overrides."""
    changes = {key: value for key, value in fitted.items() if value != _value(config, key)}
    for (section, name), value in changes.items():
        values[section][name] = value
    return " ".join(
        f"{section}.{name}={str(value).lower().replace(' ', '')}" for (section, name), value in changes.items()
    )
