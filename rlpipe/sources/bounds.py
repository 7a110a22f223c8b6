"""Detects observations that lie far outside their space's bounds, or that are too large for float32."""

import numpy as np
from gymnasium import Space, spaces

from rlpipe.spec.spaces import EnvSpec, Observation

_LARGEST_FOR_FLOAT32 = 1e4  # beyond this, float32 cannot resolve a difference of 0.001


def _boxes(space: Space, spec: EnvSpec) -> dict[str, tuple[np.ndarray, np.ndarray, np.dtype]]:
    """The bounds [1, *shape] and the declared dtype of each part that is a Box, except for those stored as bytes."""
    found = {}
    for part in spec.observed_parts:
        if part.dtype != "uint8" and isinstance(box := part.select(space), spaces.Box):
            low, high = (part.arrange(bound.astype(np.float64)) for bound in (box.low, box.high))
            found[part.name] = low, high, np.dtype(box.dtype)
    return found


def far_outside(space: Space, spec: EnvSpec, obs: Observation) -> list[str]:
    """A warning for each part that has an entry outside its bounds by more than the distance between them.

    The margin is so wide because many environments overshoot their bounds a little.
    """
    messages = []
    for name, (low, high, _) in _boxes(space, spec).items():
        with np.errstate(over="ignore"):
            is_beyond = (obs[name] < low - (high - low)) | (obs[name] > high + (high - low))
            is_far = (is_beyond & np.isfinite(obs[name])).any(0)  # `Reader` has already checked infinite values
        if is_far.any():
            entry = f"entry {is_far.argmax()} of {name}" if is_far.ndim == 1 else f"a pixel of {name}"
            messages.append(f"{entry} lies far outside its bounds. Check the environment, or its observation_space")
    return messages


def needs_float64(space: Space, spec: EnvSpec, obs: Observation) -> bool:
    """Whether some part has a wider dtype than float32, and values so large that float32 may round off its changes."""
    boxes = _boxes(space, spec).items()
    return any(not np.can_cast(dtype, np.float32) and is_far_from_0(obs[name]) for name, (_, _, dtype) in boxes)


def is_far_from_0(x: np.ndarray) -> bool:
    return bool(np.abs(x).max(where=np.isfinite(x), initial=0) > _LARGEST_FOR_FLOAT32)
