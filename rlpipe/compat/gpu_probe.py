"""Finds out which GPUs torch can run a kernel on.

`torch.cuda.device_count()` only reads the driver's list of cards. It also counts a card that this build of torch has no
kernels for, or whose driver is too old, so the only reliable test is to run a kernel. We do that in a separate process,
because a process that has initialised CUDA can no longer fork.
"""

import functools
import json
import os
import subprocess
import sys

_PATIENCE_S = 120


@functools.cache
def usable_gpus(wanted: int) -> tuple[int, str | None]:
    """Try the first `wanted` GPUs in order. Return how many worked, and the error of the first one that did not."""
    import torch

    if not wanted or torch.cuda.is_initialized():
        return _try_gpus(wanted)
    command, env = [sys.executable, "-P", __file__, str(wanted)], os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_PATIENCE_S, check=True)
    except subprocess.TimeoutExpired:
        return 0, f"a first kernel did not end within {_PATIENCE_S} s"
    except subprocess.CalledProcessError as error:
        return 0, f"a first kernel ended its process with status {error.returncode}"
    count, cause = json.loads(done.stdout.splitlines()[-1])
    return count, cause


def _try_gpus(wanted: int) -> tuple[int, str | None]:
    import torch

    for index in range(wanted):
        try:
            torch.ones(1, device=f"cuda:{index}").item()
        except Exception as error:
            return index, str(error).strip().partition("\n")[0]
    return wanted, None


if __name__ == "__main__":
    print(json.dumps(_try_gpus(int(sys.argv[1]))))
