"""Gradient updates on one device."""

import copy
import dataclasses
import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn

from rlpipe.algorithms.base import Algorithm
from rlpipe.core import metrics
from rlpipe.core.errors import DivergedError
from rlpipe.core.fragment import Arrays, under
from rlpipe.core.group import Group
from rlpipe.core.reports import Snapshot
from rlpipe.networks.encoder import Encoder
from rlpipe.replay.feed import Sample
from rlpipe.replay.views import Batch
from rlpipe.training.modules import get_weights, make_module, set_weights, to_array

_AVERAGE_EVERY = 4  # updates; neighbours differ too little to be worth a pass each


class Learner:
    def __init__(
        self,
        algorithm: Algorithm,
        seed: int,
        device: str = "cpu",
        weights: Arrays | None = None,
        group: Group | None = None,
    ) -> None:
        self.algorithm = algorithm
        self.updates = 0
        self.module = make_module(algorithm, seed, device)
        if weights is not None:
            set_weights(self.module, weights)
        self.target = _frozen_copy(self.module) if algorithm.has_target else self.module
        self._average = _frozen_copy(self.module) if algorithm.settings.average_over_updates else None
        self._device, self._group = device, group or Group()
        self._is_blank, self._is_calibrated = weights is None, False
        self._parameters = [p for p in self.module.parameters() if p.requires_grad]
        self._optimizer = algorithm.make_optimizer(self._parameters)

    def update(self, sample: Sample, tally: metrics.Tally) -> np.ndarray | None:
        """Take one step, and return the items' new priorities [B]. A step that is not finite is refused."""
        batch, weights = sample.batch, torch.from_numpy(sample.weights)
        if self._device != "cpu":
            batch, weights = _moved(batch, self._device), weights.to(self._device)
        if not self._is_calibrated:
            self._calibrate(batch)
        if sample.whole_round is not None:
            self.algorithm.begin_round(self.module, _moved(sample.whole_round, self._device), self._group)
        loss = self.algorithm.loss(self.module, self.target, batch, weights)
        for parameter in self._parameters:
            parameter.grad = None
        loss.total.backward()
        mean_loss = loss.total if self._group.size == 1 else self._share(loss.total, loss.count or len(weights))
        grads = [p.grad for p in self._parameters if p.grad is not None]
        total, norm = mean_loss.item(), torch.stack(torch._foreach_norm(grads)).norm().item()
        if not math.isfinite(total + norm):
            raise DivergedError(
                f"the loss diverged at update {self.updates + 1:,} (loss {total:.3g}, gradient norm {norm:.3g}).\n"
                "Try a lower algorithm.lr, or smaller rewards."
            )
        limit = self.algorithm.settings.max_grad_norm
        if limit is not None and norm > limit:
            torch._foreach_mul_(grads, limit / norm)
        self._optimizer.step()
        self.updates += 1
        self.algorithm.update_target(self.module, self.target, self.updates)
        if self._average and self.updates % _AVERAGE_EVERY == 0:
            self._update_average(self._average)

        tally.add(metrics.LOSS, total)
        tally.add(metrics.GRAD_NORM, norm)
        for name, value in loss.metrics.items():
            tally.add(metrics.LEARNER_PREFIX + name, value.item() if isinstance(value, torch.Tensor) else value)
        if loss.priorities is None:
            return None
        priorities = loss.priorities.detach().cpu().numpy()
        tally.add(metrics.PRIORITY, float(priorities.sum()), len(priorities))
        return priorities

    def _share(self, total: torch.Tensor, count: int) -> torch.Tensor:
        """Replace the gradients by their mean over all learners' items, in one message. Returns the mean loss."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        grads = [p.grad for p in self._parameters if p.grad is not None]
        flat = torch.cat([*(grad.flatten() for grad in grads), total.detach()[None], total.new_ones(1)]).mul_(count)
        self._group.add_up(flat)
        means = flat[:-1] / flat[-1]
        for grad, mean in zip(grads, means[:-1].split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(mean.view(grad.shape))
        return means[-1]

    @torch.no_grad()
    def _calibrate(self, batch: Batch) -> None:
        if self._is_blank:
            self._is_blank = False
            for layer in self.module.modules():
                if isinstance(layer, Encoder):
                    layer.calibrate(batch.obs, self._group)
        self._is_calibrated = self.algorithm.calibrate(self.module, batch, self._group)
        _copy_buffers(self.module, self.target)

    @torch.no_grad()
    def _update_average(self, average: nn.Module) -> None:
        # A young run averages over its last tenth, so that the random initial weights soon drop out.
        span = min(self.algorithm.settings.average_over_updates or 1, self.updates / 10)
        for mean, parameter in zip(average.parameters(), self.module.parameters(), strict=True):
            mean.lerp_(parameter, min(1.0, _AVERAGE_EVERY / span))
        _copy_buffers(self.module, average)

    def get_weights(self) -> Arrays:
        """For the runners."""
        return _finite_weights(self.module)

    def get_policy(self) -> Arrays:
        """For evaluations and checkpoints. The running average has less of the optimiser's noise."""
        return _finite_weights(self._average or self.module)

    def get_state(self) -> Arrays:
        """All that learning needs beside the policy."""
        modules = {"online": self.module} | ({"target": self.target} if self.algorithm.has_target else {})
        state = {f"{role}/{name}": a for role, module in modules.items() for name, a in _finite_weights(module).items()}
        for index, slots in self._optimizer.state_dict()["state"].items():
            state |= {f"optimizer/{index}/{name}": to_array(torch.as_tensor(slot)) for name, slot in slots.items()}
        return state

    def set_state(self, saved: Snapshot, is_blank: bool) -> None:
        """`is_blank` says that no data has shaped these weights yet."""
        for role, module in (("online/", self.module), ("target/", self.target)):
            if role == "online/" or self.algorithm.has_target:
                set_weights(module, under(role, saved.learner))
        if self._average:
            set_weights(self._average, saved.weights)
        state: defaultdict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, array in under("optimizer/", saved.learner).items():
            index, _, name = key.partition("/")
            state[int(index)][name] = torch.tensor(array)
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": dict(state)})
        self.updates, self._is_blank = saved.counters.updates, is_blank


def _frozen_copy(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).requires_grad_(False)


def _copy_buffers(source: nn.Module, destination: nn.Module) -> None:
    for copied, buffer in zip(destination.buffers(), source.buffers(), strict=True):
        copied.copy_(buffer)


def _finite_weights(module: nn.Module) -> Arrays:
    weights = get_weights(module)
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise DivergedError("the loss diverged: the weights are NaN or infinite.\nTry a lower algorithm.lr.")
    return weights


def _moved(value: Any, device: str) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, dict):
        return {name: _moved(item, device) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_moved(vars(value), device))
    return value
