"""A saved policy as one torch module, from the environment's observations to its actions. Both exports hold it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import BaseAlgorithm, Inputs
from rlpipe.algorithms.modules import make_module
from rlpipe.core.spec import DiscreteActions


class Actor(nn.Module):
    """Does for a batch what `Policy.act` does, with its memory in one vector that starts as zeros.

    The vector is the algorithm's state, a 1 once the episode has begun, and the previous action less a blank one.
    """

    def __init__(self, algorithm: BaseAlgorithm) -> None:
        super().__init__()
        self.algorithm, self.spec = algorithm, algorithm.spec
        self.module = make_module(algorithm).requires_grad_(False).eval()
        actions = self.spec.actions
        self._constant("blank", actions.blank(1))
        self.state_size = algorithm.state_size and algorithm.state_size + 1 + actions.blank(1).size
        if isinstance(actions, DiscreteActions):
            self._constant("choices", actions.decode(np.arange(actions.n)))
        else:
            low, high = np.array(actions.low), np.array(actions.high)
            finite = np.isfinite(low) & np.isfinite(high)
            start, end = np.where(finite, low, -1), np.where(finite, high, 1)
            self._constant("box", np.array([start / 2 + end / 2, end / 2 - start / 2, low, high], actions.dtype))

    def forward(
        self, obs: list[Tensor], state: Tensor | None = None, reward: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """From [B, *source_shape] of each part, [B, state_size] and [B] to action, value and, if recurrent, state."""
        parts = {}
        for part, x in zip(self.spec.parts, obs, strict=True):
            x = x.to(getattr(torch, part.dtype))
            parts[part.name] = x.permute(0, 2, 3, 1) if part.channels_first else x.reshape(x.shape[0], *part.shape)
        count, size, blank = obs[0].shape[0], self.algorithm.state_size, self.get_buffer("blank")
        prev_action = blank.expand(count, *blank.shape[1:])
        if state is None or reward is None:
            inputs = Inputs(parts, prev_action, blank.new_zeros(count).float(), blank.new_zeros(count, 0).float())
        else:
            prev_action = prev_action + state[:, size + 1 :].reshape(prev_action.shape).to(blank.dtype)
            learning_reward: Any = self.algorithm.learning_reward
            inputs = Inputs(parts, prev_action, learning_reward(reward) * state[:, size], state[:, :size])
        action, value, core = self.algorithm.greedy(self.module, inputs)
        if state is None:
            return self._decode(action), value
        memory = [core, torch.ones_like(core[:, :1]), (action - blank).reshape(count, -1).float()]
        return self._decode(action), value, torch.cat(memory, 1)

    def _decode(self, action: Tensor) -> Tensor:  # [B] or [B, D] -> [B, *shape]
        if isinstance(self.spec.actions, DiscreteActions):
            return self.get_buffer("choices")[action]
        centre, radius, low, high = self.get_buffer("box")
        within = torch.minimum(torch.maximum(centre + radius * action, low), high)
        return within.reshape(action.shape[0], *self.spec.actions.shape)

    def _constant(self, name: str, array: np.ndarray) -> None:
        self.register_buffer(name, torch.from_numpy(array), persistent=False)
