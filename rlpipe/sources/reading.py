"""Converts an environment's observations into our arrays, and refuses those that do not match its spaces."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import optree
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space, iterate

from rlpipe.sources.arrays import as_numpy
from rlpipe.sources.faults import InterfaceError, MaskError, UndeclaredMask, described
from rlpipe.sources.info import as_mask
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import RunError
from rlpipe.spec.spaces import MASK, EnvSpec, Observation, ObsPart
from rlpipe.spec.turns import as_objects

RAW = ":raw"  # an extra key in an observation, for the environment's unconverted one if that is kept
_UNBOUNDED = 1e30  # many spaces use the largest float32 in place of infinity
_MISFITS = (KeyError, IndexError, TypeError, ValueError)


class OneByOne(list[Any]):
    """A batch that is a list of single observations."""


class Codec(Protocol):
    """Converts a vector environment's observations into our form, and our actions into its form."""

    def batch(self, raw: Any, count: int) -> Observation:
        """Convert a batch that consists of nested arrays [count, ...]."""

    def rows(self, raws: Sequence[Any]) -> Observation:
        """Convert a sequence of single observations."""

    def checked(self, obs: Observation, masks: Any, terminated: np.ndarray, done: np.ndarray) -> Observation:
        """Check the observations, and add `masks`, which has one for each row if they are supplied separately.

        The checks allow for the fact that nothing is learnt from a row that is `terminated`, and no action is taken in
        one that is `done`.
        """

    def check_rewards(self, reward: np.ndarray) -> None: ...

    def decode(self, action: Any) -> Any: ...


class Reader:
    """The codec for an `EnvSpec`."""

    def __init__(self, config: EnvConfig, spec: EnvSpec, space: Space, keeps_raw: bool = False) -> None:
        self._name, self._spec, self._space, self._keeps_raw = config.name, spec, space, keeps_raw
        self._parts = spec.observed_parts
        self._leaves = {part.name: part.select(space) for part in self._parts}
        self._floats = [part for part in spec.parts if part.dtype.startswith("float")]
        self._ranges = [
            (part, np.array(part.shift), np.add(part.shift, part.sizes))
            for part in spec.parts
            if part.kind == "discrete"
        ]
        self._seeks_mask = config.mask_beside == "auto" and bool(spec.actions.choices) and not spec.has_mask_key
        self._newest: Observation = {}  # the newest observations that passed the checks
        self.decode = spec.actions.decode

    def batch(self, raw: Any, count: int) -> Observation:
        if type(raw) is OneByOne:
            return self.rows(raw)
        if self._seeks_mask:
            self._look_for_mask(raw)
        obs = {}
        for part in self._parts:
            try:
                obs[part.name] = as_part(as_numpy(part.select(raw)), part, self._leaves[part.name], count)
            except _MISFITS as error:
                raise self._misfit(part, raw, count) from error
        if self._keeps_raw:
            obs[RAW] = as_objects([_kept(one) for one in iterate(batch_space(self._space, 1), raw)])
        return obs

    def rows(self, raws: Sequence[Any]) -> Observation:
        if self._seeks_mask:
            self._look_for_mask(raws[0])
        obs = {}
        for part in self._parts:
            try:
                obs[part.name] = self._stacked(part, raws)
            except _MISFITS:
                obs[part.name] = np.concatenate([self._alone(part, raw) for raw in raws])
        if self._keeps_raw:
            obs[RAW] = as_objects([_kept(raw) for raw in raws])
        return obs

    def checked(self, obs: Observation, masks: Any, terminated: np.ndarray, done: np.ndarray) -> Observation:
        for part in self._floats:
            if not np.isfinite(obs[part.name]).all():
                is_wrong = undefined(obs[part.name], part, self._leaves.get(part.name))
                if self._excused(obs, part, is_wrong, terminated) is not None:
                    raise RunError(
                        f"the environment {self._name} returned an observation ({part.name}) that is NaN or infinite."
                        "\nAn entry may be infinite if its bound is, and NaN only where the episode is `terminated`."
                    )
        for part, low, high in self._ranges:
            is_wrong = (obs[part.name] < low) | (obs[part.name] >= high)
            if is_wrong.any() and (value := self._excused(obs, part, is_wrong, terminated)) is not None:
                raise InterfaceError(
                    f"the environment {self._name} returned an observation ({part.name}) outside its space: {value}.\n"
                    f"Expected a member of {self._leaves[part.name]}."
                )
        if self._spec.action_mask == MASK:
            obs[MASK] = self._masks(masks, done)
        if (mask := self._spec.mask_in(obs)) is not None and not (self._spec.actions.allows_any(mask) | done).all():
            raise MaskError("it allows nothing, and the episode goes on.\nEnd the episode, or allow an action.")
        self._newest = obs
        return obs

    def check_rewards(self, reward: np.ndarray) -> None:  # [B]
        if not np.isfinite(reward).all():
            raise RunError(f"the environment {self._name} returned a reward that is NaN or infinite")

    def _stacked(self, part: ObsPart, raws: Sequence[Any]) -> np.ndarray:  # [N, *part.shape]
        leaves = [leaf if type(leaf) is np.ndarray else as_numpy(leaf) for leaf in map(part.select, raws)]
        return as_part(np.array(leaves), part, self._leaves[part.name], len(raws))

    def _alone(self, part: ObsPart, raw: Any) -> np.ndarray:  # [1, *part.shape]
        try:
            return self._stacked(part, [raw])
        except _MISFITS as error:
            raise self._misfit(part, raw, None) from error

    def _excused(self, obs: Observation, part: ObsPart, is_wrong: np.ndarray, terminated: np.ndarray) -> Any:
        """Return the first invalid value in a non-terminal row, or else repair the terminal rows and return None.

        A simulator that has blown up often ends its episode with invalid values. We replace them with values from the
        previous step, so that they do not distort the scaler's statistics.
        """
        array = obs[part.name]
        if is_wrong[~terminated].any():
            return array[~terminated][is_wrong[~terminated]][0]
        before = self._newest[part.name] if self._newest else part.blank(1)
        np.copyto(array, before if len(before) == len(array) else before[:1], where=is_wrong)
        return None

    def _masks(self, given: Any, done: np.ndarray) -> np.ndarray:  # [N, options] uint8
        actions, source = self._spec.actions, f'info["{MASK}"]'
        if getattr(given, "shape", None) == (len(done), sum(actions.choices)):
            return (as_numpy(given) != 0).astype(np.uint8)
        if isinstance(given, Mapping | tuple):  # an array [N, ...] for each choice
            return as_mask(given, source, actions, done=False, batch=len(done))
        masks = [None] * len(done) if given is None else given
        return np.array([as_mask(mask, source, actions, last) for mask, last in zip(masks, done, strict=True)])

    def _look_for_mask(self, raw: Any) -> None:
        self._seeks_mask = False
        if isinstance(raw, Mapping) and MASK in raw:
            others = [key for key in raw if key != MASK]
            if isinstance(self._space, spaces.Dict) and raw.keys() >= self._space.keys():
                raise UndeclaredMask("")
            if len(others) == 1 or "observation" in others:
                raise UndeclaredMask(others[0] if len(others) == 1 else "observation")

    def _misfit(self, part: ObsPart, raw: Any, count: int | None) -> InterfaceError:
        """The error for an observation that does not match its space. `count` is its batch size, or None."""
        leaf, place = self._leaves[part.name], "".join(f"[{key!r}]" for key in part.path)
        shape = [*([count] if count else []), *part.source_shape]
        wanted = f"{f'an array of shape {shape}' if shape else 'one number'}, as its observation_space has {leaf}"
        try:
            given = part.select(raw)
        except _MISFITS:
            return InterfaceError(
                f"the environment {self._name} gave {described(raw)} as an observation, which has no {place}.\n"
                f"Expected there {wanted}."
            )
        try:
            array = as_numpy(given)
            as_part(array if count else array[None], part, leaf, count or 1)
            held = ""
        except _MISFITS as error:
            held = f", with the value {error}" if isinstance(error, _Changed) else ""
        return InterfaceError(
            f"the environment {self._name} gave {described(given)} as an observation{place}{held}.\n"
            + (f"Expected values that {leaf} can hold. For fractions, use a Box of floats." if held else "")
            + ("" if held else f"Expected {wanted}, at an episode's end too.")
        )


class _Changed(ValueError):
    """A cast would change this value."""


def as_part(array: np.ndarray, part: ObsPart, leaf: Any, count: int) -> np.ndarray:  # -> [count, *part.shape]
    """Convert an array [count, *source_shape], ignoring axes of size 1. `leaf` is the part's Gymnasium space.

    Raises:
        ValueError: The array has the wrong shape, is not numeric, or has a value that the space's dtype cannot hold.
    """
    shape = (count, *part.source_shape)
    if array.shape != shape and array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"shape {list(array.shape)} where {list(shape)} belongs")
    if array.dtype != leaf.dtype or array.dtype != part.dtype:
        array = _cast(array, part.dtype, is_whole=leaf.dtype.kind != "f")
    return part.arrange(array)


def _cast(array: np.ndarray, dtype: str, is_whole: bool) -> np.ndarray:
    if array.dtype == object and all(isinstance(item, numbers.Real | np.bool_) for item in array.flat):
        array = array.astype(np.float64)  # a row of a pandas table can have this form
    if array.dtype.kind not in "biuf" and not np.can_cast(array.dtype, np.float32):  # this allows JAX's bfloat16
        raise ValueError(f"{array.dtype.name} where numbers belong")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype, copy=False)
    if is_whole and array.dtype.kind == "f" and cast.dtype.kind == "f":
        is_changed = np.abs(np.modf(array)[0]) > 0  # NaN and infinity have a check of their own
    elif cast.dtype.kind != "f" and not np.can_cast(array.dtype, dtype):
        is_changed = cast != array
    else:
        return cast
    if is_changed.any():
        raise _Changed(f"{array[is_changed][0]:g}")
    return cast


def undefined(array: np.ndarray, part: ObsPart, leaf: Any) -> np.ndarray:  # [N, *part.shape] each
    """Where a value is NaN, or infinite although its entry has a bound on that side. A global state has no `leaf`."""
    if leaf is None:
        return np.isnan(array)
    low, high = (part.arrange(bound.astype(np.float64)) for bound in (leaf.low, leaf.high))
    is_beyond = ((array == np.inf) & (high < _UNBOUNDED)) | ((array == -np.inf) & (low > -_UNBOUNDED))
    return np.asarray(np.isnan(array) | is_beyond)


def _kept(raw: Any) -> Any:
    """A copy that the environment's next step cannot change.

    Tensors become arrays, since torch refuses to deep-copy a tensor that is part of a gradient graph.
    """
    return optree.tree_map(lambda leaf: as_numpy(leaf) if hasattr(leaf, "detach") else copy.deepcopy(leaf), raw)
