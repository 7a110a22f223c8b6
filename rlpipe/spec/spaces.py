"""An environment's spaces as plain data, so that a saved policy loads without the environment."""

import math
import operator
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from rlpipe.spec.actions import Actions
from rlpipe.spec.actions import BoxActions as BoxActions
from rlpipe.spec.actions import DiscreteActions as DiscreteActions
from rlpipe.spec.columns import Columns

# The key of an action mask in a Dict observation or in `info`. A mask that is not part of the observation also gets a
# part of this name.
MASK = "action_mask"

STATE = "state"  # the name of the part that holds a game's global state and the agent's identity
Observation = dict[str, np.ndarray]  # part name -> [..., *part.shape]


class ObsPart(BaseModel):
    """One leaf of the observation space, and how it is converted into the array that rlpipe stores."""

    model_config = ConfigDict(frozen=True)

    name: str
    path: tuple[int | str, ...] = ()  # indices into Tuple and Dict observations
    kind: Literal["vector", "discrete", "image"]
    source_shape: tuple[int, ...]  # as the environment gives it
    dtype: str
    # For a vector or an image, the network sees (x - shift) * scale. For a discrete part, `shift` holds the first value
    # of each entry.
    shift: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    sizes: tuple[int, ...] = ()  # for a discrete part, the number of values of each entry
    channels_first: bool = False
    stack: int = 1  # the number of stacked frames in an image; each colour has one channel for each frame
    repeats_first: bool = False  # whether a stack is padded with the episode's first frame, instead of zeros
    critic_only: bool = False  # no actor reads it, so a saved policy does not need it

    @property
    def shape(self) -> tuple[int, ...]:
        """[H, W, C] for an image, [D] for the rest."""
        source = self.source_shape
        if self.kind != "image":
            return (math.prod(source),)
        if len(source) == 2:
            return (*source, 1)
        height, width, *channels = (source[axis - 1] for axis in self.axes[1:])
        return height, width, math.prod(channels)

    @property
    def axes(self) -> tuple[int, ...]:
        """The axis order that puts the channels of a batch [B, *source_shape] last. A 4-D source is a frame stack."""
        count = len(self.source_shape)
        if self.kind == "image" and count == 4:
            return (0, 3, 4, 2, 1) if self.channels_first else (0, 2, 3, 4, 1)
        return (0, 2, 3, 1) if self.channels_first else tuple(range(1 + count))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.stack == 1:
            return self.shape
        return (*self.shape[:2], self.shape[2] // self.stack) if len(self.source_shape) == 4 else self.shape[:2]

    @property
    def may_be_infinite(self) -> bool:
        """Whether a value can be infinite. It cannot if every entry is scaled, since only bounded entries are."""
        return self.dtype.startswith("float") and 1.0 in self.scale

    def describe(self) -> str:
        values = f" of {list(self.sizes)} values from {list(map(int, self.shift))}" if self.kind == "discrete" else ""
        return f"{self.dtype} {list(self.source_shape)}{values}"

    def blank(self, count: int) -> np.ndarray:  # [count, *shape]
        """A batch of zeros. A discrete part gets its first value instead, since 0 may lie outside its space."""
        return np.full((count, *self.shape), self.shift if self.kind == "discrete" else 0, self.dtype)

    def select(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def encode(self, observation: Any) -> np.ndarray:
        """Extract this part [B, *shape] from a batch of the environment's observations, or from one (B = 1).

        Raises:
            ValueError: The part holds whole numbers, and a cast would change a value.
        """
        given = self.select(observation)
        if self.dtype.startswith("float"):
            return self.arrange(np.asarray(given, self.dtype))
        with np.errstate(invalid="ignore"):
            array = (given := np.asarray(given)).astype(self.dtype, copy=False)
        if array is not given and (is_changed := array != given).any():
            raise ValueError(f"{self.name} takes whole numbers of {self.dtype}, and got {given[is_changed][0]}")
        return self.arrange(array)

    def arrange(self, array: np.ndarray) -> np.ndarray:  # [B, *source_shape] or source_shape -> [B, *shape]
        if self.kind == "image":
            array = array.reshape(-1, *self.source_shape).transpose(self.axes)
        return array.reshape(-1, *self.shape)

    def newest(self, encoded: np.ndarray) -> np.ndarray:
        """What is new in an encoded observation: all of it, or the last frame of a stack."""
        if self.stack == 1:
            return encoded
        return encoded[..., self.stack - 1 :: self.stack] if len(self.source_shape) == 4 else encoded[..., -1]

    def whole(self, stored: np.ndarray) -> np.ndarray:  # [..., *stored_shape] -> [..., *shape]
        """Fill a whole stack with copies of its newest frame, for statistics. Other parts are returned as they are."""
        if self.stack == 1:
            return stored
        return np.repeat(stored if len(self.source_shape) == 4 else stored[..., None], self.stack, -1)


class EnvSpec(BaseModel):
    """An environment's spaces, as networks and algorithms see them.

    Attributes:
        parts: The leaves of the observation space. Each has a `name` (`obs`, or `obs/KEY` in a Dict or Tuple), a
            `kind` (`vector`, `discrete` or `image`), a `dtype`, and a `shape`: `[H, W, C]` for an image, else `[D]`.
            If its `critic_only` is true, no action may depend on it.
        actions: Its `n` is the number of a network's outputs: one for each option of each discrete choice, and one
            for each real number. `random(rng, count, mask=None)` draws random actions.
        action_mask: The name of the part that is 1 for each allowed option, or None. If the mask is a Dict or Tuple,
            this is the prefix of its parts' names.
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    parts: tuple[ObsPart, ...]
    actions: Actions
    action_mask: str | None = None
    mask_leaves: tuple[str, ...] = ()  # the parts' names if the mask has several, in the order of the choices
    columns: Columns | None = None  # set if the spaces are those of an imported table

    @property
    def frame_stack(self) -> int:
        return max(part.stack for part in self.parts)

    @property
    def observed_parts(self) -> tuple[ObsPart, ...]:
        """The leaves of the observation itself, without a mask or a global state that is supplied separately."""
        return tuple(part for part in self.parts if part.name not in (MASK, STATE))

    @property
    def critic_only_parts(self) -> tuple[ObsPart, ...]:
        return tuple(part for part in self.parts if part.critic_only)

    def for_actor(self) -> "EnvSpec":
        """These spaces without the parts that only critics read."""
        return self.model_copy(update={"parts": tuple(part for part in self.parts if not part.critic_only)})

    @property
    def mask_names(self) -> tuple[str, ...]:
        """The names of the parts that make up the mask."""
        return self.mask_leaves or ((self.action_mask,) if self.action_mask else ())

    @property
    def has_mask_key(self) -> bool:
        return any(part.path[:1] == (MASK,) for part in self.parts)

    def encode(self, observation: Any) -> Observation:
        return {part.name: part.encode(observation) for part in self.parts if part.name not in (MASK, STATE)}

    def mask_in(self, obs: Observation) -> np.ndarray | None:  # [B, options]
        if self.mask_leaves:
            return np.concatenate([obs[name] != 0 for name in self.mask_leaves], -1)
        return None if self.action_mask is None else obs[self.action_mask] != 0

    def without_bounds(self) -> "EnvSpec":
        """A copy without the observations' bounds, for comparisons. Bounds may come from data that changes."""
        plain = {"shift": (0.0,), "scale": (1.0,)}
        parts = (part if part.kind == "discrete" else part.model_copy(update=plain) for part in self.parts)
        return self.model_copy(update={"parts": tuple(parts)})

    def difference(self, other: "EnvSpec") -> str | None:
        """The reason why a policy for these spaces cannot act in `other`, or None. Observation bounds may differ."""
        actions = (spec.actions.model_dump(exclude={"dtype"}) for spec in (self, other))
        if operator.ne(*actions) or self.action_mask != other.action_mask:
            return "its actions or their mask differ"
        ours, theirs = ({part.name: part.describe() for part in spec.parts} for spec in (self, other))
        for name in sorted(ours.keys() | theirs.keys()):
            if ours.get(name) != theirs.get(name):
                return f"its {name} is {theirs.get(name, 'absent')}, and the policy's is {ours.get(name, 'absent')}"
        return None
