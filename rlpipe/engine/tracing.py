"""Checks that a recording still does what its Python code does, and falls back on the code when it does not."""

import contextlib
import functools
import gc
import math
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import is_not, length_hint
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from rlpipe.compat.fallbacks import Untraceable, drop
from rlpipe.engine.stepwise import Stepwise
from rlpipe.spec.errors import describe
from rlpipe.spec.opt_in import OptIn

T = TypeVar("T")
Outputs = Callable[[], Mapping[str, Tensor]]
_State = dict[tuple[int, str], Any]

GRADIENT = "gradient of "  # the prefix of a gradient's name among the outputs that are compared
# The number of replays between two checks. It is a prime, so that the checks meet every phase of any periodic
# behaviour. The first checks come sooner, at intervals that double.
CHECK_EVERY = 509
# The relative error that a replay may have. Other kernels add in another order and so round differently, which can flip
# an argmax.
_SAME_KERNELS, _OTHER_KERNELS = 1e-4, 2e-2
_MOST_FLIPPED = 0.25  # the share of integer outputs, such as actions, that rounding may change
_MOST_MISSES = 3  # after this many failed checks in a row, we blame the native kernels and not rounding
_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "__format__"}
_LOOKED_AT, _DEPTH = 64, 5  # how many entries of a container, and how many levels of nesting, `_digest` looks at
_WATCHED_ELSEWHERE = (ModuleType, nn.Module, OptIn, BaseModel)


@dataclass
class Checks:
    """One recording's schedule of checks. The first is due before its first replay."""

    replays: int = 0
    due: int = 0  # the number of replays after which the next check comes
    misses: int = 0  # checks in a row at which the native results were too far off


class Tracer:
    """Decides whether the recordings of an algorithm can be trusted.

    It stops trusting them, with a warning, once the code reads a tensor's value, changes state in Python, or gives
    other results than its recording.
    """

    def __init__(self, algorithm: Any, modules: Sequence[nn.Module], device: str = "cpu") -> None:
        self.is_trusted = True
        self.warnings: list[str] = []
        self._algorithm, self._modules, self._device = algorithm, modules, device
        self._tensors: list[Tensor] = []  # the modules' parameters and buffers, whose memory a recording uses
        self._addresses: list[int] = []
        self._attributes: list[list[Any]] = []  # of the algorithm and the modules, as they were recorded
        self._recorded_state: _State = {}

    def record(self, eager: Callable[[], Any], make_recording: Callable[[], T]) -> T | None:
        """Call `eager` to check that it can be recorded, and return `make_recording()`, or None if it cannot.

        torch's random generators and the modules' buffers are restored after both calls.
        """
        try:
            with self.undone(), self.watching():
                eager()
        except Exception as error:
            self.distrust(f"with tensors for its clock and its scheduled settings it raises {describe(error)}")
        try:
            if self.is_trusted:
                self._attributes = [list(vars(holder).values()) for holder in (self._algorithm, *self._modules)]
                self._recorded_state = self._python_state()
                self._tensors = [x for module in self._modules for x in (*module.parameters(), *module.buffers())]
                self._addresses = self._addresses or list(map(Tensor.data_ptr, self._tensors))
                with self.undone(), self._algorithm.run_clock.as_tensors(self._device):
                    return make_recording()
        except Untraceable as error:
            self.distrust(str(error))
        except Exception as error:
            self.is_trusted = False
            drop("recorded updates and decisions", error)
        return None

    def may_replay(self, checks: Checks) -> bool:
        """Count a replay, and return False if a `check` is due first or the recordings are no longer trusted."""
        for holder, recorded in zip((self._algorithm, *self._modules), self._attributes, strict=True):
            now = vars(holder)
            if len(now) != len(recorded) or any(map(is_not, now.values(), recorded)):
                changed = [name for name, value in now.items() if not any(value is old for old in recorded)]
                self.distrust(f"it changes {', '.join(changed) or 'its attributes'} in Python")
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            self.distrust("it gives a parameter or a buffer new memory, as `.data = ...` does and `copy_` does not")
        checks.replays += 1
        if checks.replays <= checks.due:
            return self.is_trusted
        checks.due += min(checks.replays, CHECK_EVERY)
        return False

    def check(self, checks: Checks, eager: Outputs, replay: Outputs, in_torch: Outputs | None = None) -> bool:
        """Compare a replay with the code, and return whether the replay may be used. Each call's effects are undone.

        Args:
            checks: The recording's schedule of checks.
            eager: Runs the code.
            replay: Replays its recording.
            in_torch: Replays the recording with torch's kernels, if `replay` uses native ones. If `eager` and `replay`
                differ, this shows whether the cause is a decision in Python, or else rounding or a faulty kernel.
        """
        if not self.is_trusted:
            return False
        with self.undone(), self.watching():
            expected = eager()
        try:
            with self.undone():
                found = replay()
            name = first_mismatch(found, expected, _SAME_KERNELS if self._device == "cpu" else _OTHER_KERNELS)
            if name and in_torch:
                with self.undone():
                    name = first_mismatch(in_torch(), expected, _SAME_KERNELS)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.distrust(f"its recording raises {describe(error).splitlines()[0]}")
            return False
        if name:
            self.distrust(f"its {name} differs from the recorded one, so it decides something in Python")
        return self.is_trusted and self._is_within_rounding(checks, found, expected)

    def _is_within_rounding(self, checks: Checks, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> bool:
        if not (name := first_mismatch(found, expected, _OTHER_KERNELS, _MOST_FLIPPED)):
            checks.misses = 0
            return True
        checks.misses, checks.due = checks.misses + 1, checks.replays
        if checks.misses == _MOST_MISSES:
            self.is_trusted = False
            self.warnings.append(
                f"rlpipe's native kernels give another {name} than torch's for {type(self._algorithm).__name__}. "
                "It runs eagerly from here on, which is right but slower"
            )
        return False

    def distrust(self, cause: str) -> None:
        if self.is_trusted:
            self.is_trusted = False
            names = " or ".join(dict.fromkeys(kind.__name__ for kind in self._own_classes() if says_traceable(kind)))
            self.warnings.append(
                f"{names or type(self._algorithm).__name__} says `traceable = True`, but {cause}. It runs eagerly "
                "from here on, which is right but slower. Drop that attribute, or use tensors and schedules"
            )

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """After the block, restore torch's random generators, and the buffers and other tensor attributes."""
        holders = [self._algorithm, *(layer for module in self._modules for layer in module.modules())]
        tensors = [value for holder in holders for value in vars(holder).values() if isinstance(value, Tensor)]
        tensors += [buffer for module in self._modules for buffer in module.buffers()]
        before = [tensor.detach().clone() for tensor in tensors]
        try:
            with torch.random.fork_rng([] if self._device == "cpu" else [torch.cuda.current_device()]):
                yield
        finally:
            for tensor, old in zip(tensors, before, strict=True):
                if not torch.equal(tensor, old):
                    tensor.detach().copy_(old)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch an eager call, and distrust the recordings if it does anything that a replay would leave out."""
        before = self._python_state()
        self._notice_changes(self._recorded_state, before)
        before |= self._generators()
        with self._algorithm.run_clock.as_tensors(self._device), _Reads() as reads:
            yield
        if reads.seen:
            self.distrust(f"it reads a tensor's value in Python ({reads.seen})")
        self._notice_changes(before, self._python_state() | self._generators())

    @property
    def has_users_code(self) -> bool:
        return bool(self._own_classes())

    def _notice_changes(self, before: _State, after: _State) -> None:
        if before and (changed := sorted({key[1] for key, value in after.items() if before.get(key) != value})):
            self.distrust(f"it changes {', '.join(changed)} in Python")

    def _own_classes(self) -> list[type]:
        holders = [self._algorithm, *(layer for module in self._modules for layer in module.modules())]
        kinds = dict.fromkeys(kind for holder in holders for kind in type(holder).__mro__)
        libraries = ("rlpipe", "torch", "abc", "typing", "builtins")
        return [kind for kind in kinds if kind.__module__.partition(".")[0] not in libraries]

    def _generators(self) -> _State:
        if not self.has_users_code:
            return {}
        numpy: Any = np.random.get_state()
        return {(-1, "random"): random.getstate(), (-1, "numpy.random"): (numpy[1].tobytes(), *numpy[2:])}

    def _python_state(self) -> _State:
        """Digests of the attributes, and of the globals that the user's methods name, for detecting changes to them."""
        kinds = self._own_classes()
        if not kinds:
            return {}
        layers = [layer for module in self._modules for layer in module.modules()]
        spaces: list[Mapping[str, Any]] = [vars(holder) for holder in (self._algorithm, *layers, *kinds)]
        methods = [value for kind in kinds for value in vars(kind).values() if isinstance(value, FunctionType)]
        spaces += [{name: each.__globals__.get(name) for name in _names_in(each.__code__)} for each in methods]
        return {
            (index, name): _digest(value)
            for index, space in enumerate(spaces)
            for name, value in list(space.items())
            if not name.startswith("__") and not any(value is method for method in methods)
        }


def says_traceable(kind: type) -> bool:
    return bool(vars(kind).get("traceable"))


def first_mismatch(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float, most_flipped: float = 0
) -> str | None:
    """Return the first name whose tensors differ by more than the relative `tolerance`, or None.

    Entries whose expected value is not finite are ignored. In an integer tensor, the share `most_flipped` of the
    entries may differ. One parameter's gradient may consist only of rounding errors, so its tolerance is relative to
    its own norm plus a hundredth of the norm of all gradients.
    """
    for name in {**expected, **found}:
        if name not in found or name not in expected or found[name].shape != expected[name].shape:
            return name
    sizes = {name: float(x.double().nan_to_num(0, 0, 0).norm()) for name, x in expected.items()}
    of_gradients = math.hypot(*(size for name, size in sizes.items() if name.startswith(GRADIENT)))
    for name, size in sizes.items():
        ours, theirs = found[name].double().cpu(), expected[name].double().cpu()
        errors = (ours - theirs)[theirs.isfinite()]
        if expected[name].is_floating_point():
            if not errors.norm() <= tolerance * (size + 1e-3 + name.startswith(GRADIENT) * of_gradients / 100):
                return name
        elif errors.count_nonzero() > most_flipped * len(errors):
            return name
    return None


class _Reads(Stepwise):
    seen: str | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", None)) in _READS:
            self.seen = self.seen or name.strip("_")
        return super().__torch_function__(function, types, args, kwargs)


def _names_in(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return [*code.co_names, *inner]


def _digest(value: Any, depth: int = _DEPTH) -> Any:
    """A summary of a value and its contents, which compares equal for as long as they do not change."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.flat[:_LOOKED_AT].tobytes()
    if isinstance(value, np.random.Generator | random.Random):
        return repr(value.getstate() if isinstance(value, random.Random) else value.bit_generator.state)
    if not depth or _is_plumbing(value):
        return id(value)
    if isinstance(value, list | tuple | deque | dict):
        items = reversed(value.values() if isinstance(value, dict) else value)
        return len(value), [_digest(item, depth - 1) for item in islice(items, _LOOKED_AT)]
    if isinstance(value, FunctionType):
        named = {name: value.__globals__.get(name) for name in _names_in(value.__code__)}
        return _digest([*(value.__closure__ or ()), value.__defaults__, vars(value), *named.values()], depth)
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return frame and (frame.f_lasti, _digest([*frame.f_locals.values(), value.gi_yieldfrom], depth))
    if isinstance(value, type):
        return _digest([each for name, each in vars(value).items() if not name.startswith(("__", "_abc"))], depth)
    if isinstance(value, CellType | MethodType | functools.partial) or hasattr(value, "__slots__"):
        return _digest(gc.get_referents(value), depth)
    if hasattr(value, "__dict__"):
        return id(value), _digest(vars(value), depth)
    # An object that is written in C, such as an iterator, shows its state in its text or its length, if anywhere.
    is_iterator = isinstance(value, Iterator)
    return id(value), is_iterator and (repr(value), length_hint(value))


def _is_plumbing(value: Any) -> bool:
    """Whether `_digest` can skip a value's contents, because they are watched elsewhere or hold no user state."""
    is_code = isinstance(value, type | FunctionType)
    package = ((value if is_code else type(value)).__module__ or "").partition(".")[0]
    if package in ("rlpipe", "torch", "numpy", "logging") or (is_code and package in sys.stdlib_module_names):
        return True
    return issubclass(value if isinstance(value, type) else type(value), _WATCHED_ELSEWHERE)
