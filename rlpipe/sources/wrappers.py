"""Finds the Gymnasium wrappers that matter to a run: frame stacks, and those that keep running statistics."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

# These wrappers pass observations on unchanged, unless a subclass overrides `step` or `reset`.
_PASS_OBSERVATIONS = (
    gymnasium.Wrapper,
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.RecordEpisodeStatistics,
)
_REPLACED_BY = {
    wrappers.NormalizeObservation: "network.normalize",
    wrappers.NormalizeReward: "algorithm.normalize_rewards (PPO, DPG and SAC always do)",
}
_REPLACED_BY |= {getattr(wrappers.vector, kind.__name__): setting for kind, setting in _REPLACED_BY.items()}


@dataclass(frozen=True)
class FrameStack:
    size: int
    repeats_first: bool  # whether the stack is padded with the episode's first frame, instead of zeros


def frame_stack_of(env: gymnasium.Env) -> FrameStack | None:
    """The environment's frame stack, if its observations certainly come unchanged from Gymnasium's wrapper for that.

    The replay can then store each frame only once.
    """
    for layer in _layers(env):
        if type(layer) is wrappers.FrameStackObservation and layer.stack_size > 1:
            padding = layer.padding_value  # "zero" means the lower bound, where that is above 0
            is_zero = layer.padding_type == "zero" and isinstance(padding, np.ndarray) and not padding.any()
            if is_zero or layer.padding_type == "reset":
                return FrameStack(layer.stack_size, layer.padding_type == "reset")
        if not any((type(layer).step, type(layer).reset) == (kind.step, kind.reset) for kind in _PASS_OBSERVATIONS):
            break
    return None


def running_statistics_in(env: Any) -> str | None:
    """An error message if a wrapper keeps running statistics, which differ between copies and are never saved."""
    for layer in _layers(env):
        for kind, setting in _REPLACED_BY.items():
            if isinstance(layer, kind) and layer.update_running_mean:  # type: ignore[attr-defined]
                return (
                    f"the environment is wrapped in {kind.__name__}, whose running statistics differ in every copy "
                    f"and are not saved with the policy.\nTake it out: rlpipe normalises by itself, under {setting}. "
                    "For a network of your own or an RLlib baseline, fix its statistics: update_running_mean = False."
                )
    return None


def _layers(env: Any) -> Iterator[Any]:
    """The wrappers around an environment, outermost first."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield env
        env = env.env
