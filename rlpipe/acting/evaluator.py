"""Scores a policy on episodes of its own, apart from the exploring runners."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator
from typing import Any

import numpy as np

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import BaseAlgorithm, Decision
from rlpipe.algorithms.modules import make_module, set_weights
from rlpipe.networks.encoder import use_cpu_kernels
from rlpipe.sources.games import Games
from rlpipe.sources.info import successes, values_in
from rlpipe.sources.restarts import CAUSE
from rlpipe.sources.vector import Envs
from rlpipe.spec.config import EnvConfig, EvaluationConfig
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.job import Stream, derive_seed, seed_global_generators
from rlpipe.spec.reports import Counters, Evaluation
from rlpipe.spec.rivals import Pool
from rlpipe.spec.spaces import EnvSpec


class Played:
    """The episodes of an evaluation so far, from which `evaluation` makes its result."""

    def __init__(self, env: EnvConfig, episodes: int) -> None:
        self.returns, self.lengths = np.zeros(episodes), np.zeros(episodes, int)
        self.cut, self.succeeded = np.zeros(episodes, bool), np.zeros(episodes, bool)
        self.tells_success = False
        self.failures: dict[int, str] = {}
        # For each key of `info`: the sum of each episode's values, and their number.
        self._info = {key: np.zeros((2, episodes)) for key in (*env.info_keys, *env.final_info_keys)}

    def add_info(self, key: str, episodes: np.ndarray | int, values: np.ndarray | float) -> None:
        """`episodes` holds no index twice."""
        self._info[key][0, episodes] += values
        self._info[key][1, episodes] += 1

    def evaluation(self, env_steps: int, **more: Any) -> Evaluation:
        """The return of an episode in which the environment raised is what it had earned until then."""
        info = {key: table for key, table in self._info.items() if table[1].any()}
        with np.errstate(invalid="ignore"):
            by_episode = {f"info/{key}": (sums / counts).tolist() for key, (sums, counts) in info.items()}
        return Evaluation(
            self.returns.tolist(),
            self.lengths.tolist(),
            env_steps,
            {key: float(sums.sum() / counts.sum()) for key, (sums, counts) in info.items()},
            success_rate=float(self.succeeded.mean()) if self.tells_success else None,
            num_cut=int(self.cut.sum()),
            failures=self.failures,
            by_episode=by_episode | {"success_rate": self.succeeded.astype(float).tolist()},
            **more,
        )


class BaseEvaluator(ABC):
    _envs: Envs | Games
    spec: EnvSpec

    def __init__(self, algorithm: BaseAlgorithm, config: EvaluationConfig, seed: int) -> None:
        """`seed` is for what the environment's constructor draws."""
        rounds = -(-config.episodes // config.max_copies)
        self._config, self._copies = config, -(-config.episodes // rounds)
        self._algorithm, self._module = algorithm, make_module(algorithm)
        use_cpu_kernels(self._module, only_acts=True)
        self._steps: Generator[None, None, Evaluation] | None = None
        seed_global_generators(derive_seed(seed, Stream.EVALUATION))

    def start(
        self, weights: Arrays, seed: int, counters: Counters | None = None, pool: Pool = (), episodes: int | None = None
    ) -> None:
        """`counters` are the run's when the weights were taken. `episodes` replaces `evaluation.episodes`."""
        counters = counters or Counters()
        set_weights(self._module, weights)
        self._algorithm.run_clock.set(counters.kept_steps, counters.updates)
        seed_global_generators(seed)
        self._steps = self._play(
            np.random.default_rng(seed), episodes or self._config.episodes, counters.env_steps, pool
        )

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

    @abstractmethod
    def _play(
        self, rng: np.random.Generator, episodes: int, env_steps: int, pool: Pool
    ) -> Generator[None, None, Evaluation]:
        """Yields wherever it may be paused."""

    def _choose(self, decision: Decision[np.ndarray], mask: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        config = self._config
        action = self._algorithm.sample(decision, rng) if config.stochastic else decision.action
        if config.epsilon:
            random = self.spec.actions.random(rng, len(action), mask)  # type: ignore[arg-type]
            at_random = rng.random(len(action)) < config.epsilon
            action[at_random] = random[at_random]
        return action


class Evaluator(BaseEvaluator):
    """Plays rounds of one episode in each environment, so that short episodes do not crowd out long ones."""

    _envs: Envs

    def __init__(
        self,
        algorithm: BaseAlgorithm,
        env: EnvConfig,
        config: EvaluationConfig,
        seed: int = 0,
        envs_type: type[Envs] = Envs,
    ) -> None:
        """`env` is the training environment's config."""
        super().__init__(algorithm, config, seed)
        env = config.env_like(env)
        self._envs = envs_type(env, self._copies, may_rest=True)
        self.spec, self._env_config = self._envs.spec, env

    def _play(
        self, rng: np.random.Generator, episodes: int, env_steps: int, pool: Pool
    ) -> Generator[None, None, Evaluation]:
        played, actions = Played(self._env_config, episodes), Counter[int]()
        for first in range(0, episodes, self._envs.num_envs):
            yield from self._play_round(rng, played, first, actions)
        return played.evaluation(env_steps, action_share=max(actions.values()) / actions.total() if actions else None)

    def _play_round(
        self, rng: np.random.Generator, played: Played, first: int, actions: Counter[int]
    ) -> Generator[None, None, None]:
        """Play the episodes from the index `first` on, one in each copy."""
        width, env, most_steps = self._envs.num_envs, self._env_config, self._config.max_episode_steps
        obs = self._envs.reset(int(rng.integers(2**30)))
        agent, action = Agent(self._algorithm, width, module=self._module), self.spec.actions.blank(width)
        episode = first + np.arange(width)
        wanted = episode < len(played.returns)  # the last round may have copies to spare
        playing, total, length = wanted.copy(), np.zeros(width), np.zeros(width, int)
        acting = np.ones(width, bool)  # a copy that rests costs neither a step nor a decision
        for steps in range(1, most_steps + 1):
            seen = {name: part[acting] for name, part in obs.items()}
            action[acting] = self._choose(agent.decide(seen), self.spec.mask_in(seen), rng)
            step = self._envs.step(action)
            agent.observe(action[acting], step.reward[acting])
            if step.crashed is not None:
                for copy in np.flatnonzero(playing & step.crashed).tolist():
                    played.failures[first + copy] = step.info[CAUSE][copy]
                playing &= ~step.crashed
            ending = playing & (step.done | (steps == most_steps))
            for keys, counted in ((env.info_keys, playing), (env.final_info_keys, ending)):
                for key, copies, values in values_in(step.info, keys, counted):
                    played.add_info(key, episode[copies], values)
            if (told := successes(step.info)) is not None:
                played.tells_success = True
                played.succeeded[episode[told & playing & step.done]] = True
            if action.ndim == 1:
                actions.update(action[playing].tolist())
            total += step.reward * playing
            length += playing
            playing &= ~step.done
            obs = step.obs
            if not playing.any():
                break
            if (playing != acting).any() and self._envs.rest(~playing):
                agent.keep(playing[acting])
                acting = playing.copy()
            yield
        for column, values in ((played.returns, total), (played.lengths, length), (played.cut, playing)):
            column[episode[wanted]] = values[wanted]
        yield  # a round of one-step episodes has had no pause
