"""Starts a run from the policy in `init_from`: it takes over settings and weights, and decides when they may change."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from rlpipe.config.compose import Choices
from rlpipe.config.offline import bounds_of
from rlpipe.spec.columns import SAME_COLUMNS
from rlpipe.spec.config import IMAGE_KEYS, Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.job import Job, Stream, derive_seed
from rlpipe.spec.lineup import SOLE, of_all, of_policy
from rlpipe.spec.section import parse
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.variables import references_in
from rlpipe.store.checkpoints import Checkpoint, load_checkpoint

if TYPE_CHECKING:
    from rlpipe.algorithms.base import BaseAlgorithm
    from rlpipe.algorithms.takeover import Takeover

_SHAPE = ("encoder", *IMAGE_KEYS, "hidden", "head_hidden", "layer_norm")
# The critic trains alone for this many updates (off-policy) or rounds (on-policy) before the actor starts to change.
_CRITIC_UPDATES, _CRITIC_ROUNDS = 2_500, 20
_LIKELY_SPARE_RATIO = 128  # a replay ratio that a learner usually reaches while it waits for a slow simulator
_MOST_OF_THE_BUDGET = 0.25
_RAMP = 2  # the ramp lasts this many times as long as the critic trains alone
_LONGEST_RAMP_ALONE = 20_000  # the longest ramp in steps, if there is no critic to wait for
_TEMPERATURE = 0.01  # SAC's initial temperature when fine-tuning; the usual one is meant for a random policy
_MOST_NAMED = 8

Warn = Callable[[str], None]


def first_policy(run_dir: str) -> Checkpoint:
    try:
        return load_checkpoint(run_dir)
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from error


def inherit(
    values: dict[str, Any], auto: list[str], choices: Choices, kind: type["BaseAlgorithm"], first: Checkpoint
) -> None:
    """Copy the earlier run's settings in place of defaults, so that its weights load and act as they did."""
    from rlpipe.algorithms.base import BaseAlgorithm

    is_automatic = "auto" in (choices.get("network"), values["network"]["encoder"])
    theirs, shape = first.config, _SHAPE if is_automatic else ()
    wanted = {f"network.{name}": theirs["network"][name] for name in shape if name in theirs["network"]}
    if "squash_means" in kind.settings_type.model_fields and _squashes(theirs["algorithm"], first.specs):
        wanted["algorithm.squash_means"] = True
    can_draw = kind.sample is not BaseAlgorithm.sample  # the base class's method returns the greedy action
    if theirs["evaluation"].get("stochastic") and can_draw:
        wanted["evaluation.stochastic"] = True
    for key in filter(choices.is_default, wanted):
        section, name = key.split(".")
        if not references_in({name: wanted[key]}):  # an untrusted run must not read our environment variables
            values[section][name] = wanted[key]
    # A dataset shows only the actions that were taken, so its range must not replace the policy's action bounds.
    if "env.action_bounds" in auto and (theirs["env"].get("action_bounds") or values["env"].get("kind") == "none"):
        values["env"]["action_bounds"] = bounds_of(next(iter(first.specs.values())))


def _squashes(settings: Mapping[str, Any], specs: Mapping[str, EnvSpec]) -> bool:
    """Whether continuous actions pass through tanh. By default they do in all built-in algorithms but PPO's family."""
    has_numbers = any(spec.actions.num_continuous for spec in specs.values())
    return has_numbers and bool(settings.get("squash_means", "gae_lambda" not in settings))


def start_from(
    first: Checkpoint, job: Job, values: dict[str, Any], auto: list[str], choices: Choices, warn: Warn
) -> tuple[Experiment, Arrays, str]:
    """Returns the job's final config, its initial weights, and lines for the console that say what was taken over."""
    takeovers = {policy: _take_over(first, job, policy) for policy in job.specs}
    keeps_policy, has_critic = (
        all(t.keeps_policy for t in takeovers.values()),
        any(map(_has_critic, takeovers.values())),
    )
    if keeps_policy and not job.workers:  # a baseline has a learner of its own
        _explore_from_there(values, choices)
        _restrain(values, auto, job.config, has_critic)
        job = dataclasses.replace(job, config=parse(Experiment, values))
        # We repeat this, since a setting that has just changed may affect the weights that are newly initialised.
        takeovers = {policy: _take_over(first, job, policy) for policy in job.specs}
    config, name = job.config, f"init_from={job.config.init_from}"
    lines = [f"init_from{f', for {policy}' * bool(policy)}: {_account(each)}" for policy, each in takeovers.items()]
    if has_critic and (hold := config.fine_tuning.hold_steps):
        lines.append(
            f"the policy stays as it is for {hold:,} {config.clock.replace('_', ' ')}, while the critic learns"
        )
    if not keeps_policy:
        warn(f"only a part of the policy of {name} fits this run, so it starts out with other actions")
    elif _squashes(first.config["algorithm"], first.specs) != _squashes(config.algorithm, job.specs):
        warn(f"only one of this run and {name} passes its actions through tanh, so large actions start out different")
    for policy, spec in job.specs.items():
        before, now = (getattr(each.actions, "starts", ()) for each in (first.specs.get(policy, spec), spec))
        if len(before) == len(now) and before != now:
            warn(
                f"the actions of {name} count from {list(before)} and this run's from {list(now)}, so each choice is "
                "renumbered. If the numbers should stay, import the logs with --action-low and --action-high"
            )
    new = [f"{part}." for takeover in takeovers.values() for part in takeover.new]
    for part in config.network.freeze:
        if any(each.startswith(f"{part}.") or part.startswith(each) for each in new):
            warn(f"network.freeze names {part}, which {name} does not fill, so its new weights will never train")
    return config, of_all({policy: each.weights for policy, each in takeovers.items()}), "\n".join(lines)


def _take_over(first: Checkpoint, job: Job, policy: str) -> "Takeover":
    from rlpipe.algorithms.base import make_algorithm
    from rlpipe.algorithms.modules import make_module
    from rlpipe.algorithms.takeover import take_over

    own, name = job.for_policy(policy), f"init_from={job.config.init_from}"
    config, spec, source = own.config, own.spec, policy if policy in first.specs else SOLE
    if source not in first.specs:
        ours = ", ".join(job.specs) or "only one"
        raise ConfigError(
            f"{name} has the policies {', '.join(first.specs)}, and this run has {ours}.\nUse that run's env.policies."
        )
    theirs = first.specs[source]
    if not {(part.name, part.shape) for part in spec.parts} & {(part.name, part.shape) for part in theirs.parts}:
        before, now = (", ".join(f"{part.name} {part.describe()}" for part in each.parts) for each in (theirs, spec))
        raise ConfigError(
            f"{name} was trained on other observations: {before}, where this run has {now}.\n"
            "Name a run whose observations this environment has too."
        )
    if theirs.columns and (conflict := theirs.columns.conflict(spec.columns)):
        raise ConfigError(f"{name} cannot go on with data.path={config.data.path}: {conflict}.\n{SAME_COLUMNS}")
    algorithm = make_algorithm(config.algorithm, spec, config.network)
    module = make_module(algorithm, derive_seed(config.seed, Stream.NETWORK))
    widens = bool(first.config.get("data", {}).get("path")) and not config.is_offline
    takeover = take_over(module, spec, of_policy(source, first.snapshot.weights), theirs, widens)
    if not takeover.taken:
        raise ConfigError(
            f"{name} has another network, of which nothing fits.\nUse that run's network settings. An RLlib baseline "
            "shares no weights with rlpipe's own algorithms."
        )
    return takeover


def _explore_from_there(values: dict[str, Any], choices: Choices) -> None:
    """Lower the default exploration. It begins with random play, which a trained policy does not need."""
    settings = values["algorithm"]
    if isinstance(settings.get("epsilon_base"), list) and choices.is_default("algorithm.epsilon_base"):
        settings["epsilon_base"] = settings["epsilon_base"][-1][1]
    if "initial_temperature" in settings and choices.is_default("algorithm.initial_temperature"):
        settings["initial_temperature"] = _TEMPERATURE


def _restrain(values: dict[str, Any], auto: list[str], config: Experiment, has_critic: bool) -> None:
    replay, cluster = config.replay, config.cluster
    is_replayed = replay.enabled and not config.is_offline
    ratio = max(replay.samples_per_insert or 1, min(replay.spare_ratio or 0, _LIKELY_SPARE_RATIO))
    steps_per_update = config.algorithm["batch_size"] / ratio if is_replayed else 1
    steps = _CRITIC_UPDATES * steps_per_update
    if not replay.enabled:
        steps = _CRITIC_ROUNDS * cluster.num_envs * cluster.rollout_fragment_length
        steps_per_update = config.algorithm["batch_size"] / config.algorithm.get("num_epochs", 1)
    budget = min(config.budget or math.inf, (config.stop.updates or math.inf) * steps_per_update)
    steps = int(min(steps, _MOST_OF_THE_BUDGET * budget))
    # In Q-learning the policy is the value function, so nothing could learn while the policy is held fixed.
    hold, ramp = (steps, _RAMP * steps) if has_critic else (0, min(steps, _LONGEST_RAMP_ALONE))
    for name, length in {"hold_steps": is_replayed * replay.learning_starts + hold, "ramp_steps": ramp}.items():
        if f"fine_tuning.{name}" in auto:
            values["fine_tuning"][name] = length


def _has_critic(takeover: "Takeover") -> bool:
    from rlpipe.algorithms.takeover import CRITICS

    return any(name.partition(".")[0] in CRITICS for name in takeover.weights)


def _account(takeover: "Takeover") -> str:
    def listed(parts: list[str]) -> str:
        return ", ".join(parts[:_MOST_NAMED]) + f" and {len(parts) - _MOST_NAMED} more" * (len(parts) > _MOST_NAMED)

    kinds = {"took": takeover.taken, "left": takeover.left or ["nothing"], "starts anew with": takeover.new}
    return "; ".join(f"{verb} {listed(parts)}" for verb, parts in kinds.items() if parts)
