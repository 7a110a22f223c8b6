"""Shortens the default warm-up, exploration schedule and gap between evaluations to fit a run's `stop.env_steps`."""

import math
from typing import Any

from rlpipe.config.compose import Choices
from rlpipe.spec.config import Experiment

_USUAL_BUDGET = 1_000_000  # env steps. The defaults are made for runs of at least this length.
_WARM_UP_SHARE, _EXPLORATION_SHARE, _EVALUATION_SHARE = 0.1, 0.2, 0.1  # shares of the budget
# We divide a default by at most this much, since it reflects what the environment's episodes cost.
_MOST_SHORTENING = 10
_SHORTEST_EXPLORATION = 2_000


def follow_budget(values: dict[str, Any], before: Experiment, choices: Choices) -> None:
    """Shorten the defaults in `values`. `before` is the config as it was before it was adapted to the environment."""
    budget, replay, evaluation = before.stop.env_steps, values["replay"], values["evaluation"]
    if budget is None or budget >= _USUAL_BUDGET:
        return
    # If a length was raised for a batch of thousands of copies, it is needed whatever the budget, so we leave it.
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
    """Compress the default schedule of epsilon, so that it ends after at most `env_steps`."""
    points = values["algorithm"].get("epsilon_base")
    if choices.is_default("algorithm.epsilon_base") and isinstance(points, list) and points[-1][0] > env_steps:
        values["algorithm"]["epsilon_base"] = [[math.ceil(at * env_steps / points[-1][0]), x] for at, x in points]


def follow_new_budget(values: dict[str, Any], config: Experiment) -> None:
    """On resume, widen the gap between evaluations again if the budget has grown.

    The warm-up and the exploration schedule lie in the past, so they stay as they are.
    """
    usual, budget = config.evaluation.usual_every_env_steps, config.stop.env_steps
    if usual and config.evaluation.every_env_steps:
        gap = usual if budget is None or budget >= _USUAL_BUDGET else _length(usual, _EVALUATION_SHARE, budget)
        gap = max(gap, config.evaluation.every_env_steps)
        values["evaluation"] |= {"every_env_steps": gap, "usual_every_env_steps": usual if gap < usual else None}


def _length(usual: int, share: float, budget: int) -> int:
    return min(usual, max(1, int(share * budget), usual // _MOST_SHORTENING))


def _fitted(usual: int, shortened: int, budget: int) -> int:
    """The shortened length, or the usual one if the budget is less than twice the shortened one.

    Such a short run is only a test of the set-up, and should end quickly.
    """
    return shortened if 2 * shortened <= budget else usual
