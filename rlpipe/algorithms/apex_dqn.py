"""Ape-X DQN (Horgan et al., 2018): n-step double dueling Q-learning on a prioritized replay."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.clock import in_use
from rlpipe.algorithms.off_policy import as_priorities, n_step_target
from rlpipe.algorithms.q_learning import QLearning, QSettings
from rlpipe.algorithms.reward_unit import add_reward_unit, settle_reward_unit, typical_size, unit_of
from rlpipe.core.config import NetworkConfig
from rlpipe.core.group import Group
from rlpipe.core.spec import EnvSpec
from rlpipe.networks.choices import forbid, mask_of
from rlpipe.networks.custom import make_network
from rlpipe.networks.layers import QHead, q_of
from rlpipe.replay.views import Transitions


class QNetwork(nn.Module):
    """Its head counts in `reward_unit`s if it has one, and what it returns is in units of reward."""

    reward_unit: Tensor | None

    def __init__(self, settings: QSettings, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__()
        self.spec, self.encoder = spec, make_network(spec, net)
        self.head = QHead(self.encoder.size, spec.actions.n, net.head_hidden, settings.dueling, net.layer_norm)
        if settings.normalize_rewards:
            add_reward_unit(self)
        else:
            self.reward_unit = None

    def forward(self, obs: dict[str, Tensor]) -> Tensor:  # [B, ...] -> [B, A]
        mask = mask_of(self.spec, obs)
        q = q_of(self.head, self.encoder.forward(obs), mask)
        return q if self.reward_unit is None else forbid(q * self.reward_unit, mask)


class ApexDQN(QLearning[QSettings, nn.Module]):
    """Ape-X DQN. Its module maps observations to action values `[B, A]`, very low where a mask forbids.

    Its batches are `Transitions`.
    """

    settings_type = QSettings
    traceable = sliceable = True

    def make_module(self) -> nn.Module:
        return QNetwork(self.settings, self.spec, self.network)

    def decide(self, module: nn.Module, inputs: Inputs) -> Decision[Tensor]:
        q = forbid(module(inputs.obs), inputs.action_mask)  # [B, A]
        return Decision(self._values.greedy(q), self._values.best(q), inputs.state, {"q": q})

    def first_priorities(self, module: nn.Module, rows: Mapping[str, Tensor]) -> Tensor:
        """The learner's |TD error|, from the Q-values that the runner computed anyway."""
        n, q = self.settings.n_step, rows["q_taken"][:-1]
        target = n_step_target(rows, rows["q_max"], n, self.settings.gamma)
        error = self.widen_gap(target, q, rows["q_max"][:-1]) - q
        return as_priorities(error / (unit_of(module) or 1), rows["final"], n)

    def calibrate(self, module: nn.Module, batch: Transitions, group: Group) -> bool:
        return not hasattr(module, "has_unit") or settle_reward_unit(module, typical_size(batch.reward), group)

    def loss(self, module: nn.Module, target: nn.Module, batch: Transitions, weights: Tensor) -> Loss:
        values = self._values
        with torch.no_grad():  # double Q: the online network picks the action, and the target network values it
            q_next = forbid(module(batch.next_obs), mask_of(self.spec, batch.next_obs))  # [B, A]
            next_value = values.of(q_next if target is module else target(batch.next_obs), values.greedy(q_next))
            q_target = torch.addcmul(batch.reward, batch.discount, next_value)
        q_all = module(batch.obs)  # [B, A]
        q = values.of(q_all, batch.action)
        if in_use(self.settings.advantage_learning):
            q_target = self.widen_gap(q_target, q, values.best(forbid(q_all, mask_of(self.spec, batch.obs))))
        error = q_target - q
        metrics = {"q_mean": q.detach().mean(), "td_error": error.detach().abs().mean()}
        if (unit := getattr(module, "reward_unit", None)) is not None:
            error = error / unit
        return Loss(self.penalty(error, weights / len(weights)), error.detach().abs(), metrics)
