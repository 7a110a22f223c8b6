"""Observations that a torch device holds, against those in the host's arrays."""

import numpy as np
import pytest
import torch
from builders import R2D2_SETTINGS, atari_env, gym_env, make_job, stacked_env
from gymnasium import spaces

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.replay.archive import Archive
from rlpipe.replay.buffer import ReplayBuffer
from rlpipe.replay.on_device import replay_device
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.spec.trees import tensors_of
from rlpipe.store.buckets import Store

LEAVES = spaces.Dict(
    room=spaces.Discrete(3),
    lights=spaces.MultiBinary(3),
    depth=spaces.Box(0, 60_000, (9, 8, 1), np.uint16),
    place=spaces.Box(-1, 1, (3,), np.float64),
)
KINDS = {
    "atari": {"env": atari_env("pong", max_frames=60), "network": {"conv_filters": [[1, 8, 8]]}},
    "colour stacks": {"env": stacked_env((9, 8, 3))},
    "float stacks": {"env": stacked_env((2, 9, 8), padding="zero", dtype=np.float32)},
    "leaves": {"env": gym_env("builders:AnySpaces-v0", observation_space=LEAVES)},
    "sequences": {"env": stacked_env((9, 8, 3)), "algorithm": R2D2_SETTINGS},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def empty(job, device):
    config = job.config.replay.model_copy(update={"capacity": 70})
    return ReplayBuffer(job.spec, config, algorithm_of(job).view(), 0, device=device)


def assert_same_batches(found, expected):
    found.rng, expected.rng = np.random.default_rng(1), np.random.default_rng(1)
    for ours, theirs in zip(*(tensors_of(each.sample(64).batch) for each in (found, expected)), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(ours.cpu().numpy(), theirs.numpy(), strict=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_the_hosts_and_either_side_resumes_the_others_replay(kind, device):
    job = make_job(**KINDS[kind], cluster={"num_envs_per_env_runner": 2})
    runner, host, held = EnvRunner(job, 0), empty(job, None), empty(job, device)
    for _ in range(7):  # the ring wraps
        fragment = runner.sample()
        fragment.priority[fragment.priority >= 0] = 1
        host.add(fragment)
        held.add(fragment)
    assert_same_batches(held, host)
    for saved, loaded in ((held, empty(job, None)), (host, empty(job, device))):
        Archive(loaded, Store(".")).load([Archive(saved, Store(".")).save()], 0, 1)
        assert_same_batches(loaded, host)


@pytest.mark.parametrize(
    ("wanted", "gpus", "capacity", "device"),
    [
        ("auto", 1, 1_000_000, "cuda"),  # 7.056 GB, of the 8 that are half of what is free
        ("auto", 1, 1_200_000, None),
        ("auto", 0.25, 1_000_000, None),  # other trials have yet to take their share
        ("auto", 0, 10, None),
        ("cuda", 1, 2_000_000, "cuda"),
        ("cpu", 1, 10, None),
    ],
)
def test_the_device_is_chosen_by_the_free_memory(wanted, gpus, capacity, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (16e9, 24e9))
    job = make_job(env=atari_env("pong"), replay={"device": wanted}, cluster={"num_gpus_per_learner": gpus})
    assert replay_device(job.config, job.spec, capacity) == device


def test_a_replay_that_cannot_be_on_the_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (16e9, 24e9))
    job = make_job(env=atari_env("pong"), replay={"device": "cuda"}, cluster={"num_gpus_per_learner": 1})
    with pytest.raises(RunError, match=r"needs 21\.2 GB on a learner's GPU, which has 16\.0 GB free"):
        replay_device(job.config, job.spec, 3_000_000)
    job = make_job(replay={"device": "cuda"})
    with pytest.raises(ConfigError, match="needs learners with a GPU"):
        algorithm_of(job).check(job.config)
