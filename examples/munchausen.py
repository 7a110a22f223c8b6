"""Your own algorithm: Munchausen DQN (Vieillard et al., 2020), which changes only Ape-X's loss.

rlpipe algorithm._target_=munchausen.MunchausenDQN +algorithm.temperature=0.05
"""

import torch
from torch import Tensor, nn

import rlpipe


class MunchausenSettings(rlpipe.ApexDQN.settings_type):
    temperature: float = 0.03
    bonus_scale: float = 0.9


class MunchausenDQN(rlpipe.ApexDQN):
    settings_type = MunchausenSettings

    def loss(self, module: nn.Module, target: nn.Module, batch: rlpipe.Transitions, weights: Tensor) -> rlpipe.Loss:
        temperature, action = self.settings.temperature, batch.action.unsqueeze(1)  # [B, 1]
        with torch.no_grad():
            # The reward gains the log-probability of the action under the target network's soft policy.
            log_policy = temperature * (target(batch.obs) / temperature).log_softmax(1)  # [B, A]
            bonus = self.settings.bonus_scale * log_policy.gather(1, action).squeeze(1).clamp(min=-1)  # [B]
            soft_value = temperature * (target(batch.next_obs) / temperature).logsumexp(1)  # [B]
            q_target = batch.reward + bonus + batch.discount * soft_value
        error = q_target - module(batch.obs).gather(1, action).squeeze(1)  # [B]
        total = 0.5 * (weights * error.square()).mean()
        return rlpipe.Loss(total, priorities=error.detach().abs(), metrics={"bonus": bonus.mean()})
