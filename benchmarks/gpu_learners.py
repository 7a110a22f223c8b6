"""Checks and times the learner and the replay on a GPU. It needs only torch, NumPy, numba, optree and pydantic.

gpu.py runs it.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from rlpipe.algorithms.apex_dqn import ApexDQN
from rlpipe.algorithms.r2d2 import R2D2
from rlpipe.learning.gpu_learner import GpuLearner
from rlpipe.learning.learner import Learner
from rlpipe.learning.updates import ThreadedUpdates, Updates
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.spec import metrics
from rlpipe.spec.config import NetworkConfig, ReplayConfig
from rlpipe.spec.fragment import NO_ITEM, Fragment
from rlpipe.spec.spaces import DiscreteActions, EnvSpec, ObsPart

_SECONDS = 3  # of each measurement
_FRAMES = {"source_shape": (4, 84, 84), "channels_first": True, "stack": 4, "shift": (127.5,), "scale": (2 / 255,)}
SPEC = EnvSpec(
    parts=(ObsPart(name="obs", kind="image", dtype="uint8", **_FRAMES),),
    actions=DiscreteActions(sizes=(18,), starts=(0,)),
)
_Q = {"lr": 1e-4, "gamma": 0.99, "max_grad_norm": 40, "dueling": True, "target_update_every": 5, "huber_delta": None}
_Q |= {"epsilon_base": 0.4, "epsilon_alpha": 7, "advantage_learning": 0, "clip_rewards": False}
_Q |= {"optimizer": "adam", "optimizer_eps": 1e-3}
_SEQUENCES = {"sequence_length": 80, "burn_in": 40, "overlap": 40, "stored_state": True, "priority_eta": 0.9}
_SEQUENCES |= {"core": "lstm", "core_size": 512, "skip_connection": False, "sum_over_time": False}
_SEQUENCES |= {"value_rescaling": True, "normalize_rewards": False}
# The papers' networks and batches.
WORKLOADS = {
    "Ape-X, 512 transitions": (ApexDQN, _Q | {"batch_size": 512, "n_step": 3}, []),
    "R2D2, 64 sequences of 40 + 80": (R2D2, _Q | _SEQUENCES | {"batch_size": 64, "n_step": 5}, [512]),
}


def build(workload: str, precision: str) -> Any:
    kind, settings, hidden = WORKLOADS[workload]
    network = NetworkConfig(
        **{"encoder": "nature_cnn", "conv_filters": None, "halve_images": False, "subtract_background": False},
        **{"hidden": hidden, "head_hidden": [512], "layer_norm": False, "precision": precision},
    )
    return kind(kind.settings_type(**settings), SPEC, network)


def filled(algorithm: Any, compress: bool, device: str | None = None) -> ReplayBuffer:
    """40,000 steps of 16 small squares that jump about, in episodes of 250."""
    sizes = {"capacity": 40_000, "learning_starts": 1, "samples_per_insert": None}
    config = ReplayConfig(prioritized=True, alpha=0.6, beta=0.4, compress_frames=compress, **sizes)
    replay = ReplayBuffer(SPEC, config, algorithm.view(), 0, device=device)
    rng, (length, width) = np.random.default_rng(0), (250, 16)
    stride = getattr(algorithm.settings, "stride", 1)
    for number in range(10):
        frames, t = np.full((length, width, 84, 84), 87, np.uint8), np.arange(length)[:, None].repeat(width, 1)
        for frame, corners in zip(frames.reshape(-1, 84, 84), rng.integers(80, size=(t.size, 16, 2)), strict=True):
            for y, x in corners:
                frame[y : y + 3, x : x + 2] = 200
        start = (t - replay.window.after) % length
        priority = np.where((start % stride == 0) & (start < length - 1), 1.0, NO_ITEM)
        states = rng.standard_normal((np.count_nonzero(priority > 0), algorithm.state_size), np.float32) / 10
        action, reward = rng.integers(18, size=t.shape), rng.standard_normal(t.shape, np.float32)
        rows = (action, reward, t == 0, t == length - 2, t == length - 1, priority, states if states.size else None)
        replay.add(Fragment(0, number * length, 0, {"obs": frames}, *rows))
    return replay


def check(workload: str, replay: ReplayBuffer) -> float:
    """Eight updates by the fast path, five of them replayed from a graph, against the CPU's. Returns the gap."""
    algorithm, tally = build(workload, "float32"), metrics.Tally()
    samples, plain, fast = [replay.sample(8) for _ in range(8)], Learner(algorithm, 0), GpuLearner(algorithm, 0, "cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = [done for sample in samples[:5] for done in fast.submit(sample, tally)]
        torch.cuda.set_sync_debug_mode("error")  # an update that waits for the device raises
        found += [done for sample in samples[5:] for done in fast.submit(sample, tally)]
        torch.cuda.set_sync_debug_mode("default")
    found += fast.flush(tally)
    for sample, (keys, priorities) in zip(samples, found, strict=True):
        assert keys is sample.keys
        np.testing.assert_allclose(priorities, plain.update(sample, tally), rtol=2e-3, atol=2e-4)
    start, ours, theirs = Learner(algorithm, 0).get_weights(), fast.get_weights(), plain.get_weights()
    gap, moved = (
        sum(float(np.abs(np.subtract(theirs[n], other[n], dtype=float)).sum()) for n in theirs)
        for other in (ours, start)
    )
    assert gap < 0.02 * moved, (gap, moved)
    return gap / moved


def rate(step: Any, seconds: float) -> float:
    for _ in range(6):
        step()
    torch.cuda.synchronize()
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        step()
        count += 1
    torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def measure(workload: str, seconds: float) -> dict[str, float]:
    """Updates a second, sampling and priorities included unless the name says otherwise."""
    algorithm, tally = build(workload, "float32"), metrics.Tally()
    size, packed, raw = algorithm.settings.batch_size, filled(algorithm, True), filled(algorithm, False)
    print(
        f"{workload}: the weights differ from the CPU's by {check(workload, packed):.2%} of their change",
        file=sys.stderr,
    )

    def training(learner: Learner | Updates, replay: ReplayBuffer) -> float:
        def step() -> None:
            for keys, priorities in learner.submit(replay.sample(size), tally):
                replay.update_priorities(keys, priorities)

        found = rate(step, seconds)
        learner.flush(tally)
        return found

    def narrow(graphs: bool = True) -> GpuLearner:
        return GpuLearner(build(workload, "bfloat16"), 0, "cuda", graphs=graphs)

    one, alone, on_device = raw.sample(size), narrow(), filled(algorithm, False, "cuda")
    return {
        "Plain PyTorch, float32": training(Learner(algorithm, 0, "cuda"), raw),
        "Pinned memory, copy stream, late priorities": training(GpuLearner(algorithm, 0, "cuda", graphs=False), raw),
        "and bfloat16": training(narrow(graphs=False), raw),
        "and a CUDA graph": training(narrow(), raw),
        "and frames on the device": training(narrow(), on_device),
        "and a thread that launches (the default)": training(ThreadedUpdates(narrow(), algorithm), on_device),
        "The same with compressed frames on the host": training(ThreadedUpdates(narrow(), algorithm), packed),
        "The learner alone, on one batch from the host": rate(lambda: alone.submit(one, tally), seconds),
        "The replay alone, compressed": rate(lambda: packed.sample(size), seconds),
    }


if __name__ == "__main__":
    torch.set_num_threads(4)  # as many as a run gives its learner
    print(json.dumps({workload: measure(workload, _SECONDS) for workload in WORKLOADS}))
