"""The cores, memory and GPUs that a run can use on this machine, within any container's limits."""

import contextlib
import math
import os
from pathlib import Path

import psutil

_CGROUP, _DEVICES = Path("/sys/fs/cgroup"), Path("/dev")


def num_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def memory_bytes() -> int:
    total = psutil.virtual_memory().total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int((_CGROUP / name).read_text()))
    return total


def has_nvidia_gpu() -> bool:
    """Whether the machine has an NVIDIA GPU, even one that torch cannot use. A GPU that the user hid does not count."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(_DEVICES.glob("nvidia[0-9]*"))
