"""The fork server: a process that imports the libraries once, and then forks the workers of a private Ray instance.

A worker that starts from scratch spends seconds on the same imports. The server is safe to fork because it runs none of
the user's code and starts no thread pool. Without the server, Ray starts workers in its usual way.
"""

import contextlib
import gc
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from rlpipe.compat import fork_client
from rlpipe.compat.environ import variables
from rlpipe.compat.fallbacks import warning_for
from rlpipe.compat.parent import die_with_parent
from rlpipe.compat.ray_local import FORKS, SETTINGS, forget_token
from rlpipe.spec.errors import warn

_WORKER = "ray._private.workers.default_worker"  # what Ray runs as a worker


@contextlib.contextmanager
def fork_server(wanted: bool, preload: str) -> Iterator[None]:
    """Run a fork server for the Ray instances that start in the block.

    The server imports the module `preload` in the background, so enter the block as early as possible.
    """
    has_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if not wanted or has_ray or sys.platform != "linux" or fork_client.SOCKET in os.environ:
        yield
        return
    # Not under TMPDIR, which may be too long for a socket's path. Only this user can enter the folder.
    with tempfile.TemporaryDirectory(prefix="rlpipe-forks-", dir="/tmp") as folder:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path := f"{folder}/socket")
            listener.listen(socket.SOMAXCONN)
            heard, told = os.pipe()
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(told), _WORKER, preload],
                stdin=subprocess.PIPE,  # when this pipe closes, the server knows that this process is gone
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno(), told],
                env={"OMP_NUM_THREADS": "1"} | os.environ | SETTINGS,  # as Ray sets it for its workers
                process_group=0,  # a Ctrl-C must leave the workers alive for the last checkpoint
            )
            os.close(told)
        threading.Thread(target=_pass_on_warning, args=[heard], daemon=True).start()
        with server, variables({fork_client.SOCKET: path}):
            try:
                yield
            finally:
                server.kill()


def _pass_on_warning(pipe: int) -> None:
    with open(pipe, encoding="utf-8") as text:
        if warning := text.read():
            warn(warning)


def _load(modules: list[str], pipe: int) -> None:
    """Import the modules. On failure, write a warning to `pipe` and exit, so that Ray starts workers as usual."""
    gc.disable()
    with open(pipe, "w", encoding="utf-8") as warning:
        try:
            for name in ("torch", *modules):
                import_module(name)
            forget_token()  # each worker will call this, so check now that it works
        except Exception as error:
            warning.write(warning_for(FORKS, error))
            raise
    gc.freeze()  # otherwise a garbage collection in a worker would copy every shared page
    gc.enable()


def _next_worker(listener: socket.socket) -> socket.socket:
    """Fork a child for each request. Only the child returns, with its connection to the client."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the workers that end
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client = listener.accept()[0]
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)  # the killed command left it behind
    os._exit(0)


def _become_worker(client: socket.socket) -> None:
    import numpy as np
    import torch

    die_with_parent()
    os.setpgid(0, 0)  # Ray kills a worker's leftover processes by their process group
    streams = [os.open(os.devnull, os.O_RDONLY), *socket.recv_fds(client, 1, 2)[1]]
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with client.makefile("rb") as lines:
        request = json.loads(lines.readline())
    client.sendall(b".")
    os.environ.clear()
    os.environ.update(request["environ"])
    os.chdir(request["cwd"])
    forget_token()
    np.random.seed()  # otherwise all workers would draw the same numbers from the global generators
    torch.default_generator.seed()
    sys.argv = request["argv"]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _load(sys.argv[3:], int(sys.argv[2]))
    _become_worker(_next_worker(socket.socket(fileno=int(sys.argv[1]))))
