"""An environment's spaces as plain data, so that a saved policy loads without the environment."""

import functools
import math
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

Observation = dict[str, np.ndarray]  # part name -> [..., *part.shape]


class ObsPart(BaseModel):
    """One leaf of the observation space, and how it becomes an array of ours."""

    model_config = ConfigDict(frozen=True)

    name: str
    path: tuple[int | str, ...] = ()  # indices into Tuple and Dict observations
    kind: Literal["vector", "discrete", "image"]
    source_shape: tuple[int, ...]  # as the environment gives it
    dtype: str
    # vector, image: the network sees (x - shift) * scale. discrete: shift is each entry's first value.
    shift: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    sizes: tuple[int, ...] = ()  # discrete: the number of values of each entry
    channels_first: bool = False
    stack: int = 1  # image: above 1, the channels are the last `stack` frames, zeros before the episode

    @property
    def shape(self) -> tuple[int, ...]:
        """[H, W, C] for an image, [D] for the rest."""
        source = self.source_shape
        if self.kind != "image":
            return (math.prod(source),)
        if len(source) == 2:
            return (*source, 1)
        return (*source[1:], source[0]) if self.channels_first else source

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape[:-1] if self.stack > 1 else self.shape

    def blank(self, count: int) -> np.ndarray:  # [count, *shape]
        """Zeros, or the first value of a discrete part, where 0 may lie outside the space."""
        return np.full((count, *self.shape), self.shift if self.kind == "discrete" else 0, self.dtype)

    def select(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def encode(self, observation: Any) -> np.ndarray:
        """[B, *shape] from a batch of the environment's observations, or from one (B = 1)."""
        array = np.asarray(self.select(observation), self.dtype)
        if self.channels_first:
            return array.reshape(-1, *self.source_shape).transpose(0, 2, 3, 1)
        return array.reshape(-1, *self.shape)

    def newest(self, encoded: np.ndarray) -> np.ndarray:
        """What is new in an encoded observation: all of it, or the last frame of a stack."""
        return encoded[..., -1] if self.stack > 1 else encoded


class DiscreteActions(BaseModel):
    """Actions numbered from 0. A space of several choices counts every combination."""

    model_config = ConfigDict(frozen=True)

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "int64"

    @property
    def n(self) -> int:
        return math.prod(self.sizes)

    def decode(self, action: np.ndarray) -> np.ndarray:
        """The environment's own actions [B, *shape] from ours [B]."""
        if not self.shape:
            return action + self.starts[0]
        choices = np.stack(np.unravel_index(action, self.sizes), -1) + self.starts
        return choices.reshape(-1, *self.shape).astype(self.dtype)

    def blank(self, count: int) -> np.ndarray:  # [count]
        return np.full(count, -1)

    def random(self, rng: np.random.Generator, count: int) -> np.ndarray:  # [count]
        return rng.integers(self.n, size=count)

    def describe(self) -> str:
        return "discrete"


class BoxActions(BaseModel):
    """D real numbers. Ours run from -1 to 1 where the space has both bounds, and are its own elsewhere."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def n(self) -> int:
        return len(self.low)

    @property
    def bounded(self) -> bool:
        return all(map(math.isfinite, self.low + self.high))

    def decode(self, action: np.ndarray) -> np.ndarray:
        """The environment's own actions [B, *shape], within its bounds, from ours [B, D]."""
        low, high, centre, radius = _box_ranges(self.low, self.high)
        return (centre + radius * action).clip(low, high).reshape(-1, *self.shape).astype(self.dtype)

    def blank(self, count: int) -> np.ndarray:  # [count, D]
        return np.zeros((count, self.n), np.float32)

    def random(self, rng: np.random.Generator, count: int) -> np.ndarray:  # [count, D]
        return rng.uniform(-1, 1, (count, self.n)).astype(np.float32)

    def describe(self) -> str:
        return "continuous" if self.bounded else "continuous and unbounded"


@functools.cache
def _box_ranges(low: tuple[float, ...], high: tuple[float, ...]) -> tuple[np.ndarray, ...]:
    finite = np.isfinite(low) & np.isfinite(high)
    start, end = np.where(finite, low, -1), np.where(finite, high, 1)
    return np.array(low), np.array(high), start / 2 + end / 2, end / 2 - start / 2


class EnvSpec(BaseModel):
    """An environment's spaces, as networks and algorithms see them.

    Attributes:
        parts: The leaves of the observation space. Each has a `name` (`obs`, or `obs/KEY` in a Dict or Tuple), a
            `kind` (`vector`, `discrete` or `image`), a `dtype`, and a `shape`: `[H, W, C]` for an image, else `[D]`.
        actions: Its `n` is the number of discrete actions, or of a Box's numbers. `random(rng, count)` draws some.
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    parts: tuple[ObsPart, ...]
    actions: DiscreteActions | BoxActions

    @property
    def frame_stack(self) -> int:
        return max(part.stack for part in self.parts)

    def encode(self, observation: Any) -> Observation:
        return {part.name: part.encode(observation) for part in self.parts}
