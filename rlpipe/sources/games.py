"""The one interface to environments with several agents, as `Envs` is to those with one."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optree

from rlpipe.sources.faults import ObservationCheck, creating
from rlpipe.sources.info import SUCCESS, InterfaceError, MaskError, as_mask, as_reward, keys_to_read, numbers_in
from rlpipe.sources.spaces import describe_spaces
from rlpipe.sources.zoo import Game, Turn, make_game
from rlpipe.spec.calls import Call
from rlpipe.spec.config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError, describe
from rlpipe.spec.spaces import MASK, Observation


@dataclass
class Episode:
    game: int
    returns: dict[int, float] = field(default_factory=dict)  # by seat, of the agents that took part
    length: int = 0  # steps of the environment: of all agents at once, or of one if they take turns
    succeeded: bool | None = None  # what the newest `info` that spoke of it said
    was_cut: bool = False
    crash: str | None = None  # what the environment raised, which ended it


@dataclass(frozen=True)
class Turns:
    """N agents' turns. A seat is an agent's index in `possible_agents`."""

    game: np.ndarray  # [N]
    seat: np.ndarray  # [N]
    obs: Observation  # [N, ...]
    reward: np.ndarray  # [N], since the agent's last turn
    first: np.ndarray  # [N], the agent joins
    terminated: np.ndarray  # [N]
    done: np.ndarray  # [N], the agent leaves: `obs` is its last, and its action is ignored
    raw: list[Any]  # the observations as the environment gave them
    info: list[dict[str, float]]  # what each has of `env.info_keys` and `env.final_info_keys`
    ended: list[Episode]  # before these turns
    begun: list[int]  # the games whose episodes these turns open

    def __len__(self) -> int:
        return len(self.game)

    def obs_at(self, rows: np.ndarray) -> Observation:
        return {name: part[rows] for name, part in self.obs.items()}

    def info_at(self, rows: np.ndarray, keys: Sequence[str]) -> list[tuple[str, float]]:
        return [(key, self.info[row][key]) for key in keys for row in rows.tolist() if key in self.info[row]]


class Games:
    """Copies of a game, with encoded observations, actions from 0, and faults as `RunError`."""

    def __init__(self, config: EnvConfig, count: int, worker_index: int = 0, **more: Any) -> None:
        """`more` are further arguments for the environment."""
        self.name, self.count = config.name, count
        self._config, self._worker_index, self._more = config, worker_index, more
        self._games: list[Game] = []
        self._calls: list[Call] = []
        try:
            with creating(self.name):
                self._games.extend(map(self._make, range(count)))
                self._seats = _seats_of(self.name, self._games[0].env)
                self.observation_space, self.action_space = _shared_spaces(self.name, self._games[0].env)
            self.spec = describe_spaces(self.observation_space, self.action_space, config)
        except BaseException:
            self.close()
            raise
        self.agents = [str(agent) for agent in self._seats]
        self.had_illegal_action = self.has_mask_in_info = False
        self._check = ObservationCheck(self.name, self.spec)
        self._info_keys = keys_to_read(config)
        self._crashes = [0] * count  # with no whole episode between them

    @property
    def first_env(self) -> Any:
        return self._games[0].env

    def reset(self, seed: int, once: bool = False, most_steps: float = math.inf) -> Turns:
        """With `once`, each copy plays one episode, of at most `most_steps`. Otherwise one follows another."""
        self._once, self._most_steps, self._seeds = once, most_steps, np.random.default_rng(seed)
        self._episodes: dict[int, Episode] = {}
        # An evaluation counts its failed episodes itself. A copy that has crashed is still rebuilt.
        self._is_broken = [bool(crashes) for crashes in self._crashes]
        self._crashes = [0] * self.count
        self._present: set[tuple[int, int]] = set()
        return self._gather({game: self._begin(game, seed + game) for game in range(self.count)}, [])

    def step(self, action: np.ndarray) -> Turns:  # [N] or [N, D], for the last turns
        """Games that are played `once` are all over when there are no turns."""
        last = self._last
        decoded = None if last.done.all() else self.spec.actions.decode(action[~last.done])
        if (mask := self.spec.mask_in(last.obs)) is not None:
            self.had_illegal_action |= not (self.spec.actions.allowed(action, mask) | last.done).all()
        moves: dict[int, dict[Hashable, Any]] = {game: {} for game in self._episodes}
        agents, games, seats = list(self._seats), last.game.tolist(), last.seat.tolist()
        for index, row in enumerate(np.flatnonzero(~last.done).tolist()):
            moves[games[row]][agents[seats[row]]] = row_of(decoded, index)
        turns, ended = {}, []
        for game, actions in moves.items():
            turns[game] = self._play(game, actions)
            if not turns[game]:
                ended.append(self._episodes.pop(game))
                self._present -= {(game, seat) for seat in ended[-1].returns}
                turns[game] = [] if self._once else self._begin(game, None)
        return self._gather(turns, ended)

    def wind_down(self) -> None:
        """Begin no more episodes until the next `reset`."""
        self._once = True

    def random_actions(self, turns: Turns, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Legal ones, for these of the turns."""
        mask: Any = self.spec.mask_in(turns.obs_at(rows))
        return self.spec.actions.random(rng, len(rows), None if mask is None else mask | turns.done[rows, None])

    def call(self, call: Call) -> None:
        """Call a method of every copy, and of those that are rebuilt later."""
        if call.method.startswith("_") or _method(self.first_env, call.method) is None:
            raise RunError(f"call_envs: the environment {self.name} has no public method {call.method}.\nAdd it.")
        self._calls.append(call)
        try:
            for game in self._games:
                call.apply(_method(game.env, call.method))
        except (Exception, SystemExit) as error:
            raise RunError(f"call_envs: {call.method} of {self.name} raised {describe(error)}") from error

    def render(self) -> Any:
        """A picture of the first copy."""
        return self.first_env.render()

    def close(self) -> None:
        for game in self._games:
            with contextlib.suppress(SystemExit):  # as scripts made with pygame do when they close
                game.close()

    def _make(self, index: int) -> Game:
        game = make_game(self._config, self._worker_index, index, **self._more)
        for call in self._calls:
            call.apply(_method(game.env, call.method))
        return game

    def _begin(self, game: int, seed: int | None) -> list[Turn]:
        self._episodes[game] = Episode(game)
        while True:
            try:
                if self._crashes[game] or self._is_broken[game]:
                    self._is_broken[game] = False
                    self._restart(game)
                    seed = int(self._seeds.integers(2**30))
                if turns := self._games[game].reset(seed):
                    return turns
                raise InterfaceError(f"{self.name} has no agents after a reset.\nFill its `agents` there.")
            except (Exception, SystemExit) as error:
                self._note_crash(game, error)

    def _restart(self, game: int) -> None:
        with contextlib.suppress(Exception):
            self._games[game].close()
        self._games[game] = self._make(game)

    def _play(self, game: int, actions: dict[Hashable, Any]) -> list[Turn]:
        episode = self._episodes[game]
        if actions and episode.length >= self._most_steps:
            episode.was_cut = True
            return []
        episode.length += bool(actions)
        try:
            turns = self._games[game].step(actions)
        except (Exception, SystemExit) as error:
            episode.crash = self._note_crash(game, error)
            return []
        if not turns:
            self._crashes[game] = 0
        return turns

    def _note_crash(self, game: int, error: BaseException) -> str:
        if isinstance(error, RunError):
            raise error
        self._crashes[game] += 1
        if self._crashes[game] > self._config.max_restarts:
            raise RunError(f"the environment {self.name} raised {describe(error)}") from error
        return describe(error)

    def _gather(self, by_game: dict[int, list[Turn]], ended: list[Episode]) -> Turns:
        begun = [game for game, turns in by_game.items() if turns and not self._episodes[game].returns]
        rows = [self._enter(game, turn) for game, turns in by_game.items() for turn in turns]
        game, seat, reward, first, terminated, done, raw, info, masks = list(zip(*rows, strict=True)) or [()] * 9
        flags = np.array(first, bool), np.array(terminated, bool), np.array(done, bool)
        obs = self._encode(raw, masks, done=flags[-1])
        where = np.array(game, int), np.array(seat, int)
        self._last = Turns(*where, obs, np.array(reward, float), *flags, list(raw), list(info), ended, begun)
        return self._last

    def _enter(self, game: int, turn: Turn) -> tuple[Any, ...]:
        """Count a turn into its episode, and give its row of `Turns`."""
        if (seat := self._seats.get(turn.agent)) is None:
            raise InterfaceError(f"{self.name} has the agent {turn.agent}.\nList it in `possible_agents`.")
        episode, reward, done = self._episodes[game], as_reward(turn.reward), turn.done
        if not math.isfinite(reward):
            raise RunError(f"the environment {self.name} returned a reward that is NaN or infinite")
        episode.returns[seat] = episode.returns.get(seat, 0.0) + reward
        first = (game, seat) not in self._present
        (self._present.discard if done else self._present.add)((game, seat))
        info = numbers_in(turn.info, self._info_keys) if turn.info else {}
        if SUCCESS in info:
            episode.succeeded = bool(info[SUCCESS])
        self.has_mask_in_info |= MASK in turn.info
        return game, seat, reward, first, bool(turn.terminated), done, turn.obs, info, turn.info.get(MASK)

    def _encode(self, raw: tuple[Any, ...], masks: tuple[Any, ...], done: np.ndarray) -> Observation:
        spec, obs = self.spec, {}
        for part in spec.observed_parts:
            try:
                batch = np.array([part.select(one) for one in raw], part.dtype)
                obs[part.name] = part.arrange(batch.reshape(len(raw), *part.source_shape))
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise InterfaceError(
                    f"{self.name} gave an observation whose {part.name} is not {part.describe()}.\n"
                    "Keep to `observation_space`, in an agent's last turn too."
                ) from error
        self._check(obs)
        with self._blaming_the_mask():
            if spec.action_mask == MASK:
                options = sum(spec.actions.choices)
                given = [
                    as_mask(mask, f'info["{MASK}"]', options, last) for mask, last in zip(masks, done, strict=True)
                ]
                obs[MASK] = np.array(given, np.uint8).reshape(-1, options)
            mask = spec.mask_in(obs)
            if mask is not None and not (spec.actions.allows_any(mask) | done).all():
                raise MaskError("it allows nothing, and the agent must act.\nAllow an action, such as a pass.")
        return obs

    @contextlib.contextmanager
    def _blaming_the_mask(self) -> Iterator[None]:
        try:
            yield
        except MaskError as error:
            raise InterfaceError(f"the environment {self.name} has a wrong action mask: {error}") from error


def row_of(batch: Any, row: int) -> Any:
    """One of a batch of actions in the environment's own type."""
    return batch[row] if isinstance(batch, np.ndarray) else optree.tree_map(lambda array: array[row], batch)


def _method(env: Any, name: str) -> Any:
    return getattr(env, name, None) or getattr(env.unwrapped, name, None)


def _seats_of(name: str, env: Any) -> dict[Hashable, int]:
    if not len(agents := getattr(env, "possible_agents", ())):
        raise ConfigError(f"{name} has no `possible_agents`.\nList there every agent that may ever take part.")
    return {agent: seat for seat, agent in enumerate(dict.fromkeys(agents))}


def _shared_spaces(name: str, env: Any) -> tuple[Any, Any]:
    first = env.possible_agents[0]
    for kind, space_of in (("observation", env.observation_space), ("action", env.action_space)):
        if others := [agent for agent in env.possible_agents if space_of(agent) != space_of(first)]:
            raise ConfigError(
                f"the agents of {name} share one policy, and their {kind} spaces differ: {first} has "
                f"{space_of(first)}, and {others[0]} has {space_of(others[0])}. "
                f"Unlike {first}: {', '.join(map(str, others))}.\nPad the spaces to one size, in env.wrappers."
            )
    return env.observation_space(first), env.action_space(first)
