"""Ape-X DQN (Horgan et al., 2018): n-step double dueling Q-learning on a prioritized replay."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.q_learning import QLearning, QSettings
from rlpipe.core.config import NetworkConfig
from rlpipe.core.fragment import NO_ITEM
from rlpipe.core.spec import EnvSpec
from rlpipe.networks.encoder import Encoder
from rlpipe.networks.layers import QHead
from rlpipe.ops.returns import double_q_value, n_step_return, pick
from rlpipe.replay.views import Transitions, TransitionView


class QNetwork(nn.Module):
    def __init__(self, settings: QSettings, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__()
        self.encoder = Encoder(spec, net)
        self.head = QHead(self.encoder.size, spec.actions.n, net.head_hidden, settings.dueling, net.layer_norm)

    def forward(self, obs: dict[str, Tensor]) -> Tensor:  # [B, ...] -> [B, A]
        return self.head.forward(self.encoder.forward(obs))


class ApexDQN(QLearning[QSettings, nn.Module]):
    settings_type = QSettings

    def make_module(self) -> nn.Module:
        return QNetwork(self.settings, self.spec, self.network)

    def view(self) -> TransitionView:
        return TransitionView(self.settings.n_step, self.settings.gamma)

    def decide(self, module: nn.Module, inputs: Inputs) -> Decision:
        q = module(inputs.obs).cpu().numpy()  # [B, A]
        return Decision(q.argmax(-1), q.max(-1), inputs.state, {"q": q})

    def first_priorities(self, module: nn.Module, rows: Mapping[str, Tensor]) -> Tensor:
        """The learner's |TD error|, from the Q-values that the runner computed anyway."""
        n, final = self.settings.n_step, rows["final"]
        discount = self.settings.gamma * ~rows["terminated"]
        target = n_step_return(rows["reward"][:-1], discount[:-1], rows["q_max"], n, final[:-1])
        q = rows["q_taken"][:-1]
        error = (self.widen_gap(target, q, rows["q_max"][:-1]) - q).abs()
        return error.masked_fill(final[:-1], NO_ITEM)[: len(final) - n]

    def loss(self, module: nn.Module, target: nn.Module, batch: Transitions, weights: Tensor) -> Loss:
        with torch.no_grad():
            next_value = double_q_value(module(batch.next_obs), target(batch.next_obs))  # [B]
            q_target = torch.addcmul(batch.reward, batch.discount, next_value)
        q_all = module(batch.obs)  # [B, A]
        q = pick(q_all, batch.action)
        error = self.widen_gap(q_target, q, q_all.detach().amax(-1)) - q
        size = error.detach().abs()
        total = self.penalty(error, weights / len(weights))
        return Loss(total, size, {"q_mean": q.detach().mean(), "td_error": size.mean()})
