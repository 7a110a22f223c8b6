"""Each speed-up that rests on a private name of torch, numba or lz4 is made to fail, and the run goes on without."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from running import PATIENCE_S, train

from rlpipe.compat import fallbacks
from rlpipe.compat.lz4_library import lz4_functions
from rlpipe.engine.native import compiler
from rlpipe.networks import encoder
from rlpipe.store.checkpoints import load_checkpoint

DPG = ["algorithm=apex_dpg", "env=pendulum", "algorithm.max_grad_norm=0.01", "stop.env_steps=230"]
LIST_OPS = "mul_", "norm", "lerp_"


@pytest.fixture(autouse=True)
def _nothing_dropped(monkeypatch):
    monkeypatch.setattr(fallbacks, "_dropped", {})
    yield
    lz4_functions.cache_clear()
    encoder._has_fast_bfloat16.cache_clear()


def weights_after(*overrides):
    weights = load_checkpoint(train(*overrides).run_dir, "latest").snapshot.weights
    return np.concatenate([array.ravel() for array in weights.values()])


@pytest.mark.parametrize(
    ("names", "speed_ups"),
    [
        (["torch.utils._python_dispatch.TorchDispatchMode"], ["recorded updates"]),
        (
            ["llvmlite.binding.create_context", "torch._fused_adam_", *(f"torch._foreach_{op}" for op in LIST_OPS)],
            ["recorded updates", "native kernels", "fused Adam", "fused scaling", "fused norms", "fused averaging"],
        ),
    ],
)
def test_a_run_without_some_names_warns_and_learns_the_same_weights(names, speed_ups, monkeypatch, capsys):
    expected = weights_after(*DPG)
    assert "warning" not in capsys.readouterr().err
    for name in names:
        monkeypatch.delattr(name)
    for module in ("rlpipe.engine.tape", "rlpipe.engine.recorder", "rlpipe.compat.dispatch"):
        monkeypatch.delitem(sys.modules, module)
    for name in ("_compiled", "_engine"):  # as in a new process
        monkeypatch.setattr(compiler, name, functools.cache(getattr(compiler, name).__wrapped__))
    np.testing.assert_allclose(weights_after(*DPG), expected, atol=1e-4)
    warnings = capsys.readouterr().err
    assert [each for each in speed_ups if f"warning: going on without {each}" not in warnings] == []


def test_a_run_on_frames_without_lz4s_functions_or_the_word_on_bfloat16(monkeypatch, capsys):
    monkeypatch.setattr("lz4.block._block.__file__", "nowhere")
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    lz4_functions.cache_clear()
    encoder._has_fast_bfloat16.cache_clear()
    small = ["network.conv_filters=[[2,8,8]]", "replay.capacity=2000", "evaluation.max_episode_steps=5"]
    result = train("env=atari", *small, "network.precision=auto", "algorithm.batch_size=4", "stop.env_steps=250")
    assert result.metrics["num_updates_lifetime"] and result.metrics["replay/bytes"] > 250 * 84 * 84
    warnings = capsys.readouterr().err
    assert "without compressed frames" in warnings and "without bfloat16 on the CPU" in warnings


def test_the_sum_tree_works_without_numbas_private_helpers():
    script = """
import numpy as np
from rlpipe.compat import fallbacks, prefetch
from rlpipe.replay.sum_tree import SumTree
prefetch._emit = None
tree = SumTree(100)
tree.set(np.array([70]), np.ones(1))
print(tree.find(np.zeros(1)), fallbacks.dropped())
"""
    fresh = os.environ | {"NUMBA_CACHE_DIR": "cache"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=fresh, text=True, timeout=PATIENCE_S)
    assert printed.startswith("[70]") and "without prefetching" in printed
