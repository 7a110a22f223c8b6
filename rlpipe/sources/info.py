"""What a run reads of `info`: the numbers that the config asks for, an episode's success, and a mask."""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np

from rlpipe.sources.arrays import as_numpy
from rlpipe.sources.faults import InterfaceError, MaskError, unpacked
from rlpipe.sources.restarts import CAUSE, CRASHED, Restarting
from rlpipe.spec.config import EnvConfig
from rlpipe.spec.errors import RunError
from rlpipe.spec.spaces import MASK
from rlpipe.spec.turns import Numbers

SUCCESS = "is_success"
_OTHER_SUCCESS = "success"  # as Meta-World and ManiSkill call it


class Tidy(gymnasium.Wrapper):
    """Leaves one number as the reward, and of `info` only what is read, in one type for each key.

    Gymnasium batches every value of `info` by the type of the first, which cuts fractions off and fails on ragged ones.
    """

    env: Restarting

    def __init__(self, env: Restarting, config: EnvConfig) -> None:
        super().__init__(env)
        self._name, self._keys = config.name, keys_to_read(config)
        self._mask_source = config.action_mask if config.action_mask in ("info", "method") else None
        self._options = 0
        self.has_mask_in_info = False
        self.rests = False  # its environment is left alone, and shows what it showed last
        self._shown: tuple[Any, dict[str, Any]] = None, {}

    def expect_mask(self, options: int) -> None:
        self._options = options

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
        self._shown = obs, self._tidy(info, terminated or truncated)
        return obs, as_reward(reward), terminated, truncated, self._shown[1]

    def _tidy(self, info: Any, done: bool) -> dict[str, Any]:
        self.has_mask_in_info = MASK in info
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
        return as_mask(given, source, self._options, done)


def as_reward(reward: Any) -> float:
    if isinstance(reward, float | int):
        return reward
    if np.size(reward) != 1 or reward is None:
        raise InterfaceError(f"the environment gave {reward!r} as a reward.\nReturn one number.")
    return np.asarray(reward).item()


def as_mask(given: Any, source: str, options: int, done: bool) -> np.ndarray:  # [options] uint8
    if given is None and done:
        return np.ones(options, np.uint8)
    if given is None:
        raise MaskError(f"it has no {source}.\nGive one at each reset and step, or change env.action_mask.")
    mask = np.concatenate([np.ravel(part) for part in given]) if isinstance(given, tuple | list) else np.ravel(given)
    if len(mask) != options:
        raise MaskError(
            f"its {source} has {len(mask)} entries, and its actions have {options} options.\n"
            "Give an entry for each, the choices end to end."
        )
    return (mask != 0).astype(np.uint8)


def keys_to_read(config: EnvConfig) -> list[str]:
    return [*dict.fromkeys([*config.info_keys, *config.final_info_keys, SUCCESS])]


def numbers_in(info: Mapping[str, Any], keys: Iterable[str]) -> dict[str, float]:
    numbers = {}
    for key in keys:
        if (value := info.get(_success_key(info)) if key == SUCCESS else _look_up(info, key)) is not None:
            try:
                numbers[key] = float(np.asarray(value, float).mean())
            except (TypeError, ValueError) as error:
                if key != SUCCESS:
                    raise _not_a_number(key) from error
    return numbers


def _look_up(info: Any, key: str) -> Any:
    """A dotted key reaches into nested dicts."""
    if key in info:
        return info[key]
    head, _, rest = key.partition(".")
    return _look_up(info[head], rest) if rest and isinstance(info.get(head), Mapping) else None


def _not_a_number(key: str) -> RunError:
    return RunError(f"info[{key!r}] is not a number.\nTake it out of env.info_keys or env.final_info_keys.")


def numbers_of(info: Mapping[str, Any], keys: Iterable[str], counted: np.ndarray) -> Numbers:
    """The keys that a batched step gave. Only the `counted` copies [B] are said to have given one."""
    numbers = {}
    for key in keys:
        if (given := _look_up(info, key)) is not None:
            try:
                values = as_numpy(given, float)
                values = values.reshape(len(counted), -1).mean(1) if values.ndim else np.full(len(counted), values)
            except (TypeError, ValueError) as error:
                raise _not_a_number(key) from error
            numbers[key] = counted & as_numpy(info.get(f"_{key}", True), bool), values
    return numbers


def successes(info: Mapping[str, Any]) -> np.ndarray | None:
    """[B], if any copy spoke of success at this vector step. One that says nothing has not succeeded."""
    key = _success_key(info)
    return as_numpy(info[key], bool).ravel() & as_numpy(info.get(f"_{key}", True), bool) if key in info else None


def _success_key(info: Mapping[str, Any]) -> str:
    return SUCCESS if SUCCESS in info else _OTHER_SUCCESS
