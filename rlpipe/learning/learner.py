"""Gradient updates on one device."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.base import Algorithm, Loss
from rlpipe.algorithms.modules import get_weights, make_module, set_weights, to_array
from rlpipe.compat.fallbacks import dropped
from rlpipe.compat.kernels import norms
from rlpipe.engine.following import Follower
from rlpipe.learning.optimizers import Optimizers
from rlpipe.learning.restraint import AVERAGE_POWER, Restraint
from rlpipe.learning.scales import Scales
from rlpipe.replay.feed import Sample
from rlpipe.replay.views import Batch
from rlpipe.spec import metrics
from rlpipe.spec.config import FineTuningConfig
from rlpipe.spec.errors import DivergedError
from rlpipe.spec.fragment import Arrays, under
from rlpipe.spec.group import Group
from rlpipe.spec.reports import Snapshot
from rlpipe.spec.trees import map_tensors

_AVERAGE_EVERY = 4  # updates; the weights change too little in one update to be worth averaging each time

Priorities = tuple[np.ndarray, np.ndarray]  # keys [B], and their priorities [B]
Launch = Callable[[metrics.Tally], list[Priorities]]  # `submit` for one sample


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
        self.target = _frozen_copy(self.module, algorithm) if algorithm.has_target else self.module
        self._average = _frozen_copy(self.module, algorithm) if algorithm.settings.average_over_updates else None
        self._device, self._group = device, group or Group()
        self._parameters = [p for p in self.module.parameters() if p.requires_grad]
        self._has_statistics = any(getattr(layer, "track_running_stats", False) for layer in self.module.modules())
        self._optimizers = Optimizers(algorithm, self.module)
        copies = [each for each in (self.target, self._average) if each is not None and each is not self.module]
        self.scales = Scales(algorithm, [self.module, *copies], self._group)
        self.scales.restart(0, is_blank=weights is None)
        self.fine_tune(FineTuningConfig())

    def fine_tune(self, config: FineTuningConfig) -> None:
        """Restrain the actor at the start of the run, as `config` says.

        Its observation statistics stay fixed until the ramp ends, because a restrained actor cannot adapt to new ones.
        """
        self._restraint = Restraint(self.module, config)
        self.scales.held_until = config.hold_steps + config.ramp_steps
        self._average_restraint = Restraint(self._average or self.module, config, AVERAGE_POWER)

    def submit(self, sample: Sample, tally: metrics.Tally) -> list[Priorities]:
        """Start an update, and return the new priorities from the updates that have finished since the last call."""
        priorities = self.update(sample, tally)
        return [] if priorities is None else [(sample.keys, priorities)]

    def stage(self, sample: Sample) -> Launch:
        """Prepare an update while another thread may be launching earlier ones. Return a function that launches it."""
        return functools.partial(self.submit, sample)

    def flush(self, tally: metrics.Tally) -> list[Priorities]:
        """Wait for all updates to finish, and return the priorities that `submit` has not returned yet."""
        self.warn(tally)
        return []

    def warn(self, tally: metrics.Tally) -> None:
        for message in [*dropped(), *self.scales.warnings.values()]:
            tally.warn(message)

    def update(self, sample: Sample, tally: metrics.Tally) -> np.ndarray | None:
        """Take one gradient step, and return the items' new priorities [B].

        Raises DivergedError, without taking the step, if the loss or the gradient is not finite.
        """
        batch, weights = self._moved((sample.batch, torch.from_numpy(sample.weights)))
        self._prepare(batch, sample.whole_round)
        loss = self._backward(batch, weights)
        mean_loss, grad_norm, grads = self._reduce(loss, len(weights))
        total, norm = mean_loss.item(), grad_norm.item()
        self._check(total, norm, self.updates + 1)
        limit = self.algorithm.settings.max_grad_norm
        self._step(grads, limit / norm if limit is not None and norm > limit else 1)
        priorities = None if loss.priorities is None else loss.priorities.numpy(force=True).copy()
        values = {name: value.item() if isinstance(value, Tensor) else value for name, value in loss.metrics.items()}
        self._record(tally, total, norm, values, priorities)
        return priorities

    def _moved(self, value: Any) -> Any:
        return value if self._device == "cpu" else map_tensors(lambda tensor: tensor.to(self._device), value)

    def _prepare(self, batch: Batch, whole_round: Batch | None) -> None:
        if not self.scales.is_calibrated:
            self._calibrate(batch)
        if whole_round is not None:
            self.algorithm.begin_round(self.module, self._moved(whole_round), self._group)

    def _backward(self, batch: Batch, weights: Tensor) -> Loss:
        for parameter in self._parameters:
            parameter.grad = None
        loss = self.algorithm.loss_in_units(self.module, self.target, batch, weights)
        loss.total.backward()
        return loss

    def _reduce(self, loss: Loss, items: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The loss [], the gradients' norm [] and the gradients, as means over all learners' items."""
        total = loss.total.detach()
        if self._group.size == 1:
            grads = [p.grad for p in self._parameters if p.grad is not None]
        else:
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
            flat = torch.cat([*(grad.flatten() for grad in grads), total[None], total.new_ones(1)])
            self._group.all_reduce(flat.mul_(items if loss.count is None else loss.count))
            *means, total = (flat[:-1] / flat[-1]).split([*(grad.numel() for grad in grads), 1])
            for parameter, grad, mean in zip(self._parameters, grads, means, strict=True):
                parameter.grad = grad.copy_(mean.view(grad.shape))
        return total, gradient_norm(grads), grads

    def _check(self, total: float, norm: float, number: int) -> None:
        if not math.isfinite(total + norm):
            raise DivergedError(
                f"the loss diverged at update {number:,} (loss {total:.3g}, gradient norm {norm:.3g}).\n"
                "Try a lower algorithm.lr, or smaller rewards."
            )

    def _step(self, grads: list[Tensor], clipping: float | Tensor) -> None:
        with self._restraint.at(self.algorithm.run_clock.env_steps):
            self._optimizers.step(grads, clipping)
        self.updates += 1
        self.algorithm.run_clock.set(self.algorithm.run_clock.env_steps, self.updates)
        self._update_target()
        if self._average and self.updates % _AVERAGE_EVERY == 0:
            self._update_average()

    def _update_target(self) -> None:
        """Update the target network. If its weights change, also copy the buffers, for BatchNorm's statistics."""
        follows = self._has_statistics and self.target is not self.module
        before = _flat_weights(self.target) if follows else None
        self.algorithm.update_target(self.module, self.target, self.updates)
        if before is not None:
            moved = (before != _flat_weights(self.target)).any()  # kept as a tensor, so as not to wait for a GPU
            for copied, buffer in zip(self.target.buffers(), self.module.buffers(), strict=True):
                copied.copy_(torch.where(moved, buffer, copied))

    def _record(
        self, tally: metrics.Tally, total: float, norm: float, values: dict[str, float], priorities: np.ndarray | None
    ) -> None:
        tally.add(metrics.LOSS, total)
        tally.add(metrics.GRAD_NORM, norm)
        for name, value in values.items():
            tally.add(metrics.LEARNER_PREFIX + name, value)
        if priorities is not None and len(priorities):
            tally.add(metrics.PRIORITY, float(priorities.sum()), len(priorities))

    @torch.no_grad()
    def _calibrate(self, batch: Batch) -> None:
        self.scales.calibrate(batch)
        for each in (self.target, self._average or self.target):
            _copy_buffers(self.module, each)

    @torch.no_grad()
    def _update_average(self) -> None:
        # Early in a run, we average over the last tenth of the updates, so that the initial weights soon drop out.
        span = min(self.algorithm.settings.average_over_updates or 1, self.updates / 10)
        follower, buffers = self._averaged
        with self._average_restraint.at(self.algorithm.run_clock.env_steps):
            follower.move(min(1.0, _AVERAGE_EVERY / span))
        for mean, layer, name in buffers:  # by name, since a layer may have replaced a buffer since the last time
            getattr(mean, name).copy_(getattr(layer, name))

    @functools.cached_property
    def _averaged(self) -> tuple[Follower, list[tuple[nn.Module, nn.Module, str]]]:
        """The follower for the average's parameters, and each buffer as (averaged layer, trained layer, name).

        They are cached, because finding them takes longer than updating them.
        """
        average = self._average or self.module
        layers = zip(average.modules(), self.module.modules(), strict=True)
        buffers = [(mean, layer, name) for mean, layer in layers for name, _ in layer.named_buffers(recurse=False)]
        return Follower(average.parameters(), self.module.parameters()), buffers

    def get_weights(self) -> Arrays:
        """The trained module's weights, which the runners act with."""
        return _finite_weights(self.module)

    def copy_weights(self) -> Callable[[], Arrays]:
        """Copy the weights now, and return a function that another thread can call to get them while updates go on."""
        copies = {name: tensor.clone() for name, tensor in self.module.state_dict().items()}
        return lambda: _finite({name: to_array(tensor) for name, tensor in copies.items()})

    def get_policy(self) -> Arrays:
        """The weights to evaluate and save: the running average if there is one, since it has less optimiser noise."""
        return _finite_weights(self._average or self.module)

    def get_state(self) -> Arrays:
        """Everything besides the policy that is needed to resume: the online and target weights, and the optimisers."""
        modules = {"online": self.module} | ({"target": self.target} if self.algorithm.has_target else {})
        state = {f"{role}/{name}": a for role, module in modules.items() for name, a in _finite_weights(module).items()}
        return state | self._optimizers.get_state()

    def set_state(self, saved: Snapshot, is_blank: bool) -> None:
        """Restore a checkpoint. `is_blank` says that its weights have not been trained or calibrated yet."""
        set_weights(self.module, under("online/", saved.learner))
        if self.algorithm.has_target:
            set_weights(self.target, under("target/", saved.learner))
        if self._average:
            set_weights(self._average, saved.weights)
        self.updates = saved.counters.updates
        self.scales.restart(saved.counters.kept_steps, is_blank)
        self.algorithm.run_clock.set(saved.counters.kept_steps, self.updates)
        self._optimizers.set_state(saved.learner)


def gradient_norm(grads: list[Tensor]) -> Tensor:  # []
    return torch.linalg.vector_norm(torch.stack(norms(grads)))


def _frozen_copy(module: nn.Module, algorithm: Algorithm) -> nn.Module:
    shared = {id(each): each for each in (algorithm.settings, algorithm.run_clock)}  # so that it follows the schedules
    frozen = copy.deepcopy(module, shared).requires_grad_(False).eval()
    for layer in frozen.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # or cuDNN repacks the copy's weights at every call
    return frozen


def _flat_weights(module: nn.Module) -> Tensor:
    return torch.cat([parameter.flatten() for parameter in module.parameters()])


def _copy_buffers(source: nn.Module, destination: nn.Module) -> None:
    for copied, buffer in zip(destination.buffers(), source.buffers(), strict=True):
        copied.copy_(buffer)


def _finite_weights(module: nn.Module) -> Arrays:
    return _finite(get_weights(module))


def _finite(weights: Arrays) -> Arrays:
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise DivergedError("the loss diverged: the weights are NaN or infinite.\nTry a lower algorithm.lr.")
    return weights
