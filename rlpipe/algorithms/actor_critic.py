"""The settings and the module that PPO, A2C and IMPALA share."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Inputs
from rlpipe.algorithms.on_policy import OnPolicySettings
from rlpipe.algorithms.reward_unit import add_reward_unit, as_input
from rlpipe.networks.choices import as_vector, forbid, mask_of
from rlpipe.networks.custom import make_network
from rlpipe.networks.distributions import WithinBounds
from rlpipe.networks.moments import Moments
from rlpipe.networks.recurrent import CoreChoice, make_core
from rlpipe.replay.rollouts import Rollouts
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.section import Count, Fraction, NonNegative, Positive
from rlpipe.spec.spaces import EnvSpec


class PPOSettings(OnPolicySettings):
    """The settings of PPO, A2C and IMPALA.

    Attributes:
        gae_lambda: The lambda of the advantage estimates (GAE), or of V-trace in IMPALA. A lower one relies more on the
            critic, and less on the rewards that followed.
        clip_param: How far an action's probability ratio may move from 1 before the loss stops pushing it. `null` is
            A2C's plain policy gradient, with importance weights clipped at 1.
        entropy_coeff: The weight of the entropy bonus. A higher one keeps the policy exploring for longer. rlpipe
            raises it while the policy does nothing but avoid a penalty. See docs/ppo.md#standing-still.
        vf_loss_coeff: The weight of the critic's loss.
        initial_std: The initial standard deviation of continuous actions, on a scale where their bounds are -1 and 1.
            It is then learnt, and does not depend on the state.
        squash_means: Whether the mean of a bounded action passes through tanh. `init_from` turns it on if the earlier
            policy was trained that way, as those of `bc`, `iql`, `sac` and `apex_dpg` are.
        normalize_observations: False turns `network.normalize` off.
        clip_rewards: Whether to learn from rewards that are clipped to [-1, 1]. Reported returns are never clipped.
        core: A recurrent core, which gives the policy a memory. A mapping with a `_target_` names one of your own, and
            `null` means no core. See docs/ppo.md#memory.
        core_size: The width of the recurrent core.
        feed_reward: Whether a core gets the previous reward. If it does, `policy.act` needs that reward too.
    """

    _fixed: ClassVar[tuple[str, ...]] = ("initial_std",)

    gae_lambda: Fraction
    clip_param: Positive | None
    entropy_coeff: NonNegative
    vf_loss_coeff: NonNegative
    initial_std: Positive
    squash_means: bool = False
    normalize_observations: bool
    clip_rewards: bool
    core: CoreChoice | None = None
    core_size: Count = 64
    feed_reward: bool = True


class ActorCritic(nn.Module):
    """The critic predicts returns as standardised by `returns`, so that one learning rate suits any scale of reward."""

    explained_variance: Tensor
    entropy_factor: Tensor

    def __init__(self, settings: PPOSettings, spec: EnvSpec, net: NetworkConfig, memory: int = 0) -> None:
        """`memory` is the number of features that a recurrent core adds to each head's input."""
        super().__init__()
        net = net if settings.normalize_observations else net.model_copy(update={"normalize": False})
        self.encoder = make_network(spec, net)
        # A small actor and critic learn better with separate encoders. Convolutions cost too much to run twice, so they
        # are shared, unless the critic has observations of its own.
        is_shared = any(part.kind == "image" for part in spec.parts) and not spec.critic_only_parts
        self.value_encoder = None if is_shared else make_network(spec, net, critic=True)
        value_size = self.encoder.size if self.value_encoder is None else self.value_encoder.size
        self.policy = nn.Linear(self.encoder.size + memory, spec.actions.n)
        self.value = nn.Linear(value_size + memory, 1)
        with torch.no_grad():  # start with nearly uniform choices, and with means near 0
            self.policy.weight.mul_(0.01)
            self.policy.bias.zero_()
        self.squash = WithinBounds(spec.actions) if settings.squash_means else nn.Identity()
        self.spec, numbers = spec, spec.actions.num_continuous
        self.log_std = nn.Parameter(torch.full((numbers,), math.log(settings.initial_std))) if numbers else None
        self.returns, self.advantages = Moments(is_of_rewards=True), Moments()
        self.register_buffer("explained_variance", torch.zeros(()), persistent=False)  # of the current round
        self.register_buffer("entropy_factor", torch.ones(()), persistent=False)  # see standstill.py

    def forward(self, obs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:  # -> logits or means [B, A], [B]
        return self._heads(*self._features(obs), mask_of(self.spec, obs))

    def unroll(self, batch: Rollouts) -> tuple[Tensor, Tensor]:  # -> [T, B, A], [T, B]
        output, value = self({name: x.flatten(0, 1) for name, x in batch.obs.items()})
        return output.unflatten(0, batch.final.shape), value.view_as(batch.final)

    def _features(self, obs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:  # the actor's and the critic's, [N, F] each
        features = self.encoder.forward(obs)
        return features, features if self.value_encoder is None else self.value_encoder.forward(obs)

    def _heads(self, features: Tensor, value_features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        return forbid(self.squash.forward(self.policy.forward(features)), mask), self.value.forward(
            value_features
        ).squeeze(-1)


class RecurrentActorCritic(ActorCritic):
    """An actor-critic with one recurrent core, which reads the actor's features and the previous action and reward.

    Each head gets the core's output along with its own encoder's features.
    """

    reward_unit: Tensor

    def __init__(self, settings: PPOSettings, spec: EnvSpec, net: NetworkConfig) -> None:
        assert settings.core is not None
        super().__init__(settings, spec, net, memory=settings.core_size)
        self.core = make_core(settings.core, self.encoder.size + spec.actions.n + 1, settings.core_size)
        self.feeds_reward = settings.feed_reward
        add_reward_unit(self)

    def forward(self, obs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        raise TypeError("with algorithm.core, batches are Rollouts: call module.unroll(batch), and not module(obs)")

    def step(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:  # -> [B, A], [B], and the state [B, S]
        features = self._features(inputs.obs)
        memory, state = self.core(self._embed(features[0], inputs.prev_action, inputs.prev_reward)[None], inputs.state)
        actor, critic = (torch.cat([x, memory[0]], -1) for x in features)
        return *self._heads(actor, critic, inputs.action_mask), state

    def unroll(self, batch: Rollouts) -> tuple[Tensor, Tensor]:
        flat = self._features({name: x.flatten(0, 1) for name, x in batch.obs.items()})
        features = [x.unflatten(0, batch.final.shape) for x in flat]  # [T, B, F] each
        embedded = self._embed(features[0], batch.prev_action, batch.prev_reward)
        memory = self.core.unroll(embedded, batch.state, batch.first)
        actor, critic = (torch.cat([x, memory], -1) for x in features)
        return self._heads(actor, critic, mask_of(self.spec, batch.obs))

    def _embed(self, features: Tensor, prev_action: Tensor, prev_reward: Tensor) -> Tensor:  # [..., F + A + 1]
        """The core's input. At an episode's start, the previous action's choices are -1, which gives zeros."""
        parts = as_vector(self.spec.actions, prev_action), as_input(prev_reward, self.reward_unit, self.feeds_reward)
        return torch.cat([features, *(part.float() for part in parts)], -1)


def in_reward_units(value: Tensor, returns: Moments) -> Tensor:  # [...]
    """Convert the critic's standardised output back to the units of the rewards.

    Until the returns have varied, that output is noise of unknown scale, so the mean return is used alone.
    """
    return torch.addcmul(returns.mean, value, returns.std * returns.has_varied())
