"""Decides `replay.hindsight` and the defaults that follow from it, and prepares what the learners need for it."""

from collections.abc import Callable
from typing import Any

from rlpipe.config.compose import Choices
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.section import parse
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.targets import Given

Warn = Callable[[str], None]

# A step gets a different goal each time it is sampled, so it is worth replaying more often.
_Q_SAMPLES_PER_INSERT, _SAMPLES_PER_INSERT = 32, 64
_Q_BATCH_SIZE = 128


def fit_hindsight(
    values: dict[str, Any], is_auto: bool, choices: Choices, specs: dict[str, EnvSpec], warn: Warn
) -> Given | None:
    """Returns the environment's `Goals`, ready to be sent to the learners, if the run has hindsight."""
    from rlpipe.acting.goal_check import NoGoals, UnusableGoals, examine_goals, missing_goals

    config, spec = parse(Experiment, values), next(iter(specs.values()))
    if not (config.replay.hindsight or (is_auto and not missing_goals(spec))):
        return None
    if refusal := _refusal(config, spec):
        if is_auto:
            return None
        raise ConfigError(refusal)
    name = config.env.name
    try:
        goals = examine_goals(config.env, spec)
        given = Given.of("compute_reward", name, goals)
        if config.cluster.runtime == "ray":
            try:
                given.pack()
            except ConfigError as error:
                raise UnusableGoals(f"its compute_reward cannot be sent to a learner ({error.__cause__})") from error
    except (NoGoals, UnusableGoals) as error:
        if not is_auto:
            raise ConfigError(
                f"replay.hindsight=true cannot work with {name}: {error}.\nGive it a Dict observation with "
                "achieved_goal and desired_goal, and a compute_reward of those two. Or set replay.hindsight=false."
            ) from error
        if isinstance(error, UnusableGoals):
            warn(f"{name} trains without hindsight, because {error}. replay.hindsight=false silences this")
        return None
    if goals.reward.form == "one by one":
        warn(f"the compute_reward of {name} takes no batch of goals, so hindsight calls it step by step, which is slow")
    values["replay"]["hindsight"] = True
    _change_defaults(values, config, choices)
    return given


def _refusal(config: Experiment, spec: EnvSpec) -> str | None:
    from rlpipe.algorithms.base import parse_algorithm
    from rlpipe.algorithms.off_policy import OffPolicy
    from rlpipe.config.memory import algorithm_that_fits
    from rlpipe.replay.views import TransitionView

    if config.env.is_game:
        return "replay.hindsight=true is for environments with one agent.\nSet replay.hindsight=false."
    algorithm = algorithm_that_fits(*parse_algorithm(config.algorithm), spec, config)
    if not (isinstance(algorithm, OffPolicy) and type(algorithm.view()) is TransitionView):
        return (
            f"replay.hindsight=true needs an algorithm that replays transitions, which {type(algorithm).__name__} does "
            "not.\nUse algorithm=apex_dqn, sac or apex_dpg, or set replay.hindsight=false."
        )
    return None


def _change_defaults(values: dict[str, Any], config: Experiment, choices: Choices) -> None:
    from rlpipe.algorithms.base import parse_algorithm
    from rlpipe.algorithms.q_learning import QSettings

    # An item's later actions were chosen for the original goal, so they would bias a multi-step return.
    wanted: dict[str, Any] = {"algorithm.n_step": 1}
    settings, ratio = parse_algorithm(config.algorithm)[1], _SAMPLES_PER_INSERT
    if isinstance(settings, QSettings):
        wanted["algorithm.batch_size"] = min(settings.batch_size, _Q_BATCH_SIZE)
        ratio = _Q_SAMPLES_PER_INSERT
    if config.replay.samples_per_insert is not None:
        wanted["replay.samples_per_insert"] = max(config.replay.samples_per_insert, ratio)
    for key in filter(choices.is_default, wanted):
        section, name = key.split(".")
        values[section][name] = wanted[key]
