"""The one environment interface that runners and evaluators use."""

import contextlib
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from rlpipe.sources.faults import ObservationCheck, creating
from rlpipe.sources.gym import make_gym
from rlpipe.sources.info import InterfaceError, MaskError, Tidy
from rlpipe.sources.restarts import CRASHED
from rlpipe.sources.spaces import describe_spaces
from rlpipe.sources.threaded import ThreadedVectorEnv
from rlpipe.sources.wrappers import frame_stack_of
from rlpipe.spec.calls import Call
from rlpipe.spec.config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError, WorkerLost, describe
from rlpipe.spec.spaces import MASK, EnvSpec, Observation


@dataclass(frozen=True)
class Step:
    obs: Observation  # [B, ...], after the action
    reward: np.ndarray  # [B]
    terminated: np.ndarray  # [B]
    done: np.ndarray  # [B], terminated or truncated: `obs` is the episode's last
    info: dict[str, Any]

    @property
    def crashed(self) -> np.ndarray | None:
        """[B], if any copy was rebuilt: its action had no result, and `obs` opens a new episode."""
        return self.info.get(CRASHED)


class Envs:
    """B copies of an environment, with encoded observations, actions from 0, and faults as `RunError`.

    A copy that is done ignores its next action and starts a new episode instead. That call is no env step.
    """

    def __init__(self, config: EnvConfig, num_envs: int, worker_index: int = 0, may_rest: bool = False) -> None:
        """`worker_index` counts the runners from 1. With `may_rest`, Atari's copies are made so that they can."""
        self.name = config.name
        self.num_envs = num_envs
        self._env = self._make(config, worker_index, may_rest)
        self._resting = np.zeros(num_envs, bool)
        singles: Any = self._env.envs if isinstance(self._env, gymnasium.vector.SyncVectorEnv) else []
        self._copies: list[Tidy] = [copy if isinstance(copy, Tidy) else copy.env for copy in singles]
        try:
            self.spec = self._describe(config)
        except ConfigError:
            self.close()
            raise
        for copy in self._copies:
            copy.expect_mask(sum(self.spec.actions.choices))
        self._mask: np.ndarray | None = None  # [B, options]; all true for a copy that will ignore its action
        self._steps = 0
        self.had_illegal_action = False
        self._check = ObservationCheck(self.name, self.spec)

    @property
    def observation_space(self) -> gymnasium.Space:
        return self._env.single_observation_space

    @property
    def own_env(self) -> gymnasium.Env | None:
        """The first copy in the user's wrappers alone. A native vector environment has none."""
        return self._copies[0].env.env if self._copies else None

    def rest(self, resting: np.ndarray) -> bool:  # [B] bool
        """Leave these copies alone until the next `reset`. What steps give for them means nothing.

        Returns False for a native vector environment, which can only step all of its copies.
        """
        copies: Any = self._copies or getattr(self._env, "emulators", [])
        if not copies:
            return False
        self._resting = resting
        for copy, rests in zip(copies, resting.tolist(), strict=True):
            copy.rests = rests
        if self._mask is not None:
            self._mask = self._mask | resting[:, None]
        return True

    def reset(self, seed: int) -> Observation:
        self.rest(np.zeros(self.num_envs, bool))
        try:
            obs = self._encode(*self._env.reset(seed=seed))
        except MaskError as error:
            raise self._broken_mask(str(error)) from error
        except RunError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(f"the environment {self.name} failed in reset with {describe(error)}") from error
        return self._checked(obs, np.zeros(self.num_envs, bool))

    def step(self, action: np.ndarray) -> Step:  # [B] or [B, D]
        if self._mask is not None and not self.spec.actions.allowed(action, self._mask).all():
            self.had_illegal_action = True
        self._steps += 1
        try:
            raw, reward, terminated, truncated, info = self._env.step(self.spec.actions.decode(action))
            obs = self._encode(raw, info)
        except MaskError as error:
            raise self._broken_mask(str(error)) from error
        except RunError:
            raise
        except (Exception, SystemExit) as error:
            # Single copies have had their restarts. A native vector environment's restart is a new runner.
            kind = RunError if self._copies else WorkerLost
            raise kind(f"the environment {self.name} raised {describe(error)}") from error
        if not np.isfinite(reward).all():
            raise RunError(f"the environment {self.name} returned a reward that is NaN or infinite")
        done = terminated | truncated
        return Step(self._checked(obs, done), reward, terminated, done, info)

    def unused_mask(self) -> str | None:
        """The `env.action_mask` that would take up a mask which the environment offers."""
        for copy in self._copies[:1] if self.spec.actions.choices else []:
            if copy.has_mask_in_info or copy.has_wrapper_attr("action_masks"):
                return "info" if copy.has_mask_in_info else "method"
        return None

    def call(self, call: Call) -> None:
        """Call a method of every copy, or of a native vector environment as a whole."""
        copies = self._copies
        known = copies[0].has_wrapper_attr(call.method) if copies else hasattr(self._env.unwrapped, call.method)
        if not known or call.method.startswith("_"):
            native = "" if copies else " It runs as one native vector environment; env._target_ makes single copies."
            raise RunError(
                f"call_envs: the environment {self.name} has no public method {call.method}.\n"
                f"Add it to the environment or to a wrapper.{native}"
            )
        try:
            for index, copy in enumerate(copies):
                if isinstance(self._env, ThreadedVectorEnv):
                    self._env.envs[index].call(copy.env.call_and_remember, call)
                else:
                    copy.env.call_and_remember(call)
            if not copies:
                call.apply(getattr(self._env.unwrapped, call.method))
        except (Exception, SystemExit) as error:
            raise RunError(f"call_envs: {call.method} of {self.name} raised {describe(error)}") from error

    def close(self) -> None:
        try:
            with contextlib.suppress(SystemExit):  # as scripts made with pygame do when they close
                self._env.close()
        finally:
            self._env.closed = True  # or garbage collection would try again, with no limit on its time

    def _encode(self, raw: Any, info: dict[str, Any]) -> Observation:
        return self.spec.encode(raw) | ({MASK: info[MASK]} if self.spec.action_mask == MASK else {})

    def _broken_mask(self, cause: str) -> RunError:
        return InterfaceError(
            f"the environment {self.name} has a wrong action mask at step {self._steps:,} of a copy: {cause}"
        )

    def _checked(self, obs: Observation, done: np.ndarray) -> Observation:
        if (mask := self.spec.mask_in(obs)) is not None:
            self._mask = mask | (done | self._resting)[:, None]
            if not self.spec.actions.allows_any(self._mask).all():
                raise self._broken_mask(
                    "it allows nothing, and the episode goes on.\nEnd the episode, or allow an action."
                )
        self._check(obs)
        return obs

    def _make(self, config: EnvConfig, worker_index: int, may_rest: bool) -> gymnasium.vector.VectorEnv:
        if config.is_game:
            raise ConfigError(f"{self.name} has several agents, and this takes an environment with one.\nUse env=gym.")
        with creating(self.name):
            if config.kind == "atari":
                from rlpipe.sources.atari import SeparateGames, make_atari

                return SeparateGames(config, self.num_envs) if may_rest else make_atari(config, self.num_envs)
            return make_gym(config, self.num_envs, worker_index)

    def _describe(self, config: EnvConfig) -> EnvSpec:
        stack = frame_stack_of(self.own_env) if self.own_env else None
        spec = describe_spaces(self.observation_space, self._env.single_action_space, config, stack)
        if config.kind != "atari":
            return spec
        (frames,) = spec.parts
        stacked = frames.model_copy(update={"channels_first": True, "stack": frames.source_shape[0]})
        return spec.model_copy(update={"parts": (stacked,)})
