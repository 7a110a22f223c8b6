"""Implicit Q-learning (Kostrikov et al., 2022), which only evaluates Q at actions that are in the logs."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.continuous import Critic
from rlpipe.algorithms.offline import Actor, Offline, OfflineSettings, PolicyHead, new_log_std
from rlpipe.algorithms.reward_unit import add_reward_unit
from rlpipe.engine.following import follow_slowly
from rlpipe.networks.choices import as_vector
from rlpipe.networks.custom import make_network
from rlpipe.networks.distributions import Distribution
from rlpipe.networks.layers import ValueHead
from rlpipe.ops import advantage_weights, expectile_loss
from rlpipe.replay.views import Transitions
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.section import Fraction, NonNegative, Positive
from rlpipe.spec.spaces import EnvSpec

_LARGEST_LOG_RATIO = math.log(10)  # a cap on the importance ratio in `merit`


class IQLSettings(OfflineSettings):
    """The settings of implicit Q-learning.

    Attributes:
        expectile: The expectile of the logged actions' values that counts as a state's value. At 0.5 that is the value
            of the controller that made the logs, and towards 1 that of the best logged actions.
        inverse_temperature: A logged action is cloned with the weight exp(this times its advantage), where advantages
            are divided by their standard deviation. 0 is behaviour cloning.
        max_weight: The largest such weight.
        tau: The share of the way by which the target critics move towards the trained ones at each update.
    """

    expectile: Annotated[float, Field(gt=0, lt=1)]
    inverse_temperature: NonNegative
    max_weight: Positive
    tau: Fraction


class StateValue(ValueHead):
    def __init__(self, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__()
        self.encoder = make_network(spec, net, critic=True)
        self.output = nn.Linear(self.encoder.size, 1)

    def outputs(self) -> list[nn.Linear]:
        return [self.output]

    def forward(self, obs: dict[str, Tensor]) -> Tensor:  # [B, ...] -> [B]
        return self.output.forward(self.encoder.forward(obs)).squeeze(-1)


class Behaviour(nn.Module):
    """A behaviour-cloning head on the policy's features, which models the logged controller. Only `merit` uses it."""

    def __init__(self, size: int, spec: EnvSpec) -> None:
        super().__init__()
        self.policy, self.log_std = PolicyHead(size, spec), new_log_std(spec)


class ActorAndValues(Actor):
    """IQL's actor, twin critics and state value. The values are in units of `reward_unit`."""

    reward_unit: Tensor

    def __init__(self, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__(spec, net)
        self.critic, self.twin, self.state_value = Critic(spec, net), Critic(spec, net), StateValue(spec, net)
        self.behaviour = Behaviour(self.encoder.size, spec)
        add_reward_unit(self)

    def policies(self, obs: dict[str, Tensor]) -> tuple[Distribution, Distribution]:
        """The action distributions of the learnt policy and of the model of the logged controller."""
        features = self.encoder.forward(obs)
        return (
            self.distribution(self.policy.forward(features), self.log_std, obs),
            self.distribution(self.behaviour.policy.forward(features.detach()), self.behaviour.log_std, obs),
        )


class IQL(Offline[IQLSettings, ActorAndValues]):
    """Implicit Q-learning, on `Transitions`.

    `module(obs)` gives the policy. `module.state_value(obs)`, `module.critic(obs, action)` and
    `module.twin(obs, action)` give values `[B]` in units of `module.reward_unit`. The critics take each choice of an
    action one-hot.
    """

    settings_type = IQLSettings
    traceable = factored_actions = has_critic = True
    unit_is_largest_reward = False
    merit_is = "the mean advantage of its actions over the logged ones, in units of reward"

    def make_module(self) -> ActorAndValues:
        return ActorAndValues(self.spec, self.network)

    def decide(self, module: ActorAndValues, inputs: Inputs) -> Decision[Tensor]:
        value = module.state_value(inputs.obs) * module.reward_unit
        return module.decision(inputs.obs, inputs.action_mask, value, inputs.state)

    def loss(self, module: ActorAndValues, target: ActorAndValues, batch: Transitions, weights: Tensor) -> Loss:
        settings, weights = self.settings, weights / len(weights)
        action = as_vector(self.spec.actions, batch.action)
        with torch.no_grad():
            logged_q = torch.minimum(target.critic(batch.obs, action), target.twin(batch.obs, action))  # [B], as below
            q_target = batch.reward / module.reward_unit + batch.discount * module.state_value(batch.next_obs)

        advantage = logged_q - module.state_value(batch.obs)
        value_loss = torch.dot(weights, expectile_loss(advantage, settings.expectile))  # equation 5

        q, twin_q = module.critic(batch.obs, action), module.twin(batch.obs, action)
        critic_loss = 0.5 * torch.dot(weights, (q_target - q).square() + (q_target - twin_q).square())  # equation 6

        policy, behaviour = module.policies(batch.obs)
        emphasis = advantage_weights(advantage.detach(), settings.inverse_temperature, settings.max_weight)
        actor_loss = -torch.dot(weights, emphasis * policy.log_prob(batch.action))  # equation 7

        behaviour_loss = -torch.dot(weights, behaviour.log_prob(batch.action))
        metrics = {
            "value_loss": value_loss,
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "q_mean": q.detach().mean() * module.reward_unit,
        }
        return Loss(value_loss + critic_loss + actor_loss + behaviour_loss, metrics=metrics)

    def update_target(self, module: ActorAndValues, target: ActorAndValues, updates: int) -> None:
        follow_slowly(target, module, self.settings.tau, ("critic", "twin"))

    def merit(self, module: ActorAndValues, batch: Transitions) -> Tensor:
        """Each held-out step's centred TD error, weighted by how much more the policy favours its action than the logs.

        The mean is an importance-sampling estimate of the surrogate for the policy's improvement (Kakade and Langford,
        2002), in the same units as the rewards. It is based on held-out rewards and next states, so a critic or a
        policy gains nothing from having memorised its training data.
        """
        policy, behaviour = module.policies(batch.obs)
        ratio = (policy.log_prob(batch.action) - behaviour.log_prob(batch.action)).clamp(max=_LARGEST_LOG_RATIO).exp()
        value, next_value = (module.state_value(obs) * module.reward_unit for obs in (batch.obs, batch.next_obs))
        outcome = batch.reward + batch.discount * next_value - value
        return (ratio / ratio.mean().clamp(min=1e-6) - 1) * (outcome - outcome.mean())
