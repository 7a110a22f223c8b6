"""Copies of an environment with one agent, stepped one after another as a vector environment."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rlpipe.sources.arrays import row_of
from rlpipe.sources.reading import OneByOne
from rlpipe.sources.spaces import covering
from rlpipe.spec.errors import ConfigError


class Singles(VectorEnv):
    """A vector environment that passes its copies' observations on unchanged, for `Reader` to check.

    We avoid Gymnasium's `SyncVectorEnv`, because it casts observations, which silently changes some values. It also
    refuses copies whose bounds differ.
    """

    autoreset_mode = AutoresetMode.NEXT_STEP

    def __init__(self, makers: Sequence[Callable[[], gymnasium.Env]]) -> None:
        self.envs: list[Any] = []
        try:
            for make in makers:
                self.envs.append(make())
            self.single_observation_space = covering([copy.observation_space for copy in self.envs])
            self.single_action_space = self.envs[0].action_space
            if others := [copy.action_space for copy in self.envs if copy.action_space != self.single_action_space]:
                raise ConfigError(
                    f"one copy of the environment has the actions {self.single_action_space}, and another {others[0]}."
                    "\nGive all copies one action_space. Gymnasium's RescaleAction gives a Box the same bounds in each."
                )
        except Exception:
            with contextlib.suppress(Exception):
                self.close()
            self.closed = True
            raise
        self.num_envs = len(self.envs)
        self._done = [False] * self.num_envs

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._done = [False] * self.num_envs
        obs, infos = zip(*(copy.reset(seed=seed + index) for index, copy in enumerate(self.envs)), strict=True)
        return OneByOne(obs), self._gathered(infos)

    def step(self, actions: Any) -> Any:
        outcomes = []
        for index, copy in enumerate(self.envs):
            if self._done[index]:
                first, info = copy.reset()
                outcomes.append((first, 0.0, False, False, info))
            else:
                outcomes.append(copy.step(row_of(actions, index)))
        obs, reward, terminated, truncated, infos = zip(*outcomes, strict=True)
        self._done = np.logical_or(terminated, truncated).tolist()
        return OneByOne(obs), reward, terminated, truncated, self._gathered(infos)

    def close_extras(self, **kwargs: Any) -> None:
        for copy in self.envs:
            copy.close()

    def _gathered(self, infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
        gathered: dict[str, Any] = {}
        for index, info in enumerate(infos):
            if info:
                gathered = self._add_info(gathered, info, index)
        return gathered
