"""Weights leave a learner's node once, however many nodes its runners are on."""

import itertools
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlpipe.core.fragment import Weights

_SMALLEST_RELAYED = 1_000_000  # bytes; Ray hands a task's small result back to its caller


def _pass_on(weights: Weights) -> Weights:
    return weights


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


class Relay:
    """A task copies each version to one of the runners' nodes, in turn, and the other nodes fetch that copy.

    If the node is lost, Ray runs the task again elsewhere.
    """

    def __init__(self) -> None:
        self.nodes: dict[int, str] = {}  # by runner
        self._task: Any = ray.remote(num_cpus=0, max_retries=-1)(_pass_on)
        self._turns = itertools.count()

    def publish(self, weights: Weights) -> ray.ObjectRef:
        stored, others = ray.put(weights), sorted(set(self.nodes.values()) - {this_node()})
        if len(others) < 2 or sum(array.nbytes for array in weights.arrays.values()) < _SMALLEST_RELAYED:
            return stored
        place = NodeAffinitySchedulingStrategy(others[next(self._turns) % len(others)], soft=True)
        return self._task.options(scheduling_strategy=place).remote(stored)
