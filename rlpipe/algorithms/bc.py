"""Behaviour cloning (Pomerleau, 1988): the policy under which the logged actions are most likely."""

import torch
from torch import Tensor

from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.offline import Actor, Offline, OfflineSettings
from rlpipe.networks.choices import as_vector, forbid, mask_of
from rlpipe.replay.views import Transitions


class BC(Offline[OfflineSettings, Actor]):
    """Behaviour cloning, on `Transitions`. It reads no reward, and has no value.

    `module(obs)` gives the policy, whose `log_prob(action)` is `[B]`.
    """

    traceable = factored_actions = True
    has_target = has_value = scales_rewards = False
    merit_is = "minus the error of the predicted action"

    def make_module(self) -> Actor:
        return Actor(self.spec, self.network)

    def decide(self, module: Actor, inputs: Inputs) -> Decision[Tensor]:
        return module.decision(inputs.obs, inputs.action_mask, torch.zeros_like(inputs.prev_reward), inputs.state)

    def loss(self, module: Actor, target: Actor, batch: Transitions, weights: Tensor) -> Loss:
        policy = module(batch.obs)
        total = -torch.dot(weights, policy.log_prob(batch.action)) / len(weights)
        return Loss(total, metrics={"entropy": policy.entropy().detach().mean()})

    def merit(self, module: Actor, batch: Transitions) -> Tensor:
        """Minus the error of the predicted action: the Brier score of a choice, and the absolute error of a number.

        We do not use the held-out likelihood, because it falls as soon as the policy becomes overconfident, even while
        its greedy actions are still improving.
        """
        actions = self.spec.actions
        output = forbid(module.policy(module.encoder(batch.obs)), mask_of(self.spec, batch.obs))
        *logits, means = output.split([*actions.choices, actions.num_continuous], -1)
        predicted = torch.cat([*(each.softmax(-1) for each in logits), means], -1)  # [B, actions.n]
        errors = predicted - as_vector(actions, batch.action)
        of_choices, of_numbers = errors.split([sum(actions.choices), actions.num_continuous], -1)
        return -of_choices.square().sum(-1) - of_numbers.abs().sum(-1)
