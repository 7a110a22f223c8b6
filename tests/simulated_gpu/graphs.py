"""CUDA graphs, as lists of the kernels that ran during the capture."""

import contextlib
import weakref

import torch

from simulated_gpu.timeline import TIMELINE, spoil


def new_pool():
    """A memory pool is the set of the graphs that share it."""
    return weakref.WeakSet()


class Graph:
    def __init__(self):
        self.neighbours = new_pool()
        self._kernels = []  # each with the tensors that it has allocated

    def add(self, kernel, allocated):
        self._kernels.append((kernel, allocated))

    @torch.no_grad()
    def replay(self):
        for other in set(self.neighbours) - {self}:
            other.lose_results()
        for kernel, allocated in self._kernels:
            result = kernel()
            for place, tensor in zip(allocated, tensors_in(result), strict=bool(allocated)):
                place.copy_(tensor)

    def lose_results(self):
        for _, allocated in self._kernels:
            for tensor in allocated:
                spoil(tensor)


@contextlib.contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    TIMELINE.synchronize()
    if pool is not None:
        pool.add(graph)
        graph.neighbours = pool
    TIMELINE.capturing = graph
    try:
        yield
    finally:
        TIMELINE.capturing = None
    graph.lose_results()  # a real capture runs no kernel


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []
