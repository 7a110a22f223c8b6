"""Scores a policy on episodes of its own, apart from the exploring runners."""

import time
from collections.abc import Generator

import numpy as np

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import BaseAlgorithm
from rlpipe.algorithms.modules import set_weights
from rlpipe.core.config import EnvConfig, EvaluationConfig
from rlpipe.core.fragment import Arrays
from rlpipe.core.metrics import Tally
from rlpipe.core.reports import Counters, Evaluation
from rlpipe.envs.info import tally_info
from rlpipe.envs.vector import Envs

_MOST_ENVS = 32


class Evaluator:
    """Plays rounds of one episode in each environment, so that short episodes do not crowd out long ones."""

    def __init__(self, algorithm: BaseAlgorithm, env: EnvConfig, config: EvaluationConfig) -> None:
        self._config, self._info_keys = config, env.info_keys
        rounds = -(-config.episodes // _MOST_ENVS)
        self._envs = Envs(env, -(-config.episodes // rounds))
        self.spec = self._envs.spec
        self._agent = Agent(algorithm, self._envs.num_envs)
        self._steps: Generator[None, None, Evaluation] | None = None

    def start(self, weights: Arrays, seed: int, counters: Counters = Counters()) -> None:  # noqa: B008
        """`counters` are the run's when the weights were taken."""
        set_weights(self._agent.module, weights)
        self._agent.algorithm.run_clock.set(counters.env_steps, counters.updates)
        self._steps = self._play(np.random.default_rng(seed), counters.env_steps)

    def advance(self, seconds: float) -> Evaluation | None:
        """Play for about `seconds`, and return the result if that finishes it."""
        assert self._steps is not None
        deadline = time.perf_counter() + seconds
        try:
            while time.perf_counter() < deadline:
                next(self._steps)
        except StopIteration as finished:
            return finished.value
        return None

    def close(self) -> None:
        self._envs.close()

    def _play(self, rng: np.random.Generator, env_steps: int) -> Generator[None, None, Evaluation]:
        config, width = self._config, self._envs.num_envs
        returns: list[float] = []
        lengths: list[int] = []
        info = Tally()
        while len(returns) < config.episodes:
            obs = self._envs.reset(int(rng.integers(2**30)))
            self._agent.forget(np.ones(width, bool))
            playing, total, length = np.ones(width, bool), np.zeros(width), np.zeros(width, int)
            whole = np.ones(width, bool)
            wanted = np.arange(width) < config.episodes - len(returns)  # the last round may have copies to spare
            for _ in range(config.max_episode_steps):
                action = self._agent.decide(obs).action
                if config.epsilon:
                    random, at_random = self.spec.actions.random(rng, width), rng.random(width) < config.epsilon
                    action[at_random] = random[at_random]
                step = self._envs.step(action)
                self._agent.observe(action, step.reward)
                if step.crashed is not None:  # such an episode is played again
                    whole &= ~(playing & step.crashed)
                    playing &= whole
                tally_info(info, step.info, self._info_keys, playing & wanted)
                total += step.reward * playing
                length += playing
                playing &= ~step.done
                obs = step.obs
                if not playing.any():
                    break
                yield
            returns += total[whole].tolist()
            lengths += length[whole].tolist()
        return Evaluation(returns[: config.episodes], lengths[: config.episodes], env_steps, info.means())
