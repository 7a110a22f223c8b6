"""PPO (Schulman et al., 2017) and A2C (Mnih et al., 2016): an actor and a critic on GAE advantages."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.on_policy import OnPolicy, OnPolicySettings
from rlpipe.core.config import Fraction, NetworkConfig, NonNegative, Positive
from rlpipe.core.fragment import Arrays
from rlpipe.core.group import Group
from rlpipe.core.spec import BoxActions, EnvSpec
from rlpipe.networks.custom import make_network
from rlpipe.networks.moments import Moments, ObsNormalizer
from rlpipe.ops.returns import lambda_return, pick
from rlpipe.replay.rollouts import Steps

_VALUE_MEMORY = 20  # rounds that the scale of the values looks back on
_SMALLEST_ADVANTAGE_SCALE = 0.5  # of the returns' deviation
_ROWS_FOR_MEAN_ERROR = 512
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class PPOSettings(OnPolicySettings):
    gae_lambda: Fraction
    clip_param: Positive | None  # None is A2C's plain policy gradient
    entropy_coeff: NonNegative
    vf_loss_coeff: NonNegative
    initial_std: Positive
    normalize_observations: bool
    clip_rewards: bool


class ActorCritic(nn.Module):
    """The critic's output is standardised by `returns`, so that one learning rate suits any scale of reward."""

    def __init__(self, settings: PPOSettings, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__()
        self.normalizer = ObsNormalizer(spec, settings.normalize_observations)
        self.encoder = make_network(self.normalizer.spec, net)
        # Convolutions cost too much to run twice; small networks learn better apart.
        has_images = any(part.kind == "image" for part in spec.parts)
        self.value_encoder = None if has_images else make_network(self.normalizer.spec, net)
        self.policy, self.value = nn.Linear(self.encoder.size, spec.actions.n), nn.Linear(self.encoder.size, 1)
        with torch.no_grad():  # the first policy is near uniform, or centred
            self.policy.weight.mul_(0.01)
            self.policy.bias.zero_()
        log_std = torch.full((spec.actions.n,), math.log(settings.initial_std))
        self.log_std = nn.Parameter(log_std) if isinstance(spec.actions, BoxActions) else None
        self.returns, self.advantages = Moments(), Moments()

    def forward(self, obs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:  # -> logits or means [B, A], [B]
        obs = self.normalizer.forward(obs)
        features = self.encoder.forward(obs)
        value_features = features if self.value_encoder is None else self.value_encoder.forward(obs)
        return self.policy.forward(features), self.value.forward(value_features).squeeze(-1)


class PPO(OnPolicy[PPOSettings, ActorCritic]):
    settings_type = PPOSettings

    def make_module(self) -> ActorCritic:
        return ActorCritic(self.settings, self.spec, self.network)

    def learning_reward(self, reward: np.ndarray) -> np.ndarray:
        return reward.clip(-1, 1) if self.settings.clip_rewards else reward

    def decide(self, module: ActorCritic, inputs: Inputs) -> Decision[Tensor]:
        output, value = module(inputs.obs)
        value = torch.addcmul(module.returns.mean, value, module.returns.std)
        if module.log_std is None:
            return Decision(output.argmax(-1), value, inputs.state, {"log_probs": output.log_softmax(-1)})
        return Decision(output, value, inputs.state, {"log_std": module.log_std.expand_as(output)})

    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        if (log_probs := decision.extras.get("log_probs")) is not None:
            action = (log_probs + rng.gumbel(size=log_probs.shape)).argmax(-1)
            log_prob = log_probs[np.arange(len(action)), action]
        else:
            # Stored unclipped, since that is the action whose density this is. The environment gets it clipped.
            log_std, noise = decision.extras["log_std"], rng.standard_normal(decision.action.shape, np.float32)
            action = decision.action + np.exp(log_std) * noise
            log_prob = -(0.5 * noise**2 + log_std + _HALF_LOG_TAU).sum(-1)
        return action, {"log_prob": log_prob, "value": decision.value}

    def annotate(self, rows: Mapping[str, Tensor], next_value: Tensor) -> dict[str, Tensor]:
        value = torch.cat([rows["value"], next_value[None]])  # [T + 1, B]
        discount = self.settings.gamma * ~rows["terminated"]
        target = lambda_return(rows["reward"], discount, value, self.settings.gae_lambda, rows["final"])
        return {"log_prob": rows["log_prob"], "return": target, "advantage": target - rows["value"]}

    @torch.no_grad()
    def begin_round(self, module: ActorCritic, batch: Steps, group: Group) -> None:
        module.normalizer.update(batch.obs, group)
        module.advantages.update(batch.notes["advantage"], group, memory=0)
        returns = module.returns
        std, is_first = returns.std.clone(), not returns.count
        returns.update(batch.notes["return"], group, _VALUE_MEMORY)
        if not is_first:  # as in PopArt (van Hasselt et al., 2016), values keep their differences in the new scale
            module.value.weight.mul_(std / returns.std)
        # The bias takes up the mean error at once. Learnt by the weights, a falling mean would sink the values of
        # rare states most, and the policy would shun them.
        some = slice(None, None, -(-batch.env_steps // _ROWS_FOR_MEAN_ERROR))
        value = module({name: x[some] for name, x in batch.obs.items()})[1]
        error = Moments().to(value.device)
        error.update(returns(batch.notes["return"][some]) - value, group)
        module.value.bias.add_(error.mean)
        # Until a reward tells actions apart, advantages are the critic's noise. Scaled up, it would end exploration.
        module.advantages.std.clamp_(min=_SMALLEST_ADVANTAGE_SCALE * returns.std)

    def loss(self, module: ActorCritic, target: ActorCritic, batch: Steps, weights: Tensor) -> Loss:
        settings = self.settings
        output, value = module(batch.obs)
        log_prob, entropy = self._log_prob_and_entropy(module, output, batch.action)
        with torch.no_grad():  # each step's gain, and its slope in log_prob, which saves autograd half its work
            log_ratio = log_prob - batch.notes["log_prob"]
            ratio, advantage = log_ratio.exp(), module.advantages.forward(batch.notes["advantage"])
            if settings.clip_param is None:
                # Truncated importance weights (Espeholt et al., 2018) allow for the policy's lag.
                slope = ratio.clamp(max=1) * advantage
                gain = slope * log_prob
            else:
                unclipped = ratio * advantage
                gain = torch.minimum(
                    unclipped, ratio.clamp(1 - settings.clip_param, 1 + settings.clip_param) * advantage
                )
                slope = torch.where(gain == unclipped, unclipped, 0)
            policy_loss, kl = -gain.mean(), (ratio - log_ratio).mean() - 1
            slope /= -len(slope)
            offset = policy_loss - torch.dot(slope, log_prob)
        value_loss = nn.functional.mse_loss(value, module.returns.forward(batch.notes["return"]))
        total = torch.dot(slope, log_prob).add(offset).add(value_loss, alpha=settings.vf_loss_coeff)
        total = total.add(entropy, alpha=-settings.entropy_coeff)
        return Loss(total, metrics={"policy_loss": policy_loss, "vf_loss": value_loss, "entropy": entropy, "kl": kl})

    def _log_prob_and_entropy(self, module: ActorCritic, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """[B], and the mean entropy []."""
        if module.log_std is None:
            log_probs = output.log_softmax(-1)
            return pick(log_probs, action), torch.dot(log_probs.exp().view(-1), log_probs.view(-1)) / -len(action)
        noise = (action - output) / module.log_std.exp()
        scale = (module.log_std + _HALF_LOG_TAU).sum()
        return -0.5 * noise.square().sum(-1) - scale, scale + 0.5 * len(module.log_std)


class A2C(PPO):
    """Its defaults differ: one pass over each round, with no clipping."""
