"""Turns what an environment gives into our arrays, and refuses what does not fit its spaces."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space, iterate

from rlpipe.sources.arrays import as_numpy
from rlpipe.sources.faults import InterfaceError, MaskError, described
from rlpipe.sources.info import as_mask
from rlpipe.spec.errors import RunError
from rlpipe.spec.spaces import MASK, EnvSpec, Observation, ObsPart
from rlpipe.spec.turns import as_objects

RAW = ":raw"  # a further entry of an observation, which holds the environment's own where that is kept


class Codec(Protocol):
    """How a batched simulator's observations are read, and how actions are put into its terms."""

    def batch(self, raw: Any, count: int) -> Observation:
        """From a nest of arrays [count, ...]."""

    def rows(self, raws: Sequence[Any]) -> Observation:
        """From single observations."""

    def checked(self, obs: Observation, masks: Any, terminated: np.ndarray, done: np.ndarray) -> Observation:
        """`masks` are those that came apart from the observations, if any did: one for each row."""

    def check_rewards(self, reward: np.ndarray) -> None: ...

    def decode(self, action: Any) -> Any: ...


class Reader:
    """The codec for an `EnvSpec`."""

    def __init__(self, name: str, spec: EnvSpec, space: Space, keeps_raw: bool = False) -> None:
        self._name, self._spec, self._space, self._keeps_raw = name, spec, space, keeps_raw
        self._parts = spec.observed_parts
        self._floats = [part.name for part in spec.parts if part.dtype.startswith("float")]
        self._ranges = {
            part.name: (np.array(part.shift), np.add(part.shift, part.sizes))
            for part in spec.parts
            if part.kind == "discrete"
        }
        self.decode = spec.actions.decode

    def batch(self, raw: Any, count: int) -> Observation:
        obs = {}
        for part in self._parts:
            try:
                obs[part.name] = self._arranged(part, as_numpy(part.select(raw), part.dtype), count)
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise self._misfit(part, raw, f"a batch of {count}, each") from error
        if self._keeps_raw:
            obs[RAW] = as_objects([copy.deepcopy(one) for one in iterate(batch_space(self._space, 1), raw)])
        return obs

    def rows(self, raws: Sequence[Any]) -> Observation:
        obs = {}
        for part in self._parts:
            try:
                leaves = [leaf if type(leaf) is np.ndarray else as_numpy(leaf) for leaf in map(part.select, raws)]
                obs[part.name] = self._arranged(part, np.array(leaves, part.dtype), len(raws))
            except (KeyError, IndexError, TypeError, ValueError) as error:
                wrong = next((raw for raw in raws if not self._space.contains(raw)), raws[0])
                raise self._misfit(part, wrong, "in an agent's last turn too,") from error
        if self._keeps_raw:
            obs[RAW] = as_objects(copy.deepcopy(list(raws)))
        return obs

    def checked(self, obs: Observation, masks: Any, terminated: np.ndarray, done: np.ndarray) -> Observation:
        for name in self._floats:
            if not np.isfinite(obs[name]).all():
                raise RunError(f"the environment {self._name} returned an observation ({name}) that is NaN or infinite")
        for name, (low, high) in self._ranges.items():
            if ((obs[name] < low) | (obs[name] >= high)).any():
                raise RunError(f"the environment {self._name} returned an observation ({name}) outside its space")
        if self._spec.action_mask == MASK:
            obs[MASK] = self._masks(masks, done)
        if (mask := self._spec.mask_in(obs)) is not None and not (self._spec.actions.allows_any(mask) | done).all():
            raise MaskError("it allows nothing, and the episode goes on.\nEnd the episode, or allow an action.")
        return obs

    def check_rewards(self, reward: np.ndarray) -> None:  # [B]
        if not np.isfinite(reward).all():
            raise RunError(f"the environment {self._name} returned a reward that is NaN or infinite")

    def _masks(self, given: Any, done: np.ndarray) -> np.ndarray:  # [N, options] uint8
        options, source = sum(self._spec.actions.choices), f'info["{MASK}"]'
        if getattr(given, "shape", None) == (len(done), options):
            return (as_numpy(given) != 0).astype(np.uint8)
        masks = [None] * len(done) if given is None else given
        return np.array([as_mask(mask, source, options, last) for mask, last in zip(masks, done, strict=True)])

    @staticmethod
    def _arranged(part: ObsPart, array: np.ndarray, count: int) -> np.ndarray:  # -> [count, *part.shape]
        return part.arrange(array.reshape(count, *part.source_shape))

    def _misfit(self, part: ObsPart, raw: Any, how: str) -> InterfaceError:
        return InterfaceError(
            f"the environment {self._name} gave {described(raw)} as an observation.\n"
            f"Its observation_space has {part.name}, so it must give, {how} {part.describe()} there."
        )
