"""The check that benchmarks/gpu_learners.py makes before it times anything."""

import itertools
import runpy
from pathlib import Path

import pytest

from rlpipe.algorithms.apex_dqn import ApexDQN

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def check():
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu_learners.py"))
    workload = script["TINY"]["A tiny Ape-X"]
    replay = script["filled"](script["build"](workload, "float32"), workload.steps, compress=False)
    return lambda: script["check"](workload, replay)


def test_the_check_passes_with_a_graph(check):
    assert check() < 0.02


def test_the_check_fails_if_the_graph_is_dropped(check, monkeypatch):
    loss, calls = ApexDQN.loss, itertools.count()

    def counting_loss(self, *arguments):
        self.calls = next(calls)
        return loss(self, *arguments)

    monkeypatch.setattr(ApexDQN, "loss", counting_loss)
    with pytest.raises(AssertionError, match="has no CUDA graph.*it changes calls in Python"):
        check()
