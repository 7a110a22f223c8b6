"""Records the kernels that a function calls, and replays them with no Python, no autograd and no GIL.

It is to a CPU what a CUDA graph is to a GPU, and has the same limit: all that the function decided in Python is
frozen. torch.compile would need a C++ compiler and many seconds; this takes a few milliseconds.

Nothing public sees the kernels of a backward pass, or runs them without Python. So this rests on torch's dispatch
modes and on TorchScript, which torch has deprecated. Import it late: where it fails, the caller stays eager.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlpipe.compat.dispatch import TorchDispatchMode
from rlpipe.compat.fallbacks import Untraceable


class Tape:
    """Other tensors that the function reads, such as weights, may change in place between replays."""

    def __init__(self, function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        """Calls `function`, and replays it once. Raises Untraceable if its kernels depend on its inputs' values."""
        with _Recorder(inputs) as recorder:
            outputs = function()
        self.multiply_adds, self.draws = recorder.multiply_adds, recorder.draws
        returned = recorder.literal(list(outputs))
        self._held = [tensor.detach() for tensor in recorder.held]
        names = [f"x{i}" for i in range(len(inputs))] + [f"held{i}" for i in range(len(self._held))]
        source = "\n    ".join([f"def replay({', '.join(names)}):", *recorder.lines, f"return {returned}\n"])
        with warnings.catch_warnings(action="ignore"):  # of the deprecation
            self._unit = torch.jit.CompilationUnit(source)
        self._replay = self._unit.replay
        torch._C._jit_pass_cse(self._replay.graph)  # two networks that read one observation prepare it once
        self(inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """`inputs` have the shapes and strides of the recorded ones."""
        # Optimising gains no time, and splits kernels, which then round otherwise than the recorded ones.
        with torch.jit.optimized_execution(False), torch._C._AutoDispatchBelowAutograd():
            return self._replay(*inputs, *self._held)


class _Recorder(TorchDispatchMode):
    """Writes each call below autograd as a line of TorchScript."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.held: list[Tensor] = []
        self.multiply_adds = 0
        self.draws = False  # random numbers
        self._outside = {id(tensor): f"x{i}" for i, tensor in enumerate(inputs)}  # and the held ones; all stay alive
        self._mark = object()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call imports torch's compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        result = op(*args, **kwargs)
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if not all(output is None or isinstance(output, Tensor) for output in outputs):
            raise Untraceable(f"it reads a tensor's value in Python ({name})")
        is_by_place = name == "index" and all(index is None or index.dtype != torch.bool for index in args[1])
        if torch.Tag.dynamic_output_shape in op.tags and not is_by_place:
            raise Untraceable(f"a tensor's shape depends on values ({name})")
        self.draws |= torch.Tag.nondeterministic_seeded in op.tags
        if name == "lift_fresh":  # a constant from Python, which the function may go on to change in place
            return self.__torch_dispatch__(torch.ops.aten.clone.default, types, args)
        if op.is_view and (self._name(args[0]) or "held").startswith("held"):
            return result  # a view of what is held stays valid, so it is held itself once something reads it
        if name == "detach":
            result._tape_name = self._mark, self.literal(args[0])
            return result
        words = [*map(self.literal, args), *(f"{key}={self.literal(value)}" for key, value in kwargs.items())]
        targets = [f"v{len(self.lines)}_{i}" for i in range(len(outputs))]
        assigned = "" if result is None else ", ".join(targets) + "," * isinstance(result, list) + " = "
        self.lines.append(f"{assigned}torch.ops.{op.namespace}.{name}({', '.join(words)})")
        for target, output in zip(targets, outputs, strict=True):
            if output is not None:  # a table of names would keep every intermediate result in memory
                vars(output)["_tape_name"] = self._mark, target
        if name in ("mm", "addmm", "convolution"):
            self.multiply_adds += result.numel() * (args[1][0].numel() if name == "convolution" else len(args[-1]))
        return result

    def literal(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if (name := self._name(value)) is None:
                name = self._outside[id(value)] = f"held{len(self.held)}"
                self.held.append(value)
            return name
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.literal, value))}]" if value else "torch.jit.annotate(List[int], [])"
        if isinstance(value, torch.device):
            return f"torch.device('{value}')"
        return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)

    def _name(self, tensor: Tensor) -> str | None:
        mark, name = getattr(tensor, "_tape_name", (None, None))
        return name if mark is self._mark else self._outside.get(id(tensor))
