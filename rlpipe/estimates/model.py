"""A small network that predicts the result of a step. Q's features are built from its predictions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlpipe.ops.adam import Adam

_WIDTH, _BATCH, _LR = 64, 256, 1e-2
_FEWEST_UPDATES, _MOST_UPDATES, _STEPS_PER_UPDATE = 200, 1000, 10


def train_network(inputs: Tensor, outputs: int, loss: Callable[[Tensor, Tensor], Tensor]) -> nn.Sequential:
    """Train a small MLP. `loss` gets its outputs [B, outputs] for a batch, and the batch's indices [B] in `inputs`."""
    layers = nn.Linear(inputs.shape[1], _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU()
    network = nn.Sequential(*layers, nn.Linear(_WIDTH, outputs))
    optimizer = Adam(network.parameters(), _LR, eps=1e-8)
    updates = min(max(len(inputs) // _STEPS_PER_UPDATE, _FEWEST_UPDATES), _MOST_UPDATES)
    for update, batch in enumerate(torch.randint(len(inputs), (updates, _BATCH))):
        optimizer.param_groups[0]["lr"] = _LR * (1 - update / updates)
        network.zero_grad()
        loss(network(inputs[batch]), batch).backward()
        optimizer.step()
    return network.requires_grad_(False)


def standardised(columns: Tensor) -> Tensor:  # [N, K]
    return ((columns - columns.mean(0)) / columns.std(0, correction=0).clamp(min=1e-12)).float()


@dataclass(frozen=True)
class Prediction:
    after: Tensor  # [N, X], the expected next state
    outcome: Tensor  # [N, K], standardised
    hidden: Tensor  # [N, H], the network's last hidden layer

    @property
    def effect(self) -> Tensor:  # [N, F], features that are similar for steps with similar consequences
        return torch.cat([self.after, 0.3 * self.outcome[:, :2]], 1)


class StepModel:
    """Learns each step's next state and its `outcome` [N, K], from states [N, X] and actions [N, A]."""

    def __init__(self, state: Tensor, action: Tensor, next_state: Tensor, outcome: Tensor, ends: Tensor) -> None:
        change = (next_state - state) * ~ends[:, None]
        self._unit = change.square().mean(0).sqrt().clamp(min=1e-6)
        targets = torch.cat([change / self._unit, standardised(outcome)], 1)
        counts = torch.ones_like(targets)
        counts[ends, : state.shape[1]] = 0  # the observation of a terminal state may be a placeholder

        def loss(outputs: Tensor, batch: Tensor) -> Tensor:
            return ((outputs - targets[batch]).square() * counts[batch]).mean()

        self._network = train_network(torch.cat([state, action], 1), targets.shape[1], loss)

    def __call__(self, state: Tensor, action: Tensor) -> Prediction:
        hidden = self._network[:-1](torch.cat([state, action], 1))
        change, outcome = self._network[-1](hidden).tensor_split([state.shape[1]], 1)
        return Prediction(state + change * self._unit, outcome, hidden)
