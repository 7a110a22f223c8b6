"""Reaches other nodes of a cluster, to read the stacks of an unresponsive worker or the files of a run folder."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlpipe.compat.stacks import Stack, new_dump_file, offer_stacks, stacks_of
from rlpipe.runtime.ray.relay import this_node
from rlpipe.store.buckets import LOCK, Store, mount

_STACKS_PATIENCE_S = 10.0  # Ray may have to start a process on the worker's node
# A node that gave no answer is not asked again for this long. Otherwise we would wait for it once for each of its
# workers.
_UNREACHABLE_S = 60.0
_FILE_RETRIES = 3
_unreachable_until: dict[str, float] = {}


def _on(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


@dataclass(frozen=True)
class Address:
    """Where the stacks of an actor's process can be read."""

    node: str
    pid: int
    descriptor: int

    @classmethod
    def ask(cls, actor: Any) -> ray.ObjectRef:
        """Ask an actor for its address. Make this its first call, so that it is answered before any call can hang."""
        return actor.__ray_call__.remote(_offer_stacks)

    def stacks(self) -> list[Stack]:
        """Return the stacks of the process's threads, or an empty list if the process or its node does not answer."""
        if self.node == this_node():
            return _read_stacks(self)
        if time.monotonic() > _unreachable_until.get(self.node, 0):
            try:
                reading = ray.remote(**_on(self.node))(_read_stacks).remote(self)
                return ray.get(reading, timeout=_STACKS_PATIENCE_S)
            except RayError:
                _unreachable_until[self.node] = time.monotonic() + _UNREACHABLE_S
        return []


def _offer_stacks(actor: Any) -> Address:
    offer_stacks(file := new_dump_file())  # faulthandler keeps the file open
    return Address(this_node(), os.getpid(), file.fileno())


def _read_stacks(address: Address) -> list[Stack]:
    try:
        with Path(f"/proc/{address.pid}/fd/{address.descriptor}").open("rb") as file:
            return stacks_of(address.pid, file)
    except OSError:
        return []


def reach_folder(actor: Any, folder: str, token: str, node: str, patience_s: float) -> None:
    """Make the run folder reachable from the learner in which this is called.

    The learner sees the folder if the lock file there holds `token`. Otherwise it accesses the files through `node`.
    """
    with contextlib.suppress(OSError):
        if Store(folder).read(LOCK).startswith(token.encode()):
            return
    mount(folder, _FilesOnNode(folder, node, patience_s))


class _Keeper:
    def apply(self, folder: str, method: str, *arguments: Any) -> Any:
        return getattr(Store(folder), method)(*arguments)


class _FilesOnNode:
    """Passes each operation to an actor on the folder's node, one at a time, so at most one file is in transit."""

    def __init__(self, folder: str, node: str, patience_s: float) -> None:
        self._folder, self._patience_s = folder, patience_s
        kind: Any = ray.remote(**_on(node), max_restarts=-1, max_task_retries=_FILE_RETRIES)(_Keeper)
        self._keeper = kind.remote()

    def __call__(self, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(self._keeper.apply.remote(self._folder, method, *arguments), timeout=self._patience_s)
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, OSError):
                raise error.cause from None
            raise OSError(f"the node that holds {self._folder} does not answer") from error
