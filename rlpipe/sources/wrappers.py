"""What the wrappers around an environment mean for a run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

# They hand observations on as they get them, unless a subclass says otherwise.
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
    repeats_first: bool  # an episode's first frame stands for those before it; otherwise zeros do


def frame_stack_of(env: gymnasium.Env) -> FrameStack | None:
    """If its observations are for certain those of Gymnasium's frame stack, so that frames can be stored once."""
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
    """The refusal of a wrapper whose statistics each copy would keep for itself, and no saved policy would have."""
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
    """Outermost first."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield env
        env = env.env
