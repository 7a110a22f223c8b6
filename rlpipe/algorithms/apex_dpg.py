"""Ape-X DPG (Horgan et al., 2018): a deterministic actor and an n-step critic on a prioritized replay."""

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.clock import in_use
from rlpipe.algorithms.continuous import Continuous, ContinuousSettings, Critic
from rlpipe.algorithms.reward_unit import add_reward_unit
from rlpipe.networks.custom import make_network
from rlpipe.replay.views import Transitions
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.section import NonNegative
from rlpipe.spec.spaces import EnvSpec

_NOISE_CLIP = 2.5  # the target noise is clipped at this many standard deviations, as in TD3


class DPGSettings(ContinuousSettings):
    """The settings of Ape-X DPG. Noise is measured on a scale where the actions' bounds are -1 and 1.

    Attributes:
        exploration_noise: The standard deviation of the Gaussian noise on the actions of the environment that explores
            most, where the bounds count as -1 and 1. The paper has 0.3 in all environments.
        least_exploration_noise: The same for the environment that explores least. The others are evenly spaced between
            the two.
        twin_q: Whether to train two critics and take the lower of their values as the target, as TD3 does.
        target_noise: The standard deviation of the noise on the target's action, as in TD3. 0 turns it off.
        saturation_penalty: The weight of a penalty on the square of the action before tanh. It keeps tanh from
            saturating, where it would pass no gradient.
    """

    exploration_noise: NonNegative
    least_exploration_noise: NonNegative
    twin_q: bool
    target_noise: NonNegative
    saturation_penalty: NonNegative


class ActorCritics(nn.Module):
    """Ape-X DPG's actor and its one or two critics. The Q-values are in units of `reward_unit`."""

    reward_unit: Tensor

    def __init__(self, settings: DPGSettings, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__()
        self.encoder = make_network(spec, net)
        self.policy = nn.Linear(self.encoder.size, spec.actions.n)
        with torch.no_grad():  # start where tanh is steep
            self.policy.weight.mul_(0.1)
        self.critic = Critic(spec, net)
        self.twin = Critic(spec, net) if settings.twin_q else None
        add_reward_unit(self)

    def forward(self, obs: dict[str, Tensor]) -> Tensor:  # [B, ...] -> [B, D], the action before tanh
        return self.policy.forward(self.encoder.forward(obs))


class ApexDPG(Continuous[DPGSettings, ActorCritics]):
    """Ape-X DPG, on `Transitions`.

    `module(obs)` gives the action before tanh, `[B, D]`, and `module.critic(obs, action)` its value `[B]` in
    units of `module.reward_unit`.
    """

    settings_type = DPGSettings
    traceable = True

    def make_module(self) -> ActorCritics:
        self._need_bounded_actions("Ape-X DPG")
        return ActorCritics(self.settings, self.spec, self.network)

    def decide(self, module: ActorCritics, inputs: Inputs) -> Decision[Tensor]:
        action, features = module(inputs.obs).tanh(), module.critic.encoder.forward(inputs.obs)
        value = module.critic.value(features, action) * module.reward_unit
        return Decision(action, value, inputs.state, {"features": features})

    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        deviation = np.interp(rank, [0, 1], [self.settings.exploration_noise, self.settings.least_exploration_noise])
        noise = rng.normal(0, deviation[:, None], decision.action.shape).astype(np.float32)
        return (decision.action + noise).clip(-1, 1), {"value": decision.value, "features": decision.extras["features"]}

    def loss(self, module: ActorCritics, target: ActorCritics, batch: Transitions, weights: Tensor) -> Loss:
        with torch.no_grad():
            next_value = self._next_value(target, batch.next_obs)
            q_target = torch.addcmul(batch.reward / module.reward_unit, batch.discount, next_value)  # [B]
        features = module.critic.encoder.forward(batch.obs)
        q = module.critic.value(features, batch.action)
        squares = (q_target - q).square()
        if module.twin is not None:
            squares = squares + (q_target - module.twin(batch.obs, batch.action)).square()
        critic_loss = 0.5 * torch.dot(weights, squares) / len(weights)

        raw = module(batch.obs)
        actor_loss = -module.critic.frozen_value(features, raw.tanh()).mean()
        # The penalty keeps tanh from saturating, where no gradient could bring an action back.
        total = critic_loss + actor_loss + self.settings.saturation_penalty * raw.square().mean()
        size = (q_target - q.detach()).abs()
        metrics = {
            "critic_loss": critic_loss,
            "q_mean": q.detach().mean() * module.reward_unit,
            "td_error": size.mean(),
        }
        return Loss(total, size, metrics)

    def _next_value(self, target: ActorCritics, obs: dict[str, Tensor]) -> Tensor:  # [B]
        """The value to bootstrap from. With twin critics and target noise, it is TD3's (Fujimoto et al., 2018)."""
        action = target(obs).tanh()
        if in_use(self.settings.target_noise):
            noise = torch.randn_like(action).clamp_(-_NOISE_CLIP, _NOISE_CLIP)
            action = (action + self.settings.target_noise * noise).clamp_(-1, 1)
        value = target.critic(obs, action)
        return value if target.twin is None else torch.minimum(value, target.twin(obs, action))
