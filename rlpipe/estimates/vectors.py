"""Turns states and actions into vectors whose entries have similar scales, so that distances are meaningful."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rlpipe.estimates.task import Task
from rlpipe.spec.spaces import ObsPart

WIDEST = 64  # a wider observation is reduced to this many principal components
MEMORY_COMPONENTS = 8
_NUMBERS_AT_ONCE = 10_000_000
_MOST_SAMPLED = 20_000
_ONE_HOT = 1.5  # the nonzero value of a one-hot vector; it puts two categories about two standard deviations apart
_OUTLYING = 0.001

Map = Callable[[Tensor], Tensor]


def observation_width(task: Task) -> int:
    return sum(sum(part.sizes) or int(np.prod(part.shape)) for part in _parts(task))


def state_vectors(task: Task) -> Tensor:  # [S + E, X]
    """Join each observation, `task.clock` if there is one, and a recurrent policy's memory, which its actions need."""
    obs, parts, count = task.episodes.obs, _parts(task), len(task.choices.action)
    at_once = max(2 * WIDEST, _NUMBERS_AT_ONCE // observation_width(task))
    sample = torch.randperm(count)[: min(at_once, _MOST_SAMPLED)].numpy()
    scalers = {part.name: _scaler(obs[part.name][sample]) for part in parts if part.kind != "discrete"}

    def encode(rows: np.ndarray | slice) -> Tensor:
        return torch.cat(
            [
                scalers[part.name](obs[part.name][rows])
                if part.name in scalers
                else _one_hot(obs[part.name][rows] - np.array(part.shift, int), part.sizes)
                for part in parts
            ],
            1,
        )

    reduce = principal_components(encode(sample), WIDEST)
    vectors = torch.cat([reduce(encode(slice(start, start + at_once))) for start in range(0, count, at_once)])
    if observation_width(task) > WIDEST:
        vectors = _with_unit_size(vectors)
    if task.clock is not None:
        vectors = torch.cat([vectors, _scaler(task.clock)(task.clock)], 1)
    if task.choices.memory is None:
        return vectors
    memory = torch.from_numpy(task.choices.memory - task.choices.memory.mean(0))
    return torch.cat([vectors, _with_unit_size(principal_components(memory[sample], MEMORY_COMPONENTS)(memory))], 1)


def action_vectors(task: Task) -> tuple[Tensor, Tensor]:  # the logged [S, A], and the policy's [S + E, A]
    """Encode actions as one-hot choices, followed by the real numbers, standardised as the logged ones are."""
    options, logged = task.spec.actions.choices, task.episodes.action
    numbers = logged.reshape(len(logged), -1)[:, len(options) :].astype(np.float64)
    mean, deviation = numbers.mean(0), numbers.std(0).clip(min=0.01)

    def encode(action: np.ndarray) -> Tensor:
        chosen, numbers = np.split(action.reshape(len(action), -1), [len(options)], 1)
        return torch.cat([_one_hot(chosen, options), torch.from_numpy((numbers - mean) / deviation).float()], 1)

    return encode(logged), encode(task.choices.action)


def principal_components(sample: Tensor, most: int) -> Map:  # [N, X] -> a map to at most `most` numbers
    if sample.shape[1] <= most:
        return lambda x: x
    mean, axes = sample.mean(0), torch.pca_lowrank(sample, min(most, len(sample)))[2]
    return lambda x: (x - mean) @ axes


def _parts(task: Task) -> list[ObsPart]:
    return [part for part in task.spec.parts if part.name in task.episodes.obs]


def _scaler(sample: np.ndarray) -> Callable[[np.ndarray], Tensor]:
    """Standardises each entry. A value far beyond the usual range is clipped, so that it cannot set the scale."""
    sample = sample.reshape(len(sample), -1).astype(np.float64)
    finite = np.where(np.isfinite(sample), sample, 0)  # an unbounded entry may be infinite
    low, high = np.quantile(finite, [_OUTLYING, 1 - _OUTLYING], axis=0)
    margin = np.where(high > low, high - low, 1 + np.ptp(finite, axis=0))
    low, high = low - margin, high + margin
    sample = sample.clip(low, high)
    mean, deviation = sample.mean(0), np.maximum(sample.std(0), np.ptp(sample, axis=0) / 10)
    scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 0)
    return lambda x: torch.from_numpy((x.reshape(len(x), -1).clip(low, high) - mean) * scale).float()


def _one_hot(chosen: np.ndarray, options: Sequence[int]) -> Tensor:  # [N, K] -> [N, sum of options]
    places = chosen.astype(np.int64) + np.cumsum([0, *options])[:-1]
    return torch.zeros(len(chosen), sum(options)).scatter_(1, torch.from_numpy(places), _ONE_HOT)


def _with_unit_size(components: Tensor) -> Tensor:  # [N, X]
    """Scale all components by one factor, so that the largest has a standard deviation of 1."""
    return components / components.std(0).max().clamp(min=1e-6)
