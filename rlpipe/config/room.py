"""Refuses a run that this machine's cores or GPUs cannot hold, or whose cluster does not answer."""

import resource
from collections.abc import Callable

from rlpipe.compat import machine
from rlpipe.compat.gpu_probe import usable_gpus
from rlpipe.runtime.ray.connect import check_reachable
from rlpipe.spec.config import ClusterConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.resources import MOST_WORKERS_PER_CORE, num_gpus

_FILES, _FILES_PER_WORKER = 192, 16


def check_place(cluster: ClusterConfig, warn: Callable[[str], None]) -> None:
    cores, workers = machine.num_cores(), cluster.num_env_runners + cluster.num_learners
    if not cluster.address and workers > MOST_WORKERS_PER_CORE * cores:
        raise ConfigError(
            f"this run needs {workers} workers, and {cores} cores hold at most {MOST_WORKERS_PER_CORE * cores}.\n"
            "Lower cluster.num_env_runners, and raise cluster.num_envs_per_env_runner instead."
        )
    if cluster.runtime == "ray":
        _allow_open_files(_FILES + _FILES_PER_WORKER * workers)
    if cluster.address:
        check_reachable(cluster.address)
    elif max(cluster.num_env_runners, cluster.num_learners) > cores and cluster.runtime == "ray":
        warn(f"{workers} workers share {cores} cores, so each runs slower. Lower cluster.num_env_runners to avoid it.")


def _allow_open_files(needed: int) -> None:
    """Raise the limit on open files, since Ray's processes die without any message when they reach it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise ConfigError(
            f"this run needs {needed} open files, and the limit is {hard}.\nRaise ulimit -n, or use cluster=inline."
        )
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def check_gpus(cluster: ClusterConfig, warn: Callable[[str], None]) -> None:
    import torch

    if cluster.address:
        return
    found, needed = torch.cuda.device_count(), num_gpus(cluster)
    if not needed and (found or machine.has_nvidia_gpu()):
        cure = "Use cluster=gpu" if found else f"torch {torch.__version__} cannot use it: install a CUDA build"
        warn(f"this machine's GPU stays idle, and the run trains on the CPU. {cure}. CUDA_VISIBLE_DEVICES= hides it.")
    if needed > found:
        raise ConfigError(
            f"this run needs {needed} GPU(s) ({cluster.num_learners} learners x "
            f"{cluster.num_gpus_per_learner:g}, {cluster.num_env_runners} env runners x "
            f"{cluster.num_gpus_per_env_runner:g}) and torch finds {found}.\n"
            "Use cluster=local, or lower cluster.num_gpus_per_learner or cluster.num_gpus_per_env_runner."
        )
    usable, cause = usable_gpus(needed)
    if usable < needed:
        raise ConfigError(
            f"torch {torch.__version__} finds GPU {usable}, and cannot run a kernel on it: {cause}\n"
            "Install a build of torch that suits this card and its driver, or hide the card with CUDA_VISIBLE_DEVICES."
        )
