"""Estimates the memory that a run needs, and refuses a run that is too large for this machine before it starts."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rlpipe.algorithms.base import Algorithm, BaseAlgorithm, Settings
from rlpipe.algorithms.modules import make_module
from rlpipe.algorithms.off_policy import OffPolicy
from rlpipe.compat import machine
from rlpipe.replay.sizes import bytes_per_row, state_bytes
from rlpipe.sources.dataset import Logs, count_rows
from rlpipe.spec.config import Experiment
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.resources import COPIES_TO_STORE, process_bytes
from rlpipe.spec.spaces import EnvSpec

_COPIES_FOR_CHECKS = 3  # the copies of the weights that the checks make on this machine, wherever the run trains
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)

A = TypeVar("A", bound=BaseAlgorithm)


@dataclass(frozen=True)
class _Need:
    nbytes: int
    what: str  # what needs the memory, as the error message names it
    cure: Callable[[float], str]  # writes the advice, given the bytes that the other needs leave free


def algorithm_that_fits(kind: type[A], settings: Settings, spec: EnvSpec, config: Experiment) -> A:
    """Build the algorithm under a memory limit, since a recurrent one builds its core to find the size of its state."""
    make = functools.partial(kind, settings, spec, config.network)
    with _refusing_too_large(make, _COPIES_FOR_CHECKS, config):
        return make()


def module_that_fits(algorithm: BaseAlgorithm, config: Experiment, on_this_machine: bool) -> nn.Module:
    """Build a new module, but stop with a ConfigError as soon as it grows too large to train here."""
    is_local = on_this_machine and not config.cluster.address
    with _refusing_too_large(lambda: algorithm, _copies(algorithm, config) if is_local else _COPIES_FOR_CHECKS, config):
        return make_module(algorithm)


@contextlib.contextmanager
def _refusing_too_large(make: Callable[[], BaseAlgorithm], copies: int, config: Experiment) -> Iterator[None]:
    try:
        with _Budget(machine.memory_bytes() // copies):
            yield
    except _OverBudget as over:
        nbytes = over.nbytes
        # Building on the meta device gives the full size for the message. We do not try that first, since a user's code
        # may fail on that device, or keep tensors that it made there.
        with contextlib.suppress(Exception), torch.device("meta"):
            nbytes = max(nbytes, _bytes_of(make().make_module()))
        raise _refusal([_network(nbytes, copies, config)], 0) from None


def check_memory(config: Experiment, algorithm: BaseAlgorithm, module: nn.Module) -> int:
    """Return the bytes that the run will need on this machine, or raise ConfigError if the machine has fewer."""
    cluster = config.cluster
    if cluster.address:
        return 0
    processes, memory = process_bytes(cluster), machine.memory_bytes()
    if processes > memory:
        raise ConfigError(
            f"{cluster.num_env_runners} env runners need more than this machine's {_size(memory)} of memory.\n"
            "Lower cluster.num_env_runners, or use cluster=inline."
        )
    needs = [] if config.is_offline else [_replay(algorithm, config)]
    needs.append(_network(_bytes_of(module), _copies(algorithm, config), config))
    has_logs = config.is_offline or config.replay.demonstrations is not None
    if has_logs and isinstance(algorithm, OffPolicy) and not isinstance(config.env.policies, dict):
        needs.append(_logs(algorithm, config))
    if (total := processes + sum(need.nbytes for need in needs)) > memory:
        raise _refusal(needs, processes)
    return int(total)


def _refusal(needs: Sequence[_Need], processes: float) -> ConfigError:
    """The error for a run that needs too much memory. It names the largest need."""
    largest, memory = max(needs, key=lambda need: need.nbytes), machine.memory_bytes()
    rest = processes + sum(need.nbytes for need in needs) - largest.nbytes
    others = f", of which the rest of the run needs {_size(rest)}" if largest.nbytes < memory and rest else ""
    return ConfigError(
        f"{largest.what} needs {_size(largest.nbytes)} of memory, and this machine has {_size(memory)}{others}.\n"
        f"{largest.cure(max(0, memory - rest))}"
    )


def _replay(algorithm: BaseAlgorithm, config: Experiment) -> _Need:
    capacity, row = config.replay.capacity, algorithm.replay_bytes_per_step(config.replay)

    def cure(left: float) -> str:
        most = int(left // row)
        return f"Lower replay.capacity to at most {most}." if most else "Lower replay.capacity, and shrink the rest."

    return _Need(capacity * row, f"replay.capacity={capacity}", cure)


def _network(nbytes: int, copies: int, config: Experiment) -> _Need:
    network = config.network
    names = "hidden", "head_hidden", "conv_filters", "pooled_filters", "keypoints"
    sizes = {f"network.{name}": getattr(network, name) for name in names}
    sizes["algorithm.core_size"] = config.algorithm.get("core") and config.algorithm.get("core_size")
    named = [f"{key}={value}".replace(" ", "") for key, value in sizes.items() if value]
    named = [f"network._target_={network.target}"] * bool(network.target) + named
    return _Need(
        nbytes * copies,
        f"the network, with {_size(nbytes)} of weights and {copies - 1} copies of them (gradients, optimiser state, "
        "workers and checkpoints),",
        lambda left: f"Make it smaller. Its size comes from {', '.join(named or ['network.hidden'])} and the spaces.",
    )


def _copies(algorithm: BaseAlgorithm, config: Experiment) -> int:
    """How many arrays of the weights' size the host's memory holds while a checkpoint is written."""
    cluster = config.cluster
    has_target = isinstance(algorithm, Algorithm) and algorithm.has_target
    saved = 3 + has_target + bool(algorithm.settings.average_over_updates)  # the 3: weights, and Adam's two moments
    learning = 0 if cluster.num_gpus_per_learner else cluster.num_learners * (saved + 1)  # with the gradients
    runners = 1 if cluster.runtime == "inline" else cluster.num_inference_servers or cluster.num_env_runners
    acting = 2 * (runners + 1) + 1  # runners and the evaluator hold a module and its next weights; the 1 is `best`
    pool = config.env.pool_size if config.env.self_play else 0
    return learning + 2 * saved + acting + pool  # a checkpoint is copied out of the learner, and then serialised


def bytes_per_logged_row(algorithm: OffPolicy, config: Experiment) -> int:
    """The bytes of one row of a dataset, uncompressed."""
    row = max(bytes_per_row(algorithm.spec, algorithm.extra_columns()), algorithm.replay_bytes_per_step(config.replay))
    return row + (0 if algorithm.state_lag() is None else state_bytes(algorithm.state_size))


def _logs(algorithm: OffPolicy, config: Experiment) -> _Need:
    """The memory for a dataset. Each learner reads all of it, uncompressed, and holds three copies while storing it."""
    rows = count_rows(config, final_rows=1)
    row, learners = COPIES_TO_STORE * bytes_per_logged_row(algorithm, config), config.cluster.num_learners
    each = f" in each of {learners} learners" * (learners > 1)
    return _Need(
        rows * row * learners,
        f"{Logs.of(config)}, with {rows:,} rows{each},",
        lambda left: (
            f"Use a dataset of at most {int(left // (row * learners)):,} steps, or a machine with more memory."
        ),
    )


def _bytes_of(module: nn.Module) -> int:
    tensors = [*module.parameters(), *module.buffers()]
    return sum(tensor.nbytes for tensor in tensors if not nn.parameter.is_lazy(tensor))


def _size(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.1f} MB"


class _OverBudget(BaseException):
    """This is not an Exception, so that the handlers that reword errors in a user's network do not catch it."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class _Budget(TorchFunctionMode):
    """Adds up the sizes of new tensors, and raises before allocating the one that would exceed the limit."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit, self._nbytes = limit, 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            shape = kwargs.get("size", args[0] if args and isinstance(args[0], Sequence) else args)
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            self._nbytes += math.prod(map(int, shape)) * dtype.itemsize
            if self._nbytes > self._limit:
                raise _OverBudget(self._nbytes)
        return func(*args, **kwargs)
