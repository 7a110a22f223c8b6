"""Connects a job to Ray: either a private instance, or the cluster that the user names."""

import contextlib
import json
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlpipe.compat.environ import undone_by
from rlpipe.compat.fallbacks import optional
from rlpipe.compat.forks import fork_server
from rlpipe.compat.ray_local import TUNE_SETTINGS, keeping_sigterm, local_ray, silenced
from rlpipe.compat.ray_names import running_cluster
from rlpipe.runtime.ray import shipping
from rlpipe.spec import resources
from rlpipe.spec.errors import ConfigError, describe, warn
from rlpipe.spec.job import Job

_PRELOAD = "rlpipe.runtime.ray.preload"
_ANSWER_S = 5
# The variables that workers need to reach the same bucket. Credentials are not forwarded: each node needs its own.
_FORWARDED = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")


@contextlib.contextmanager
def connect(job: Job, num_cpus: int, num_gpus: int) -> Iterator[None]:
    """Connect to Ray for the duration of the block. If the caller has already started Ray, use that instance.

    `num_cpus` and `num_gpus` apply only to a private instance.
    """
    address = job.config.cluster.address
    if address is None:
        with fork_server(not num_gpus, _PRELOAD), local_ray(num_cpus, num_gpus):
            yield
        return
    with contextlib.ExitStack() as settings, contextlib.ExitStack() as running:
        with undone_by(settings):
            os.environ.update(TUNE_SETTINGS)
            running.enter_context(silenced())
            import ray

            if not ray.is_initialized():
                running.callback(ray.shutdown)
                _join(address, job)
        if not resources.num_gpus(job.config.cluster) and (idle := ray.available_resources().get("GPU")):
            warn(
                f"the cluster has {idle:g} idle GPU(s), and this run asks for none. Set cluster.num_gpus_per_learner=1."
            )
        yield


def head_start(values: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Start a private instance's fork server early, so that it loads libraries while the config is being checked."""
    cluster = values.get("cluster")
    elsewhere = ("address", "num_gpus_per_learner", "num_gpus_per_env_runner")
    is_private = isinstance(cluster, dict) and cluster.get("runtime") == "ray" and not any(map(cluster.get, elsewhere))
    return fork_server(is_private, _PRELOAD)


def check_reachable(address: str) -> None:
    """Raise ConfigError at once if the cluster cannot be reached. Ray itself would keep trying for many minutes."""
    if "://" in address:
        raise ConfigError(f"cluster.address={address} is a URL.\nRun on a node of the cluster, and give its HOST:PORT.")
    cure = "Run rlpipe on a node of a cluster that `ray start` made, and give the head as cluster.address=HOST:PORT."
    if address == "auto":
        found = "auto"
        with optional("a check that the cluster is there"):
            found = os.environ.get("RAY_ADDRESS") or running_cluster()
        if not found:
            raise ConfigError(f"there is no Ray cluster on this machine.\n{cure}")
        if found == "auto" or "://" in found:
            return
        address = found
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _ANSWER_S).close()
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(f"cannot reach a Ray cluster at {address}: {error}.\n{cure}") from error


def _join(address: str, job: Job) -> None:
    import ray

    try:
        with tempfile.TemporaryDirectory(prefix="rlpipe-code-") as scratch, keeping_sigterm():
            runtime_env = _runtime_env(job, Path(scratch))
            ray.init(address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.CRITICAL)
    except Exception as error:
        raise ConfigError(
            f"cannot join the Ray cluster at {address}: {describe(error).splitlines()[0]}\n"
            "Run rlpipe on one of its nodes, with the same Ray and Python versions, and its RAY_AUTH_TOKEN."
        ) from error


def _runtime_env(job: Job, scratch: Path) -> dict[str, Any]:
    """Build Ray's runtime environment. The working directory is copied to `scratch`, from where Ray uploads it."""
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    given = submitted.get("env_vars", {})
    # The trial logs to wandb, so it needs the caller's wandb settings. The API key is not forwarded, because the trial
    # shares the caller's home folder and finds the key there.
    names = [*_FORWARDED, *(name for name in os.environ if name.startswith("WANDB_") and name != "WANDB_API_KEY")]
    env: dict[str, Any] = {"env_vars": {n: os.environ[n] for n in names if n in os.environ and n not in given}}
    if "working_dir" not in submitted:  # otherwise the Jobs API has already shipped the code
        shipment = shipping.select(Path(job.config.work_dir), skip=Path(job.config.run_dir))
        if left_out := shipment.describe_left_out():
            warn(f"{left_out}\nIf the workers need one, put this folder on storage that all nodes share.")
        shipment.copy_to(scratch)
        env["working_dir"] = str(scratch)
    return env
