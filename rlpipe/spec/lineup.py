"""Which policy plays each agent, which agents are a team, and how several policies share one set of arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from rlpipe.spec.errors import ConfigError
from rlpipe.spec.spaces import STATE, EnvSpec, ObsPart

Arrays = dict[str, np.ndarray]
SOLE = ""  # the name of the policy of a run that has only one


@dataclass(frozen=True)
class Lineup:
    """The seats of an environment. A seat is an agent's place in a game, so a single-agent environment has one."""

    agents: tuple[str, ...] = ("agent",)  # the name of each seat
    policies: tuple[str, ...] = (SOLE,)  # the policy that plays each seat
    teams: tuple[int, ...] = (0,)  # the team of each seat; the agents of a team have the same interests
    crowd: int = 1  # how many agents a seat holds at once; above 1 only in a game that does not list its agents

    def size(self, policy: str | None = None) -> int:
        """How many agents one copy can have at once, in all or for one policy."""
        return self.crowd * (len(self.agents) if policy is None else self.policies.count(policy))

    @property
    def has_rivals(self) -> bool:
        return len(set(self.teams)) > 1

    @property
    def sides(self) -> list[tuple[str, ...]]:
        """The groups of policies that are scored and chosen together, because they play in the same team."""
        sides: list[set[str]] = []
        for team in dict.fromkeys(self.teams):
            side = {policy for policy, its_team in zip(self.policies, self.teams, strict=True) if its_team == team}
            sides = [*(other for other in sides if not other & side), side.union(*(s for s in sides if s & side))]
        return [tuple(policy for policy in dict.fromkeys(self.policies) if policy in side) for side in sides]


def matching(agent: str, groups: Mapping[str, Sequence[str]], key: str) -> str:
    """The name of the one group that has a pattern for this agent. `key` is the setting that holds the groups."""
    found = [name for name, patterns in groups.items() if any(agent == p or fnmatchcase(agent, p) for p in patterns)]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(pattern for name in found or groups for pattern in groups[name])
    if found:
        raise ConfigError(f"{key} matches the agent {agent} more than once, among {listed}.\nNarrow the patterns.")
    raise ConfigError(f"no pattern of {key} matches the agent {agent}.\nAdd one. The patterns so far are {listed}.")


def difference_of(ours: Mapping[str, EnvSpec], theirs: Mapping[str, EnvSpec]) -> str | None:
    """The reason why policies for the spaces `ours` cannot act in the spaces `theirs`, or None if they can."""
    if ours.keys() != theirs.keys():
        found, expected = (", ".join(specs) or "one shared policy" for specs in (theirs, ours))
        return f"its agents need {found}, and there are weights for {expected}"
    differences = (_acted_on(spec).difference(_acted_on(theirs[policy])) for policy, spec in ours.items())
    return next(filter(None, differences), None)


def are_alike(ours: Mapping[str, EnvSpec], theirs: Mapping[str, EnvSpec]) -> bool:
    """Whether the two sets of spaces are equal, apart from the bounds of their observations."""
    return ours.keys() == theirs.keys() and all(ours[p].without_bounds() == theirs[p].without_bounds() for p in ours)


def with_critic_only(specs: Mapping[str, EnvSpec], keys: Sequence[str]) -> dict[str, EnvSpec]:
    """A copy of the specs in which only critics may read the parts under these keys of a Dict observation."""

    def marked(part: ObsPart) -> ObsPart:
        is_named = any(f"{part.name}/".startswith(f"obs/{key}/") for key in keys)
        return part.model_copy(update={"critic_only": True}) if is_named else part

    return {name: spec.model_copy(update={"parts": tuple(map(marked, spec.parts))}) for name, spec in specs.items()}


def _acted_on(spec: EnvSpec) -> EnvSpec:
    return spec.model_copy(update={"parts": tuple(part for part in spec.parts if part.name != STATE)})


def prefix_of(policy: str) -> str:
    """The prefix for the names of a policy's arrays and metrics."""
    return f"policies/{policy}/" if policy else ""


def of_policy(policy: str, arrays: Arrays) -> Arrays:
    prefix = prefix_of(policy)
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def of_all(by_policy: Mapping[str, Arrays]) -> Arrays:
    """The inverse of `of_policy`."""
    return {prefix_of(policy) + name: array for policy, arrays in by_policy.items() for name, array in arrays.items()}
