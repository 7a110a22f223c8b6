"""Reads what a run needs from `info`: the numbers that the config asks for, an episode's success, and a mask."""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
import optree

from rlpipe.sources.arrays import as_numpy
from rlpipe.sources.faults import InterfaceError, MaskError, described, unpacked
from rlpipe.sources.restarts import CAUSE, CRASHED, Restarting
from rlpipe.spec.actions import Actions
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import RunError
from rlpipe.spec.spaces import MASK
from rlpipe.spec.turns import Numbers

SUCCESS = "is_success"
_OTHER_SUCCESS = "success"  # as Meta-World and ManiSkill call it


class Tidy(gymnasium.Wrapper):
    """Converts the reward to one number, and reduces `info` to the keys that the run reads, each with a fixed type.

    Gymnasium batches each key of `info` with the type of the first copy's value. That would cut fractions off if the
    first value is an integer, and fail if the values have different shapes.
    """

    env: Restarting
    _actions: Actions

    def __init__(self, env: Restarting, config: EnvConfig) -> None:
        super().__init__(env)
        self._name, self._keys = config.name, keys_to_read(config)
        self._mask_source = config.action_mask if config.action_mask in ("info", "method") else None
        self.has_mask_in_info = False
        self.whole_info: Mapping[str, Any] = {}  # the newest `info`, with all its keys
        self.rests = False  # while this is true, the environment is not called, and its last observation is repeated
        self._shown: tuple[Any, dict[str, Any]] = None, {}

    def expect_mask(self, actions: Actions) -> None:
        self._actions = actions

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self.rests:
            return self._shown[0], {key: value for key, value in self._shown[1].items() if key == MASK}
        obs, info = unpacked(self.env.reset(seed=seed, options=options), "reset", self._name)
        self._shown = obs, self._tidy(info, done=False)
        return self._shown

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.rests:
            obs, info = self.reset()
            return obs, 0.0, False, False, info
        obs, reward, terminated, truncated, info = unpacked(self.env.step(action), "step", self._name)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = as_ends(terminated, truncated, self._name)
        self._shown = obs, self._tidy(info, terminated or truncated)
        return obs, as_reward(reward, self._name), terminated, truncated, self._shown[1]

    def _tidy(self, info: Any, done: bool) -> dict[str, Any]:
        self.whole_info, self.has_mask_in_info = info, MASK in info
        kept = {MASK: self._mask(info, done)} if self._mask_source else {}
        if not info:
            return kept
        return kept | {key: info[key] for key in (CRASHED, CAUSE) if key in info} | numbers_in(info, self._keys)

    def _mask(self, info: Any, done: bool) -> Any:
        if self._mask_source == "info":
            given, source = info.get(MASK), f'info["{MASK}"]'
        else:
            has_method, source = self.env.has_wrapper_attr("action_masks"), "action_masks()"
            given = self.env.get_wrapper_attr("action_masks")() if has_method else None
        return as_mask(given, source, self._actions, done)


def as_reward(reward: Any, name: str) -> float:
    if isinstance(reward, float | int):
        return reward
    if (number := _as_number(reward)) is None:
        raise InterfaceError(f"the environment {name} gave {described(reward)} as a reward.\nExpected one number.")
    return number


def as_ends(terminated: Any, truncated: Any, name: str) -> tuple[bool, bool]:
    return _as_flag(terminated, "terminated", name), _as_flag(truncated, "truncated", name)


def _as_flag(given: Any, what: str, name: str) -> bool:
    if isinstance(given, bool | np.bool_):
        return bool(given)
    if given is None or (isinstance(given, Mapping) and not given):  # many environments return these for `truncated`
        return False
    if (number := _as_number(given)) is None:
        raise InterfaceError(f"the environment {name} gave {described(given)} as `{what}`.\nExpected True or False.")
    return bool(number)


def _as_number(given: Any) -> float | None:
    """The value as a float, or None unless it is one real number or an array or tensor that holds one."""
    try:
        item = as_numpy(given).item()
        return None if isinstance(item, str | bytes) else float(item)
    except (TypeError, ValueError):
        return None


def as_mask(given: Any, source: str, actions: Actions, done: bool, batch: int | None = None) -> np.ndarray:
    """Convert a mask from any form that `flat_mask` takes to uint8, with the shape [options] or [batch, options]."""
    options = sum(actions.choices)
    if given is None and done:
        return np.ones(options, np.uint8)
    if given is None:
        raise MaskError(f"it has no {source}.\nGive one at each reset and step, or change env.action_mask.")
    if type(given) is np.ndarray and given.shape == (options,) and given.dtype != object:
        return (given != 0).astype(np.uint8)
    given = optree.tree_map(lambda leaf: as_numpy(leaf) if getattr(leaf, "ndim", 0) else leaf, given)
    try:
        return actions.flat_mask(given, batch).astype(np.uint8)
    except ValueError as error:
        is_flat = isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "biuf"
        cause = f"has {len(given)} entries, and its actions have {options} options" if is_flat else error
        raise MaskError(
            f"its {source} {cause}.\nGive an entry for each option: in one array, or in an array for each choice."
        ) from error


def keys_to_read(config: EnvConfig) -> list[str]:
    return [*dict.fromkeys([*config.info_keys, *config.final_info_keys, SUCCESS])]


def numbers_in(info: Mapping[str, Any], keys: Iterable[str]) -> dict[str, float]:
    numbers = {}
    for key in keys:
        if (value := info.get(_success_key(info)) if key == SUCCESS else _look_up(info, key)) is not None:
            try:
                numbers[key] = float(as_numpy(value, float).mean())
            except (TypeError, ValueError) as error:
                if key != SUCCESS:
                    raise _not_a_number(key) from error
    return numbers


def _look_up(info: Any, key: str) -> Any:
    """The value of a key, or None. A dotted key reaches into nested dicts."""
    if key in info:
        return info[key]
    head, _, rest = key.partition(".")
    return _look_up(info[head], rest) if rest and isinstance(info.get(head), Mapping) else None


def _not_a_number(key: str) -> RunError:
    return RunError(f"info[{key!r}] is not a number.\nTake it out of env.info_keys or env.final_info_keys.")


def numbers_of(info: Mapping[str, Any], keys: Iterable[str], counted: np.ndarray) -> Numbers:
    """Read these keys from a batched `info`. A copy counts as having a key only where `counted` [B] is true."""
    numbers = {}
    for key in keys:
        if (given := _look_up(info, key)) is not None:
            try:
                values = as_numpy(given, float)
                values = values.reshape(len(counted), -1).mean(1) if values.ndim else np.full(len(counted), values)
            except (TypeError, ValueError) as error:
                raise _not_a_number(key) from error
            numbers[key] = counted & as_numpy(_givers_of(info, key), bool), values
    return numbers


def _givers_of(info: Mapping[str, Any], key: str) -> Any:  # [B] bool
    """Which copies had this key. Gymnasium stores that mask as `_KEY`, in the same dict as the key."""
    parents, dot, leaf = ("", "", key) if key in info else key.rpartition(".")
    return True if (givers := _look_up(info, f"{parents}{dot}_{leaf}")) is None else givers


def successes(info: Mapping[str, Any], count: int) -> np.ndarray | None:
    """Which copies [B] succeeded, or None if none reported on success. A missing report counts as no success."""
    if (key := _success_key(info)) not in info or (told := as_numpy(info[key], bool)).size != count:
        return None  # one number for a whole batch is a rate, and says nothing of any one episode
    return told.ravel() & as_numpy(_givers_of(info, key), bool)


def _success_key(info: Mapping[str, Any]) -> str:
    return SUCCESS if SUCCESS in info else _OTHER_SUCCESS
