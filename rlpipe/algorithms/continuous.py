"""What Ape-X DPG and SAC share: a critic of continuous actions, initial priorities and soft target updates."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import M
from rlpipe.algorithms.off_policy import OffPolicy, OffPolicySettings, as_priorities, n_step_target
from rlpipe.engine.following import follow_slowly
from rlpipe.networks.custom import make_network
from rlpipe.networks.encoder import MLP_HIDDEN
from rlpipe.networks.layers import Dense, ValueHead
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.section import Fraction
from rlpipe.spec.spaces import BoxActions, EnvSpec


class ContinuousSettings(OffPolicySettings):
    """The settings that Ape-X DPG and SAC share.

    Attributes:
        tau: The share of the way by which the target networks move towards the trained ones at each update.
    """

    tau: Fraction


C = TypeVar("C", bound=ContinuousSettings)


class Critic(ValueHead):
    def __init__(self, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__()
        # The encoder is built without hidden layers, so that the action is concatenated before them.
        self.encoder = make_network(spec, net.model_copy(update={"hidden": []}), critic=True)
        sizes = [self.encoder.size + spec.actions.n, *(net.hidden or MLP_HIDDEN)]
        self.dense, self.output = Dense(sizes, net.layer_norm), nn.Linear(sizes[-1], 1)

    def outputs(self) -> list[nn.Linear]:
        return [self.output]

    def forward(self, obs: dict[str, Tensor], action: Tensor) -> Tensor:  # [B, ...], [B, D] -> [B]
        return self.value(self.encoder.forward(obs), action)

    def value(self, features: Tensor, action: Tensor) -> Tensor:  # [..., F], [..., D] -> [...]
        return self.output.forward(self.dense.forward(torch.cat([features, action], -1))).squeeze(-1)

    def frozen_value(self, features: Tensor, action: Tensor) -> Tensor:
        """The value for an actor's loss. Its gradient reaches only the action, and not the critic's weights."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.requires_grad_(False)
        value = self.value(features.detach(), action)
        for parameter in trained:
            parameter.requires_grad_(True)
        return value


class Continuous(OffPolicy[C, M]):
    """A subclass's module needs a `critic` and a `reward_unit`. Its `explore` must note `features` and `value`."""

    has_critic = True

    def first_priorities(self, module: Any, rows: Mapping[str, Tensor]) -> Tensor:
        n, unit, device = self.settings.n_step, module.reward_unit.item(), module.reward_unit.device
        q = module.critic.value(rows["features"][:-1].to(device), rows["action"][:-1].to(device)).cpu()
        target = n_step_target(rows, rows["value"] / unit, n, self.settings.gamma, unit)
        return as_priorities(target - q, rows["final"], n)

    def update_target(self, module: M, target: M, updates: int) -> None:
        follow_slowly(target, module, self.settings.tau)

    def _need_bounded_actions(self, name: str) -> None:
        actions = self.spec.actions
        if not (isinstance(actions, BoxActions) and actions.bounded):
            raise ConfigError(
                f"{name} needs Box actions with finite bounds, and this environment's are {actions.describe()}.\n"
                "Try algorithm=ppo, which takes any."
            )
