"""Keeps a learner's networks fitted to the scales of the observations and rewards that arrive."""

import math

import numpy as np
import torch
from torch import nn

from rlpipe.algorithms.reward_unit import change_unit, unit_for, unit_of
from rlpipe.core.fragment import Fragment
from rlpipe.core.group import Group
from rlpipe.core.spec import EnvSpec, ObsPart
from rlpipe.networks.scaling import Standardised, merged, summarise

_FEWEST_ROWS, _MOST_ROWS, _MOST_NUMBERS = 8, 256, 2**16  # that are read of a fragment
_GROWTH, _LONGEST_GAP = 0.1, 10_000  # between two fits: a share of the env steps so far, and at most so many
_RECURS = 10  # times in a stretch, for a reward that is no outlier
_STRETCH_STEPS, _STRETCH_EPISODES, _LONGEST_STRETCH = 10_000, 100, 200_000


class LargeReward:
    """The size that rewards reach again and again, in this stretch of the run or the last."""

    def __init__(self) -> None:
        self.has_whole_stretch = False
        self._before, self._largest = 0.0, np.zeros(_RECURS)  # ascending
        self._steps = self._episodes = 0

    @property
    def size(self) -> float:
        return max(self._before, float(self._largest[0]))

    def observe(self, reward: np.ndarray, final: np.ndarray) -> None:  # [T, B] each
        sizes = np.abs(reward)
        self._largest = np.sort(np.concatenate([self._largest, sizes[sizes > self._largest[0]]]))[-_RECURS:]
        self._steps, self._episodes = self._steps + reward.size, self._episodes + int(np.count_nonzero(final))
        if self._steps >= (_STRETCH_STEPS if self._episodes >= _STRETCH_EPISODES else _LONGEST_STRETCH):
            self._before, self._largest = float(self._largest[0]), np.zeros(_RECURS)
            self._steps, self._episodes, self.has_whole_stretch = 0, 0, True


class Scales:
    """The online, target and averaged networks change together, and alike on all learners."""

    def __init__(self, spec: EnvSpec, modules: list[nn.Module], group: Group, moves_unit: bool) -> None:
        """The first of `modules` is the one that is trained."""
        self._modules, self._group = modules, group
        layers = [layer for module in modules for layer in module.modules() if isinstance(layer, Standardised)]
        self._layers = {part: found for part in spec.parts if (found := [x for x in layers if x.part == part])}
        self._unfitted = {part: np.zeros((5, part.shape[-1])) for part in self._layers}
        self._due = 0.0
        self._moves_unit, self._checked = moves_unit and hasattr(modules[0], "has_unit"), (0.0, False)
        self.large_reward = LargeReward()  # of those that this learner has received

    def observe(self, fragment: Fragment) -> None:
        self.large_reward.observe(fragment.reward, fragment.final)
        for part, summary in self._unfitted.items():
            self._unfitted[part] = merged(summary, summarise(_some_rows(part, fragment.obs[part.name])))

    def may_change(self, env_steps: int, large_reward: float, may_fall: bool) -> bool:
        """False if neither of the two fits below would touch a network."""
        has_news = self._moves_unit and (large_reward, may_fall) != self._checked
        return has_news or (bool(self._layers) and env_steps >= self._due)

    def fit_observations(self, env_steps: int) -> None:
        if env_steps < self._due:
            return
        self._due = env_steps + max(1, min(_GROWTH * env_steps, _LONGEST_GAP))
        for part, layers in self._layers.items():
            summaries = torch.zeros(self._group.size, *self._unfitted[part].shape, dtype=torch.float64)
            summaries[self._group.rank] = torch.from_numpy(self._unfitted[part])
            self._group.all_reduce(summaries)
            self._unfitted[part] = np.zeros_like(self._unfitted[part])
            for summary in summaries.numpy():
                for layer in layers if summary[0, 0] else []:
                    layer.take_in(summary)

    def fit_reward_unit(self, large_reward: float, may_fall: bool, is_calibrated: bool = False) -> float:
        """Given the largest of any learner's. Returns the factor by which errors change, counted in units."""
        if not self._moves_unit or (large_reward, may_fall) == self._checked:
            return 1.0
        if (old := unit_of(self._modules[0])) is None:
            self._moves_unit = not is_calibrated  # a module that calibration has given no unit never gets one
            return 1.0
        self._checked = large_reward, may_fall
        if (new := unit_for(large_reward, old, may_fall)) != old:
            for module in self._modules:
                change_unit(module, new)
        return min(1.0, old / new)


def _some_rows(part: ObsPart, obs: np.ndarray) -> np.ndarray:  # [T, B, ...] -> [N, entries or channels]
    length, width = obs.shape[:2]
    count = min(length * width, _MOST_ROWS, max(_FEWEST_ROWS, _MOST_NUMBERS // math.prod(part.shape)))
    rows = obs[np.divmod(np.linspace(0, length * width - 1, count).astype(int), width)]
    if rows.shape[1:] != part.shape:  # the newest frame stands for the whole stack
        rows = np.repeat(rows[..., None], part.stack, -1)
    return rows.reshape(-1, part.shape[-1])
