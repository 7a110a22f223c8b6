"""Applies `experiment=few_steps`. A run also gets its settings automatically if the simulator proves to be slow."""

from importlib import resources
from typing import TYPE_CHECKING, Any

import yaml

from rlpipe.config import budget, copies
from rlpipe.config.compose import FEW_STEPS, Choices
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError

if TYPE_CHECKING:
    from rlpipe.acting.check import Findings
    from rlpipe.algorithms.off_policy import OffPolicy

_LONGEST_EXPLORATION = 10_000  # env steps
_MAX_SAMPLES_PER_INSERT = 1024
# On Ray, the extra updates use only time in which the learner would wait, so they are worth having sooner than inline.
# At this time a step, the waiting starts to exceed the time that a small network's usual updates take.
_WAITING_STEP_S = 0.005
# If an evaluation's copies step one after the other, it gets only as many as can each take one step in this time.
_EVALUATION_STEP_S, _FEWEST_EPISODES = 0.1, 5


def follow_recipe(values: dict[str, Any], choices: Choices) -> None:
    """Apply the parts of the recipe that depend on the algorithm, since its YAML file must work with all of them."""
    if choices.get("experiment") != FEW_STEPS:
        return
    if not _off_policy_class(values):
        raise ConfigError(
            f"experiment={FEW_STEPS} trains on each step many times, so it needs one of rlpipe's off-policy "
            f"algorithms, and {str(values['algorithm']['_target_']).rpartition('.')[2]} is not one.\n"
            "Use algorithm=apex_dqn or r2d2 for discrete actions, and algorithm=sac or apex_dpg for continuous ones."
        )
    budget.shorten_exploration(values, choices, _LONGEST_EXPLORATION)
    for (section, name), value in _algorithms_own(values, choices, values["replay"]["learning_starts"]).items():
        if choices.is_default(f"{section}.{name}"):
            values[section][name] = value


def fit_to_slow(
    values: dict[str, Any], config: Experiment, found: "Findings", choices: Choices, warn: copies.Warn, alone: bool
) -> None:
    """If the simulator is slow, replace the defaults with the recipe's values."""
    cluster, evaluation = config.cluster, config.evaluation
    step_s = found.step_s / (cluster.num_envs_per_env_runner if found.is_batched else 1)
    # An inline learner has no idle time to fill, and a ratio that depended on timing would not be reproducible.
    may_vary = choices.is_default("replay.max_samples_per_insert") or config.replay.max_samples_per_insert is not None
    uses_spare_time = (
        alone and cluster.runtime == "ray" and choices.is_default("replay.samples_per_insert") and may_vary
    )
    if step_s <= (_WAITING_STEP_S if uses_spare_time else copies.SLOW_STEP_S) or not _off_policy_class(values):
        return
    if not alone:  # trials are timed while others run, so only some of them might count as slow
        if choices.get("experiment") != FEW_STEPS and choices.is_default("replay.samples_per_insert"):
            warn(f"{config.env.name} is slow. To spend compute to save steps in all trials, add experiment={FEW_STEPS}")
        return
    recipe = yaml.safe_load(resources.files("rlpipe.conf").joinpath("experiment", f"{FEW_STEPS}.yaml").read_bytes())
    fitted = {(section, name): value for section, keys in recipe.items() for name, value in keys.items()}
    del fitted["cluster", "num_env_runners"]  # more runners are how a slow simulator uses more cores
    count = "cluster", "num_envs_per_env_runner"
    if found.is_batched or cluster.num_envs_per_env_runner < fitted[count]:
        del fitted[count]
    if uses_spare_time:
        del fitted["replay", "samples_per_insert"]  # the run's usual ratio remains the minimum
        fitted["replay", "max_samples_per_insert"] = _MAX_SAMPLES_PER_INSERT
    side_by_side = config.env.threaded or found.is_batched
    most = evaluation.max_copies if side_by_side else max(_FEWEST_EPISODES, int(_EVALUATION_STEP_S / step_s))
    fitted["evaluation", "episodes"] = min(evaluation.episodes, most)
    fitted |= _algorithms_own(values, choices, fitted["replay", "learning_starts"])
    budget.shorten_exploration(values, choices, _LONGEST_EXPLORATION)
    defaults = {key: value for key, value in fitted.items() if choices.is_default(".".join(key))}
    if listed := copies.change(values, config, defaults):
        warn(
            f"{config.env.name} takes {step_s:.2g} s a step, so this run spends compute to save steps, as "
            f"experiment={FEW_STEPS} does: {listed}. cluster.fit_to_env=false turns that off"
        )


def _algorithms_own(values: dict[str, Any], choices: Choices, warm_up: int) -> dict[tuple[str, str], Any]:
    """Return the settings that the algorithm's class declares for the recipe, with a warm-up of at least `warm_up`.

    A run with `init_from` gets none, since they could change the network that it takes over from the earlier run.
    """
    if not (kind := _off_policy_class(values)) or values.get("init_from"):
        return {}
    steps = 0 if choices.is_default("stop.env_steps") else int(values["stop"]["env_steps"] or 0)
    own = {**kind.few_steps, "replay.learning_starts": max(warm_up, kind.few_steps_warm_up(steps))}
    return {(key.partition(".")[0], key.partition(".")[2]): value for key, value in own.items()}


def _off_policy_class(values: dict[str, Any]) -> "type[OffPolicy] | None":
    from rlpipe.algorithms.base import algorithm_class  # imported here, since they load torch
    from rlpipe.algorithms.off_policy import OffPolicy

    kind = algorithm_class(values["algorithm"])
    return kind if issubclass(kind, OffPolicy) else None
