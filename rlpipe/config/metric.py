"""Refuses an `evaluation.metric` that the run would never have, and so could not choose its best policy by."""

import contextlib
import time
from collections.abc import Generator

import numpy as np

from rlpipe.sources.games import Games
from rlpipe.sources.info import SUCCESS, successes, values_in
from rlpipe.sources.vector import Envs
from rlpipe.spec.config import EnvConfig, Experiment
from rlpipe.spec.errors import ConfigError, RunError

_MOST_SECONDS, _MOST_EPISODES = 3.0, 200  # of random play


def check_metric(config: Experiment) -> None:
    """If random play ends no episode in time, the run starts, and warns of a key that never comes."""
    metric, env = config.evaluation.metric, config.evaluation.env_like(config.env)
    for each in (config.env, env):
        if both := sorted({*each.info_keys} & {*each.final_info_keys}):
            raise ConfigError(
                f"{both[0]} is in both env.info_keys and env.final_info_keys, which log under the same name.\n"
                "Keep it in env.info_keys for its mean over steps, or in env.final_info_keys for its last value."
            )
    if metric == "return":
        return
    key = SUCCESS if metric == "success_rate" else metric.removeprefix("info/")
    if metric != "success_rate" and key not in (*env.info_keys, *env.final_info_keys):
        raise ConfigError(
            f"evaluation.metric={metric} names an entry of `info` that the run does not read.\n"
            f"Add 'env.final_info_keys=[{key}]' for its last value, or 'env.info_keys=[{key}]' for its mean over steps."
        )
    if episodes := _episodes_without(key, env):
        wanted = 'info["is_success"] or info["success"]' if key == SUCCESS else f'info["{key}"]'
        raise ConfigError(
            f"evaluation.metric={metric} needs {wanted}, which {env.name} gave in none of {episodes} random episodes.\n"
            "Have the environment give it at the end of every episode, or choose another evaluation.metric."
        )


def _episodes_without(key: str, env: EnvConfig) -> int:
    """How many episodes of random play have ended, or 0 if any step gave the key where the run reads it."""
    play, deadline, episodes = _play_game if env.is_game else _play, time.monotonic() + _MOST_SECONDS, 0
    # A fault of the environment is left to the run, which has its own remedies.
    with contextlib.suppress(RunError), contextlib.closing(play(key, env)) as steps:
        for has_key, has_ended in steps:
            if has_key:
                return 0
            episodes += has_ended
            if episodes >= _MOST_EPISODES or time.monotonic() > deadline:
                return episodes
    return 0


def _play(key: str, env: EnvConfig) -> Generator[tuple[bool, bool], None, None]:
    """For each step, whether it gave the key, and whether it ended an episode."""
    rng = np.random.default_rng(0)
    with contextlib.closing(Envs(env, 1)) as envs:
        obs = envs.reset(0)
        while True:
            step = envs.step(envs.spec.actions.random(rng, 1, envs.spec.mask_in(obs)))  # type: ignore[arg-type]
            counted = step.done | (key not in env.final_info_keys)
            has_key = any(len(copies) for _, copies, _ in values_in(step.info, [key], counted))
            yield has_key or (key == SUCCESS and successes(step.info) is not None), bool(step.done[0])
            obs = envs.reset(int(rng.integers(2**30))) if step.done[0] else step.obs


def _play_game(key: str, env: EnvConfig) -> Generator[tuple[bool, bool], None, None]:
    rng = np.random.default_rng(0)
    with contextlib.closing(Games(env, 1)) as games:
        turns = games.reset(0)
        while True:
            turns = games.step(games.random_actions(turns, np.arange(len(turns)), rng))
            counted = np.flatnonzero(turns.done | (key not in env.final_info_keys))
            yield bool(turns.info_at(counted, [key])), bool(turns.ended)
