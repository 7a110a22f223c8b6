"""Checks and times the learner and the replay on a GPU. gpu.py runs it."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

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
_NATURE = {"encoder": "nature_cnn", "conv_filters": None, "halve_images": False, "subtract_background": False}
_NATURE |= {"hidden": [], "head_hidden": [512], "layer_norm": False}
_THIN = _NATURE | {"conv_filters": [[2, 8, 8]], "head_hidden": [4]}
_SHORT = _SEQUENCES | {"sequence_length": 4, "burn_in": 2, "overlap": 2, "core_size": 4}


class Workload(NamedTuple):
    kind: Any
    settings: dict[str, Any]
    network: dict[str, Any]
    steps: int = 40_000  # in the replay
    seconds: float = 3  # of each measurement


# The papers' networks and batches.
WORKLOADS = {
    "Ape-X, 512 transitions": Workload(ApexDQN, _Q | {"batch_size": 512, "n_step": 3}, _NATURE),
    "R2D2, 64 sequences of 40 + 80": Workload(
        R2D2, _Q | _SEQUENCES | {"batch_size": 64, "n_step": 5}, _NATURE | {"hidden": [512]}
    ),
}
TINY = {
    "A tiny Ape-X": Workload(ApexDQN, _Q | {"batch_size": 8, "n_step": 3}, _THIN, 4_000, 0),
    "A tiny R2D2": Workload(R2D2, _Q | _SHORT | {"batch_size": 2, "n_step": 2}, _THIN | {"hidden": [4]}, 4_000, 0),
}


def build(workload: Workload, precision: str) -> Any:
    kind, network = workload.kind, NetworkConfig(**workload.network, precision=precision)
    return kind(kind.settings_type(**workload.settings), SPEC, network)


def filled(algorithm: Any, steps: int, compress: bool, device: str | None = None) -> ReplayBuffer:
    """Steps of 16 small squares that jump about, in episodes of 250. Each fragment brings 4,000."""
    sizes = {"capacity": steps, "learning_starts": 1, "samples_per_insert": None}
    config = ReplayConfig(prioritized=True, alpha=0.6, beta=0.4, compress_frames=compress, **sizes)
    replay = ReplayBuffer(SPEC, config, algorithm.view(), 0, device=device)
    rng, (length, width) = np.random.default_rng(0), (250, 16)
    stride = getattr(algorithm.settings, "stride", 1)
    for number in range(steps // (length * width)):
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


def check(workload: Workload, replay: ReplayBuffer) -> float:
    """Nine updates by the fast path against the CPU's. Returns the gap in the weights, as a share of their change.

    The first six record a graph and check it against the code, which waits for the device. The last three only replay.
    """
    tally, samples = metrics.Tally(), [replay.sample(8) for _ in range(9)]
    plain, fast = Learner(build(workload, "float32"), 0), GpuLearner(build(workload, "float32"), 0, "cuda")
    start = plain.get_weights()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = [done for sample in samples[:6] for done in fast.submit(sample, tally)]
        torch.cuda.set_sync_debug_mode("error")  # an update that waits for the device raises
        try:
            found += [done for sample in samples[6:] for done in fast.submit(sample, tally)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found += fast.flush(tally)
    require_graph(fast, tally)
    for sample, (keys, priorities) in zip(samples, found, strict=True):
        assert keys is sample.keys
        np.testing.assert_allclose(priorities, plain.update(sample, tally), rtol=2e-3, atol=2e-4)
    ours, theirs = fast.get_weights(), plain.get_weights()
    gap, moved = (
        sum(float(np.abs(np.subtract(theirs[n], other[n], dtype=float)).sum()) for n in theirs)
        for other in (ours, start)
    )
    assert gap < 0.02 * moved, (gap, moved)
    return gap / moved


def require_graph(learner: GpuLearner, tally: metrics.Tally) -> None:
    """A learner that drops its graph goes on eagerly with the same results, so nothing else here would notice."""
    assert learner.has_graph, f"the learner has no CUDA graph: {tally.warnings}"


def rate(step: Callable[[], Any], finish: Callable[[], Any], seconds: float) -> float:
    """Steps a second, after a warm-up. `finish` ends those that are still queued."""
    for _ in range(6):
        step()
    finish()
    torch.cuda.synchronize()
    count, start = 0, time.perf_counter()
    while not count or time.perf_counter() - start < seconds:
        step()
        count += 1
    finish()
    torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def measure(name: str, workload: Workload) -> dict[str, float]:
    """Updates a second, sampling and priorities included unless the name says otherwise."""
    algorithm, tally = build(workload, "float32"), metrics.Tally()
    size, steps, seconds = algorithm.settings.batch_size, workload.steps, workload.seconds
    packed, raw, on_device = (filled(algorithm, steps, *how) for how in ([True], [False], [False, "cuda"]))
    gap = check(workload, packed)
    print(f"{name}: the weights differ from the CPU's by {gap:.2%} of their change", file=sys.stderr)

    def training(learner: Learner | Updates, replay: ReplayBuffer) -> float:
        def step() -> None:
            for keys, priorities in learner.submit(replay.sample(size), tally):
                replay.update_priorities(keys, priorities)

        return rate(step, lambda: learner.flush(tally), seconds)

    def eager(precision: str) -> float:
        return training(GpuLearner(build(workload, precision), 0, "cuda", graphs=False), raw)

    def graphed(time_it: Callable[[GpuLearner], float]) -> float:
        found = time_it(learner := GpuLearner(build(workload, "bfloat16"), 0, "cuda"))
        require_graph(learner, tally)
        return found

    def threaded(replay: ReplayBuffer) -> float:
        return graphed(lambda learner: training(ThreadedUpdates(learner, algorithm), replay))

    def on_one_batch(learner: GpuLearner) -> float:
        one = raw.sample(size)
        return rate(lambda: learner.submit(one, tally), lambda: learner.flush(tally), seconds)

    return {
        "Plain PyTorch, float32": training(Learner(build(workload, "float32"), 0, "cuda"), raw),
        "Pinned memory, copy stream, late priorities": eager("float32"),
        "and bfloat16": eager("bfloat16"),
        "and a CUDA graph": graphed(lambda learner: training(learner, raw)),
        "and frames on the device": graphed(lambda learner: training(learner, on_device)),
        "and a thread that launches (the default)": threaded(on_device),
        "The same with compressed frames on the host": threaded(packed),
        "The learner alone, on one batch from the host": graphed(on_one_batch),
        "The replay alone, compressed": rate(lambda: packed.sample(size), lambda: None, seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=4, help="on the host; a run gives its learner at most 4")
    parser.add_argument("--tiny", action="store_true", help="tiny networks and batches, which show only that all runs")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print(json.dumps({name: measure(name, each) for name, each in (TINY if args.tiny else WORKLOADS).items()}))


if __name__ == "__main__":
    main()
