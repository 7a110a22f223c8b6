"""The replay read as sequences. They overlap as views only: no step is stored twice."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from rlpipe.core.fragment import Window
from rlpipe.core.spec import EnvSpec
from rlpipe.replay.links import FINAL, TERMINATED
from rlpipe.replay.storage import Storage
from rlpipe.replay.views import as_tensors


@dataclass(frozen=True)
class Sequences:
    """T = burn-in + L trained + n bootstrap rows, all of one episode, and blank where that has none."""

    obs: dict[str, Tensor]  # [T, B, ...]
    prev_action: Tensor  # [T, B], -1 at an episode's start
    prev_reward: Tensor  # [T, B]
    state: Tensor | None  # [B, S], from before the first row that is not blank
    blank_rows: Tensor  # [B], how many burn-in rows lie before the episode's start
    # From the first trained row on:
    action: Tensor  # [L + n, B]
    reward: Tensor  # [L + n, B]
    terminated: Tensor  # [L + n, B]
    final: Tensor  # [L + n, B], the episode's last observation, or past it
    env_steps: int


@dataclass(frozen=True)
class SequenceView:
    length: int
    burn_in: int
    n_step: int

    def window(self, spec: EnvSpec) -> Window:
        # The first row also needs the action before it, and the older frames of its stack.
        return Window(before=self.burn_in + max(1, spec.frame_stack - 1), after=self.length + self.n_step - 1)

    def gather(self, storage: Storage, slots: np.ndarray, states: np.ndarray | None) -> Sequences:
        span, stack = self.window(storage.spec), storage.spec.frame_stack
        window = storage.windows(slots, span.before, span.after)
        first = span.before - self.burn_in
        previous, ahead = window[first - 1 : -1], window[span.before :]  # [T, B], [L + n, B]
        history = sliding_window_view(window[first - stack + 1 :], stack, axis=0)  # [T, B, stack]
        obs = storage.observations(history.reshape(-1, stack).T)
        final = storage.flags[ahead] & FINAL > 0
        return Sequences(
            obs=as_tensors({name: array.reshape(*previous.shape, *array.shape[1:]) for name, array in obs.items()}),
            prev_action=torch.from_numpy(np.where(previous == storage.blank, -1, storage.action[previous])),
            prev_reward=torch.from_numpy(storage.reward[previous]),
            state=None if states is None else torch.from_numpy(states),
            blank_rows=torch.from_numpy((window[first : span.before] == storage.blank).sum(0)),
            action=torch.from_numpy(storage.action[ahead]),
            reward=torch.from_numpy(storage.reward[ahead]),
            terminated=torch.from_numpy(storage.flags[ahead] & TERMINATED > 0),
            final=torch.from_numpy(final),
            env_steps=int(np.count_nonzero(~final[: self.length])),
        )
