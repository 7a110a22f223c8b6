"""Records the torch operators that a function calls, including those of its backward pass.

torch has no public way to observe a backward pass, so this module uses its private dispatch modes. Import it late, so
that the caller can fall back on eager execution if the import fails.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlpipe.compat.dispatch import TorchDispatchMode
from rlpipe.compat.fallbacks import Untraceable
from rlpipe.engine.views import Buffer, View, views_in

_MASKS = torch.bool, torch.uint8
_PRODUCTS = {"mm", "addmm", "convolution", "convolution_backward"}


@dataclass(frozen=True)
class Call:
    """One operator, with views in the place of tensors."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...]
    changes: tuple[View, ...]  # the arguments that it changes in place

    @property
    def name(self) -> str:
        """The operator's name, without the underscore that marks torch's variants that work in place."""
        name = self.op.overloadpacket.__name__
        return str(name.removesuffix("_") if self.op.namespace == "aten" else self.op.name())

    @property
    def writes(self) -> tuple[View, ...]:
        return *views_in(self.results), *self.changes

    @property
    def views(self) -> tuple[View, ...]:
        return tuple(views_in((self.args, self.kwargs, self.results)))

    @property
    def has_side_effects(self) -> bool:
        """Whether the operator draws random numbers, or writes nothing and so exists only to raise an error."""
        return torch.Tag.nondeterministic_seeded in self.op.tags or not self.writes


class Recorder(TorchDispatchMode):
    """Records the operators that are called while it is active.

    Memory that no recorded operator allocated, such as a weight's, becomes a held buffer. The program reads and writes
    such memory in place.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.densities: dict[Buffer, float] = {}  # the share of entries that are not zero, for the factors of products
        self._held: dict[int, Buffer] = {}  # by the id of the storage, which the buffer keeps alive
        self._mark = object()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call imports torch's compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name == "lift_fresh":  # a constant from Python, which the function may go on to change in place
            return self.__torch_dispatch__(torch.ops.aten.clone.default, types, args)
        # In inference mode, composite operators such as `reshape` arrive undecomposed, which hides that they may copy.
        if torch.is_inference_mode_enabled():
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return result  # no need to record it: `described` captures a view's layout when an operator reads it
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if not all(output is None or isinstance(output, Tensor) for output in outputs):
            raise Untraceable(f"it reads a tensor's value in Python ({name})")
        is_by_place = name == "index" and all(index is None or index.dtype not in _MASKS for index in args[1])
        if torch.Tag.dynamic_output_shape in op.tags and not is_by_place:
            raise Untraceable(f"a tensor's shape depends on values ({name})")
        seen, named = self.described(args), {key: self.described(value) for key, value in kwargs.items()}
        if name in _PRODUCTS:
            self._measure(args, seen)
        made = [self._adopt(output) for output in outputs if output is not None]
        changes = _changed_by(op, seen, named)
        if changes or any(made) or not made:  # skips operators like `_unsafe_view`, which are views but not marked so
            self.calls.append(Call(op, seen, named, self.described(outputs), changes))
        return result

    def described(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self.described, value))
        if not isinstance(value, Tensor):
            return value
        if value.is_neg():
            raise Untraceable("it reads the imaginary part of `conj()`, and not of `conj_physical()`")
        storage = value.untyped_storage()
        buffer = self._buffer_of(storage) or self._held.setdefault(id(storage), Buffer(0, storage))
        buffer.nbytes = max(buffer.nbytes, storage.nbytes())
        return View.of(value, buffer)

    def _measure(self, args: Any, seen: tuple[Any, ...]) -> None:
        """Note the share of nonzero entries in a product's operands. Held ones count as dense, since weights change."""
        for tensor, view in zip(args, seen, strict=True):
            if isinstance(view, View) and view.size and view.buffer.held is None and view.buffer not in self.densities:
                self.densities[view.buffer] = int(torch.count_nonzero(tensor)) / view.size

    def _adopt(self, output: Tensor) -> bool:
        """If the output is newly allocated, give it a buffer and return True.

        The buffer is stored on the storage object, so that the recorder does not keep the tensor's memory alive.
        """
        storage = output.untyped_storage()
        if self._buffer_of(storage):
            return False
        vars(storage)["_recorded"] = self._mark, Buffer(storage.nbytes())
        return True

    def _buffer_of(self, storage: torch.UntypedStorage) -> Buffer | None:
        mark, buffer = getattr(storage, "_recorded", (None, None))
        return buffer if mark is self._mark else self._held.get(id(storage))


def _changed_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[View, ...]:
    if op.overloadpacket.__name__ == "native_batch_norm":  # its schema does not say that it updates the statistics
        return tuple(views_in(args[3:5]))
    if not op._schema.is_mutable:
        return ()
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    written = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return tuple(views_in([given.get(name) for name in written]))
