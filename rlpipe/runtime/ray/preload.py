"""What the fork server imports, so that each worker has it already. It must start no thread."""

import numpy as np
import ray.tune  # noqa: F401

from rlpipe.replay.sum_tree import SumTree

SumTree(1).find(np.zeros(1))  # numba's first call sets up its compiler
