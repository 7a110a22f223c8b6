"""R2D2 with an auxiliary loss, which uses a column of its own.

Each update moves the Q-values of actions that were not taken, and with them the greedy policy. The auxiliary loss
holds those values near the ones that the runner saw, which are stored with every step. Its weight may be a schedule:

rlpipe algorithm=r2d2 algorithm._target_=steady_r2d2.SteadyR2D2 '+algorithm.steadiness=[[0,0.05],[1e5,0]]'
"""

import dataclasses

import numpy as np
import torch
from torch import Tensor, nn

import rlpipe


class SteadySettings(rlpipe.R2D2.settings_type):
    steadiness: float = 0.01


class SteadyR2D2(rlpipe.R2D2):
    settings_type = SteadySettings
    traceable = True  # nothing here is decided in Python, so it may be recorded

    def extra_columns(self) -> dict[str, rlpipe.Column]:
        return {"q_seen": rlpipe.Column(shape=(self.spec.actions.n,))}

    def explore(
        self, decision: rlpipe.Decision, rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        action, notes = super().explore(decision, rank, rng)
        return action, notes | {"q_seen": decision.extras["q"]}  # [B, A]

    def loss(self, module: nn.Module, target: nn.Module, batch: rlpipe.Sequences, weights: Tensor) -> rlpipe.Loss:
        features = self.unroll(module, batch)  # [L + n, B, size]
        loss = self.td_loss(module, target, batch, weights, features)

        moved = self.q_values(module, batch, features) - batch.notes["q_seen"]  # [L + n, B, A]
        not_taken = batch.action.unsqueeze(-1) != torch.arange(self.spec.actions.n, device=moved.device)
        counted = not_taken & ~batch.final.unsqueeze(-1)
        drift = (rlpipe.ops.huber(moved, 1.0) * counted).sum() / counted.sum().clamp(min=1)

        total = loss.total + self.settings.steadiness * drift
        return dataclasses.replace(loss, total=total, metrics={**loss.metrics, "drift": drift})
