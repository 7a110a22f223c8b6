"""Each kind of fault is planted in an algorithm, and the check of a run must find it."""

import pytest
import torch
from on_a_gpu import faults_of_a_run, small_job

from rlpipe.algorithms.apex_dqn import ApexDQN

pytestmark = pytest.mark.gpu


def faults_with(monkeypatch, change):
    """`change` gets the loss's weights [B], and returns others."""
    loss = ApexDQN.loss
    monkeypatch.setattr(ApexDQN, "loss", lambda self, *given: loss(self, *given[:-1], change(given[-1])))
    return faults_of_a_run(small_job())


def test_a_tensor_on_the_wrong_device_is_caught(monkeypatch):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        faults_with(monkeypatch, lambda weights: weights * torch.ones(len(weights)))


def test_a_wait_beside_the_graph_is_caught_and_its_line_is_named(monkeypatch):
    def update_target(self, module, target, updates):
        next(module.parameters()).sum().item()

    monkeypatch.setattr(ApexDQN, "update_target", update_target)
    line = update_target.__code__.co_firstlineno + 1
    assert faults_of_a_run(small_job()) == [f"an update waits at {__file__}:{line}"]


def test_a_wait_in_the_loss_drops_the_graph_and_is_caught(monkeypatch):
    *first, warning = faults_with(monkeypatch, lambda weights: weights / weights[weights > 0].max())
    assert first == ["an update has no graph", "every update runs the Python code"]
    assert "it waits for the GPU" in warning


def test_a_graph_that_is_dropped_after_it_was_recorded_is_caught(monkeypatch):
    factors = iter(range(1, 1000))  # a graph keeps the one that it was recorded with
    *first, warning = faults_with(monkeypatch, lambda weights: weights * next(factors))
    assert first == ["an update has no graph", "every update runs the Python code"]
    assert "differs from the recorded one" in warning
