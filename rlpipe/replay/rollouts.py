"""The shapes in which an on-policy algorithm reads a round of fragments."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlpipe.spec.fragment import Fragment
from rlpipe.spec.trees import map_tensors, node

_SIZE_BITS = 5  # significant ones in a minibatch's size, which is then at most 3% from an even split


@node
@dataclass(frozen=True)
class Steps:
    """An on-policy batch: B steps in no order.

    Attributes:
        obs: By part, `[B, ...]`.
        action: `[B]`, or `[B, D]` as drawn, before any clipping.
        notes: `[B, ...]` each, from the algorithm's `annotate` and `extra_columns`.
    """

    obs: dict[str, Tensor]
    action: Tensor
    notes: dict[str, Tensor]

    @classmethod
    def of(cls, fragments: list[Fragment]) -> Self:
        def steps(columns: list[np.ndarray]) -> Tensor:  # [T, B, ...] each -> [N, ...]
            return torch.from_numpy(np.concatenate([c[~f.final] for c, f in zip(columns, fragments, strict=True)]))

        return cls(
            {name: steps([f.obs[name] for f in fragments]) for name in fragments[0].obs},
            steps([f.action for f in fragments]),
            {name: steps([f.notes[name] for f in fragments]) for name in fragments[0].notes},
        )

    @property
    def size(self) -> int:
        return len(self.action)

    @property
    def env_steps(self) -> int:
        return len(self.action)

    def epoch_length(self, minibatches: int) -> int:
        """The rows in an epoch of equal minibatches.

        The number of steps differs from round to round, and an update is recorded for each size of minibatch, so the
        size is rounded. It is at least 1, since all learners must make the same number of updates.
        """
        unit = 2 ** max(0, (self.size // minibatches).bit_length() - _SIZE_BITS)
        return minibatches * unit * max(1, round(self.size / minibatches / unit))

    def split(self, order: np.ndarray, count: int) -> list["Steps"]:
        """The rows in `order`, as `count` batches that are views of one copy."""
        index = torch.from_numpy(order)

        def pieces(x: Tensor) -> tuple[Tensor, ...]:
            return x.index_select(0, index).tensor_split(count)

        obs, notes = ({name: pieces(x) for name, x in columns.items()} for columns in (self.obs, self.notes))
        return [
            Steps({name: x[i] for name, x in obs.items()}, action, {name: x[i] for name, x in notes.items()})
            for i, action in enumerate(pieces(self.action))
        ]


@node
@dataclass(frozen=True)
class Rollouts:
    """An on-policy batch in time order, for an algorithm that says `time_major`: T rows of B environments.

    An episode's last observation has a `final` row of its own, which is no step: leave it out of the loss. The next
    row is `first`, and its state is zeros.

    Attributes:
        obs: By part, `[T, B, ...]`.
        prev_action: `[T, B]` or `[T, B, D]`; -1 or zeros where `first`.
        prev_reward: `[T, B]`; 0 where `first`.
        state: `[B, S]`, the runner's recurrent state from before row 0.
        action: `[T, B]` or `[T, B, D]`.
        reward: `[T, B]`.
        first: `[T, B]`, the row opens an episode.
        terminated: `[T, B]`, the row's action ended the episode for good.
        final: `[T, B]`, the row is an episode's last observation.
        notes: `[T, B, ...]` each, from the algorithm's `annotate` and `extra_columns`.
        env_steps: The rows that are not final.
    """

    obs: dict[str, Tensor]
    prev_action: Tensor
    prev_reward: Tensor
    state: Tensor
    action: Tensor
    reward: Tensor
    first: Tensor
    terminated: Tensor
    final: Tensor
    notes: dict[str, Tensor]
    env_steps: int

    @classmethod
    def of(cls, fragments: list[Fragment]) -> Self:
        def beside(columns: list[np.ndarray]) -> Tensor:  # [T, B, ...] each
            return torch.from_numpy(np.concatenate(columns, 1))

        notes = {name: beside([f.notes[name] for f in fragments]) for name in fragments[0].notes}
        own = ("action", "reward", "first", "terminated", "final")
        states = [
            np.zeros((f.final.shape[1], 0), np.float32) if f.item_state is None else f.item_state for f in fragments
        ]
        return cls(
            obs={name: beside([f.obs[name] for f in fragments]) for name in fragments[0].obs},
            state=torch.from_numpy(np.concatenate(states)),
            **{name: notes.pop(name) for name in ("prev_action", "prev_reward")},
            **{name: beside([getattr(f, name) for f in fragments]) for name in own},
            notes=notes,
            env_steps=sum(f.env_steps for f in fragments),
        )

    @property
    def size(self) -> int:
        return len(self.state)

    def steps(self) -> Steps:
        return map_tensors(lambda x: x[~self.final], Steps(self.obs, self.action, self.notes))

    def epoch_length(self, minibatches: int) -> int:
        """The environments in an epoch. Every round has as many, so its minibatches have at most two sizes."""
        return max(self.size, minibatches)

    def split(self, order: np.ndarray, count: int) -> list["Rollouts"]:
        """The environments in `order`, as `count` batches."""
        batches = []
        for index in torch.from_numpy(order).tensor_split(count):
            rows = map_tensors(lambda x: x[:, index], vars(self) | {"state": None})  # noqa: B023
            batches.append(Rollouts(**rows | {"state": self.state[index], "env_steps": int((~rows["final"]).sum())}))
        return batches
