"""Builds algorithms and their modules, and gets and sets the modules' weights as NumPy arrays."""

import numpy as np
import torch
from torch import nn

from rlpipe.algorithms.base import Algorithm, BaseAlgorithm, make_algorithm
from rlpipe.algorithms.reward_unit import add_reward_limit
from rlpipe.networks.custom import freeze, mark_frozen_scalers
from rlpipe.spec.config import Experiment
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import of_all
from rlpipe.spec.opt_in import OptIn


def algorithm_of(job: Job) -> Algorithm:
    algorithm = make_algorithm(job.config.algorithm, job.spec, job.config.network)
    assert isinstance(algorithm, Algorithm)
    return algorithm


def algorithms_of(job: Job) -> dict[str, BaseAlgorithm]:
    """An instance of the algorithm for each policy."""
    return {
        policy: make_algorithm(job.config.algorithm, spec, job.config.network) for policy, spec in job.specs.items()
    }


def fresh_weights(job: Job) -> Arrays:
    """The untrained weights of all policies."""
    return of_all({policy: get_weights(make_module(algorithm)) for policy, algorithm in algorithms_of(job).items()})


def can_record(algorithm: BaseAlgorithm, module: nn.Module, config: Experiment, device: str) -> bool:
    """Whether recording is turned on, and the algorithm and each of the module's `OptIn` parts are `traceable`.

    They must all opt in, because a recording would freeze any decision that their code makes in Python.
    """
    is_wanted = config.cluster.cuda_graphs if device == "cuda" else config.cluster.cpu_graphs
    return is_wanted and all(part.traceable for part in (algorithm, *module.modules()) if isinstance(part, OptIn))


def make_module(algorithm: BaseAlgorithm, seed: int = 0, device: str = "cpu") -> nn.Module:
    """Build a module whose initial weights depend only on `seed`. The caller's random generator is left unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = algorithm.make_module()
    if isinstance(algorithm, Algorithm):
        add_reward_limit(module)
        freeze(module, algorithm.network.freeze)
        mark_frozen_scalers(module)
    return module.to(device)


def device_for(num_gpus: float) -> str:
    return "cuda" if num_gpus > 0 else "cpu"


def to_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()


def get_weights(module: nn.Module) -> Arrays:
    return {name: to_array(tensor) for name, tensor in module.state_dict().items()}


def set_weights(module: nn.Module, weights: Arrays) -> None:
    # torch.tensor makes a copy, which is needed because arrays from Ray are read-only.
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
