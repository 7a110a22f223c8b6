"""Assigns a game's agents to policies and teams, according to `env.policies` and `env.teams`."""

import glob
import re
from collections.abc import Hashable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from gymnasium import Space

from rlpipe.sources.spaces import covering, declared_for, with_mask_declared
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.lineup import SOLE, Lineup, matching

Spaces = tuple[Space, Space]
_SPACES = "observation_space", "action_space"
_UNLISTED = "agents"  # the name of the only seat of a game that does not list its agents


class Seats:
    """The seats of a game: one for each agent if the game lists its agents, and otherwise one for each policy."""

    def __init__(self, config: EnvConfig, env: Any, agents: Sequence[Hashable], is_listed: bool) -> None:
        """If `is_listed`, `agents` are all that may take part. Otherwise they are those present after a reset."""
        self._name, self._env, self.is_listed = config.name, env, is_listed
        self._mask_beside = config.mask_beside
        self.patterns = self._patterns(config, agents)  # by policy; a run with one policy needs none
        self.spaces: dict[str, Spaces] = {}
        self._examples: dict[str, Hashable] = {}  # for each policy, the agent whose spaces it has
        policies = [self._admit(agent) for agent in agents]
        for policy in [policy for policy in self.patterns if len(self.patterns) > 1 and policy not in policies]:
            if is_listed:
                raise ConfigError(
                    f"env.policies.{policy} matches no agent of {self._name}.\n"
                    f"Its agents are {', '.join(map(str, agents))}."
                )
            self._admit(self.patterns[policy][0].replace("*", "0"))  # such an agent may join later
        self._seats = {agent: seat for seat, agent in enumerate(agents)} if is_listed else {}
        names = list(map(str, agents)) if is_listed else [policy or _UNLISTED for policy in self.spaces]
        examples = names if is_listed else [str(agent) for agent in self._examples.values()]
        crowd = 1 if is_listed else config.max_agents or 2 * len(agents) + 2
        self.lineup = Lineup(
            tuple(names), tuple(policies if is_listed else self.spaces), _teams(config, examples), crowd
        )

    def seat_of(self, agent: Hashable) -> int | None:
        """The agent's seat, or None if the game lists its agents and this one is not among them."""
        if self.is_listed:
            return self._seats.get(agent)
        return self.lineup.policies.index(self._admit(agent))

    def spaces_among(self, envs: Sequence[Any]) -> dict[str, Spaces]:
        """Each policy's spaces, with observation bounds that are wide enough for all these copies of the game."""
        return {
            policy: (covering([self._spaces_of(agent, env)[0] for env in envs]), self.spaces[policy][1])
            for policy, agent in self._examples.items()
        }

    def _spaces_of(self, agent: Hashable, env: Any = None) -> Spaces:
        env = self._env if env is None else env
        seen, actions = (declared_for(agent, env, name, self._name) for name in _SPACES)
        return with_mask_declared(seen, actions, self._mask_beside), actions

    def _patterns(self, config: EnvConfig, agents: Sequence[Hashable]) -> dict[str, list[str]]:
        if isinstance(config.policies, dict):
            return config.policies
        if config.policies == "each" and not self.is_listed:
            raise ConfigError(
                f"env.policies=each needs the agents of {self._name} in advance, and it has no `possible_agents`.\n"
                "List them there, or name the policies with patterns."
            )
        groups: list[list[Hashable]] = []
        for agent in agents if config.policies != "shared" else []:
            alike = [group for group in groups if self._spaces_of(group[0]) == self._spaces_of(agent)]
            if alike and config.policies == "auto":
                alike[0].append(agent)
            else:
                groups.append([agent])
        if len(groups) < 2:
            return {}
        patterns: dict[str, list[str]] = {}
        for names in ([str(agent) for agent in group] for group in groups):
            stem = re.sub(r"\d+$", "", names[0])
            pattern = glob.escape(stem) + "*"
            is_family = config.policies == "auto" and [a for a in map(str, agents) if fnmatchcase(a, pattern)] == names
            name = re.sub(r"[^\w-]", "_", stem.rstrip("_- ") if is_family else names[0]) or "policy"
            name = f"{name}_{len(patterns)}" if name in patterns else name
            patterns[name] = [pattern] if is_family else list(map(glob.escape, names))
        return patterns

    def _admit(self, agent: Hashable) -> str:
        """The agent's policy. Raises ConfigError if its spaces differ from those of the policy's other agents."""
        named = matching(str(agent), self.patterns, "env.policies") if self.patterns else SOLE
        policy, spaces = named if len(self.patterns) > 1 else SOLE, self._spaces_of(agent)
        example = self._examples.setdefault(policy, agent)
        expected = self.spaces.setdefault(policy, spaces)
        for kind, ours, theirs in zip(("observation", "action"), expected, spaces, strict=True):
            if ours != theirs:
                raise ConfigError(
                    f"{example} and {agent} of {self._name} share {f'the policy {named}' if named else 'one policy'}, "
                    f"and their {kind} spaces differ: {example} has {ours}, and {agent} has {theirs}.\n"
                    "Give them policies of their own under env.policies."
                )
        return policy


def _teams(config: EnvConfig, agents: Sequence[str]) -> tuple[int, ...]:
    if config.self_play:
        return tuple(range(len(agents)))
    if config.teams == "auto":  # the start-up check replaces this if it finds that agents compete
        return (0,) * len(agents)
    teams = {str(index): patterns for index, patterns in enumerate(config.teams)}
    return tuple(int(matching(agent, teams, "env.teams")) for agent in agents)
