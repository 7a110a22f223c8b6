"""A run says where it learns, and warns of a GPU that it leaves idle."""

from pathlib import Path

import pytest
import torch
from builders import make_job
from running import SMALL

import rlpipe
from rlpipe.compat.ray_local import local_ray
from rlpipe.config import machine, room
from rlpipe.runtime.ray.connect import connect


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
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    warnings = []
    room.check_gpus(make_job(cluster={"num_gpus_per_learner": asked}).config.cluster, warnings.append)
    assert [cure in warning for warning in warnings] == ([True] if cure else [])


@pytest.mark.slow
def test_so_does_one_of_a_cluster(capsys):
    with local_ray(num_cpus=1, num_gpus=1):
        for asked in (0, 1):
            with connect(make_job(cluster={"address": "auto", "num_gpus_per_learner": asked}), 0, 0):
                assert ("1 idle GPU" in capsys.readouterr().err) == (not asked)
