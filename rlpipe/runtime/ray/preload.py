"""The fork server imports this module, so that forked workers have their libraries loaded. It must start no thread."""

import contextlib

import numpy as np
import ray.tune  # noqa: F401

import rlpipe.acting.explorer
import rlpipe.algorithms.q_learning
import rlpipe.learning.loop
import rlpipe.replay.buffer
import rlpipe.runtime.evaluators
import rlpipe.runtime.ray.actors
import rlpipe.runtime.ray.tune
from rlpipe.replay.sum_tree import SumTree

SumTree(1).find(np.zeros(1))  # numba's first call sets up its compiler
with contextlib.suppress(Exception):  # a worker that needs the engine meets the error again, and reports it
    import rlpipe.engine.tape  # noqa: F401
