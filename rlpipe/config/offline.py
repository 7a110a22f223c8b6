"""Fills in and checks the settings of a run that learns from a dataset."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rlpipe.config.compose import Choices
from rlpipe.spec.actions import BoxActions
from rlpipe.spec.config import HELD_OUT, Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.job import Logged
from rlpipe.spec.spaces import EnvSpec

if TYPE_CHECKING:
    from rlpipe.acting.check import Findings
    from rlpipe.algorithms.base import BaseAlgorithm

_EVALUATIONS, _HELD_OUT_EVALUATIONS = 10, 20  # how many evaluations a run has within its budget
_SHORTEST_GAP, _GAP_WITHOUT_BUDGET = 100, 2_000  # updates

Warn = Callable[[str], None]


def settle(values: dict[str, Any], choices: Choices) -> None:
    """If the run learns from a dataset, turn off what it does not have, such as env runners and a replay to save."""
    sections = ("data", "env", "cluster", "checkpoint", "stop", "logger")
    if not (all(isinstance(values.get(name), dict) for name in sections) and values["data"].get("path")):
        return
    values["cluster"] |= {"num_env_runners": 0, "min_env_runners": None, "inference": "local"}
    values["checkpoint"]["replay"] = False
    if choices.is_default("stop.env_steps"):
        values["stop"]["env_steps"] = None
    if values["env"].get("kind") == "none":
        values["logger"]["videos"] = False


def check(config: Experiment, kind: type["BaseAlgorithm"]) -> None:
    """Refuse an algorithm, a dataset and an environment that do not go together."""
    from rlpipe.algorithms.offline import Offline

    name, evaluation = kind.__name__, config.evaluation
    if evaluation.metric == HELD_OUT and not config.env.is_none:
        raise ConfigError(f"evaluation.metric={HELD_OUT} is for runs without an environment.\nUse env=none.")
    if not issubclass(kind, Offline):
        if config.env.is_none or config.is_offline:
            raise ConfigError(
                f"{name} learns by playing an environment, so it cannot train "
                f"{'with env=none' if config.env.is_none else 'on data.path'}.\n"
                "To learn from logs alone, use algorithm=iql or algorithm=bc, with data.path=DATASET. An off-policy "
                "algorithm can use them beside an environment, with replay.demonstrations=DATASET."
            )
        return
    if not config.is_offline:
        raise ConfigError(
            f"{name} learns from logs, and this run has none.\n"
            "Add data.path=DATASET, and env=none if you have no environment. `rlpipe import` makes one from a table."
        )
    misfits = {
        "stop.env_steps": config.stop.env_steps,
        "transport=redis": config.transport.kind == "redis",
        "env=pettingzoo": config.env.is_game,
        "replay.demonstrations": config.replay.demonstrations,
        "replay.hindsight": config.replay.hindsight,
    }
    for key in filter(misfits.get, misfits):
        cure = "Give its budget as stop.updates." if key == "stop.env_steps" else "Leave that out."
        raise ConfigError(f"{key} does not apply to a run that learns from data.path.\n{cure}")
    need_an_env = {
        "stop.eval_return": config.stop.eval_return is not None,
        "evaluation.metric": evaluation.metric != HELD_OUT,
        "evaluation.mode": evaluation.mode != "max",
        "evaluation.env": evaluation.env,
    }
    for key in filter(need_an_env.get, need_an_env) if config.env.is_none else ():
        raise ConfigError(
            f"{key} needs an environment to evaluate in.\nLeave it out, or name one in place of env=none."
        )


def bounds_of(spec: EnvSpec) -> list[list[float]] | None:
    """The bounds of continuous actions in the form of `env.action_bounds`, or None if there are none."""
    actions = spec.actions
    return [list(actions.low), list(actions.high)] if isinstance(actions, BoxActions) and actions.bounded else None


def needs_float64(config: Experiment) -> bool:
    """Whether the dataset holds float64 observations whose changes float32 would round off."""
    from rlpipe.sources.bounds import is_far_from_0
    from rlpipe.sources.dataset import Logs

    spec = (logs := Logs.of(config)).spec(config.env.model_copy(update={"float64": True}))
    wide = [part.name for part in spec.parts if part.dtype == "float64"]
    return bool(wide) and any(is_far_from_0(x) for name, x in logs.read(spec).obs.items() if name in wide)


def findings(values: dict[str, Any], config: Experiment, warn: Warn) -> "Findings":
    """Build the findings from the dataset, for a run that has no environment to check."""
    from rlpipe.acting.check import Findings
    from rlpipe.sources.dataset import Logs
    from rlpipe.spec.lineup import SOLE, Lineup

    spec = (logs := Logs.of(config)).spec(config.env)
    if config.env.action_mask == "auto" and spec.actions.choices and not spec.action_mask and logs.has_masks():
        warn(f"{logs} holds action masks that this run ignores. To obey them, add env.action_mask=info")
    values["env"]["action_bounds"] = bounds_of(spec)  # for the environment in which the policy is played later
    return Findings({SOLE: spec}, Lineup(), True, False, None, {}, None)


def follow_budget(values: dict[str, Any], config: Experiment, choices: Choices) -> None:
    """Set the gap between evaluations from the budget of updates, since the usual default is meant for env steps."""
    if config.is_offline and choices.is_default("evaluation.every_env_steps"):
        count = _HELD_OUT_EVALUATIONS if config.env.is_none else _EVALUATIONS
        gap = max(_SHORTEST_GAP, config.budget // count) if config.budget else _GAP_WITHOUT_BUDGET
        values["evaluation"]["every_env_steps"] = gap


def draw_choices(values: dict[str, Any], config: Experiment, specs: dict[str, EnvSpec], choices: Choices) -> None:
    """Make a policy with discrete actions draw them by default.

    Logs often alternate between choices to get an effect between theirs. Always taking the likeliest choice is then a
    policy that the logs say nothing about, and it can be worse than random play.
    """
    is_discrete = not any(spec.actions.num_continuous for spec in specs.values())
    if config.is_offline and is_discrete and choices.is_default("evaluation.stochastic"):
        values["evaluation"]["stochastic"] = True


def examine(config: Experiment, algorithm: "BaseAlgorithm", choices: Choices, warn: Warn) -> Logged:
    """Read and summarise the whole dataset, so that a problem in it is found before the run starts."""
    from rlpipe.algorithms.offline import Offline
    from rlpipe.sources.dataset import Logs
    from rlpipe.sources.episodes import FEWEST_STEPS, Split

    assert isinstance(algorithm, Offline)
    try:
        episodes = (logs := Logs.of(config)).check(algorithm.spec, config.env, warn)
    except ConfigError as error:
        if " has other " in str(error) and choices.is_default("env"):
            raise ConfigError(f"{error} To train without {config.env.name}, the default, add env=none.") from error
        raise
    steps, held_out = len(episodes.reward), 0
    if config.env.is_none:
        if steps < FEWEST_STEPS:
            raise ConfigError(f"{logs} has {steps} steps, too few to hold some out.\nLog at least {FEWEST_STEPS}.")
        split = Split.of(episodes, config.data.held_out)
        held_out = steps - int(split.episodes.lengths[split.training].sum())
    if algorithm.scales_rewards and not episodes.reward.any():
        warn(f"every reward in {logs} is 0, so {type(algorithm).__name__} has nothing to improve on")
    return Logged(steps, len(episodes), held_out, float(episodes.returns.mean()), algorithm.merit_is)
