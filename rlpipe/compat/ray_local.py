"""A private Ray instance that listens on loopback only and contacts nothing."""

import contextlib
import ctypes
import functools
import importlib
import logging
import os
import secrets
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from rlpipe.compat import fork_client
from rlpipe.core.errors import RunError, describe

TUNE_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints even when told to be silent
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's handler exits 0 and saves nothing
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
}
SETTINGS = TUNE_SETTINGS | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray binds every interface, whatever address it is given
    "RAY_gcs_rpc_server_reconnect_timeout_s": "5",  # how long workers outlive a killed driver
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program would starve training
    "RAY_enable_worker_prestart": "0",  # Tune's actors cannot use prestarted workers
    "RAY_prestart_worker_first_driver": "0",
}
# Runs one of Ray's agents as if only Ray's minimal install were there.
_LEAN = (
    "import runpy, sys; from rlpipe.compat.ray_local import die_with_parent; die_with_parent(); "
    "sys.modules.update(dict.fromkeys(['aiohttp_cors', 'grpc', 'opencensus', 'prometheus_client'])); "
    "del sys.argv[0]; sys.path[0] = sys.argv[0].rpartition('/')[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)
_PR_SET_PDEATHSIG = 1  # from prctl.h
_LONGEST_TEMP_DIR = 35  # Ray's sockets lie below it, and a socket's path holds about 100 bytes


def die_with_parent() -> None:
    """For a child of Ray's raylet. Left to itself, it may wait a minute for a head that is gone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def local_ray(num_cpus: int, num_gpus: int) -> Iterator[None]:
    """Start Ray for the block, unless the caller has. The process's settings are restored afterwards."""
    with mock.patch.dict(os.environ, SETTINGS), silenced():
        import ray

        if ray.is_initialized():
            yield
            return
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes one into the user's home
        if len(os.fsencode(os.environ.get("TMPDIR", ""))) > _LONGEST_TEMP_DIR:
            os.environ.setdefault("RAY_TMPDIR", "/tmp")
        forget_token()
        try:
            with _tamed():
                _start(num_cpus, num_gpus)
                yield
        finally:
            ray.shutdown()
    forget_token()


def _start(num_cpus: int, num_gpus: int) -> None:
    import ray

    # Tune loads while this thread waits for Ray's processes.
    loader = threading.Thread(target=importlib.import_module, args=["ray.tune"])
    loader.start()
    try:
        with keeping_sigterm():
            ray.init(
                address="local",
                num_cpus=num_cpus,
                num_gpus=num_gpus,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
    except Exception as error:
        raise RunError(f"Ray did not start: {describe(error)}\ncluster=inline runs without it.") from error
    finally:
        loader.join()


@contextlib.contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Ray hooks SIGTERM, in Python and behind its back. It would end the process before the last checkpoint."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _tamed() -> Iterator[None]:
    from ray._private import node, ray_constants, services, utils

    with (
        # The caller may have imported Ray before the variable that sets this.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # The dashboard's process asks the cloud metadata addresses where it is, even when switched off.
        mock.patch.object(node.Node, "start_api_server"),
        # Nothing scales and no log is forwarded, so these two processes would only slow the start.
        mock.patch.object(node.Node, "start_monitor"),
        mock.patch.object(node.Node, "start_log_monitor"),
        # Nor has a private instance any use for the agent's metrics, events and jobs, which take seconds to load.
        mock.patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
        mock.patch.object(
            services, "_build_python_executable_command_memory_profileable", return_value=[sys.executable, "-c", _LEAN]
        ),
        # A SIGTERM, to the command or its whole group, must leave Ray alive for the last checkpoint.
        mock.patch.object(utils, "set_sigterm_handler"),
        mock.patch.object(services, "ConsolePopen", functools.partial(services.ConsolePopen, process_group=0)),
        _forking(),
    ):
        yield


def _forking() -> contextlib.AbstractContextManager[object]:
    """Have Ray ask the fork server for its workers, if there is one."""
    from ray._private import ray_constants

    if fork_client.SOCKET not in os.environ:
        return contextlib.nullcontext()
    os.environ[fork_client.FALLBACK] = str(Path(ray_constants.__file__).parent / "workers" / "setup_worker.py")
    return mock.patch.object(ray_constants, "SETUP_WORKER_FILENAME", fork_client.__file__)


def forget_token() -> None:
    """Ray keeps the first token that it read, which the next instance in this process would refuse."""
    from ray import _raylet

    _raylet.Config.initialize("")  # type: ignore[attr-defined]
    _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="ray")
        import ray  # noqa: F401  # importing it sets its logger's level

        logger = logging.getLogger("ray")
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            logger.setLevel(level)
