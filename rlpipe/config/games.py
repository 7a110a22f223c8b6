"""Fits a run to a game of several agents, and refuses what cannot play one."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlpipe.spec.config import EnvConfig, Experiment, parse
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.spaces import EnvSpec
from rlpipe.store.buckets import is_url

if TYPE_CHECKING:
    from rlpipe.algorithms.base import BaseAlgorithm
    from rlpipe.sources.game_probe import GameProbe

Warn = Callable[[str], None]

_SHAPING = "conv_filters", "halve_images", "subtract_background", "_target_"
_BOARD_KERNEL = 4
_FAINTEST = 0.02  # the discount of a reward at an episode's first move


def locate_opponent(evaluation: Any) -> None:
    """A run's folder becomes an absolute path, which also tells it from a function."""
    name = evaluation.get("opponent") if isinstance(evaluation, dict) else None
    if type(name) is str and name and not is_url(name) and ("/" in name or Path(name).is_dir()):
        evaluation["opponent"] = str(Path(name).expanduser().absolute())


def check_can_play(config: Experiment, kind: type["BaseAlgorithm"]) -> None:
    from rlpipe.algorithms.agent57 import Agent57

    if kind.workers or issubclass(kind, Agent57):
        raise ConfigError(f"{kind.__name__} cannot play several agents.\nUse algorithm=apex_dqn, r2d2 or ppo.")
    if config.transport.kind == "redis" or config.cluster.inference == "central":
        raise ConfigError(
            "env=pettingzoo needs runners that hold the network and answer through Ray.\n"
            "Use transport=ray and cluster.inference=local."
        )
    if config.replay.demonstrations is not None:
        raise ConfigError("env=pettingzoo cannot learn from demonstrations.\nLeave replay.demonstrations at null.")


def fit_to_game(values: dict[str, Any], auto: list[str], warn: Warn) -> "GameProbe":
    """Play the game, and settle in `values` what depends on it."""
    from rlpipe.sources.game_probe import probe_game

    env, cluster = values["env"], values["cluster"]
    found = probe_game(config := parse(EnvConfig, env, "env"))
    if config.action_mask == "auto" and found.has_mask_in_info and not found.spec.action_mask:
        env["action_mask"] = "info"
        found = probe_game(parse(EnvConfig, env, "env"))
    if "env.self_play" in auto:
        env["self_play"] = found.competes is not False
        if found.competes is None:
            warn(
                f"random play does not show whether the two agents of {config.name} compete, and this run takes it "
                "that they do. If they are a team: env.self_play=false"
            )
    if env.get("self_play") and len(found.agents) != 2:
        raise ConfigError(
            f"env.self_play is for two players, and {config.name} has {len(found.agents)}.\nUse env.self_play=false."
        )
    if env.get("self_play") and config.pool_size and not values["evaluation"]["every_env_steps"]:
        warn("a policy joins self-play's pool when it is evaluated, so without evaluation.every_env_steps none does")
    _warn_of_returns(values, found, config.name, warn)
    _fit_network(values["network"], found.spec)
    # It counts streams: a whole number of games, and at least one.
    cluster["num_envs_per_env_runner"] = max(1, cluster["num_envs_per_env_runner"] // len(found.agents)) * len(
        found.agents
    )
    return found


def _warn_of_returns(values: dict[str, Any], found: "GameProbe", name: str, warn: Warn) -> None:
    if found.sums_to_zero and not values["env"].get("self_play"):
        warn(
            f"the returns of {name} sum to 0, so the team's return will show no progress, and the best policy is "
            "just the latest. Only two players, under env.self_play, are rated"
        )
    gamma, turns = values["algorithm"].get("gamma"), found.turns_to_reward
    if isinstance(gamma, float) and gamma**turns < _FAINTEST:
        warn(
            f"in random play, {name} pays an agent only after {turns:.0f} turns, which algorithm.gamma={gamma} hardly "
            f"sees. Try algorithm.gamma={1 - 1 / turns:.4f}, and with Ape-X algorithm.n_step=5"
        )


def _fit_network(network: dict[str, Any], spec: EnvSpec) -> None:
    """`small_cnn` has too few filters for a board's patterns: it would squeeze one of 3x3 into 16 numbers."""
    from rlpipe.networks.convolutions import LARGEST_GRID

    sides = [side for part in spec.parts if part.kind == "image" for side in part.shape[:2]]
    if network["encoder"] != "auto" or any(map(network.get, _SHAPING)) or max(sides, default=0) > LARGEST_GRID:
        return
    if min(sides, default=0) > _BOARD_KERNEL:
        network["conv_filters"], hidden = [[128, _BOARD_KERNEL, 1]], [64]
    else:
        network["encoder"], hidden = "mlp", [256, 256]
    if network["hidden"] is None:
        network["hidden"] = hidden
