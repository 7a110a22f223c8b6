"""Notices observations that their space does not describe."""

import numpy as np
from gymnasium import Space, spaces

from rlpipe.spec.spaces import EnvSpec, Observation

_LARGEST_FOR_FLOAT32 = 1e4  # beyond it, float32 tells no thousandths apart


def _boxes(space: Space, spec: EnvSpec) -> dict[str, tuple[np.ndarray, np.ndarray, np.dtype]]:
    """The bounds [1, *shape] and the declared type of each part that is a Box, and not of bytes."""
    found = {}
    for part in spec.observed_parts:
        if part.dtype != "uint8" and isinstance(box := part.select(space), spaces.Box):
            low, high = (part.arrange(bound.astype(np.float64)) for bound in (box.low, box.high))
            found[part.name] = low, high, np.dtype(box.dtype)
    return found


def far_outside(space: Space, spec: EnvSpec, obs: Observation) -> list[str]:
    """For each part, the first entry that lies outside its bounds by more than their width. Many overshoot a little."""
    messages = []
    for name, (low, high, _) in _boxes(space, spec).items():
        with np.errstate(over="ignore"):
            is_beyond = (obs[name] < low - (high - low)) | (obs[name] > high + (high - low))
            is_far = (is_beyond & np.isfinite(obs[name])).any(0)  # the reader has judged infinite ones
        if is_far.any():
            entry = f"entry {is_far.argmax()} of {name}" if is_far.ndim == 1 else f"a pixel of {name}"
            messages.append(f"{entry} lies far outside its bounds. Check the environment, or its observation_space")
    return messages


def needs_float64(space: Space, spec: EnvSpec, obs: Observation) -> bool:
    """Whether a part is of a wider type than float32, and so far from 0 that narrowing may lose its changes."""
    boxes = _boxes(space, spec).items()
    return any(not np.can_cast(dtype, np.float32) and is_far_from_0(obs[name]) for name, (_, _, dtype) in boxes)


def is_far_from_0(x: np.ndarray) -> bool:
    return bool(np.abs(x).max(where=np.isfinite(x), initial=0) > _LARGEST_FOR_FLOAT32)
