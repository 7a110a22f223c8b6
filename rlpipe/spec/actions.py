"""Action spaces as plain data, and the conversion between rlpipe's actions and the environment's own.

"Our" actions are those that networks and algorithms work with. Their discrete choices are numbered from 0, and their
bounded real numbers run from -1 to 1.
"""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import optree
from pydantic import BaseModel, ConfigDict

_UNBOUNDED = 1e30  # many spaces use the largest float32 in place of infinity


class _Actions(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    @property
    def choices(self) -> tuple[int, ...]:
        """The number of options in each discrete choice. A flat mask lists the options of one choice after another."""
        return ()

    @property
    def n(self) -> int:
        raise NotImplementedError

    @property
    def num_continuous(self) -> int:
        """The number of real numbers in an action. In a network's `n` outputs, they follow the choices' options."""
        return self.n - sum(self.choices)

    def flat_mask(self, given: Any, batch: int | None = None) -> np.ndarray:  # -> [options] or [batch, options] bool
        """Convert a mask from any form that an environment may give into one array, with an entry for each option.

        The mask may be one array, an array for each choice, or the tuples and dicts that `Space.sample(mask=)` takes,
        where None allows everything. A batch has a leading axis in each array, or is a sequence of single masks.

        Raises:
            ValueError: The mask does not match the actions. The message completes a sentence that begins "the mask".
        """
        return _flat_mask(given, self._option_counts(), batch)

    def _option_counts(self) -> Any:
        """The numbers in `choices` as arrays, nested in tuples and dicts as the environment's action is."""
        return np.array(self.choices, int)

    def allowed(self, action: np.ndarray, mask: np.ndarray) -> np.ndarray:  # [B] or [B, D], [B, options] -> [B]
        chosen = action.reshape(len(action), -1)[:, : len(self.choices)].astype(np.int64)
        return np.asarray(np.take_along_axis(mask, chosen + self.first_options, 1).all(1))

    def allows_any(self, mask: np.ndarray) -> np.ndarray:  # [B, options] -> [B]
        return np.asarray(np.logical_or.reduceat(mask, self.first_options, 1).all(1))

    @property
    def first_options(self) -> np.ndarray:  # [K]
        return np.cumsum(self.choices) - self.choices

    def _draw(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:  # [count, K]
        if mask is None:
            return rng.integers(self.choices, size=(count, len(self.choices)))
        scores = np.split(rng.random(mask.shape) + mask, self.first_options[1:], 1)
        return np.stack([part.argmax(1) for part in scores], 1)


class DiscreteActions(_Actions):
    """A single choice, numbered from 0. If the space has several entries, each combination of them is one option."""

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "int64"

    @property
    def n(self) -> int:
        return math.prod(self.sizes)

    @property
    def choices(self) -> tuple[int, ...]:
        return (self.n,)

    def decode(self, action: np.ndarray) -> np.ndarray:
        """Convert our actions [B] into the environment's own [B, *shape]."""
        if not self.shape:
            return action + self.starts[0]
        choices = np.stack(np.unravel_index(action, self.sizes), -1) + self.starts
        return choices.reshape(-1, *self.shape).astype(self.dtype)

    def encode(self, action: Any) -> np.ndarray:
        """The inverse of `decode`. An action outside the space gives -1."""
        choices = np.asarray(action, np.int64).reshape(len(action), -1) - self.starts
        is_inside = ((choices >= 0) & (choices < self.sizes)).all(1)
        return np.where(is_inside, np.ravel_multi_index(tuple(choices.T), self.sizes, mode="clip"), -1)

    def blank(self, count: int) -> np.ndarray:  # [count]
        return np.full(count, -1)

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None = None) -> np.ndarray:  # [count]
        return rng.integers(self.n, size=count) if mask is None else self._draw(rng, count, mask)[:, 0]

    def describe(self) -> str:
        return "discrete"


class BoxActions(_Actions):
    """D real numbers. A number with both bounds is rescaled to run from -1 to 1, and the others are left unchanged."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def n(self) -> int:
        return len(self.low)

    @property
    def bounded(self) -> bool:
        return bool(self.have_bounds.all())

    @property
    def have_bounds(self) -> np.ndarray:  # [D]
        return np.asarray((np.abs(self.low) < _UNBOUNDED) & (np.abs(self.high) < _UNBOUNDED))

    @property
    def ranges(self) -> tuple[np.ndarray, ...]:
        """The low, high, centre and radius [D] of each number."""
        return _box_ranges(self.low, self.high)

    def decode(self, action: np.ndarray) -> np.ndarray:
        """Convert our actions [B, D] into the environment's own [B, *shape], clipped to its bounds."""
        low, high, centre, radius = self.ranges
        return (centre + radius * action).clip(low, high).reshape(len(action), *self.shape).astype(self.dtype)

    def encode(self, action: Any) -> np.ndarray:
        """The inverse of `decode`."""
        low, high, centre, radius = self.ranges
        numbers = np.reshape(action, (len(action), -1)).clip(low, high)
        return ((numbers - centre) / np.where(radius, radius, 1)).astype(np.float32)

    def blank(self, count: int) -> np.ndarray:  # [count, D]
        return np.zeros((count, self.n), np.float32)

    def random(self, rng: np.random.Generator, count: int, mask: None = None) -> np.ndarray:  # [count, D]
        return rng.uniform(-1, 1, (count, self.n)).astype(np.float32)

    def describe(self) -> str:
        return "continuous" if self.bounded else "continuous and unbounded"


@functools.cache
def _box_ranges(low: tuple[float, ...], high: tuple[float, ...]) -> tuple[np.ndarray, ...]:
    finite = (np.abs(low) < _UNBOUNDED) & (np.abs(high) < _UNBOUNDED)
    start, end = np.where(finite, low, -1), np.where(finite, high, 1)
    return np.array(low), np.array(high), start / 2 + end / 2, end / 2 - start / 2


class Leaf(BaseModel):
    """One array in the environment's action: either the whole action, or a member of a Tuple or Dict."""

    model_config = ConfigDict(frozen=True)

    path: tuple[int | str, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def name(self) -> str:
        return "/".join(["action", *map(str, self.path)])


class FactoredActions(_Actions):
    """K discrete choices that are made at the same step. Our actions are [B, K], with each choice numbered from 0."""

    options: tuple[int, ...]
    starts: tuple[int, ...]
    leaves: tuple[Leaf, ...]

    @property
    def n(self) -> int:
        return sum(self.options)

    @property
    def choices(self) -> tuple[int, ...]:
        return self.options

    def _option_counts(self) -> Any:
        return nest(self.leaves, self.options_by_leaf())

    def options_by_leaf(self) -> list[np.ndarray]:  # [*shape] each
        return [counts[0, ...] for counts in split_leaves(self.leaves, np.array([self.options], int))]

    def decode(self, action: np.ndarray) -> Any:
        return _unflatten(self.leaves, action + self.starts)

    def encode(self, action: Any) -> np.ndarray:
        return _flatten(self.leaves, action).astype(np.int64) - self.starts

    def blank(self, count: int) -> np.ndarray:  # [count, K]
        return np.full((count, len(self.options)), -1)

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None = None) -> np.ndarray:
        return self._draw(rng, count, mask)

    def describe(self) -> str:
        return "discrete"


class MixedActions(_Actions):
    """A Tuple or Dict that contains real numbers. Our actions are floats [B, K + D]: K choices, then D numbers."""

    discrete: FactoredActions
    box: BoxActions
    box_leaves: tuple[Leaf, ...]

    @property
    def n(self) -> int:
        return self.discrete.n + self.box.n

    @property
    def choices(self) -> tuple[int, ...]:
        return self.discrete.options

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return self.discrete.leaves + self.box_leaves

    def _option_counts(self) -> Any:
        return nest(self.leaves, self.discrete.options_by_leaf() + [np.zeros(0, int)] * len(self.box_leaves))

    def decode(self, action: np.ndarray) -> Any:
        chosen, numbers = np.split(action, [len(self.choices)], 1)
        return _unflatten(
            self.leaves, np.concatenate([chosen.astype(int) + self.discrete.starts, self.box.decode(numbers)], 1)
        )

    def encode(self, action: Any) -> np.ndarray:
        chosen, numbers = np.split(_flatten(self.leaves, action), [len(self.choices)], 1)
        return np.concatenate([chosen - self.discrete.starts, self.box.encode(numbers)], 1, dtype=np.float32)

    def blank(self, count: int) -> np.ndarray:  # [count, K + D]
        return np.concatenate([self.discrete.blank(count), self.box.blank(count)], 1, dtype=np.float32)

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None = None) -> np.ndarray:
        return np.concatenate([self._draw(rng, count, mask), self.box.random(rng, count)], 1, dtype=np.float32)

    def describe(self) -> str:
        return f"a Tuple or Dict with the Box {self.box_leaves[0].name}"


Actions = DiscreteActions | BoxActions | FactoredActions | MixedActions


def split_leaves(leaves: Sequence[Leaf], flat: Any) -> list[Any]:  # [B, entries] -> [B, *shape] each
    """Split a flat array or tensor into one piece for each leaf."""
    edges = pairwise(accumulate((math.prod(leaf.shape) for leaf in leaves), initial=0))
    return [flat[:, a:b].reshape(flat.shape[0], *leaf.shape) for leaf, (a, b) in zip(leaves, edges, strict=True)]


def nest(leaves: Sequence[Leaf], values: Sequence[Any], depth: int = 0) -> Any:
    """Arrange one value for each leaf in the tuples and dicts that the leaves' paths describe."""
    if len(leaves[0].path) == depth:
        return values[0]
    members: dict[int | str, list[int]] = {}
    for index, leaf in enumerate(leaves):
        members.setdefault(leaf.path[depth], []).append(index)
    nested = {
        key: nest([leaves[i] for i in these], [values[i] for i in these], depth + 1) for key, these in members.items()
    }
    return tuple(nested[key] for key in sorted(nested)) if isinstance(leaves[0].path[depth], int) else nested


def _flat_mask(given: Any, counts: Any, batch: int | None) -> np.ndarray:  # -> [options] or [batch, options] bool
    """Flatten the mask for one part of the action. `counts` holds the numbers of options in that part."""
    leading, choices = () if batch is None else (batch,), _end_to_end(counts)
    shape = (*leading, int(choices.sum()))
    if given is None:
        return np.ones(shape, bool)
    if isinstance(given, np.ndarray) and given.dtype == object:  # a vector environment batches tuples in this way
        given = given.tolist()
    if isinstance(given, Mapping):
        if not isinstance(counts, dict):
            raise ValueError("is a dict where the actions are no Dict")
        wanted = [key for key, member in counts.items() if len(_end_to_end(member))]
        if missing := [key for key in wanted if key not in given]:
            raise ValueError(f"lacks the key {missing[0]!r} of the actions")
        pieces = [_flat_mask(given[key], counts[key], batch) for key in wanted]
        return np.concatenate([np.ones((*leading, 0), bool), *pieces], -1)
    if isinstance(given, tuple | list) and not all(_is_number(member) for member in given):
        if len(given) == batch and not _has_batch_axis(given, batch):
            return np.stack([_flat_mask(one, counts, None) for one in given])
        if members := _members_for(given, counts):
            return np.concatenate([_flat_mask(*pair, batch) for pair in zip(given, members, strict=True)], -1)
    try:
        mask = np.asarray(given)
    except ValueError as error:
        raise ValueError(f"has {len(given)} members where the actions have {len(choices)} choices") from error
    if mask.dtype.kind not in "biuf":
        raise ValueError(f"holds {mask.dtype.name} where numbers or booleans belong")
    if mask.shape[: len(leading)] != leading or mask.size != math.prod(shape):
        raise ValueError(f"has shape {shape} for these actions, and got {mask.shape}")
    return np.asarray(mask != 0).reshape(shape)


def _members_for(given: Sequence[Any], counts: Any) -> list[Any]:
    """The option counts that belong to each member of `given`, or an empty list if its length matches nothing.

    A sequence of masks may have a member for each choice, for each member of the action's Tuple, Dict or array, or only
    for those members that have a discrete choice.
    """
    choices = _end_to_end(counts)
    members = list(counts.values()) if isinstance(counts, dict) else list(counts) if _has_members(counts) else []
    discrete = [member for member in members if len(_end_to_end(member))]
    is_flat = all(member is not None and not isinstance(member, tuple | Mapping) for member in given)
    readings = [list(choices)] * is_flat + [members, discrete, list(choices)]
    return next((reading for reading in readings if len(reading) == len(given)), [])


def _has_batch_axis(given: Any, batch: int | None) -> bool:
    """Whether a sequence holds an array [batch, options] for each choice, rather than a mask for each observation."""
    return any(np.ndim(leaf) > 1 and len(leaf) == batch for leaf in optree.tree_leaves(given))


def _has_members(counts: Any) -> bool:
    return isinstance(counts, tuple) or np.ndim(counts) > 0


def _is_number(value: Any) -> bool:
    return np.isscalar(value) or getattr(value, "ndim", None) == 0


def _end_to_end(counts: Any) -> np.ndarray:  # -> [K]
    if isinstance(counts, dict | tuple):
        return np.concatenate([_end_to_end(x) for x in (counts.values() if isinstance(counts, dict) else counts)])
    return np.ravel(counts)


def _flatten(leaves: Sequence[Leaf], action: Any) -> np.ndarray:  # -> [B, entries]
    arrays = [np.asarray(functools.reduce(operator.getitem, leaf.path, action)) for leaf in leaves]
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1)


def _unflatten(leaves: Sequence[Leaf], flat: np.ndarray) -> Any:
    return nest(
        leaves, [array.astype(leaf.dtype) for leaf, array in zip(leaves, split_leaves(leaves, flat), strict=True)]
    )
