"""Several learners, joined by torch.distributed."""

import datetime
import json
import os
import socket
from typing import Any

import psutil
import torch
import torch.distributed as dist

from rlpipe.compat.nccl import nccl_group
from rlpipe.spec.errors import RunError, WorkerLost
from rlpipe.spec.group import Group


class TorchGroup(Group):
    """Exchanges counts over gloo. Gradients use NCCL if each learner has its own GPU, and gloo otherwise."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_s: float, nccl: bool = False) -> None:
        self.rank, self.size = rank, size
        timeout = datetime.timedelta(seconds=timeout_s)
        store.set_timeout(timeout)
        self._gloo: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
        # The counts have their own group, since the thread that launches updates may be summing gradients meanwhile.
        self._counts: Any = dist.ProcessGroupGloo(dist.PrefixStore("counts", store), rank, size, timeout)
        self._nccl = _connected_nccl(dist.PrefixStore("nccl", store), rank, size, timeout) if nccl else None

    def gather(self, values: list[float]) -> list[list[float]]:
        table = torch.zeros(self.size, len(values), dtype=torch.float64)
        table[self.rank] = torch.tensor(values, dtype=torch.float64)
        self._add_up(self._counts, table)
        return table.tolist()

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self._add_up(self._nccl if self._nccl and tensor.is_cuda else self._gloo, tensor)

    def _add_up(self, backend: Any, tensor: torch.Tensor) -> None:
        try:
            backend.allreduce([tensor]).wait()
        except RuntimeError as error:
            cause = f", or NCCL failed: {str(error).splitlines()[0]}" if backend is self._nccl else ""
            raise WorkerLost(f"a learner died or stopped answering{cause}") from error


def _connected_nccl(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """Create an NCCL group, and connect it right away.

    NCCL connects at its first collective operation. If that failed during an update, it would look like a lost learner.
    """
    try:
        group = nccl_group(store, rank, size, timeout)
        group.allreduce([torch.zeros(1, device="cuda")]).wait()
        torch.cuda.synchronize()
    except (RuntimeError, AttributeError) as error:  # a torch built without NCCL raises AttributeError
        raise RunError(
            f"NCCL could not connect the learners: {' '.join(str(error).splitlines())}\n"
            "NCCL_DEBUG=INFO says why, in Ray's worker logs. cluster.num_gpus_per_learner=0.99 uses gloo in its place."
        ) from error
    return group


def gpus_of_the_node(store: dist.Store, rank: int, size: int, node: str, own: str) -> str:
    """Return a value for CUDA_VISIBLE_DEVICES: this learner's `own` GPU, then those of the node's other learners.

    Ray shows a worker only its own GPU, but NCCL must see a neighbour's GPU to reach it without going through the host.
    The learner's own GPU comes first, so that "cuda" still refers to it in every thread.
    """
    store.set(f"gpus/{rank}", json.dumps([node, own]))
    everyone = [json.loads(store.get(f"gpus/{other}")) for other in range(size)]
    return ",".join(dict.fromkeys([own, *(gpus for place, gpus in everyone if place == node)]))


def use_interface_of(address: str) -> None:
    """Make gloo and NCCL use the network interface that has this address.

    By default they choose one by the host's name, which may not be the interface that Ray uses.
    """
    for name, links in psutil.net_if_addrs().items():
        if any(link.address == address for link in links):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def host_store(address: str) -> dist.TCPStore:
    """Create the rendezvous store, listening only on this address. By default, torch would listen on all addresses."""
    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
