"""Weights for runners on three other Ray nodes of this machine. test_two_hosts.py starts it in a network namespace."""

import subprocess

import numpy as np
import ray
from builders import make_job
from ray.cluster_utils import Cluster
from running import wait_until

from rlpipe.acting.env_runner import EnvRunner
from rlpipe.runtime.ray.relay import this_node
from rlpipe.runtime.ray.sources import RemoteRunners
from rlpipe.spec.fragment import Weights


class Runner:
    """Stamps a fragment with what it finds in the weights."""

    def __init__(self, fragment):
        self.fragment = fragment

    def node(self):
        return this_node()

    def sample(self, weights):
        if weights is not None:
            self.fragment.version = int(weights.arrays["w"].mean())
        return self.fragment


def holders(ref):
    return set(ray.experimental.get_object_locations([ref])[ref]["node_ids"])


subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
SIZES = {"object_store_memory": 200_000_000, "node_ip_address": "127.0.0.1"}
cluster = Cluster(
    initialize_head=True, connect=True, head_node_args=SIZES | {"num_cpus": 0, "include_dashboard": False}
)
nodes = [cluster.add_node(num_cpus=1, **SIZES) for _ in range(3)]
job = make_job(cluster={"address": "auto"})
source, fragment = RemoteRunners(job.config.cluster), EnvRunner(job, 0).sample()
source.welcome({index: (0, ray.remote(num_cpus=1)(Runner).remote(fragment)) for index in range(3)})
stored, put = {}, ray.put
ray.put = lambda weights: stored.setdefault(weights.version, put(weights))


def reaches(runners, version):
    weights, heard = Weights(version, {"w": np.full(500_000, version, np.float32)}, 0, ""), {}

    def all_have_it():
        if fragment := source.receive(1, lambda: weights, None):
            heard[next(reversed(source._runners))] = fragment.version  # the runner that has delivered moves to the end
        return all(heard.get(index) == version for index in runners)

    wait_until(all_have_it)


reaches(range(3), 1)
reaches(range(3), 2)
wait_until(lambda: holders(source._sync._newest) == {node.node_id for node in nodes})
assert len(holders(stored[2]) - {this_node()}) == 1

survivors = [index for index, node in source._relay.nodes.items() if node != source._relay._node]
assert len(survivors) == 2
cluster.remove_node(next(node for node in nodes if node.node_id == source._relay._node))
for version in (3, 4, 5):
    reaches(survivors, version)
wait_until(lambda: source.receive(1, lambda: Weights(5, {"w": np.full(1, 5)}, 0, ""), None) and source.faults)
assert source.num_healthy == 2
ray.shutdown()  # before the nodes go
