"""The script that a private Ray instance runs to start a worker. It asks the fork server to fork one.

It imports only the standard library, because it must start quickly.
"""

import contextlib
import json
import os
import socket
import sys

SOCKET, FALLBACK = "RLPIPE_FORK_SOCKET", "RLPIPE_SETUP_WORKER"
_CONTEXT = "--serialized-runtime-env-context="


def _request(arguments: list[str]) -> bytes | None:
    """The request for the fork server, or None if the worker's runtime environment needs more than variables."""
    context = json.loads(next((word.removeprefix(_CONTEXT) for word in arguments if word.startswith(_CONTEXT)), "{}"))
    variables, python = context.pop("env_vars", {}), context.pop("py_executable", sys.executable)
    argv = [word for word in arguments if not word.startswith((_CONTEXT, "--language="))]
    if any(context.values()) or python != sys.executable or not argv[0].endswith("default_worker.py"):
        return None
    return json.dumps({"argv": argv, "environ": dict(os.environ) | variables, "cwd": os.getcwd()}).encode()  # noqa: PTH109


def _main(arguments: list[str]) -> None:
    if request := _request(arguments):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as server:
            server.connect(os.environ[SOCKET])
            socket.send_fds(server, [b"."], [1, 2])
            server.sendall(request + b"\n")
            if server.recv(1):
                server.recv(1)  # returns when the worker ends; Ray watches this process until then
                return
    os.execv(sys.executable, [sys.executable, os.environ[FALLBACK], *arguments])


if __name__ == "__main__":
    _main(sys.argv[1:])
