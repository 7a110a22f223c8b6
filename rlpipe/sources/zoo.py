"""PettingZoo's parallel and turn-based (AEC) environments, as games that say whose turn it is."""

import copy
import dataclasses
import functools
import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

from rlpipe.sources.faults import InterfaceError, described, unpacked
from rlpipe.sources.gym import Place, import_extra, import_registering, maker_of
from rlpipe.sources.info import as_ends, as_reward
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, suggest
from rlpipe.spec.targets import import_target

_TABLES = "rewards", "terminations", "truncations", "infos"  # the dicts that a turn-based game keeps, by agent


class Turn(NamedTuple):
    """What an agent is shown: before each of its actions, and once more when its episode is over."""

    agent: Hashable
    obs: Any
    reward: float  # all that it has earned since its last turn
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


@dataclasses.dataclass
class Game(ABC):
    """One copy of a game. Each call returns at most one turn for each agent, and no turns once the episode is over."""

    env: Any
    config: EnvConfig

    @abstractmethod
    def reset(self, seed: int | None) -> list[Turn]: ...

    @abstractmethod
    def step(self, actions: dict[Hashable, Any]) -> list[Turn]:
        """Step the game, given an action for each turn of the previous call that was not `done`."""

    def close(self) -> None:
        self.env.close()

    def _agents(self) -> Collection[Hashable]:
        agents = getattr(self.env, "agents", None)
        if isinstance(agents, str) or not isinstance(agents, Collection):
            found = "no `agents`" if agents is None else f"{described(agents)} as its `agents`"
            raise InterfaceError(f"{self.config.name} has {found}.\nSet it in `reset` to a list of those that play.")
        return agents

    def _check_by_agent(self, **given: Any) -> None:
        for what, value in given.items():
            if not isinstance(value, Mapping):
                raise InterfaceError(
                    f"{self.config.name} gave {described(value)} as its {what}.\n"
                    "Expected a dict with an entry for each agent, by its name."
                )

    def _checked(self, agent: Hashable, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Turn:
        name = self.config.name
        if not isinstance(info, Mapping):
            raise InterfaceError(f"{name} gave {described(info)} as the info of {agent}.\nExpected a dict.")
        return Turn(agent, obs, as_reward(reward, name), *as_ends(terminated, truncated, name), info)

    def _reset(self, seed: int | None) -> Any:
        options = self.config.reset_options
        return self.env.reset(seed=seed, **({"options": copy.deepcopy(options)} if options else {}))


class _Parallel(Game):
    def reset(self, seed: int | None) -> list[Turn]:
        observations, infos = unpacked(self._reset(seed), "reset", self.config.name)
        self._check_by_agent(observations=observations)
        self._shown = dict(observations)
        return [self._turn(agent, 0.0, False, False, infos) for agent in self._agents()]

    def step(self, actions: dict[Hashable, Any]) -> list[Turn]:
        if not actions:
            return []
        given = unpacked(self.env.step(actions), "step", self.config.name)
        observations, rewards, terminations, truncations, infos = given
        if not all(type(each) is dict for each in given):
            self._check_by_agent(
                observations=observations, rewards=rewards, terminations=terminations, truncations=truncations
            )
        self._shown |= observations
        if rewards and self._shown.keys().isdisjoint(rewards):  # otherwise every reward would count as 0
            raise InterfaceError(
                f"{self.config.name} gave {described(rewards)} as its rewards.\n"
                f"Expected its agents' names as the keys, {reprlib.repr(list(actions))}."
            )
        present, turns = dict.fromkeys(self._agents()), []
        for agent in dict.fromkeys([*actions, *present]):
            turn = self._turn(agent, rewards.get(agent, 0.0), terminations.get(agent), truncations.get(agent), infos)
            if agent not in present and not turn.done:
                turn = turn._replace(terminated=True)
            if agent in actions or not turn.done:  # an agent that has left may linger in `agents`
                turns.append(turn)
        return turns

    def _turn(self, agent: Hashable, reward: Any, terminated: Any, truncated: Any, infos: Mapping[Any, Any]) -> Turn:
        if agent not in self._shown:
            raise InterfaceError(
                f"{self.config.name} gave no observation for {agent!r}, only for {reprlib.repr(list(self._shown))}.\n"
                "Expected one for each of its `agents`."
            )
        return self._checked(agent, self._shown[agent], reward, terminated, truncated, infos.get(agent, {}))


class _TurnBased(Game):
    _fills_rewards = False  # some games never fill `rewards`, and keep only the sums that `last` returns

    def reset(self, seed: int | None) -> list[Turn]:
        self._reset(seed)
        self._agents()
        if missing := [name for name in (*_TABLES, "agent_selection") if not hasattr(self.env, name)]:
            raise InterfaceError(
                f"{self.config.name} has no `{missing[0]}` after a reset.\n"
                f"Set {', '.join(_TABLES)} and agent_selection there, as PettingZoo's AECEnv expects."
            )
        self._check_by_agent(**{name: getattr(self.env, name) for name in _TABLES})
        self._owed: dict[Hashable, float] = {}  # the sum of each agent's `rewards` since its last turn
        self._playing: dict[Hashable, Turn] = {}  # each agent's latest turn
        return self.step({})

    def step(self, actions: dict[Hashable, Any]) -> list[Turn]:
        for action in actions.values():
            self.env.step(action)
            for agent, reward in self.env.rewards.items():
                if reward := as_reward(reward, self.config.name):
                    self._owed[agent], self._fills_rewards = self._owed.get(agent, 0.0) + reward, True
        if ends := self._step_out():
            return ends
        if not self.env.agents:
            return []
        if self.env.agent_selection not in self.env.agents:
            raise InterfaceError(
                f"{self.config.name} has {described(self.env.agent_selection)} as its agent_selection.\n"
                f"Expected one of its `agents`, {reprlib.repr(self.env.agents)}."
            )
        turn = self._playing[self.env.agent_selection] = self._turn(self.env.agent_selection)
        return [turn]

    def _turn(self, agent: Hashable) -> Turn:
        turn, owed = self._checked(agent, *self.env.last()), self._owed.pop(agent, 0.0)
        is_new = agent not in self._playing and not owed  # the reset may have given it a reward
        if self._fills_rewards and not is_new and not math.isclose(turn.reward, owed, rel_tol=1e-3, abs_tol=1e-6):
            raise InterfaceError(
                f"the rewards of {self.config.name} do not add up: last() gave {agent} {turn.reward:g}, and "
                f"its `rewards` since its last turn sum to {owed:g}.\nIn `step`, set `_cumulative_rewards[agent]` to 0 "
                "for the agent that acts, fill `rewards` anew, and then call `_accumulate_rewards()`."
            )
        return turn

    def _step_out(self) -> list[Turn]:
        """Remove the agents that are done, and return their last turns. That is how a loser gets its final reward."""
        env, ends = self.env, {}
        while (agents := env.agents) and (agent := env.agent_selection) in agents:
            if not any(as_ends(env.terminations[agent], env.truncations[agent], self.config.name)):
                break
            if agent in ends:
                raise InterfaceError(
                    f"{agent} is done, and keeps getting turns.\nBegin `step` by passing its None to `_was_dead_step`."
                )
            ends[agent] = self._turn(agent)
            env.step(None)
        for agent in [agent for agent in self._playing if agent in ends or agent not in agents]:
            last = self._playing.pop(agent)
            if agent not in ends:  # dropped without a last turn
                ends[agent] = last._replace(reward=self._owed.pop(agent, 0.0), terminated=True, info={})
        return list(ends.values())


def make_game(config: EnvConfig, place: Place, vector_index: int) -> Game:
    """Make one copy of the game, inside the user's wrappers."""
    zoo, create = import_extra("pettingzoo", "pettingzoo"), creator_of(config)
    env = maker_of(config, create, create, place)(vector_index)
    if isinstance(env, zoo.ParallelEnv):
        return _Parallel(env, config)
    if isinstance(env, zoo.AECEnv):
        return _TurnBased(env, config)
    raise ConfigError(
        f"{config.name} and its wrappers gave a {type(env).__name__}.\n"
        "Expected a pettingzoo.ParallelEnv or AECEnv. For a gymnasium.Env, use env=gym."
    )


def creator_of(config: EnvConfig) -> Any:
    zoo = import_extra("pettingzoo", "pettingzoo")
    return import_target("env._target_", config.target) if config.target else _registered(zoo, config.id or "")


def _registered(zoo: Any, full_id: str) -> Any:
    """The creator for an id. We prefer the parallel form, since it steps all agents at once."""
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    env_id = import_registering(full_id)
    for form in ("parallel", "aec"):
        try:
            return functools.partial(zoo.make, form, zoo.spec(form, env_id))
        except PettingZooRegistryError:
            continue
    known = [*zoo.aec_registry, *zoo.parallel_registry]
    hint = suggest(env_id, known, "Put the module that registers it first, as in env.id=mpe2:mpe/simple_spread-v4.")
    raise ConfigError(f"unknown PettingZoo environment {env_id}.\n{hint}")
