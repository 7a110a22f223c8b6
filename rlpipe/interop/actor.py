"""A saved policy as one torch module that maps observations to actions. The ONNX and RLlib exports both use it."""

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
    """Does for a batch what `Policy.act` does. A recurrent policy's memory is one vector, which starts as zeros.

    That vector holds the algorithm's state, a flag that is 1 once the episode has begun, and the previous action minus
    the blank action. The subtraction makes all zeros a valid start.

    Attributes:
        parts: The observation parts that the module takes. Those that only critics read are left out.
        has_value: Whether the value is an output. It is left out if there is no critic, or if the critic reads more
            than `parts`, since the value would then be wrong.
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
        self.leaves = getattr(actions, "leaves", ())  # the members of a Tuple or Dict action, if there are any
        if isinstance(actions, DiscreteActions):
            self._constant("choices", actions.decode(np.arange(actions.n)))
        if isinstance(actions, FactoredActions | MixedActions):
            discrete = actions.discrete if isinstance(actions, MixedActions) else actions
            self._constant("starts", np.array(discrete.starts, np.int64))
        if isinstance(actions, BoxActions | MixedActions):
            box = actions.box if isinstance(actions, MixedActions) else actions
            self._constant("box", np.array(box.ranges, box.dtype))

    def load(self, weights: Arrays) -> None:
        """Load a checkpoint's weights, and check that the export samples actions in the same way as the algorithm."""
        load_weights(self.module, weights)
        if self.randomness.stochastic:
            made = Agent(self.algorithm, 1, module=self.module).decide({p.name: p.blank(1) for p in self.spec.parts})
            action, value = torch.from_numpy(made.action), torch.from_numpy(made.value)
            extras = {name: torch.from_numpy(extra) for name, extra in made.extras.items()}
            check_draws_alike(self.algorithm, Decision(action, value, made.state, extras))

    def forward(
        self, obs: list[Tensor], state: Tensor | None = None, reward: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Return the actions, then the value if `has_value`, then the next state if `state` was given.

        Each part of `obs` is [B, *source_shape], `state` is [B, state_size] and `reward` is [B].
        """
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
        """Convert the observations for `decide`. It needs every part, so those that only critics read are blank."""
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
