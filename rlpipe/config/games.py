"""Adapts a run to a game with several agents."""

import glob
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rlpipe.config.teams import are_opposed, teams_in
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.section import parse
from rlpipe.store.buckets import is_url

if TYPE_CHECKING:
    from rlpipe.acting.check import Findings

Warn = Callable[[str], None]

_FAINTEST = 0.02  # we warn if the discount from an episode's first move to its reward is below this
_LARGEST_STATE = 4096  # in numbers; a larger global state is usually an image of the whole world


def locate_opponent(evaluation: Any) -> None:
    """If `evaluation.opponent` is a run's folder, make its path absolute. That also tells it from a function's name."""
    name = evaluation.get("opponent") if isinstance(evaluation, dict) else None
    if type(name) is str and name and not is_url(name) and ("/" in name or Path(name).is_dir()):
        evaluation["opponent"] = str(Path(name).expanduser().absolute())


def fit_to_game(values: dict[str, Any], auto: list[str], found: "Findings", warn: Warn) -> None:
    """Fill in the settings in `values` that depend on the game."""
    env = values["env"]
    config = parse(EnvConfig, env, "env")
    if found.patterns:
        env["policies"] = found.patterns
    if found.most_agents and config.max_agents is None:
        env["max_agents"] = 2 * found.most_agents
    if "env.global_state" in auto:
        env.setdefault("global_state", 0 < found.state_size <= _LARGEST_STATE)
    _find_rivals(env, config, found, "env.self_play" in auto, warn)
    if env.get("self_play") and config.pool_size and not values["evaluation"]["every_env_steps"]:
        warn("a policy joins self-play's pool when it is evaluated, so without evaluation.every_env_steps none does")
    _warn_of_discount(values, found, config.name, warn)


def _find_rivals(env: dict[str, Any], config: EnvConfig, found: "Findings", may_self_play: bool, warn: Warn) -> None:
    """Turn on self-play for two competing agents that share a policy. Otherwise record the teams in `env.teams`."""
    lineup, name = found.lineup, config.name
    returns, seats = np.array(found.returns).reshape(-1, len(lineup.agents)), len(lineup.agents)
    suits_self_play = seats == 2 and len(found.specs) == 1
    if config.self_play and not suits_self_play:
        raise ConfigError(
            f"env.self_play is for two players who share a policy, and {name} has {seats} with {len(found.specs)}.\n"
            "Use env.self_play=false."
        )
    if config.self_play or (config.teams != "auto" and not (suits_self_play and may_self_play)):
        return
    if config.teams != "auto":
        env["self_play"] = lineup.has_rivals
        return
    teams = [list(range(seats))]
    if seats == 2:
        competes = are_opposed(np.nan_to_num(returns))
        if competes is None and may_self_play:
            warn(
                f"random play does not show whether the two agents of {name} compete, and this run takes it "
                "that they do. If they are a team: env.self_play=false"
            )
        teams = [[0], [1]] if competes or (competes is None and may_self_play) else teams
    elif seats > 2 and (shown := teams_in(returns)):
        teams = shown
    elif seats > 2:
        warn(f"random play does not show whether any agents of {name} compete. If some do, list them under env.teams")
    if suits_self_play and may_self_play:
        env["self_play"] = len(teams) > 1
    if len(teams) == 1:
        env["teams"] = [["*"]]
    elif not env.get("self_play"):
        is_listed = lineup.crowd == 1
        of_seat = [[glob.escape(agent)] if is_listed else found.patterns[agent] for agent in lineup.agents]
        env["teams"] = [[pattern for seat in team for pattern in of_seat[seat]] for team in teams]


def _warn_of_discount(values: dict[str, Any], found: "Findings", name: str, warn: Warn) -> None:
    gamma, turns = values["algorithm"].get("gamma"), found.turns_to_reward
    if isinstance(gamma, float) and gamma**turns < _FAINTEST:
        warn(
            f"in random play, {name} pays an agent only after {turns:.0f} turns, which algorithm.gamma={gamma} hardly "
            f"sees. Try algorithm.gamma={1 - 1 / turns:.4f}, and with Ape-X algorithm.n_step=5"
        )
