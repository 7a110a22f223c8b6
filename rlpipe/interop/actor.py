"""A saved policy as one torch module, from the environment's observations to its actions. Both exports hold it."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import BaseAlgorithm, Decision, Inputs
from rlpipe.algorithms.modules import make_module
from rlpipe.interop.drawing import check_draws_alike, draw, draw_uniformly
from rlpipe.networks.choices import mask_of
from rlpipe.runtime.policy import load_weights
from rlpipe.runtime.rebuild import Randomness
from rlpipe.spec.actions import BoxActions, DiscreteActions, FactoredActions, MixedActions, split_leaves
from rlpipe.spec.fragment import Arrays


class Actor(nn.Module):
    """Does for a batch what `Policy.act` does, with its memory in one vector that starts as zeros.

    The vector is the algorithm's state, a 1 once the episode has begun, and the previous action less a blank one.

    Attributes:
        parts: Those of the observations that it takes, which leaves out what only critics read.
        has_value: False if there is no critic, or if it reads more than `parts`. The value is then no output.
    """

    def __init__(self, algorithm: BaseAlgorithm, randomness: Randomness) -> None:
        super().__init__()
        self.algorithm, self.spec, self.randomness = algorithm, algorithm.spec, randomness
        self.module = make_module(algorithm).requires_grad_(False).eval()
        self.parts, self.has_value = (
            self.spec.for_actor().parts,
            algorithm.has_value and not self.spec.critic_only_parts,
        )
        for index, part in enumerate(self.spec.parts):
            if part.critic_only:
                self._constant(f"blank_part_{index}", part.blank(1))
        actions = self.spec.actions
        self._constant("blank", actions.blank(1))
        self.state_size = algorithm.state_size and algorithm.state_size + 1 + actions.blank(1).size
        self.leaves = getattr(actions, "leaves", ())  # of the environment's action, where it may have several
        if isinstance(actions, DiscreteActions):
            self._constant("choices", actions.decode(np.arange(actions.n)))
        if isinstance(actions, FactoredActions | MixedActions):
            discrete = actions.discrete if isinstance(actions, MixedActions) else actions
            self._constant("starts", np.array(discrete.starts, np.int64))
        if isinstance(actions, BoxActions | MixedActions):
            box = actions.box if isinstance(actions, MixedActions) else actions
            self._constant("box", np.array(box.ranges, box.dtype))

    def load(self, weights: Arrays) -> None:
        """Take a checkpoint's weights, and check that draws from them are those that the algorithm makes."""
        load_weights(self.module, weights)
        if self.randomness.stochastic:
            made = Agent(self.algorithm, 1, module=self.module).decide({p.name: p.blank(1) for p in self.spec.parts})
            action, value = torch.from_numpy(made.action), torch.from_numpy(made.value)
            extras = {name: torch.from_numpy(extra) for name, extra in made.extras.items()}
            check_draws_alike(self.algorithm, Decision(action, value, made.state, extras))

    def forward(
        self, obs: list[Tensor], state: Tensor | None = None, reward: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """From [B, *source_shape] of each part, [B, state_size] and [B] to actions, any value and any state."""
        parts = self._encode(obs)
        count, size, blank = obs[0].shape[0], self.algorithm.state_size, self.get_buffer("blank")
        prev_action = blank.expand(count, *blank.shape[1:])
        if state is None or reward is None:
            inputs = Inputs(parts, prev_action, blank.new_zeros(count).float(), blank.new_zeros(count, 0).float())
        else:
            prev_action = prev_action + state[:, size + 1 :].reshape(prev_action.shape).to(blank.dtype)
            learning_reward: Any = self.algorithm.learning_reward
            inputs = Inputs(parts, prev_action, learning_reward(reward) * state[:, size], state[:, :size])
        inputs = dataclasses.replace(inputs, action_mask=mask_of(self.spec, parts))
        decision = self.algorithm.decide(self.module, inputs)
        action, core = self._choose(decision, inputs.action_mask), decision.state
        outputs = *self._decode(action), *([decision.value] if self.has_value else [])
        if state is None:
            return outputs
        memory = [core, torch.ones_like(core[:, :1]), (action - blank).reshape(count, -1).float()]
        return *outputs, torch.cat(memory, 1)

    def _encode(self, obs: list[Tensor]) -> dict[str, Tensor]:  # [B, *source_shape] each -> name -> [B, *shape]
        """`decide` takes all parts, so it gets blanks for those that only its critic reads."""
        given, count, parts = dict(zip((part.name for part in self.parts), obs, strict=True)), obs[0].shape[0], {}
        for index, part in enumerate(self.spec.parts):
            if part.critic_only:
                parts[part.name] = self.get_buffer(f"blank_part_{index}").expand(count, *part.shape)
            else:
                x = given[part.name].to(getattr(torch, part.dtype))
                parts[part.name] = (x.permute(part.axes) if part.kind == "image" else x).reshape(count, *part.shape)
        return parts

    def _choose(self, decision: Decision[Tensor], mask: Tensor | None) -> Tensor:  # [B] or [B, D]
        action = draw(self.algorithm, decision) if self.randomness.stochastic else decision.action
        if not self.randomness.epsilon:
            return action
        at_random = torch.rand(action.shape[0], device=action.device) < self.randomness.epsilon  # [B]
        random = draw_uniformly(self.spec.actions, action, mask)
        return torch.where(at_random if action.ndim == 1 else at_random[:, None], random, action)

    def _decode(self, action: Tensor) -> list[Tensor]:  # [B] or [B, D] -> [B, *shape] for each leaf
        actions = self.spec.actions
        if isinstance(actions, DiscreteActions):
            return [self.get_buffer("choices")[action]]
        if isinstance(actions, BoxActions):
            return [self._within_bounds(action).reshape(action.shape[0], *actions.shape)]
        count = len(actions.choices)
        arrays = split_leaves(
            getattr(actions, "discrete", actions).leaves, action[:, :count].long() + self.get_buffer("starts")
        )
        if isinstance(actions, MixedActions):
            arrays += split_leaves(actions.box_leaves, self._within_bounds(action[:, count:]))
        return [array.to(getattr(torch, leaf.dtype)) for array, leaf in zip(arrays, self.leaves, strict=True)]

    def _within_bounds(self, numbers: Tensor) -> Tensor:  # [B, D]
        low, high, centre, radius = self.get_buffer("box")
        return torch.minimum(torch.maximum(centre + radius * numbers, low), high)

    def _constant(self, name: str, array: np.ndarray) -> None:
        self.register_buffer(name, torch.from_numpy(array), persistent=False)
