"""Copies of a game with several agents, as a source."""

import contextlib
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlpipe.sources.arrays import as_numpy, row_of
from rlpipe.sources.base import Actions, Source
from rlpipe.sources.faults import InterfaceError, MaskError, creating
from rlpipe.sources.gym import Place
from rlpipe.sources.info import SUCCESS, keys_to_read, numbers_in
from rlpipe.sources.reading import RAW, Reader
from rlpipe.sources.seats import Seats
from rlpipe.sources.spaces import describe_spaces
from rlpipe.sources.zoo import Game, Turn, make_game
from rlpipe.spec.calls import Call
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError, describe
from rlpipe.spec.spaces import MASK, STATE, EnvSpec, ObsPart
from rlpipe.spec.turns import Episodes, Numbers, Step, Turns, as_objects


@dataclass(slots=True)
class _Presence:
    """An agent that is in an episode."""

    seat: int
    stream: int
    earned: float = 0.0


@dataclass
class _Episode:
    returns: list[float]  # [seats], NaN until the seat's agent takes part
    present: dict[Hashable, _Presence] = field(default_factory=dict)
    length: int = 0  # steps of the environment: of all agents at once, or of one if they take turns
    succeeded: bool = False  # from the newest `info` that reported success or failure
    was_cut: bool = False
    crash: str | None = None  # the exception that ended the episode, if any
    state: np.ndarray | None = None  # the newest global state


class _Row(NamedTuple):
    copy: int
    seat: int
    stream: int
    reward: float
    earned: float
    first: bool
    turn: Turn
    numbers: dict[str, float]


class Games(Source):
    def __init__(self, config: EnvConfig, count: int, place: Place, keeps_raw: bool = False) -> None:
        self.name, self.count, self._config, self._place = config.name, count, config, place
        self._games: list[Game] = []
        self._calls: list[Call] = []
        try:
            with creating(self.name):
                self._games.extend(map(self._make, range(count)))
            self.seats = self._seats()
            self.lineup, self.spaces = self.seats.lineup, self.seats.spaces
            # A game that makes its spaces in `reset` has none yet in its other copies.
            with contextlib.suppress(ConfigError, AttributeError, LookupError, TypeError):
                self.spaces = self.seats.spaces_among([game.env for game in self._games])
            self.specs = {policy: self._describe(*spaces) for policy, spaces in self.spaces.items()}
        except BaseException:
            self.close()
            raise
        self._readers = {p: Reader(config, spec, self.spaces[p][0], keeps_raw) for p, spec in self.specs.items()}
        self._info_keys, self._has_mask_in_info = keys_to_read(config), False
        self._crashes = [0] * count  # each copy's crashes since it last finished an episode

    @property
    def own_env(self) -> Any:
        return self._games[0].env

    def reset(self, seed: int, episodes: int | None = None, most_steps: float = math.inf) -> Step:
        self._goes_on, self._most_steps, self._seeds = episodes is None, most_steps, np.random.default_rng(seed)
        self._winds_down = False
        self._episodes: dict[int, _Episode] = {}
        # We reset the counts of crashes, since an evaluation counts its failed episodes itself. A copy that has crashed
        # must still be rebuilt.
        self._is_broken = [bool(crashes) for crashes in self._crashes]
        self._crashes, self._restarts = [0] * self.count, list[str]()
        self._free = {policy: [*range(self.count * self.lineup.size(policy))] for policy in self.specs}  # streams
        return self._gather({copy: self._begin(copy, seed + copy) for copy in range(episodes or self.count)}, {})

    def step(self, actions: Actions) -> Step:
        moves: dict[int, dict[Hashable, Any]] = {copy: {} for copy in self._episodes}
        for last, rows in self._last:
            spec, action = self.specs[last.policy], actions[last.policy]
            if (mask := spec.mask_in(last.obs)) is not None:
                self.had_illegal_action |= not (spec.actions.allowed(action, mask) | last.done).all()
            if acting := [row for row in rows if not row.turn.done]:
                decoded = spec.actions.decode(action[~last.done])
                for index, row in enumerate(acting):
                    moves[row.copy][row.turn.agent] = row_of(decoded, index)
        turns = {copy: self._play(copy, its_moves) for copy, its_moves in moves.items()}
        ended = {copy: self._end(copy) for copy, its_turns in turns.items() if not its_turns}
        if self._goes_on and not (self._winds_down and (self._episodes or ended)):
            idle, self._winds_down = range(self.count) if self._winds_down else ended, False
            turns |= {copy: self._begin(copy, None) for copy in idle}
        return self._gather(turns, ended)

    def let_catch_up(self, policy: str, streams: np.ndarray) -> None:
        """Start no new episode until all copies have ended theirs.

        The step at which the last one ends has no turns, so at that point no agent holds a stream.
        """
        self._winds_down = True

    def call(self, call: Call) -> None:
        if call.method.startswith("_") or _method(self.own_env, call.method) is None:
            raise RunError(f"call_envs: the environment {self.name} has no public method {call.method}.\nAdd it.")
        self._calls.append(call)
        try:
            for game in self._games:
                call.apply(_method(game.env, call.method))
        except (Exception, SystemExit) as error:
            raise RunError(f"call_envs: {call.method} of {self.name} raised {describe(error)}") from error

    def state_size(self) -> int:
        """How many numbers the game's `state()` gives."""
        return as_numpy(self.own_env.state(), np.float32).size

    def unused_mask(self) -> str | None:
        could_use = all(spec.actions.choices and not spec.action_mask for spec in self.specs.values())
        return "info" if could_use and self._has_mask_in_info else None

    def close(self) -> None:
        for game in self._games:
            with contextlib.suppress(SystemExit):  # as scripts made with pygame do when they close
                game.close()

    def _make(self, copy: int) -> Game:
        game = make_game(self._config, self._place, copy)
        for call in self._calls:
            call.apply(_method(game.env, call.method))
        return game

    def _seats(self) -> Seats:
        game = self._games[0]
        with creating(self.name):
            listed = list(dict.fromkeys(getattr(game.env, "possible_agents", ())))
            if not listed or self._config.global_state:
                self._opening_turns(game, 0)
            self._state_size = self.state_size() if self._config.global_state else 0
            return Seats(self._config, game.env, listed or list(game.env.agents), is_listed=bool(listed))

    def _describe(self, observation_space: Any, action_space: Any) -> EnvSpec:
        spec = describe_spaces(observation_space, action_space, self._config)
        if not self._config.global_state:
            return spec
        size = self._state_size + len(self.lineup.agents)
        state = ObsPart(name=STATE, kind="vector", source_shape=(size,), dtype="float32", critic_only=True)
        return spec.model_copy(update={"parts": (*spec.parts, state)})

    def _opening_turns(self, game: Game, seed: int | None) -> list[Turn]:
        if turns := game.reset(seed):
            return turns
        raise InterfaceError(f"{self.name} has no agents after a reset.\nFill its `agents` there.")

    def _begin(self, copy: int, seed: int | None) -> list[Turn]:
        self._episodes[copy] = _Episode([math.nan] * len(self.lineup.agents))
        while True:
            try:
                if self._crashes[copy] or self._is_broken[copy]:
                    self._is_broken[copy] = False
                    with contextlib.suppress(Exception):
                        self._games[copy].close()
                    self._games[copy], seed = self._make(copy), int(self._seeds.integers(2**30))
                return self._with_state(copy, self._opening_turns(self._games[copy], seed))
            except (Exception, SystemExit) as error:
                self._note_crash(copy, error)

    def _play(self, copy: int, moves: dict[Hashable, Any]) -> list[Turn]:
        episode = self._episodes[copy]
        if moves and episode.length >= self._most_steps:
            episode.was_cut = True
            return []
        episode.length += bool(moves)
        try:
            turns = self._with_state(copy, self._games[copy].step(moves))
        except (Exception, SystemExit) as error:
            episode.crash = self._note_crash(copy, error)
            return []
        if not turns:
            self._crashes[copy] = 0
        return turns

    def _with_state(self, copy: int, turns: list[Turn]) -> list[Turn]:
        """Store the global state that goes with these turns, and return the turns."""
        if self._state_size and turns:
            try:
                state = as_numpy(self._games[copy].env.state(), np.float32)
            except Exception:
                if all(turn.done for turn in turns):  # a game may have no state once its agents are gone
                    return turns
                raise
            if state.size != self._state_size:
                raise InterfaceError(
                    f"the state() of {self.name} gave {state.size} numbers, and before that {self._state_size}.\n"
                    "Keep it to one size, or use env.global_state=false."
                )
            self._episodes[copy].state = state.ravel()
        return turns

    def _end(self, copy: int) -> _Episode:
        episode = self._episodes.pop(copy)
        for agent in episode.present.values():
            self._free[self.lineup.policies[agent.seat]].append(agent.stream)
        return episode

    def _note_crash(self, copy: int, error: BaseException) -> str:
        if isinstance(error, RunError):
            raise error
        self._crashes[copy] += 1
        if self._crashes[copy] > self._config.max_restarts:
            raise RunError(f"the environment {self.name} raised {describe(error)}") from error
        self._restarts.append(describe(error))
        return self._restarts[-1]

    def _gather(self, by_copy: dict[int, list[Turn]], ended: dict[int, _Episode]) -> Step:
        by_policy: dict[str, list[_Row]] = {}
        for copy, turns in by_copy.items():
            for turn in turns:
                row = self._enter(copy, turn)
                by_policy.setdefault(self.lineup.policies[row.seat], []).append(row)
        self._last = [(self._turns(policy, rows), rows) for policy, rows in by_policy.items()]
        for batch, _ in self._last:  # streams are freed only now, so that none has two turns in one step
            self._free[batch.policy] += batch.stream[batch.done].tolist()
        restarts, self._restarts = self._restarts, []
        return Step([batch for batch, _ in self._last], _as_episodes(ended) if ended else None, restarts)

    def _enter(self, copy: int, turn: Turn) -> _Row:
        """Add a turn's reward and `info` to its episode, and give its agent a stream if it is new."""
        episode, reward = self._episodes[copy], turn.reward
        if not math.isfinite(reward):
            raise RunError(f"the environment {self.name} returned a reward that is NaN or infinite")
        if first := turn.agent not in episode.present:
            episode.present[turn.agent] = self._seated(turn.agent)
        agent = episode.present.pop(turn.agent) if turn.done else episode.present[turn.agent]
        agent.earned += reward
        before = episode.returns[agent.seat]
        episode.returns[agent.seat] = reward if math.isnan(before) else before + reward
        numbers = numbers_in(turn.info, self._info_keys) if turn.info else {}
        if SUCCESS in numbers:
            episode.succeeded, self.tells_success = bool(numbers[SUCCESS]), True
        self._has_mask_in_info |= MASK in turn.info
        return _Row(copy, agent.seat, agent.stream, reward, agent.earned, first, turn, numbers)

    def _seated(self, agent: Hashable) -> _Presence:
        try:
            seat = self.seats.seat_of(agent)
        except ConfigError as error:
            raise InterfaceError(str(error)) from error
        if seat is None:
            raise InterfaceError(f"{self.name} has the agent {agent}.\nList it in `possible_agents`.")
        if not (free := self._free[self.lineup.policies[seat]]):
            raise RunError(
                f"{self.name} has more than {self.lineup.crowd} agents in each copy at once.\nRaise env.max_agents."
            )
        return _Presence(seat, free.pop())

    def _turns(self, policy: str, rows: list[_Row]) -> Turns:
        reader, config = self._readers[policy], self._config
        *columns, turns, numbers = zip(*rows, strict=True)
        copy, seat, stream, reward, earned, first = map(np.array, columns)
        _, raws, _, *ends, infos = zip(*turns, strict=True)
        terminated, truncated = (np.array(flags, bool) for flags in ends)
        obs, done = reader.rows(raws), terminated | truncated
        if self._state_size:
            states: Any = [self._episodes[row.copy].state for row in rows]
            obs[STATE] = np.concatenate([states, seat[:, None] == np.arange(len(self.lineup.agents))], 1)
        try:
            obs = reader.checked(obs, [info.get(MASK) for info in infos], terminated, done)
        except MaskError as error:
            raise InterfaceError(f"the environment {self.name} has a wrong action mask: {error}") from error
        info = _numbers(numbers, config.info_keys, ~first) | _numbers(numbers, config.final_info_keys, done)
        raw = obs.pop(RAW) if RAW in obs else as_objects(raws)
        outcome = reward.astype(float), earned, first, terminated, truncated, done
        return Turns(policy, stream, copy, seat, obs, *outcome, info, raw)


def _numbers(rows: tuple[dict[str, float], ...], keys: list[str], counted: np.ndarray) -> Numbers:
    return {
        key: (counted & [key in row for row in rows], np.array([row.get(key, 0.0) for row in rows])) for key in keys
    }


def _as_episodes(ended: dict[int, _Episode]) -> Episodes:
    rows = [(copy, e.returns, e.length, e.succeeded and not e.crash, e.was_cut) for copy, e in ended.items()]
    copy, returns, length, succeeded, was_cut = map(np.array, zip(*rows, strict=True))
    return Episodes(copy, returns, length, succeeded, was_cut, {c: e.crash for c, e in ended.items() if e.crash})


def _method(env: Any, name: str) -> Any:
    return getattr(env, name, None) or getattr(env.unwrapped, name, None)
