"""Keeps two processes from writing one run: file locks in a folder, and a lease at a URL."""

import contextlib
import fcntl
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.store.buckets import LOCK, Store
from rlpipe.store.orphans import kept_from_forks

TRIAL_LOCK = ".lock-trial"
TRIAL_EXIT_S = 45  # how long to wait for the trial of a killed driver, which keeps running for some seconds
_RENEW_S, _STALE_S = 4.0, 12.0
_POLL_S = 0.2


def _in_use(place: object) -> ConfigError:
    return ConfigError(f"another process is running {place}.\nWait for it to end, or stop it.")


@contextlib.contextmanager
def locked(path: Path, token: str = "", patience: float = 0) -> Iterator[None]:
    """Hold a file lock, waiting up to `patience` seconds for it. The kernel releases it if the process dies."""
    deadline = time.monotonic() + patience
    with path.open("a", encoding="utf-8") as file, kept_from_forks(file):
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise _in_use(path.parent) from None
                time.sleep(_POLL_S)
        file.truncate(0)
        file.write(token)
        file.flush()
        yield


def holds_lease(store: Store, token: str) -> bool:
    return _lease(store).startswith(token)


def check_lease(store: Store, token: str) -> None:
    if not holds_lease(store, token):
        raise RunError("another process has taken over this run's URL, so this one stops writing there.")


@contextlib.contextmanager
def leased(url: str, token: str) -> Iterator[None]:
    """Hold a lease on a URL, since a bucket has no locks.

    The holder rewrites the lease file every few seconds. Another process considers the lease held as long as the file
    keeps changing, so the machines' clocks do not have to agree.
    """
    store, released = Store(url), threading.Event()
    found, deadline = _lease(store), time.monotonic() + _STALE_S
    while found and time.monotonic() < deadline:
        time.sleep(1)
        if (now := _lease(store)) and now != found:
            raise _in_use(url)
        found = now

    def write() -> None:
        store.write(LOCK, f"{token} {time.time()}".encode())

    def renew() -> None:
        while not released.wait(_RENEW_S):
            with contextlib.suppress(OSError):
                if holds_lease(store, token):
                    write()

    write()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(OSError):
            if holds_lease(store, token):
                store.delete(LOCK)


def _lease(store: Store) -> str:
    try:
        return store.read(LOCK).decode(errors="replace")
    except FileNotFoundError:
        return ""
