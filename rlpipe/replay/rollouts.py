"""The two kinds of batch in which an on-policy algorithm reads a round of fragments."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlpipe.spec.fragment import Fragment
from rlpipe.spec.trees import map_tensors, node

_SIZE_BITS = 5  # a minibatch's size is rounded to this many significant bits, which changes it by at most 3%


@node
@dataclass(frozen=True)
class Steps:
    """An on-policy batch of B steps, in no particular order.

    Attributes:
        obs: `[B, ...]` for each part of the observation.
        action: `[B]`, or `[B, D]` as sampled from the policy, before any clipping.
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
        """The number of rows in an epoch that consists of equally large minibatches.

        The number of steps differs from round to round, and each size of minibatch needs its own recording of the
        update. So the size is rounded, to keep the recordings few. It is at least 1, since all learners must make the
        same number of updates.
        """
        unit = 2 ** max(0, (self.size // minibatches).bit_length() - _SIZE_BITS)
        return minibatches * unit * max(1, round(self.size / minibatches / unit))

    def split(self, order: np.ndarray, count: int) -> list["Steps"]:
        """Copy the rows in `order` once, and return `count` batches that are views of that copy."""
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
    """An on-policy batch of T consecutive rows from B environments, for an algorithm that sets `time_major`.

    An episode's last observation has its own row, marked `final`. That row is not a step, so leave it out of the loss.
    The next row is marked `first`, and the recurrent state is reset to zeros there.

    Attributes:
        obs: `[T, B, ...]` for each part of the observation.
        prev_action: `[T, B]` or `[T, B, D]`; -1 or zeros where `first`.
        prev_reward: `[T, B]`; 0 where `first`.
        state: `[B, S]`, the runner's recurrent state from before row 0.
        action: `[T, B]` or `[T, B, D]`.
        reward: `[T, B]`.
        first: `[T, B]`, true if the row is the first of an episode.
        terminated: `[T, B]`, true if the row's action terminated the episode. A time limit does not count.
        final: `[T, B]`, true if the row is an episode's last observation.
        notes: `[T, B, ...]` each, from the algorithm's `annotate` and `extra_columns`.
        env_steps: The number of rows that are not final.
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
        """The number of environments in an epoch. It is the same in every round, so it needs no rounding."""
        return max(self.size, minibatches)

    def split(self, order: np.ndarray, count: int) -> list["Rollouts"]:
        """Split the environments in `order` into `count` batches."""
        batches = []
        for index in torch.from_numpy(order).tensor_split(count):
            rows = map_tensors(lambda x: x[:, index], vars(self) | {"state": None})  # noqa: B023
            batches.append(Rollouts(**rows | {"state": self.state[index], "env_steps": int((~rows["final"]).sum())}))
        return batches
