"""Ape-X DQN (Horgan et al., 2018): n-step double dueling Q-learning on a prioritized replay."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.clock import in_use
from rlpipe.algorithms.off_policy import as_priorities, n_step_target
from rlpipe.algorithms.q_learning import QLearning, QSettings, is_current
from rlpipe.algorithms.reward_unit import add_reward_unit
from rlpipe.networks.choices import forbid, mask_of
from rlpipe.networks.custom import make_network
from rlpipe.networks.layers import QHead
from rlpipe.replay.views import Transitions
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.spaces import EnvSpec


class QNetwork(nn.Module):
    """An encoder and a Q head. The head works in the reward unit if there is one, and `forward` undoes that scaling."""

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
        features = self.encoder.forward(obs)
        q = self.head(features) if mask is None else self.head(features, mask)
        return q if self.reward_unit is None else forbid(q * self.reward_unit, mask)


class ApexDQN(QLearning[QSettings, nn.Module]):
    """Ape-X DQN. Its module maps observations to action values `[B, A]`, which are very low for masked actions.

    Its batches are `Transitions`.
    """

    settings_type = QSettings
    traceable = True
    unit_is_largest_reward = False

    def make_module(self) -> nn.Module:
        return QNetwork(self.settings, self.spec, self.network)

    def decide(self, module: nn.Module, inputs: Inputs) -> Decision[Tensor]:
        q = forbid(module(inputs.obs), inputs.action_mask)  # [B, A]
        return Decision(self._values.greedy(q), self._values.best(q), inputs.state, {"q": q})

    def first_priorities(self, module: nn.Module, rows: Mapping[str, Tensor]) -> Tensor:
        """Estimate each new row's |TD error| from the Q-values that the runner has already computed in order to act."""
        n, q = self.settings.n_step, rows["q_taken"][:-1]
        target = n_step_target(rows, rows["q_max"], n, self.settings.gamma)
        error = self.widen_gap(target, q, rows["q_max"][:-1]) - q
        return as_priorities(error / float(_unit_of(module)), rows["final"], n)

    def loss(self, module: nn.Module, target: nn.Module, batch: Transitions, weights: Tensor) -> Loss:
        values = self._values
        with torch.no_grad():  # double Q: the online network picks the action, and the target network values it
            q_next = forbid(module(batch.next_obs), mask_of(self.spec, batch.next_obs))  # [B, A]
            next_value = values.of(q_next if is_current(target) else target(batch.next_obs), values.greedy(q_next))
            q_target = torch.addcmul(batch.reward, batch.discount, next_value)
        q_all = module(batch.obs)  # [B, A]
        q = values.of(q_all, batch.action)
        if in_use(self.settings.advantage_learning):
            q_target = self.widen_gap(q_target, q, values.best(forbid(q_all, mask_of(self.spec, batch.obs))))
        error = q_target - q
        metrics = {"q_mean": q.detach().mean(), "td_error": error.detach().abs().mean()}
        return Loss(self.penalty(error, weights / len(weights), _unit_of(module)), error.detach().abs(), metrics)

    def loss_in_units(self, module: nn.Module, target: nn.Module, batch: Transitions, weights: Tensor) -> Loss:
        """Convert `loss` to the reward unit: divide the total by the unit's square, and the priorities by the unit."""
        loss = self.loss(module, target, batch, weights)
        if not isinstance(unit := _unit_of(module), Tensor):
            return loss
        priorities = None if loss.priorities is None else loss.priorities / unit
        return replace(loss, total=loss.total / unit / unit, priorities=priorities)


def _unit_of(module: nn.Module) -> Tensor | float:
    unit = getattr(module, "reward_unit", None)
    return 1.0 if unit is None else unit
