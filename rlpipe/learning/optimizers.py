"""Steps and saves an algorithm's optimisers and schedulers, and keeps their options in line with the settings."""

import copy
import json
from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor, nn

from rlpipe.algorithms.base import Algorithm, Optimizer
from rlpipe.compat.fallbacks import with_fallback
from rlpipe.compat.kernels import scale_
from rlpipe.ops.adam import Adam
from rlpipe.spec.errors import ConfigError, warn
from rlpipe.spec.fragment import Arrays, under
from rlpipe.spec.plain import from_plain, to_plain

_STRUCTURE = "optimizers.json"
_MAIN_PATH, _MAIN_NAME = "optimizers/main/state/", "optimizer/"  # the usual optimiser's tensors have short names

Options = dict[tuple[str, int, str], Any]  # an optimiser's name, its group, and an option such as "lr"


class Optimizers:
    """Holds an algorithm's optimisers and their schedulers.

    When the settings change, under a schedule or across a resume, we ask the algorithm to build new optimisers, and
    copy the options that have changed into the existing ones. So any option may depend on any setting in any way.
    """

    def __init__(self, algorithm: Algorithm, module: nn.Module) -> None:
        self._algorithm, self._module = algorithm, module
        self._named = algorithm.make_optimizers(module)
        self._asked = _options_of(self._named)
        self._are_adam = all(type(optimizer) is Adam for optimizer in self._named.values())
        made = {name: algorithm.make_scheduler(optimizer) for name, optimizer in self._named.items()}
        self._schedulers = {name: scheduler for name, scheduler in made.items() if scheduler is not None}
        self._scheduled = algorithm.run_clock.scheduled

    def check(self) -> None:
        """Raise ConfigError if a parameter or a schedule would have no effect, or the state could not be saved."""
        algorithm, name = self._algorithm, type(self._algorithm).__name__
        if all(map(_groups, self._named.values())):
            held = Counter(id(p) for each in self._named.values() for group in _groups(each) for p in group["params"])
            for key, parameter in self._module.named_parameters():
                if parameter.requires_grad and held[id(parameter)] != 1:
                    raise ConfigError(
                        f"{held[id(parameter)]} of {name}'s optimisers hold the parameter {key}.\n"
                        "Give it to exactly one, or freeze it with requires_grad_(False)."
                    )
        # torch's schedulers leave this mark on an optimiser.
        has_scheduler = any("initial_lr" in group for each in self._named.values() for group in _groups(each))
        if has_scheduler and not self._schedulers:
            warn(f"{name} keeps a scheduler to itself, which a resume would start anew. Return it from make_scheduler")
        if "lr" in algorithm.run_clock.scheduled:
            if has_scheduler:
                raise ConfigError(f"{name} has a scheduler, and algorithm.lr a schedule.\nKeep one of the two.")
            if not self._follows_lr():
                raise ConfigError(
                    f"algorithm.lr has a schedule, which no `param_groups` of {name}'s optimisers would follow.\n"
                    "Build them with self.settings.lr."
                )
        try:
            self.get_state()
        except TypeError as error:
            raise ConfigError(f"the state of {name}'s optimisers cannot be saved: {error}.") from error

    def step_natively(self, crew: Any) -> None:
        """Let a native kernel make the steps of rlpipe's Adam."""
        from rlpipe.engine.passes import Pass, adam  # late, since it may not load

        for optimizer in self._named.values():
            if type(optimizer) is Adam:
                optimizer.native = with_fallback("native kernels", Pass(adam, crew), lambda *_: False)

    def step(self, grads: list[Tensor], clipping: float | Tensor) -> None:
        """Multiply the gradients by `clipping`, and step the optimisers and the schedulers.

        If `clipping` is a Python number and all optimisers are rlpipe's Adam, they multiply as part of their own step.
        """
        if isinstance(clipping, Tensor) or (clipping != 1 and not self._are_adam):
            scale_(grads, clipping)
            clipping = 1
        if (scheduled := self._algorithm.run_clock.scheduled) != self._scheduled:
            self._scheduled = scheduled
            self._take_over(self._ask())
        # The factor applies to this step alone, so it works with any optimiser and beside any scheduler.
        factor = getattr(self._algorithm.settings, "lr_factor", 1)
        groups = [group for each in self._named.values() for group in _groups(each)] if factor != 1 else []
        rates = [(group, group["lr"]) for group in groups if "lr" in group]
        for group, lr in rates:
            group["lr"] = lr * factor
        for optimizer in self._named.values():
            optimizer.step() if clipping == 1 else optimizer.step(clipping)  # type: ignore[call-arg]
        for group, lr in rates:
            group["lr"] = lr
        for scheduler in self._schedulers.values():
            scheduler.step()

    def get_state(self) -> Arrays:
        arrays: Arrays = {}
        states = {name: optimizer.state_dict() for name, optimizer in self._named.items()}
        schedulers = {name: scheduler.state_dict() for name, scheduler in self._schedulers.items()}
        plain = to_plain({"optimizers": states, "schedulers": schedulers, "asked": self._asked}, arrays)
        arrays = {path.replace(_MAIN_PATH, _MAIN_NAME): array for path, array in arrays.items()}
        return arrays | {_STRUCTURE: np.frombuffer(json.dumps(plain).encode(), np.uint8)}

    def set_state(self, arrays: Arrays) -> None:
        """Restore the result of `get_state`. The algorithm's clock must be set first.

        Raises KeyError, ValueError or RuntimeError if the state does not match these optimisers.
        """
        main = {_MAIN_PATH + name: array for name, array in under(_MAIN_NAME, arrays).items()}
        saved = from_plain(json.loads(arrays[_STRUCTURE].tobytes()), arrays | main)
        built, self._scheduled = self._asked, self._algorithm.run_clock.scheduled
        has_new_rate = any(key[2] == "lr" and value != saved["asked"].get(key) for key, value in built.items())
        if has_new_rate and self._schedulers:
            raise ValueError("a scheduler holds the learning rate")
        for name, optimizer in self._named.items():
            optimizer.load_state_dict(optimizer.state_dict() | saved["optimizers"][name])
        for name, scheduler in self._schedulers.items():
            if name in saved["schedulers"]:
                scheduler.load_state_dict(saved["schedulers"][name])
        # An optimiser whose state leaves out its options still has those that it was built with.
        stateless = {name for name, state in saved["optimizers"].items() if "param_groups" not in state}
        self._asked = saved["asked"] | {key: value for key, value in built.items() if key[0] in stateless}
        self._take_over(self._ask() if self._scheduled else built)

    def _take_over(self, asked: Options) -> None:
        before, self._asked = self._asked, asked
        for (name, group, option), value in asked.items():
            if value != before.get((name, group, option)):
                _groups(self._named[name])[group][option] = value

    def _ask(self) -> Options:
        """The options that new optimisers would have now. We ask a copy of the algorithm, to avoid side effects."""
        return _options_of(copy.copy(self._algorithm).make_optimizers(self._module))

    def _follows_lr(self) -> bool:
        settings = vars(self._algorithm.settings)
        lr, settings["lr"] = settings["lr"], settings["lr"] + 1e-4
        try:
            return self._ask() != self._asked
        finally:
            settings["lr"] = lr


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
