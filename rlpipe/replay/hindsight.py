"""Hindsight experience replay (Andrychowicz et al., 2017), as a view that changes goals when it samples."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from rlpipe.replay.views import Transitions, TransitionView, transitions_of
from rlpipe.sources.goals import ACHIEVED, DESIRED, Goals
from rlpipe.spec.fragment import Window
from rlpipe.spec.spaces import EnvSpec

if TYPE_CHECKING:  # importing it loads numba, which only a learner needs
    from rlpipe.replay.storage import Storage


class HindsightView:
    """Gives `Transitions` in which most goals are replaced by one that the agent achieved later in the episode.

    The rewards and the discount are computed for the new goal. To choose goals differently, subclass it, and name your
    class as your algorithm's `hindsight_view`. See docs/hindsight.md.

    Attributes:
        share: The chance that an item gets a new goal. The default is 0.8.
        horizon: The most steps by which a new goal lies ahead. It bounds the cost of sampling. The default is 256.
    """

    share = 0.8
    horizon = 256

    def __init__(
        self,
        plain: TransitionView,
        goals: Goals,
        learning_reward: Callable[[np.ndarray], np.ndarray],
        rng: np.random.Generator,
    ) -> None:
        self.plain, self._goals, self._learning_reward, self._rng = plain, goals, learning_reward, rng

    def choose(self, available: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each item, return how many steps ahead its new goal was achieved, `[B]`. 0 keeps its original goal.

        Args:
            available: `[B]`, how many later observations of each item's episode are stored, from 1 to `horizon`.
            rng: The replay's generator.
        """
        return rng.integers(1, available + 1) * (rng.random(len(available)) < self.share)

    def window(self, spec: EnvSpec) -> Window:
        return self.plain.window(spec)

    def gather(self, storage: "Storage", slots: np.ndarray, states: np.ndarray | None) -> Transitions:
        _, available = storage.ahead(slots, np.full(len(slots), self.horizon))
        (changed,) = np.nonzero(ahead := np.clip(self.choose(available, self._rng), 0, available))
        if not len(changed) or self._goals.is_stale:
            return self.plain.gather(storage, slots, states)
        goal = storage.obs[ACHIEVED][storage.ahead(slots[changed], ahead[changed])[0]]  # [C, ...]
        stack, gamma = storage.spec.frame_stack, self.plain.gamma
        window = storage.windows(slots, stack - 1, self.plain.n_step)
        rows = window[stack - 1 :]  # [n + 1, B]
        reward, (terminated, final) = storage.reward[rows[:-1]], storage.ends_at(rows[:-1])  # [n, B]

        step, item = np.nonzero(~final[:, changed])
        at = step, changed[item]
        reward[at], terminated[at] = self._outcomes(storage, rows[:-1][at], rows[1:][at], goal[item])

        counts = ~final & (terminated.cumsum(0) == terminated)  # no step counts after one that terminates
        length = counts.sum(0)  # [B]
        total = gamma ** np.arange(len(reward)) @ (reward * counts)
        discount = gamma**length * ~terminated.any(0)
        next_history = np.take_along_axis(window, length + np.arange(stack)[:, None], 0)
        batch = transitions_of(storage, window[:stack], total.astype("f"), discount.astype("f"), next_history)
        for obs in (batch.obs, batch.next_obs):
            obs[DESIRED][torch.from_numpy(changed)] = torch.from_numpy(goal).to(obs[DESIRED])
        return batch

    def join(self, *batches: Transitions) -> Transitions:
        return self.plain.join(*batches)

    def _outcomes(
        self, storage: "Storage", rows: np.ndarray, next_rows: np.ndarray, goal: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:  # slots [N], slots [N], [N, ...] -> [N], [N]
        """The rewards and terminations that these steps would have had with a new goal.

        Any reward or termination that the original goal does not explain is kept. So a crash has the same penalty, and
        ends the episode, whatever the goal.
        """
        achieved, own_goal = storage.obs[ACHIEVED][next_rows], storage.obs[DESIRED][next_rows]
        terminated, _ = storage.ends_at(rows)
        old, ended = self._goals.judge_real(achieved, own_goal, terminated)
        new, ends = self._goals.judge(achieved, goal)
        old, new = (self._learning_reward(reward.astype(np.float32)) for reward in (old, new))
        # If the environment changed its goal during a step, we cannot tell which of the two goals the stored reward is
        # for. Such a step gets only the new goal's reward.
        is_same = (storage.obs[DESIRED][rows] == own_goal).reshape(len(rows), -1).all(1)
        self._goals.compare(storage.reward[rows][is_same & ~terminated], old[is_same & ~terminated])
        return new + (storage.reward[rows] - old) * is_same, ends | (terminated & ~ended)
