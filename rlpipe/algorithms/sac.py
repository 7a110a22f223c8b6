"""Soft actor-critic (Haarnoja et al., 2018) with a learnt temperature, on Ape-X's runners and replay."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.continuous import Continuous, ContinuousSettings, Critic
from rlpipe.algorithms.reward_unit import add_reward_unit
from rlpipe.networks.custom import make_network
from rlpipe.networks.distributions import Squashed
from rlpipe.networks.layers import ValueHead
from rlpipe.replay.views import Transitions
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.section import Positive
from rlpipe.spec.spaces import EnvSpec

_LOG_STD_RANGE = -10, 2


class SACSettings(ContinuousSettings):
    """The settings of SAC's temperature, which weighs the policy's entropy against the reward.

    Attributes:
        initial_temperature: The initial weight of the entropy relative to the reward, measured in the reward unit. It
            is then learnt, at the rate `lr`.
        target_entropy: The temperature is tuned to keep the policy's entropy at this value. It is in nats for each
            entry of an action, on a scale where the bounds are -1 and 1. The paper has -1.
    """

    initial_temperature: Positive
    target_entropy: Annotated[float, Field(lt=math.log(2), allow_inf_nan=False)]


class Temperature(ValueHead):
    """The temperature is measured in the same unit as the values, so it is rescaled along with them."""

    def __init__(self, initial: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor([math.log(initial)]))

    def scale_values(self, factor: Tensor) -> None:
        self.log.add_(factor.log())


class SoftActorCritics(nn.Module):
    """SAC's actor, twin critics and temperature. The Q-values and the temperature are in units of `reward_unit`."""

    reward_unit: Tensor

    def __init__(self, settings: SACSettings, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__()
        self.encoder = make_network(spec, net)
        self.policy = nn.Linear(self.encoder.size, 2 * spec.actions.n)
        with torch.no_grad():  # start near a mean of 0 and a deviation of 1
            self.policy.weight.mul_(0.1)
        self.critic, self.twin = Critic(spec, net), Critic(spec, net)
        self.temperature = Temperature(settings.initial_temperature)
        add_reward_unit(self)

    def forward(self, obs: dict[str, Tensor]) -> Squashed:  # over actions [B, D]
        mean, log_std = self.policy.forward(self.encoder.forward(obs)).chunk(2, -1)
        return Squashed(mean, log_std.clamp(*_LOG_STD_RANGE))


class SAC(Continuous[SACSettings, SoftActorCritics]):
    """Soft actor-critic, on `Transitions`.

    `module(obs)` gives the policy, whose `draw()` returns actions `[B, D]` and their log-probabilities `[B]`.
    `module.critic(obs, action)` and `module.twin(obs, action)` give values `[B]` in units of `module.reward_unit`.
    """

    settings_type = SACSettings
    traceable = True
    # The defaults suit few updates for each step. With many, values nearer to the paper's learn more from a step.
    few_steps: ClassVar[Mapping[str, Any]] = {
        "algorithm.n_step": 1,
        "algorithm.tau": 0.01,
        "algorithm.target_entropy": -0.5,
        "replay.alpha": 0,
        "network.hidden": [256, 256],
    }

    @classmethod
    def few_steps_warm_up(cls, budget: int) -> int:
        """Play at random for 5% of the budget, and for at most 5,000 steps.

        After a shorter warm-up, SAC more often keeps the first poor behaviour that it finds, such as a slow gait.
        """
        return min(5_000, budget // 20)

    def make_module(self) -> SoftActorCritics:
        self._need_bounded_actions("SAC")
        return SoftActorCritics(self.settings, self.spec, self.network)

    def decide(self, module: SoftActorCritics, inputs: Inputs) -> Decision[Tensor]:
        policy, features = module(inputs.obs), module.critic.encoder.forward(inputs.obs)
        action = policy.mode()
        value = module.critic.value(features, action) * module.reward_unit
        extras = {"features": features, "mean": policy.before.mean.clone(), "std": policy.before.log_std.exp()}
        return Decision(action, value, inputs.state, extras)

    def sample(self, decision: Decision[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal(decision.action.shape, np.float32)
        return np.tanh(decision.extras["mean"] + decision.extras["std"] * noise)

    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        return self.sample(decision, rng), {"value": decision.value, "features": decision.extras["features"]}

    def loss(self, module: SoftActorCritics, target: SoftActorCritics, batch: Transitions, weights: Tensor) -> Loss:
        temperature = module.temperature.log.detach().exp()
        with torch.no_grad():
            action, log_prob = module(batch.next_obs).draw()  # [B, D], [B]
            next_q = torch.minimum(target.critic(batch.next_obs, action), target.twin(batch.next_obs, action))
            q_target = batch.reward / module.reward_unit + batch.discount * (next_q - temperature * log_prob)
        critics = module.critic, module.twin
        features = [critic.encoder.forward(batch.obs) for critic in critics]
        q, twin_q = (critic.value(x, batch.action) for critic, x in zip(critics, features, strict=True))
        critic_loss = 0.5 * torch.dot(weights, (q_target - q).square() + (q_target - twin_q).square()) / len(weights)

        action, log_prob = module(batch.obs).draw()
        values = [critic.frozen_value(x, action) for critic, x in zip(critics, features, strict=True)]
        actor_loss = (temperature * log_prob - torch.minimum(*values)).mean()

        entropy = -log_prob.detach().mean() / self.spec.actions.n
        temperature_loss = module.temperature.log.sum() * (entropy - self.settings.target_entropy)
        size = (q_target - q.detach()).abs()
        metrics = {
            "critic_loss": critic_loss,
            "q_mean": q.detach().mean() * module.reward_unit,
            "td_error": size.mean(),
            "entropy": entropy * self.spec.actions.n,
            "temperature": temperature.sum() * module.reward_unit,
        }
        return Loss(critic_loss + actor_loss + temperature_loss, size, metrics)
