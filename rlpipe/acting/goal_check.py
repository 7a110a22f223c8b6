"""Plays a goal environment at random, to find out whether and how a learner can compute rewards for other goals."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, get_args

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from rlpipe.acting.driver import Driver, Observer
from rlpipe.acting.players import RandomPlayer
from rlpipe.sources.arrays import as_numpy
from rlpipe.sources.base import Source
from rlpipe.sources.goals import ACHIEVED, DESIRED, Form, GoalMethod, Goals
from rlpipe.sources.gym import is_told_count
from rlpipe.sources.opening import open_source
from rlpipe.sources.stand_in import stand_in_for
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.spaces import EnvSpec, ObsPart
from rlpipe.spec.turns import Step, Turns

_FEWEST_STEPS, _MOST_STEPS, _MOST_SECONDS = 3, 500, 2.0
_TOLERANCE = 1e-4  # relative to the magnitude of the rewards
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"


class NoGoals(Exception):
    """The environment lacks a part of the goal interface. The message names that part."""


class UnusableGoals(Exception):
    """The environment has the goal interface, in a form that a learner cannot use. The message says why."""


@dataclass(frozen=True)
class _Case:
    """One step, evaluated for three goals: its desired goal, its achieved goal, and the previous achieved goal."""

    achieved: np.ndarray  # [3, ...]
    desired: np.ndarray  # [3, ...]
    rewards: np.ndarray  # [3], as the open environment computed them right after the step
    ends: np.ndarray | None  # [3], likewise, if it has a `compute_terminated` that agrees with the step
    terminated: bool
    info: dict[str, Any]


def missing_goals(spec: EnvSpec) -> list[str]:
    keys = {part.path[0] for part in spec.parts if part.path}
    return [key for key in ("achieved_goal", "desired_goal") if key not in keys]


def examine_goals(config: EnvConfig, spec: EnvSpec) -> Goals:
    """Raises NoGoals or UnusableGoals, or ConfigError if `compute_reward` disagrees with the rewards of `step`."""
    if missing := missing_goals(spec):
        raise NoGoals(f"its observations have no {' and no '.join(missing)}")
    alone = config.model_copy(update={"threaded": False})
    with contextlib.closing(open_source(alone, 2 if is_told_count(config) else 1, keeps_raw=True)) as source:
        if _method_of(source, _REWARD) is None:
            raise NoGoals(f"it has no method {_REWARD}(achieved_goal, desired_goal, info)")
        cases = _Cases(source, _goal_parts(spec))
        deadline = time.monotonic() + _MOST_SECONDS
        with contextlib.suppress(RunError):  # the run itself handles a crash of the environment
            for _ in Driver(source, RandomPlayer(source, np.random.default_rng(1)), [cases]).play(0):
                count = len(cases.found)
                if count >= _MOST_STEPS or (count >= _FEWEST_STEPS and time.monotonic() > deadline):
                    break
        if not cases.found:
            raise UnusableGoals(f"it failed before its first step, so {_REWARD} could not be checked")
        reward, terminated = cases.method(_REWARD), cases.method(_TERMINATED)
    return _goals_of(reward, terminated, cases.found)


def _goal_parts(spec: EnvSpec) -> tuple[ObsPart, ObsPart]:
    parts = {part.name: part for part in spec.parts}
    achieved, desired = parts.get(ACHIEVED), parts.get(DESIRED)
    if not (achieved and desired) or achieved.stack > 1:
        raise UnusableGoals("its goals are nested or are stacks of frames, and each must be one array")
    as_floats = (part.describe().replace("float64", "float32") for part in (achieved, desired))
    if len(set(as_floats)) > 1:
        raise UnusableGoals(f"its achieved_goal is {achieved.describe()}, and its desired_goal {desired.describe()}")
    return achieved, desired


def _method_of(source: Source, name: str) -> Any:
    """The outermost wrapper's method of this name, since a wrapper that changes rewards or goals must override it."""
    env = source.own_env
    while not hasattr(env, name) and isinstance(env, gymnasium.Wrapper | VectorWrapper | SyncVectorEnv):
        env = env.envs[0] if isinstance(env, SyncVectorEnv) else env.env
    return method if callable(method := getattr(env, name, None)) else None


class _Cases(Observer):
    """Collects a `_Case` for each step of the environment's first copy."""

    def __init__(self, source: Source, parts: tuple[ObsPart, ObsPart]) -> None:
        self._source, self._parts = source, parts
        self._dtypes = parts[0].select(source.spaces[SOLE][0]).dtype, parts[1].select(source.spaces[SOLE][0]).dtype
        self._last: Turns | None = None
        self.found: list[_Case] = []

    def method(self, name: str, form: Form = "one by one") -> GoalMethod:
        method, info = _method_of(self._source, name), dict(self._source.own_info)
        return GoalMethod(name, method, form, info, self._parts, self._dtypes)

    def observe(self, step: Step) -> None:
        for turns in step.turns:
            if len(turn := turns.at(turns.copy == 0)):
                if self._last is not None and not turn.first[0]:
                    self.found.append(self._case(self._last, turn))
                self._last = turn

    def _case(self, before: Turns, turn: Turns) -> _Case:
        achieved, terminated = turn.obs[ACHIEVED].repeat(3, 0), bool(turn.terminated[0])
        desired = np.concatenate([turn.obs[DESIRED], turn.obs[ACHIEVED], before.obs[ACHIEVED]])
        try:
            rewards = self._ask(_REWARD, achieved, desired)
            self._check_reward(before, turn, rewards)
        except RunError as error:
            raise UnusableGoals(f"its {error}") from error
        ends = None
        with contextlib.suppress(RunError):  # most environments have no `compute_terminated`
            ends = self._ask(_TERMINATED, achieved, desired)
            ends = None if ends[0] and not terminated else ends
        return _Case(achieved, desired, rewards, ends, terminated, dict(self._source.own_info))

    def _ask(self, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:  # [N, ...] each -> [N]
        try:
            return self.method(name)(achieved, desired)
        except RunError:
            with contextlib.suppress(RunError):  # some methods accept only batches
                return self.method(name, "batch")(achieved, desired)
            raise

    def _check_reward(self, before: Turns, turn: Turns, rewards: np.ndarray) -> None:
        paid, (own, at_goal, _) = float(turn.reward[0]), rewards
        tolerance = _TOLERANCE * max(abs(paid), *np.abs(rewards))
        is_crash = turn.terminated[0] and paid < own < at_goal  # a crash's penalty does not depend on the goal
        if is_crash or abs(own - paid) <= tolerance:
            return
        # The stored goals may be rounded, and a step that reaches its goal may already show the next one. So we try
        # again with the raw goals, from both before and after the step.
        raws: Any = before.raw, turn.raw
        achieved, *goals = map(as_numpy, (raws[1][0]["achieved_goal"], *(raw[0]["desired_goal"] for raw in raws)))
        exact = [self._ask_exactly(achieved, goal) for goal in goals]
        if not any(abs(each - paid) <= tolerance for each in exact):
            raise ConfigError(
                f"the {_REWARD} of {self._source.name} disagrees with its step: for achieved_goal={_brief(achieved)} "
                f"and desired_goal={_brief(goals[1])} it gives {own + 0:.6g}, and the step paid {paid:.6g}.\n"
                f"Make the two agree; a wrapper that changes rewards or goals needs a {_REWARD} of its own. To train "
                "without hindsight, set replay.hindsight=false."
            )

    def _ask_exactly(self, achieved: np.ndarray, desired: np.ndarray) -> float:
        part = ObsPart(name="raw", kind="vector", source_shape=achieved.shape, dtype=achieved.dtype.name)
        method = replace(self.method(_REWARD), parts=(part, part), dtypes=(achieved.dtype, desired.dtype))
        with contextlib.suppress(RunError):
            return method(achieved[None], desired[None])[0]
        return np.nan


def _brief(goal: np.ndarray) -> str:
    return np.array2string(goal.ravel(), max_line_width=10_000, precision=4, separator=",", threshold=32)


def _goals_of(reward: GoalMethod, terminated: GoalMethod, cases: list[_Case]) -> Goals:
    """Prepare the two methods for the learners. The environment is closed by now, so they must work without it."""
    shown = np.stack([case.rewards for case in cases])  # [steps, 3]
    tolerance = _TOLERANCE * np.abs(shown).max()
    if np.ptp(shown, axis=1).max() <= tolerance:
        raise UnusableGoals(f"its {_REWARD} gives the same reward whatever goals it is given")
    # The replay has each step's real reward, so the learner only needs the difference that another goal makes.
    fitting = (way for way in _ways_to_call(reward, cases) if np.ptp(way[1] - shown, axis=1).max() <= tolerance)
    if (fastest := next(fitting, None)) is None:
        raise UnusableGoals(f"its {_REWARD} needs more than the two goals: it reads `info`, or the simulator's state")
    method, found = fastest
    goals = Goals(method, prize=float(shown[np.abs(shown[:, 1]).argmax(), 1]))
    goals.is_exact = bool(np.abs(found - shown).max() <= tolerance)
    if np.ptp(found[:, 1]) <= tolerance and found[:, 1].min() >= found.max() - tolerance:
        goals.reward_at_goal = found[:, 1].min() - tolerance
    # Until a real step reaches its goal, we guess that doing so ends the episode if the reward is sparse, and does not
    # if the reward is dense.
    elsewhere = found[found < goals.reward_at_goal]
    goals.votes_for_end = 0.5 if len(elsewhere) and np.ptp(elsewhere) <= tolerance else -0.5
    if len(ends := np.array([case.ends for case in cases if case.ends is not None])) == len(cases):
        if ends.any():
            ways = (way for way, told in _ways_to_call(terminated, cases) if np.array_equal(told, ends))
            goals.terminated = next(ways, None)
        goals.votes_for_end = 0.5 if ends[:, 1].all() else -0.5
        goals.best_going_on = -np.inf if ends[:, 1].any() else np.inf  # if the goal ends nothing, neither does nearness
    achieved, desired = (np.stack([getattr(case, name)[0] for case in cases]) for name in ("achieved", "desired"))
    goals.judge_real(achieved, desired, np.array([case.terminated for case in cases]))
    return goals


def _ways_to_call(method: GoalMethod, cases: list[_Case]) -> Iterator[tuple[GoalMethod, np.ndarray]]:
    """Yield each way to call `method` that does not raise, the fastest first, with its results [steps, 3]."""
    achieved, desired = (np.concatenate([getattr(case, name) for case in cases]) for name in ("achieved", "desired"))
    for form in get_args(Form):
        for info in ({}, cases[0].info):
            way = replace(method, method=stand_in_for(method.method), form=form, info=info)
            with contextlib.suppress(RunError):
                yield way, way(achieved, desired).reshape(-1, 3)
