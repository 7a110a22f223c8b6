"""Scores a policy on episodes of its own, apart from the exploring runners."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import BaseAlgorithm, Decision
from rlpipe.algorithms.modules import make_module, set_weights, speed_up_on_cpu
from rlpipe.core.config import EnvConfig, EvaluationConfig
from rlpipe.core.errors import RunError
from rlpipe.core.fragment import Arrays
from rlpipe.core.job import Stream, derive_seed, seed_global_generators
from rlpipe.core.metrics import Tally
from rlpipe.core.reports import Counters, Evaluation
from rlpipe.core.rivals import Pool
from rlpipe.core.spec import EnvSpec
from rlpipe.envs.games import Games
from rlpipe.envs.info import successes, tally_info
from rlpipe.envs.restarts import CAUSE
from rlpipe.envs.vector import Envs

MOST_CRASHED_EPISODES = 24  # in rounds that follow each other and finish none


@dataclass
class _Episodes:
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    cut: list[bool] = field(default_factory=list)
    succeeded: list[bool] = field(default_factory=list)
    tells_success: bool = False
    info: Tally = field(default_factory=Tally)
    actions: Counter[int] = field(default_factory=Counter)
    crash: str = ""  # the cause of the last one


class BaseEvaluator(ABC):
    _envs: Envs | Games
    spec: EnvSpec

    def __init__(self, algorithm: BaseAlgorithm, config: EvaluationConfig, seed: int) -> None:
        """`seed` is for what the environment's constructor draws."""
        rounds = -(-config.episodes // config.max_copies)
        self._config, self._copies = config, -(-config.episodes // rounds)
        self._algorithm, self._module = algorithm, make_module(algorithm)
        speed_up_on_cpu(algorithm, self._module, only_acts=True)
        self._steps: Generator[None, None, Evaluation] | None = None
        seed_global_generators(derive_seed(seed, Stream.EVALUATION))

    def start(self, weights: Arrays, seed: int, counters: Counters = Counters(), pool: Pool = ()) -> None:  # noqa: B008
        """`counters` are the run's when the weights were taken."""
        set_weights(self._module, weights)
        self._algorithm.run_clock.set(counters.env_steps, counters.updates)
        seed_global_generators(seed)
        self._steps = self._play(np.random.default_rng(seed), counters.env_steps, pool)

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
    def _play(self, rng: np.random.Generator, env_steps: int, pool: Pool) -> Generator[None, None, Evaluation]:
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
        self.spec, self._info_keys = self._envs.spec, env.info_keys

    def _play(self, rng: np.random.Generator, env_steps: int, pool: Pool) -> Generator[None, None, Evaluation]:
        played, count, crashed_rounds = _Episodes(), self._config.episodes, 0
        while (before := len(played.returns)) < count:
            yield from self._play_round(rng, played)
            crashed_rounds = 0 if len(played.returns) > before else crashed_rounds + 1
            if crashed_rounds * self._envs.num_envs > MOST_CRASHED_EPISODES:
                raise RunError(f"the environment {self._envs.name} finishes no episode: each raised {played.crash}")
        return Evaluation(
            played.returns[:count],
            played.lengths[:count],
            env_steps,
            played.info.means(),
            success_rate=sum(played.succeeded[:count]) / count if played.tells_success else None,
            num_cut=sum(played.cut[:count]),
            action_share=max(played.actions.values()) / played.actions.total() if played.actions else None,
        )

    def _play_round(self, rng: np.random.Generator, played: _Episodes) -> Generator[None, None, None]:
        width = self._envs.num_envs
        obs = self._envs.reset(int(rng.integers(2**30)))
        agent, action = Agent(self._algorithm, width, module=self._module), self.spec.actions.blank(width)
        playing, whole, succeeded = np.ones(width, bool), np.ones(width, bool), np.zeros(width, bool)
        total, length = np.zeros(width), np.zeros(width, int)
        wanted = np.arange(width) < self._config.episodes - len(played.returns)  # the last round may have some to spare
        acting = playing.copy()  # a copy that rests costs neither a step nor a decision
        for _ in range(self._config.max_episode_steps):
            seen = {name: part[acting] for name, part in obs.items()}
            action[acting] = self._choose(agent.decide(seen), self.spec.mask_in(seen), rng)
            step = self._envs.step(action)
            agent.observe(action[acting], step.reward[acting])
            if step.crashed is not None:  # such an episode is played again
                played.crash = next(filter(None, step.info[CAUSE]))
                whole &= ~(playing & step.crashed)
                playing &= whole
            tally_info(played.info, step.info, self._info_keys, playing & wanted)
            if (told := successes(step.info)) is not None:
                played.tells_success, succeeded = True, succeeded | (told & playing & step.done)
            if action.ndim == 1:
                played.actions.update(action[playing].tolist())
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
        played.returns += total[whole].tolist()
        played.lengths += length[whole].tolist()
        played.cut += playing[whole].tolist()
        played.succeeded += succeeded[whole].tolist()
