"""A run says where it learns, and warns of a GPU that it leaves idle."""

from pathlib import Path

import pytest
import torch
from builders import make_job
from running import SMALL

import rlpipe
from rlpipe.compat import machine
from rlpipe.compat.gpu_probe import usable_gpus
from rlpipe.compat.ray_local import local_ray
from rlpipe.config import room
from rlpipe.runtime.ray.connect import connect
from rlpipe.spec.errors import ConfigError


def test_the_first_line_names_the_device(capsys):
    rlpipe.train([*SMALL, "cluster=inline", "logger=none", "stop.env_steps=100"])
    assert capsys.readouterr().out.splitlines()[0].endswith("learning on CPU")


@pytest.mark.parametrize(
    ("usable", "device", "visible", "asked", "cure"),
    [
        (1, "nvidia0", "0", 0, "cluster=gpu"),
        (0, "nvidia0", "0", 0, "install a CUDA build"),
        (1, "nvidia0", "0", 1, None),
        (0, "nvidia0", "", 0, None),
        (0, "nvidiactl", "0", 0, None),
    ],
)
def test_an_idle_gpu_gets_a_warning(usable, device, visible, asked, cure, monkeypatch):
    Path(device).touch()
    monkeypatch.setattr(machine, "_DEVICES", Path.cwd())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: usable)
    monkeypatch.setattr(room, "usable_gpus", lambda wanted: (wanted, None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    warnings = []
    room.check_gpus(make_job(cluster={"num_gpus_per_learner": asked}).config.cluster, warnings.append)
    assert [cure in warning for warning in warnings] == ([True] if cure else [])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU that works")
def test_a_gpu_that_torch_lists_and_cannot_use_is_refused_without_starting_cuda_here(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", None)
    with pytest.raises(ConfigError, match=r"finds GPU 0, and cannot run a kernel on it: .*(CUDA|NVIDIA).*\nInstall"):
        room.check_gpus(make_job(cluster={"num_gpus_per_learner": 1}).config.cluster, print)


def test_only_the_gpus_in_front_of_one_that_fails_count(monkeypatch):
    def ones(size, device):
        if device == "cuda:1":
            raise RuntimeError("CUDA error: no kernel image is available\nCompile with TORCH_USE_CUDA_DSA")
        return torch.zeros(size)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    found = [usable_gpus.__wrapped__(wanted) for wanted in (1, 3)]
    assert found == [(1, None), (1, "CUDA error: no kernel image is available")]


@pytest.mark.slow
def test_so_does_one_of_a_cluster(capsys):
    with local_ray(num_cpus=1, num_gpus=1):
        for asked in (0, 1):
            with connect(make_job(cluster={"address": "auto", "num_gpus_per_learner": asked}), 0, 0):
                assert ("1 idle GPU" in capsys.readouterr().err) == (not asked)
