"""Views, which define the batches that an algorithm reads from the replay, and build them from the stored rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlpipe.spec.fragment import Window
from rlpipe.spec.spaces import EnvSpec
from rlpipe.spec.trees import join_tensors, node

if TYPE_CHECKING:  # importing it loads numba, which only a learner needs
    from rlpipe.replay.storage import Storage


class Batch(Protocol):
    @property
    def obs(self) -> dict[str, Tensor]: ...

    @property
    def env_steps(self) -> int:
        """The number of steps that the loss trains on."""


class View(Protocol):
    def window(self, spec: EnvSpec) -> Window: ...

    def gather(self, storage: "Storage", slots: np.ndarray, states: np.ndarray | None) -> Batch:
        """The items that start at `slots` [B], given their stored recurrent states [B, S] if they have any."""

    def join(self, *batches: Any) -> Batch:
        """Concatenate the batches' items into one batch."""


@node
@dataclass(frozen=True)
class Transitions:
    """An off-policy batch of B transitions, each spanning k steps. k is `n_step`, or less at an episode's end.

    Attributes:
        obs: `[B, ...]` for each part of the observation.
        action: `[B]` or `[B, D]`.
        reward: `[B]`, discounted and summed over the k steps.
        discount: `[B]`, gamma to the power k, or 0 after termination.
        next_obs: `[B, ...]` for each part of the observation k steps later.
        notes: `[B, ...]` for each of the algorithm's `extra_columns`, as `explore` returned them for `obs`.
        next_notes: The same columns for `next_obs`.
    """

    obs: dict[str, Tensor]
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: dict[str, Tensor]
    notes: dict[str, Tensor] = field(default_factory=dict)
    next_notes: dict[str, Tensor] = field(default_factory=dict)

    @property
    def env_steps(self) -> int:
        return len(self.action)


@dataclass(frozen=True)
class TransitionView:
    n_step: int
    gamma: float

    def window(self, spec: EnvSpec) -> Window:
        return Window(before=spec.frame_stack - 1, after=self.n_step)

    def gather(self, storage: "Storage", slots: np.ndarray, states: np.ndarray | None) -> Transitions:
        stack = storage.spec.frame_stack
        window = storage.windows(slots, stack - 1, self.n_step)
        return transitions_of(storage, window[:stack], *storage.n_steps(window, self.gamma))

    def join(self, *batches: Transitions) -> Transitions:
        return join_tensors(torch.cat, *batches)


def transitions_of(
    storage: "Storage", history: np.ndarray, reward: np.ndarray, discount: np.ndarray, next_history: np.ndarray
) -> Transitions:
    """Each history holds the slots [stack, B] of an observation's frames, oldest first."""
    return Transitions(
        obs=as_tensors(storage.observations(history)),
        action=torch.from_numpy(storage.action[history[-1]]),
        reward=torch.from_numpy(reward),
        discount=torch.from_numpy(discount),
        next_obs=as_tensors(storage.observations(next_history)),
        notes=as_tensors(storage.notes_at(history[-1])),
        next_notes=as_tensors(storage.notes_at(next_history[-1])),
    )


def as_tensors(arrays: Mapping[str, np.ndarray | Tensor]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in arrays.items()}
