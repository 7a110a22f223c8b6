"""Refuses an `evaluation.metric` that the environment never provides, since the run could not choose a best policy."""

import contextlib
import time

import numpy as np

from rlpipe.acting.driver import Driver, Observer
from rlpipe.acting.players import RandomPlayer
from rlpipe.sources.info import SUCCESS
from rlpipe.sources.opening import open_source
from rlpipe.spec.config import HELD_OUT, Experiment
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.spec.turns import Step

_MOST_SECONDS, _MOST_EPISODES = 3.0, 200  # of random play


def check_metric(config: Experiment) -> None:
    """Look for the metric in random episodes.

    If no episode ends in time, we let the run start, and it warns later if the key never appears.
    """
    metric, env = config.evaluation.metric, config.evaluation.env_like(config.env)
    for each in (config.env, env):
        if both := sorted({*each.info_keys} & {*each.final_info_keys}):
            raise ConfigError(
                f"{both[0]} is in both env.info_keys and env.final_info_keys, which log under the same name.\n"
                "Keep it in env.info_keys for its mean over steps, or in env.final_info_keys for its last value."
            )
    if metric in ("return", HELD_OUT):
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


class _Search(Observer):
    def __init__(self, key: str) -> None:
        self._key, self.has_key, self.episodes = key, False, 0

    def observe(self, step: Step) -> None:
        self.has_key |= any(turns.info[self._key][0].any() for turns in step.turns if self._key in turns.info)
        self.episodes += 0 if step.ended is None else len(step.ended.copy)


def _episodes_without(key: str, env: EnvConfig) -> int:
    """Play at random to look for a key of `info`. Returns 0 if it appears, and otherwise how many episodes ended."""
    search, deadline = _Search(key), time.monotonic() + _MOST_SECONDS
    # We ignore the environment's faults here, since the run has its own ways to handle them.
    with contextlib.suppress(RunError), contextlib.closing(open_source(env, 1)) as source:
        for _ in Driver(source, RandomPlayer(source, np.random.default_rng(1)), [search]).play(0):
            if search.has_key or (key == SUCCESS and source.tells_success):
                break
            if search.episodes >= _MOST_EPISODES or time.monotonic() > deadline:
                return search.episodes
    return 0
