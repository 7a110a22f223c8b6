"""Shortens the default warm-up, exploration schedule and gap between evaluations to fit a run's `stop.env_steps`."""

import math
from typing import Any

from rlpipe.config.compose import Choices
from rlpipe.spec.config import Experiment

_USUAL_BUDGET = 1_000_000  # env steps. The defaults are made for runs of at least this length.
_WARM_UP_SHARE, _EXPLORATION_SHARE, _EVALUATION_SHARE = 0.1, 0.2, 0.1  # of the budget
_MOST_SHORTENING = 10  # an environment's default shows what its episodes cost, so it still sets the scale
_SHORTEST_EXPLORATION = 2_000


def follow_budget(values: dict[str, Any], before: Experiment, choices: Choices) -> None:
    """Change the defaults in `values`. `before` is the config from before it was fitted to the environment."""
    budget, replay, evaluation = before.stop.env_steps, values["replay"], values["evaluation"]
    if budget is None or budget >= _USUAL_BUDGET:
        return
    # A length that was raised for a batch of thousands of copies is needed whatever the budget.
    if choices.is_default("replay.learning_starts") and before.replay.enabled:
        usual = replay["learning_starts"]
        if usual <= before.replay.learning_starts:
            replay["learning_starts"] = _fitted(usual, _length(usual, _WARM_UP_SHARE, budget), budget)
    if choices.is_default("evaluation.every_env_steps") and (usual := before.evaluation.every_env_steps):
        gap = _fitted(usual, _length(usual, _EVALUATION_SHARE, budget), budget)
        if gap < usual == evaluation["every_env_steps"]:
            evaluation |= {"every_env_steps": gap, "usual_every_env_steps": usual}
    if 2 * (steps := max(_SHORTEST_EXPLORATION, int(_EXPLORATION_SHARE * budget))) <= budget:
        shorten_exploration(values, choices, steps)


def shorten_exploration(values: dict[str, Any], choices: Choices, env_steps: int) -> None:
    """Make the default schedule of epsilon end by then."""
    points = values["algorithm"].get("epsilon_base")
    if choices.is_default("algorithm.epsilon_base") and isinstance(points, list) and points[-1][0] > env_steps:
        values["algorithm"]["epsilon_base"] = [[math.ceil(at * env_steps / points[-1][0]), x] for at, x in points]


def follow_new_budget(values: dict[str, Any], config: Experiment) -> None:
    """On resume, space the evaluations out again. The warm-up and the exploration lie in the past, so they stay."""
    usual, budget = config.evaluation.usual_every_env_steps, config.stop.env_steps
    if usual and config.evaluation.every_env_steps:
        gap = usual if budget is None or budget >= _USUAL_BUDGET else _length(usual, _EVALUATION_SHARE, budget)
        gap = max(gap, config.evaluation.every_env_steps)
        values["evaluation"] |= {"every_env_steps": gap, "usual_every_env_steps": usual if gap < usual else None}


def _length(usual: int, share: float, budget: int) -> int:
    return min(usual, max(1, int(share * budget), usual // _MOST_SHORTENING))


def _fitted(usual: int, shortened: int, budget: int) -> int:
    """A budget that does not hold even the shortened length twice only tries the set-up, and should end soon."""
    return shortened if 2 * shortened <= budget else usual
