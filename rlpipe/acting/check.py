"""The start-up check. It plays a source at random, to find its faults and the facts that a run's config needs."""

import contextlib
import dataclasses
import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
from gymnasium.spaces import Box

from rlpipe.acting.driver import Driver, Observer
from rlpipe.acting.interference import are_equal, is_disturbed, trace_of
from rlpipe.acting.players import RandomPlayer
from rlpipe.sources.base import Source
from rlpipe.sources.bounds import needs_float64
from rlpipe.sources.faults import InterfaceError, UndeclaredMask
from rlpipe.sources.games import Games
from rlpipe.sources.gym import is_told_count
from rlpipe.sources.opening import import_code, open_source
from rlpipe.sources.probe import in_a_child
from rlpipe.sources.spaces import unusable_leaves
from rlpipe.sources.wrappers import running_statistics_in
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.spec.job import Stream, derive_seed
from rlpipe.spec.lineup import SOLE, Lineup
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.turns import Step

_FEWEST_STEPS = 3  # more than one, since the first step may be slowed by connecting or compiling
# A few steps in a row can all be slowed by a warm-up or by other programs, and the run would then be adapted to a slow
# simulator. So the steps are timed for at least `_TIMING_S`, unless one has been quicker than `_QUICK_STEP_S`.
_QUICK_STEP_S, _TIMING_S = 0.002, 0.5
_BATCH_STEPS, _BATCH_S = 2200, 2.0  # enough to reach the usual time limit of 1,000 steps
_GAME_STEPS, _GAME_S = 5000, 10.0
_EPISODES_OF_TWO, _EPISODES_OF_MORE, _EPISODES_OF_A_TEAM = 40, 200, 20
_COMPARED_STEPS, _COMPARING_S = 16, 0.5  # limits on each trace in the test for copies that share state
_NOTABLY_WIDER = 1.05
_HEAVY_BYTES = 50e6
_MOST_AGENTS = 10_000  # the most agents at once, in a game that does not list its agents
_WRONG_METHODS = (  # patterns of the errors from a missing method or a wrong signature, each with its remedy
    (
        r"reset\(\) (got an unexpected|missing)",
        "Expected `reset(seed=None, options=None)`. Gym's old interface had neither.",
    ),
    (r"step\(\) (takes|missing) \d", "Expected `step(self, action)`."),
    (
        r"NotImplementedError:  \((core|env|vector_env)\.py",
        "Define `reset` and `step`, and in a turn-based game `observe`.",
    ),
)


@dataclass
class Findings:
    specs: dict[str, EnvSpec]
    lineup: Lineup
    is_dense: bool
    is_batched: bool
    own_count: int | None  # the number of copies in a batched simulator, if rlpipe cannot choose it
    unusable: dict[str, str]  # the type of each leaf of the observations that no network reads
    running_statistics: str | None  # the error message, if a wrapper keeps running statistics
    # The name patterns of each policy's agents, if there are several policies.
    patterns: dict[str, list[str]] = field(default_factory=dict)
    assumes_next_step: bool = False  # true for a batched simulator that has not declared how it resets
    wider_bounds: str | None = None  # the action space's own bounds, if `env.action_bounds` is notably narrower
    # The remaining fields are found by playing.
    fault: str | None = None  # the error message, if the environment's interface is wrong
    unused_mask: str | None = None  # the value of `env.action_mask` that would use a mask which is on offer
    # The value of `env.mask_beside`, if the observations hold a mask that their space leaves out. The check stops
    # playing when it finds one.
    mask_beside: str | None = None
    needs_float64: bool = False
    step_s: float = 0.0  # the time of the quickest step, since other programs have disturbed that one least
    step_cpu_s: float = 0.0
    returns: list[list[float]] = field(default_factory=list)  # [episodes, seats]
    fixed_length: int | None = None  # the episodes' length, if all copies of a batched simulator end together
    turns_to_reward: float = 0.0  # mean actions in an agent's episode, if only its last one is rewarded; else 0
    most_agents: int = 0  # the most agents of one policy at once, in a game that does not list its agents
    state_size: int = 0  # the size of a game's `state()`
    bytes_per_copy: int = 0  # the memory of one copy, or 0 if it is below `_HEAVY_BYTES` or was not measured
    only_one: str | None = None  # the reason, if two copies cannot be open at once


def check(config: EnvConfig, patience_s: float, tries_two: bool) -> Findings:
    """Examine the environment in a child process.

    Raises ConfigError if its interface is wrong, and RunError if it hangs. A crash is not reported here, since the run
    has its own ways to recover from one.
    """
    config = config.model_copy(update={"max_restarts": 0, "threaded": False})
    with contextlib.suppress(Exception):  # a failed import is reported when the environment is made
        # Importing before the fork serves both processes, and keeps the libraries out of a copy's measured memory.
        import_code(config)
    found = in_a_child(lambda: _examine(config, tries_two), patience_s) or describe(config)
    if found.fault:
        raise ConfigError(found.fault)
    return found


def describe(config: EnvConfig) -> Findings:
    """The findings that are available without playing the environment."""
    with contextlib.closing(_open(config)) as source:
        return _described(source, config)


def _open(config: EnvConfig, worker_index: int = 0) -> Source:
    """Open one copy, or two of a batched simulator, since batched code often fails on a batch of one."""
    return open_source(config, 2 if is_told_count(config) else 1, worker_index)


def _described(source: Source, config: EnvConfig) -> Findings:
    is_users = config.target or "num_envs" in config.kwargs
    own_count = source.count if source.is_batched and is_users and not is_told_count(config) else None
    unusable = {name: kind for space, _ in source.spaces.values() for name, kind in unusable_leaves(space).items()}
    refusal = running_statistics_in(source.own_env)
    patterns = source.seats.patterns if isinstance(source, Games) and len(source.specs) > 1 else {}
    kind = source.is_dense, source.is_batched
    found = Findings(
        source.specs, source.lineup, *kind, own_count, unusable, refusal, patterns, source.assumes_next_step
    )
    if config.action_bounds and isinstance(own := source.spaces[SOLE][1], Box):
        low, high = np.array(config.action_bounds)
        is_wider = (own.high - own.low).ravel() > _NOTABLY_WIDER * (high - low)
        found.wider_bounds = str([own.low.ravel().tolist(), own.high.ravel().tolist()]) if is_wider.any() else None
    return found


def _examine(config: EnvConfig, tries_two: bool) -> Iterator[Findings | None]:
    """Run the check, and yield after each call into the environment.

    It yields the findings to use if the next call hangs, or None if such a hang should fail the check.
    """
    with contextlib.closing(
        _open(config.model_copy(update={"max_agents": config.max_agents or _MOST_AGENTS}))
    ) as source:
        yield None
        found = _described(source, config)
        try:
            yield from _play(source, found, is_brief=config.kind == "atari")
            if config.max_copies != 1 and (tries_two or _memory() > _HEAVY_BYTES):
                yield from _try_second_copy(source, config, found, tries_two)
        except UndeclaredMask as error:
            found.mask_beside = str(error)
        except InterfaceError as error:
            found.fault = str(error)
        except RunError as error:
            found.fault = next(
                (f"{error}\n{cure}" for sign, cure in _WRONG_METHODS if re.search(sign, str(error))), None
            )
        yield None
    yield found


class _Notes(Observer):
    def __init__(self, found: Findings, source: Source) -> None:
        self._found, self._source = found, source
        self.has_seen_cut = self._pays_early = False
        self._moves = self._ends = 0
        self._present = dict.fromkeys(source.specs, 0)

    def observe(self, step: Step) -> None:
        found, source = self._found, self._source
        found.unused_mask = found.unused_mask or source.unused_mask()
        for turns in step.turns:
            space, spec = source.spaces[turns.policy][0], source.specs[turns.policy]
            found.needs_float64 |= self._moves < _COMPARED_STEPS and needs_float64(space, spec, turns.obs)
            self.has_seen_cut |= bool(turns.truncated.any())
            self._pays_early |= bool(turns.reward[~turns.done].any())
            self._moves, self._ends = self._moves + int((~turns.done).sum()), self._ends + int(turns.done.sum())
            self._present[turns.policy] += int(turns.first.sum())
            found.most_agents = max(found.most_agents, self._present[turns.policy]) * (source.lineup.crowd > 1)
            self._present[turns.policy] -= int(turns.done.sum())
        found.turns_to_reward = self._moves / self._ends if self._ends and not self._pays_early else 0.0
        if step.ended is not None:
            if source.is_batched and not found.returns and len(step.ended.copy) == source.count:
                found.fixed_length = int(step.ended.length[0])
            found.returns += step.ended.returns[:_EPISODES_OF_MORE].tolist()


def _play(source: Source, found: Findings, is_brief: bool) -> Iterator[None]:
    notes, is_game = _Notes(found, source), isinstance(source, Games)
    # The player needs a different seed from the environment, or both would draw the same random numbers.
    rng = np.random.default_rng(derive_seed(0, Stream.EXPLORATION))
    driver = Driver(source, RandomPlayer(source, rng), [notes])
    driver.reset(0)
    yield None
    if isinstance(source, Games):
        with contextlib.suppress(Exception):  # most games have no `state()`
            found.state_size = source.state_size()
        if found.unused_mask:  # without the mask, random moves would be illegal
            return
    most_steps, most_s = (_GAME_STEPS, _GAME_S) if is_game else (_BATCH_STEPS, _BATCH_S)
    quickest, began, had_ended = (math.inf, 0.0), time.monotonic(), False  # `quickest` is in wall and CPU seconds
    for steps in range(1, most_steps + 1):
        is_real, start, cpu = driver.has_actions_to_take, time.perf_counter(), time.process_time()
        driver.step()
        if is_real:
            quickest = min(quickest, (time.perf_counter() - start, time.process_time() - cpu))
        yield None
        if is_game:
            is_enough = _shows_teams(np.array(found.returns), len(source.lineup.agents))
        else:
            # A batched simulator is played until it has reset a copy. If it resets within the step that ends an
            # episode, it is played until a time limit is reached.
            is_enough = is_brief or not source.is_batched or (had_ended if source.is_dense else notes.has_seen_cut)
        spent_s = time.monotonic() - began
        is_timed = steps >= _FEWEST_STEPS and (quickest[0] < _QUICK_STEP_S or spent_s > _TIMING_S)
        if is_timed and (is_enough or spent_s > most_s):
            break
        had_ended = bool(found.returns)
    found.step_s, found.step_cpu_s = quickest


def _shows_teams(returns: np.ndarray, seats: int) -> bool:  # [episodes, seats]
    if seats <= 2:
        return len(returns) >= (_EPISODES_OF_TWO if seats == 2 else _EPISODES_OF_A_TEAM)
    if len(returns) < _EPISODES_OF_A_TEAM:
        return False
    is_one_team = returns.std(1).max() < 0.2 * returns.mean(1).std()
    return is_one_team or len(returns) >= _EPISODES_OF_MORE


def _try_second_copy(first: Source, config: EnvConfig, found: Findings, compares: bool) -> Iterator[Findings | None]:
    """Measure a second copy's memory, and test whether stepping it changes the first copy's episodes."""
    steps = int(np.clip(_COMPARING_S / max(found.step_s, 1e-9), _FEWEST_STEPS, _COMPARED_STEPS)) * compares
    alone = yield from trace_of(first, None, steps)
    repeats = compares and alone is not None and are_equal(alone, (yield from trace_of(first, None, steps)))
    before = _memory()
    yield dataclasses.replace(found, only_one="a second copy does not open while the first is") if compares else None
    try:
        second = _open(config, 1)
    except (ConfigError, RunError) as error:
        cause = str(error).splitlines()[0].partition("created: ")[2]
        found.only_one = f"a second copy does not open while the first is ({cause})" if compares else None
        return
    with contextlib.closing(second):
        yield None
        second.reset(0)
        found.bytes_per_copy = grown if (grown := _memory() - before) > _HEAVY_BYTES else 0
        if compares and _innermost(first) is _innermost(second):
            found.only_one = "it is the same object each time that it is made"
        elif repeats and (yield from is_disturbed(first, second, alone, steps)):
            found.only_one = "its copies interfere: one plays differently while another is stepped"
        yield None


def _innermost(source: Source) -> Any:
    return getattr(source.own_env, "unwrapped", source.own_env)


def _memory() -> int:
    """The bytes of memory that this process does not share with its parent."""
    return psutil.Process().memory_full_info().uss
