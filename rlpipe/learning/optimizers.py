"""An algorithm's optimisers and schedulers: stepping them, keeping them to the schedules, and saving them."""

import functools
import json
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from rlpipe.algorithms.base import Algorithm, Optimizer
from rlpipe.algorithms.modules import make_module
from rlpipe.core.errors import ConfigError
from rlpipe.core.fragment import Arrays, under
from rlpipe.core.plain import from_plain, to_plain

_STRUCTURE = "optimizers.json"
_MAIN_PATH, _MAIN_NAME = "optimizers/main/state/", "optimizer/"  # the usual optimiser's tensors have short names

Options = dict[tuple[str, int, str], Any]  # an optimiser's name, its group, and an option such as "lr"


class Optimizers:
    """The options follow the settings by asking the algorithm for new optimisers, and taking over what has changed.

    So any option may depend on any setting in any way, under a schedule or across a resume.
    """

    def __init__(self, algorithm: Algorithm, module: nn.Module) -> None:
        self._algorithm, self._module = algorithm, module
        self._named = algorithm.make_optimizers(module)
        self._asked = _options_of(self._named)
        made = {name: algorithm.make_scheduler(optimizer) for name, optimizer in self._named.items()}
        self._stepped = {name: scheduler for name, scheduler in made.items() if scheduler is not None}
        # One that the algorithm keeps and steps itself is saved all the same.
        kept = {f"self.{name}": value for name, value in vars(algorithm).items() if isinstance(value, LRScheduler)}
        self._schedulers = self._stepped | kept
        self._scheduled = algorithm.run_clock.scheduled

    def check(self) -> None:
        """Raise ConfigError if a parameter or a schedule would have no effect, or the state could not be saved."""
        algorithm, name = self._algorithm, type(self._algorithm).__name__
        if type(algorithm).make_optimizers is not Algorithm.make_optimizers and all(map(_groups, self._named.values())):
            held = Counter(id(p) for each in self._named.values() for group in _groups(each) for p in group["params"])
            for key, parameter in self._module.named_parameters():
                if parameter.requires_grad and held[id(parameter)] != 1:
                    raise ConfigError(
                        f"{held[id(parameter)]} of {name}'s optimisers hold the parameter {key}.\n"
                        "Give it to exactly one, or freeze it with requires_grad_(False)."
                    )
        if "lr" in algorithm.run_clock.scheduled:
            if self._schedulers:
                raise ConfigError(f"{name} has a scheduler, and algorithm.lr a schedule.\nKeep one of the two.")
            if self._ask(lr=algorithm.settings.lr + 1e-4) == self._asked:
                raise ConfigError(
                    f"algorithm.lr has a schedule, which no `param_groups` of {name}'s optimisers would follow.\n"
                    "Build them with self.settings.lr."
                )
        try:
            self.get_state()
        except TypeError as error:
            raise ConfigError(f"the state of {name}'s optimisers cannot be saved: {error}.") from error

    def step(self) -> None:
        if (scheduled := self._algorithm.run_clock.scheduled) != self._scheduled:
            self._scheduled = scheduled
            self._take_over(self._ask())
        for optimizer in self._named.values():
            optimizer.step()
        for scheduler in self._stepped.values():
            scheduler.step()

    def get_state(self) -> Arrays:
        arrays: Arrays = {}
        states = {name: optimizer.state_dict() for name, optimizer in self._named.items()}
        schedulers = {name: scheduler.state_dict() for name, scheduler in self._schedulers.items()}
        plain = to_plain({"optimizers": states, "schedulers": schedulers, "asked": self._asked}, arrays)
        arrays = {path.replace(_MAIN_PATH, _MAIN_NAME): array for path, array in arrays.items()}
        return arrays | {_STRUCTURE: np.frombuffer(json.dumps(plain).encode(), np.uint8)}

    def set_state(self, arrays: Arrays) -> None:
        """Raises KeyError, ValueError or RuntimeError if it does not fit. The clock must be set first."""
        if _STRUCTURE in arrays:
            main = {_MAIN_PATH + name: array for name, array in under(_MAIN_NAME, arrays).items()}
            saved = from_plain(json.loads(arrays[_STRUCTURE].tobytes()), arrays | main)
        else:
            saved = self._from_slots(arrays)
        built, self._scheduled = self._asked, self._algorithm.run_clock.scheduled
        has_new_rate = any(key[2] == "lr" and value != saved["asked"].get(key) for key, value in built.items())
        if has_new_rate and self._stepped:
            raise ValueError("a scheduler holds the learning rate")
        for name, optimizer in self._named.items():
            optimizer.load_state_dict(saved["optimizers"][name])
        for name, scheduler in self._schedulers.items():
            # One that the algorithm keeps was built on the new rate, and starts from there.
            if name in saved["schedulers"] and not has_new_rate:
                scheduler.load_state_dict(saved["schedulers"][name])
        # An optimiser whose state leaves out its options still has those that it was built with.
        stateless = {name for name, state in saved["optimizers"].items() if "param_groups" not in state}
        self._asked = saved["asked"] | {key: value for key, value in built.items() if key[0] in stateless}
        self._take_over(self._ask() if self._scheduled else built)

    def _from_slots(self, arrays: Arrays) -> dict[str, Any]:
        """A checkpoint without the structure has one optimiser's `state`, and no options."""
        state: defaultdict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, array in under(_MAIN_NAME, arrays).items():
            index, _, name = key.partition("/")
            state[int(index)][name] = torch.tensor(array)
        ((name, optimizer),) = self._named.items()
        loaded = optimizer.state_dict() | {"state": dict(state)}
        return {"optimizers": {name: loaded}, "schedulers": {}, "asked": dict(self._asked)}

    def _take_over(self, asked: Options) -> None:
        before, self._asked = self._asked, asked
        for (name, group, option), value in asked.items():
            if value != before.get((name, group, option)):
                _groups(self._named[name])[group][option] = value

    def _ask(self, **settings: float) -> Options:
        """The options of optimisers made now."""
        algorithm, module = self._stand_ins
        vars(algorithm.settings).update(self._algorithm.run_clock.scheduled | settings)
        return _options_of(algorithm.make_optimizers(module))

    @functools.cached_property
    def _stand_ins(self) -> tuple[Algorithm, nn.Module]:
        """Making optimisers may leave traces, such as hooks, which must not pile up on what trains."""
        real = self._algorithm
        algorithm = type(real)(real.settings.model_copy(), real.spec, real.network)
        return algorithm, make_module(algorithm)


def _options_of(optimizers: dict[str, Optimizer]) -> Options:
    return {
        (name, index, option): group.get("initial_lr", value) if option == "lr" else value  # before any scheduler
        for name, optimizer in optimizers.items()
        for index, group in enumerate(_groups(optimizer))
        for option, value in group.items()
        if isinstance(value, int | float | tuple)
    }


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    return getattr(optimizer, "param_groups", [])
