"""A private Ray instance that listens on loopback only and contacts nothing."""

import contextlib
import functools
import importlib
import logging
import os
import pkgutil
import secrets
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlpipe.compat import fork_client
from rlpipe.compat.environ import undone_by
from rlpipe.compat.fallbacks import optional
from rlpipe.spec.errors import RunError, describe

TUNE_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # Tune's new console output prints even when told to be silent
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's handler exits 0 and saves nothing
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
}
SETTINGS = TUNE_SETTINGS | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray binds every interface, whatever address it is given
    "RAY_gcs_rpc_server_reconnect_timeout_s": "5",  # how long workers outlive a killed driver
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any other busy program would starve training
    "RAY_enable_worker_prestart": "0",  # Tune's actors cannot use prestarted workers
    "RAY_prestart_worker_first_driver": "0",
}
# Runs one of Ray's agents as if only Ray's minimal install were there.
_LEAN = (
    "import runpy, sys; from rlpipe.compat.parent import die_with_parent; die_with_parent(); "
    "sys.modules.update(dict.fromkeys(['aiohttp_cors', 'grpc', 'opencensus', 'prometheus_client'])); "
    "del sys.argv[0]; sys.path[0] = sys.argv[0].rpartition('/')[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)
_LONGEST_TEMP_DIR = 35  # Ray's sockets are in the temp folder, and a socket's path is limited to about 100 bytes


def _skipped(original: Any) -> Any:
    return lambda *args, **kwargs: None


def _lean_command(*args: Any, **kwargs: Any) -> list[str]:
    return [sys.executable, "-c", _LEAN]


def _fork_client(usual: str) -> str:
    from ray import _private

    os.environ[fork_client.FALLBACK] = str((Path(_private.__file__).parent / "workers" / usual).resolve(strict=True))
    return fork_client.__file__


# Maps a name under `ray._private` to a function that takes the original object and returns its replacement.
Replacements = dict[str, Callable[[Any], Any]]

# These keep Ray off the network. If one of them cannot be applied, we refuse to start Ray.
GUARDS: Replacements = {
    # Ray would bind every interface if the caller imported it before we set the variable that controls this.
    "ray_constants.ENABLE_RAY_CLUSTER": lambda _: False,
    # The dashboard's process contacts the clouds' metadata addresses, even when the dashboard is switched off.
    "node.Node.start_api_server": _skipped,
}
FORKS = "forked workers"
# Each of these is dropped, with a warning, if one of its names is missing.
EXTRAS: dict[str, Replacements] = {
    # A private instance does not autoscale or forward logs, so these two processes would only slow the start.
    "a start that skips Ray's monitors": {"node.Node.start_monitor": _skipped, "node.Node.start_log_monitor": _skipped},
    # A private instance does not use the agents' metrics, events and jobs, which take seconds to load.
    "Ray's lean agents": {
        "utils.get_dashboard_dependency_error": lambda _: ImportError,
        "services._build_python_executable_command_memory_profileable": lambda _: _lean_command,
    },
    # A SIGTERM, to the command or its whole group, must leave Ray alive until the run has saved.
    "a last checkpoint at an interrupt": {
        "utils.set_sigterm_handler": _skipped,
        "services.ConsolePopen": lambda popen: functools.partial(popen, process_group=0),
    },
    # Ray then asks the fork server for its workers.
    FORKS: {"ray_constants.SETUP_WORKER_FILENAME": _fork_client},
}


@contextlib.contextmanager
def local_ray(num_cpus: int, num_gpus: int) -> Iterator[None]:
    """Run Ray for the block, unless the caller has already started it. The process's settings are restored after."""
    with contextlib.ExitStack() as settings, contextlib.ExitStack() as running:
        with undone_by(settings):  # Ray sets variables of its own as it loads and starts
            os.environ.update(SETTINGS)
            running.enter_context(silenced())
            import ray

            if is_ours := not ray.is_initialized():
                os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # otherwise Ray writes one into ~
                if len(os.fsencode(os.environ.get("TMPDIR", ""))) > _LONGEST_TEMP_DIR:
                    os.environ.setdefault("RAY_TMPDIR", "/tmp")
                with optional("a second Ray instance in this process"):
                    forget_token()
                running.callback(ray.shutdown)
                running.enter_context(_tamed())
                _start(num_cpus, num_gpus)
        yield
    if is_ours:
        with contextlib.suppress(ImportError, AttributeError):  # `optional` above has already warned the user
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
    """Restore the SIGTERM handler after the block.

    Ray replaces it, both in Python and in native code, with one that would end the process before the last checkpoint.
    """
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _tamed() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        try:
            patches.enter_context(_patched(GUARDS))
        except (ImportError, AttributeError) as error:
            raise RunError(
                f"the installed Ray cannot be kept off the network: {describe(error)}\n"
                "Use cluster=inline, or the version of Ray that rlpipe asks for: pip check names it."
            ) from error
        for name, replacements in EXTRAS.items():
            if name != FORKS or fork_client.SOCKET in os.environ:
                with optional(name):
                    patches.enter_context(_patched(replacements))
        yield


def _patched(replacements: Replacements) -> contextlib.ExitStack:
    """Apply all of the replacements, or none if one fails. Closing the returned stack undoes them."""
    with contextlib.ExitStack() as patches:
        for name, replace in replacements.items():
            path, _, attribute = f"ray._private.{name}".rpartition(".")
            original = getattr(owner := pkgutil.resolve_name(path), attribute)
            setattr(owner, attribute, replace(original))
            patches.callback(setattr, owner, attribute, original)
        return patches.pop_all()


def forget_token() -> None:
    """Clear Ray's cached authentication token, which the next Ray instance in this process would refuse."""
    from ray import _raylet

    _raylet.Config.initialize("")  # type: ignore[attr-defined]
    _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Silence Ray's warnings and logs. `catch_warnings` would also drop any filters that the caller adds meanwhile."""
    warnings.filterwarnings("ignore", module=r"ray(\.|$)")
    ours = warnings.filters[0]
    import ray  # noqa: F401  # importing it sets its logger's level

    logger = logging.getLogger("ray")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
        warnings.filters[:] = [each for each in warnings.filters if each is not ours]  # type: ignore[index]
