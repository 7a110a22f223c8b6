"""What a saved policy would have done at each logged observation."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import BaseAlgorithm
from rlpipe.runtime.policy import choose, load_weights
from rlpipe.runtime.rebuild import GREEDY, Randomness
from rlpipe.sources.episodes import Episodes
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.spaces import Observation

_ROWS_AT_ONCE = 512
_DRAWS_IN_ALL, _MOST_DRAWS_EACH = 1_000_000, 100
_WIDEST_MEMORY = 64  # a wider recurrent state is randomly projected to this width, which roughly keeps distances


@dataclass(frozen=True)
class Choices:
    action: np.ndarray  # [S + E] or [S + E, D], in rlpipe's form. For a stochastic policy, each is one sample.
    memory: np.ndarray | None = None  # [S + E, M], a recurrent policy's state after it has seen the observation
    redraws: Sequence[np.ndarray] = ()  # further samples of `action`, to estimate a stochastic policy's probabilities


def choices_of(
    algorithm: BaseAlgorithm, weights: Arrays, randomness: Randomness, episodes: Episodes, rng: np.random.Generator
) -> Choices:
    """Run the policy on every logged observation.

    The previous action and reward that it gets are the logged ones. A recurrent policy sees each episode from its
    start.
    """
    spec, count, size = algorithm.spec, len(episodes.reward) + len(episodes), algorithm.state_size
    agent = Agent(algorithm, _ROWS_AT_ONCE)
    load_weights(agent.module, weights)
    needs_chances = randomness != GREEDY and episodes.action.dtype.kind != "f"
    repeats = min(math.ceil(_DRAWS_IN_ALL / count), _MOST_DRAWS_EACH) if needs_chances else 1
    draws = [spec.actions.blank(count) for _ in range(repeats)]

    is_first, step_before = np.ones(count, bool), np.zeros(count, int)
    is_first[episodes.rows + 1], step_before[episodes.rows + 1] = False, np.arange(len(episodes.reward))

    def act(rows: np.ndarray, streams: np.ndarray) -> np.ndarray:  # [N], [N] -> the recurrent state [N, size]
        obs: Observation = {
            part.name: episodes.obs[part.name][rows] if part.name in episodes.obs else part.blank(len(rows))
            for part in spec.parts
        }
        agent.acted(streams, episodes.action[step_before[rows]])
        agent.arrive(streams, episodes.reward[step_before[rows]], is_first[rows])
        decision = agent.decide(obs, streams=streams)
        for action in draws:
            fresh = dataclasses.replace(decision, action=decision.action.copy())  # `choose` may write into it
            chosen = choose(algorithm, fresh, spec.mask_in(obs), randomness, rng)
            action[rows] = spec.actions.encode(spec.actions.decode(chosen))  # clipped, as an environment gets it
        return decision.state.numpy()

    if not size:
        for rows in _batches(count):
            act(rows, np.arange(len(rows)))
        return Choices(draws[0], None, draws[1:])

    projection = np.eye(size) if size <= _WIDEST_MEMORY else rng.standard_normal((size, _WIDEST_MEMORY))
    memory = np.empty((count, projection.shape[1]), np.float32)
    for some in _batches(len(episodes)):
        starts, lengths = episodes.starts[some], episodes.lengths[some]
        for t in range(lengths.max() + 1):
            streams = np.flatnonzero(lengths >= t)
            rows = episodes.rows[starts[streams]] + t
            memory[rows] = act(rows, streams) @ projection
    return Choices(draws[0], memory, draws[1:])


def _batches(count: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(_ROWS_AT_ONCE, count, _ROWS_AT_ONCE))
