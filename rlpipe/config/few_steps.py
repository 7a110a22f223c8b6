"""Applies `experiment=few_steps`, which a simulator that is measured to be slow gets without being asked."""

from importlib import resources
from typing import TYPE_CHECKING, Any

import yaml

from rlpipe.config import budget, copies
from rlpipe.config.compose import FEW_STEPS, Choices
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError

if TYPE_CHECKING:
    from rlpipe.acting.check import Findings

_LONGEST_EXPLORATION = 10_000  # env steps
_MOST_SAMPLES_PER_INSERT = 1024  # in the time that a learner would otherwise wait
_EPISODES_IN_TURN = 5  # of an evaluation whose copies step one after the other


def follow_recipe(values: dict[str, Any], choices: Choices) -> None:
    """Do what the recipe's file cannot, since it must compose with the keys of any algorithm."""
    if choices.get("experiment") != FEW_STEPS:
        return
    if not _reuses_steps(values):
        raise ConfigError(
            f"experiment={FEW_STEPS} trains on each step many times, so it needs one of rlpipe's off-policy "
            f"algorithms, and {str(values['algorithm']['_target_']).rpartition('.')[2]} is not one.\n"
            "Use algorithm=apex_dqn or r2d2 for discrete actions, and algorithm=sac or apex_dpg for continuous ones."
        )
    budget.shorten_exploration(values, choices, _LONGEST_EXPLORATION)


def fit_to_slow(
    values: dict[str, Any], config: Experiment, found: "Findings", choices: Choices, warn: copies.Warn, alone: bool
) -> None:
    """Put the recipe's values in the place of the defaults, if the simulator is slow."""
    cluster, evaluation = config.cluster, config.evaluation
    step_s = found.step_s / (cluster.num_envs_per_env_runner if found.is_batched else 1)
    if step_s <= copies.SLOW_STEP_S or not _reuses_steps(values):
        return
    if not alone:  # each trial is timed beside other trials, so some might count as slow and others not
        if choices.get("experiment") != FEW_STEPS and choices.is_default("replay.samples_per_insert"):
            warn(f"{config.env.name} is slow. To spend compute to save steps in all trials, add experiment={FEW_STEPS}")
        return
    recipe = yaml.safe_load(resources.files("rlpipe.conf").joinpath("experiment", f"{FEW_STEPS}.yaml").read_bytes())
    fitted = {(section, name): value for section, keys in recipe.items() for name, value in keys.items()}
    del fitted["cluster", "num_env_runners"]  # more runners are how a slow simulator uses more cores
    count = "cluster", "num_envs_per_env_runner"
    if found.is_batched or cluster.num_envs_per_env_runner < fitted[count]:
        del fitted[count]
    # Inline, nothing waits, and a ratio that followed the clock would not repeat from the seed.
    if cluster.runtime == "ray" and all(map(choices.is_default, ("replay.samples_per_insert", "replay.runners_wait"))):
        fitted |= {("replay", "samples_per_insert"): _MOST_SAMPLES_PER_INSERT, ("replay", "runners_wait"): False}
    side_by_side = config.env.threaded or found.is_batched
    fitted["evaluation", "episodes"] = min(
        evaluation.episodes, evaluation.max_copies if side_by_side else _EPISODES_IN_TURN
    )
    budget.shorten_exploration(values, choices, _LONGEST_EXPLORATION)
    defaults = {key: value for key, value in fitted.items() if choices.is_default(".".join(key))}
    if listed := copies.change(values, config, defaults):
        warn(
            f"{config.env.name} takes {step_s:.2g} s a step, so this run spends compute to save steps, as "
            f"experiment={FEW_STEPS} does: {listed}. cluster.fit_to_env=false turns that off"
        )


def _reuses_steps(values: dict[str, Any]) -> bool:
    from rlpipe.algorithms.base import algorithm_class  # late, since they load torch
    from rlpipe.algorithms.off_policy import OffPolicy

    return issubclass(algorithm_class(values["algorithm"]), OffPolicy)
