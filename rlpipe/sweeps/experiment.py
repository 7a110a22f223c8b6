"""A sweep's place on Ray."""

import ray

from rlpipe.core import resources
from rlpipe.core.config import ClusterConfig
from rlpipe.distributed.tune import run_experiment as run_experiment


def fitting(cluster: ClusterConfig) -> int:
    return resources.trials_on_cluster(cluster, ray.cluster_resources())
