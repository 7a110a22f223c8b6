"""PPO (Schulman et al., 2017) and A2C (Mnih et al., 2016): an actor and a critic on GAE advantages."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.on_policy import OnPolicy, OnPolicySettings
from rlpipe.core.config import Experiment, Fraction, NetworkConfig, NonNegative, Positive
from rlpipe.core.errors import ConfigError
from rlpipe.core.fragment import Arrays
from rlpipe.core.group import Group
from rlpipe.core.spec import EnvSpec
from rlpipe.networks.choices import forbid, mask_of
from rlpipe.networks.custom import make_network
from rlpipe.networks.distributions import policy_over
from rlpipe.networks.moments import Moments, ObsNormalizer
from rlpipe.ops import approximate_kl, clipped_surrogate, lambda_return, truncated_surrogate
from rlpipe.replay.rollouts import Steps

_VALUE_MEMORY = 20  # rounds that the scale of the values looks back on
_SMALLEST_ADVANTAGE_SCALE = 0.5  # of the returns' deviation
_ROWS_FOR_MEAN_ERROR = 512


class PPOSettings(OnPolicySettings):
    _fixed: ClassVar[tuple[str, ...]] = ("initial_std",)

    gae_lambda: Fraction
    clip_param: Positive | None  # None is A2C's plain policy gradient
    entropy_coeff: NonNegative
    vf_loss_coeff: NonNegative
    initial_std: Positive
    normalize_observations: bool
    clip_rewards: bool


class ActorCritic(nn.Module):
    """The critic's output is standardised by `returns`, so that one learning rate suits any scale of reward."""

    explained_variance: Tensor

    def __init__(self, settings: PPOSettings, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__()
        by_encoder = net.normalize and net.target is None
        self.normalizer = ObsNormalizer(spec, settings.normalize_observations and not by_encoder)
        net = net.model_copy(update={"normalize": settings.normalize_observations and by_encoder})
        self.encoder = make_network(self.normalizer.spec, net)
        # Convolutions cost too much to run twice; small networks learn better apart.
        has_images = any(part.kind == "image" for part in spec.parts)
        self.value_encoder = None if has_images else make_network(self.normalizer.spec, net)
        self.policy, self.value = nn.Linear(self.encoder.size, spec.actions.n), nn.Linear(self.encoder.size, 1)
        with torch.no_grad():  # the first policy is near uniform, or centred
            self.policy.weight.mul_(0.01)
            self.policy.bias.zero_()
        self.spec, numbers = spec, spec.actions.n - sum(spec.actions.choices)
        self.log_std = nn.Parameter(torch.full((numbers,), math.log(settings.initial_std))) if numbers else None
        self.returns, self.advantages = Moments(), Moments()
        self.register_buffer("explained_variance", torch.zeros(()), persistent=False)  # of the round

    def forward(self, obs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:  # -> logits or means [B, A], [B]
        mask, obs = mask_of(self.spec, obs), self.normalizer.forward(obs)
        features = self.encoder.forward(obs)
        value_features = features if self.value_encoder is None else self.value_encoder.forward(obs)
        return forbid(self.policy.forward(features), mask), self.value.forward(value_features).squeeze(-1)


class PPO(OnPolicy[PPOSettings, ActorCritic]):
    """PPO, on `Steps` whose notes are `log_prob`, `advantage` and `return`.

    `module(obs)` gives the logits or means `[B, A]`, and the values `[B]` as `module.returns` standardises them.
    """

    settings_type = PPOSettings
    traceable = sliceable = True

    def make_module(self) -> ActorCritic:
        return ActorCritic(self.settings, self.spec, self.network)

    def check(self, config: Experiment) -> None:
        super().check(config)
        kind = type(self)
        if self.time_major and (kind.loss is PPO.loss or kind.begin_round is PPO.begin_round):
            raise ConfigError(
                f"{kind.__name__} says `time_major`, and PPO's own `loss` and `begin_round` read `Steps`.\n"
                "Override both, or subclass rlpipe.OnPolicy."
            )

    def learning_reward(self, reward: np.ndarray) -> np.ndarray:
        return reward.clip(-1, 1) if self.settings.clip_rewards else reward

    def decide(self, module: ActorCritic, inputs: Inputs) -> Decision[Tensor]:
        output, value = module(inputs.obs)
        returns = module.returns  # until they vary, the critic's output is noise of no known scale
        value = torch.addcmul(returns.mean, value, returns.std * returns.has_varied())
        output = forbid(output, inputs.action_mask)
        spread = {} if module.log_std is None else {"log_std": module.log_std.expand(output.shape[0], -1)}
        return Decision(
            policy_over(self.spec.actions, output, **spread).mode(), value, inputs.state, {"output": output, **spread}
        )

    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        extras = {name: torch.from_numpy(extra) for name, extra in decision.extras.items()}
        policy = policy_over(self.spec.actions, extras["output"], extras.get("log_std"))
        # Stored unclipped, since that is the action whose density this is. The environment gets it clipped.
        action = policy.sample(rng)
        return action.numpy(), {"log_prob": policy.log_prob(action).numpy(), "value": decision.value}

    def annotate(self, rows: Mapping[str, Tensor], next_value: Tensor) -> dict[str, Tensor]:
        value = torch.cat([rows["value"], next_value[None]])  # [T + 1, B]
        discount = self.settings.gamma * ~rows["terminated"]
        target = lambda_return(rows["reward"], discount, value, self.settings.gae_lambda, rows["final"])
        return {"log_prob": rows["log_prob"], "return": target, "advantage": target - rows["value"]}

    @torch.no_grad()
    def begin_round(self, module: ActorCritic, batch: Steps, group: Group) -> None:
        module.normalizer.update(batch.obs, group)
        module.advantages.update(batch.notes["advantage"], group, memory=0)
        targets = Moments().to(batch.action.device)
        targets.update(batch.notes["return"], group)
        module.explained_variance.copy_(1 - (module.advantages.std / targets.std).square())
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
        policy = policy_over(self.spec.actions, forbid(output, mask_of(self.spec, batch.obs)), module.log_std)
        log_prob, advantage = policy.log_prob(batch.action), module.advantages(batch.notes["advantage"])  # [B] each
        log_ratio, clip = log_prob - batch.notes["log_prob"], settings.clip_param
        if clip is None:
            policy_loss = -truncated_surrogate(log_prob, log_ratio, advantage).mean()
        else:
            policy_loss = -clipped_surrogate(log_ratio, advantage, clip).mean()
        value_loss = nn.functional.mse_loss(value, module.returns(batch.notes["return"]))
        entropy = policy.entropy().mean()
        total = policy_loss + settings.vf_loss_coeff * value_loss - settings.entropy_coeff * entropy

        metrics = {"policy_loss": policy_loss, "vf_loss": value_loss, "entropy": entropy}
        metrics |= {"kl": approximate_kl(log_ratio).mean(), "explained_variance": module.explained_variance}
        if clip is not None:
            metrics["clip_fraction"] = (log_ratio.expm1().abs() > clip).float().mean()
        return Loss(total, metrics=metrics)


class A2C(PPO):
    """PPO with other defaults: one pass over each round, with no clipping."""

    traceable = sliceable = True
