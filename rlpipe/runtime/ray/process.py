"""Readies a worker's process for a job."""

import contextlib
import ctypes
import gc
import os
import socket

import ray

from rlpipe.compat.parent import die_with_parent
from rlpipe.spec.job import Job, allow_imports_from
from rlpipe.store.orphans import guard_forks

Place = dict[str, int | str]

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def is_ray_worker() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().get_actor_id() is not None


def enter(job: Job, threads: int | None) -> Place:
    """Make this process look like the caller's to the user's code, and say where it is. No `threads`: no torch."""
    if is_ray_worker():
        die_with_parent()
        guard_forks()
    gc.disable()  # it would walk the libraries' objects again and again, as they load and ever after
    from rlpipe.sources.gym import import_registration

    if threads:
        import torch

        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)  # the optimiser state of a dead unit decays into them, and they are slow
    gc.freeze()
    gc.enable()
    with contextlib.suppress(OSError):  # on another node, Ray has put us in a copy of it
        os.chdir(job.config.work_dir)
    allow_imports_from(*job.import_paths)
    import_registration(job.registration)
    _keep_freed_memory()
    return {"pid": os.getpid(), "node": socket.gethostname()}


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so that every update would fault its activations in anew."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
