"""Prepares a worker's process for a job."""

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
    """Give this process the caller's working directory and import paths, and return its pid and node.

    `threads` is torch's number of threads. If it is None, torch is not imported.
    """
    if is_ray_worker():
        die_with_parent()
        guard_forks()
    # The collector would scan the libraries' objects again and again. So it is off while they load, and `gc.freeze`
    # then excludes them for good.
    gc.disable()
    from rlpipe.sources.gym import import_registration

    if threads:
        import torch

        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)  # a dead unit's optimiser state decays into denormals, which are slow
    gc.freeze()
    gc.enable()
    with contextlib.suppress(OSError):  # on another node, Ray has already put us in a copy of it
        os.chdir(job.config.work_dir)
    allow_imports_from(*job.import_paths)
    import_registration(job.registration)
    _keep_freed_memory()
    return {"pid": os.getpid(), "node": socket.gethostname()}


def _keep_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the kernel, which would cause page faults in every update."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the highest value that glibc allows
