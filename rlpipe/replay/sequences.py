"""The view that reads the replay as sequences. Overlapping sequences share their rows, so no step is stored twice."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from rlpipe.replay.views import as_tensors
from rlpipe.spec.fragment import Window
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.trees import join_tensors, node

if TYPE_CHECKING:  # importing it loads numba, which only a learner needs
    from rlpipe.replay.storage import Storage


@node
@dataclass(frozen=True)
class Sequences:
    """R2D2's batch: B sequences of T rows. Each lies within one episode, and is padded with blank rows outside it.

    The T rows are `burn_in` rows, then L = `sequence_length` rows to train on, then n = `n_step` rows to bootstrap
    from.

    Attributes:
        obs: `[T, B, ...]` for each part of the observation.
        prev_action: `[T, B]` or `[T, B, D]`; -1 or zeros at an episode's start.
        prev_reward: `[T, B]`.
        state: `[B, S]`, the recurrent state from before the first row that is not blank. None unless states are stored.
        blank_rows: `[B]`, how many burn-in rows lie before the episode's start.
        action: `[L + n, B]` or `[L + n, B, D]`. This and the fields below begin at the first trained row.
        reward: `[L + n, B]`.
        terminated: `[L + n, B]`, true if the row's action terminated the episode. A time limit does not count.
        final: `[L + n, B]`, true at the episode's last observation and after it. Leave these rows out of a loss.
        env_steps: The number of trained rows that are not final.
        notes: `[L + n, B, ...]` for each of the algorithm's `extra_columns`.
    """

    obs: dict[str, Tensor]
    prev_action: Tensor
    prev_reward: Tensor
    state: Tensor | None
    blank_rows: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    final: Tensor
    env_steps: int
    notes: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class SequenceView:
    length: int
    burn_in: int
    n_step: int

    def window(self, spec: EnvSpec) -> Window:
        # The first row also needs the action before it, and the older frames of its stack.
        return Window(before=self.burn_in + max(1, spec.frame_stack - 1), after=self.length + self.n_step - 1)

    def gather(self, storage: "Storage", slots: np.ndarray, states: np.ndarray | None) -> Sequences:
        span, stack = self.window(storage.spec), storage.spec.frame_stack
        window = storage.windows(slots, span.before, span.after)
        first = span.before - self.burn_in
        previous, ahead = window[first - 1 : -1], window[span.before :]  # [T, B], [L + n, B]
        history = sliding_window_view(window[first - stack + 1 :], stack, axis=0)  # [T, B, stack]
        obs = storage.observations(history.reshape(-1, stack).T)
        terminated, final = storage.ends_at(ahead)
        prev_action = storage.action[previous]
        prev_action[previous == storage.blank] = storage.spec.actions.blank(1)[0]
        return Sequences(
            obs=as_tensors({name: array.reshape(*previous.shape, *array.shape[1:]) for name, array in obs.items()}),
            prev_action=torch.from_numpy(prev_action),
            prev_reward=torch.from_numpy(storage.reward[previous]),
            state=None if states is None else torch.from_numpy(states),
            blank_rows=torch.from_numpy((window[first : span.before] == storage.blank).sum(0)),
            action=torch.from_numpy(storage.action[ahead]),
            reward=torch.from_numpy(storage.reward[ahead]),
            terminated=torch.from_numpy(terminated),
            final=torch.from_numpy(final),
            env_steps=int(np.count_nonzero(~final[: self.length])),
            notes=as_tensors(storage.notes_at(ahead)),
        )

    def join(self, *batches: Sequences) -> Sequences:
        by_item = join_tensors(torch.cat, *({"state": each.state, "blank_rows": each.blank_rows} for each in batches))
        by_row = (vars(each) | dict.fromkeys(by_item) for each in batches)
        return Sequences(**join_tensors(lambda parts: torch.cat(parts, 1), *by_row) | by_item)
