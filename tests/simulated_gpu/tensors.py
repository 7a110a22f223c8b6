"""Tensors on the simulated device. Each wraps a CPU tensor, and every operator on them passes through `run`."""

import contextlib
import functools

import torch
from torch.utils._mode_utils import no_dispatch

from simulated_gpu import cells
from simulated_gpu.graphs import tensors_in
from simulated_gpu.timeline import TIMELINE

BACKEND = "simulated"  # torch lets no other backend take the name "cuda"
GENERATOR = torch.Generator()

_CPU = torch.device("cpu")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host must learn a value, or the size of a result that depends on values.
_NEEDS_VALUES = {"data_dependent_output", "dynamic_output_shape"}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, device=f"{BACKEND}:0")
        if values.is_conj() or values.is_neg():
            torch._C._set_conj(tensor, values.is_conj())
            torch._C._set_neg(tensor, values.is_neg())
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, *args, **kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.on_host})"

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(id(self), torch.nn.Parameter(copied, self.requires_grad) if is_parameter else copied)

    def numpy(self, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        """No stream overlaps another, so memory is never reused too early."""


@functools.cache
def _traits(operator):
    """Its name, its tags, and whether it changes an argument. Asking torch takes longer than most kernels do."""
    return operator.overloadpacket.__name__, frozenset(tag.name for tag in operator.tags), operator._schema.is_mutable


def run(operator, *args, **kwargs):
    name, tags, changes_arguments = _traits(operator)
    _check(operator, args, kwargs)
    ends_on_host = kwargs.get("device") == _CPU or (name == "copy_" and not isinstance(args[0], DeviceTensor))
    options = {key: _unwrapped(value) for key, value in kwargs.items() if key not in ("device", "pin_memory")}
    kernel = functools.partial(cells.KERNELS.get(name, operator), *_unwrapped(args), **options)
    if "nondeterministic_seeded" in tags:
        kernel = _on_the_devices_generator()(kernel)
    result = kernel()

    if "inplace_view" in tags:
        _change_layout(operator, args, kwargs)
    elif TIMELINE.capturing is not None and not (operator.is_view or name == "_unsafe_view"):
        TIMELINE.capturing.add(kernel, [] if changes_arguments else [x.detach() for x in tensors_in(result)])
    if ends_on_host and _is_non_blocking(name, args, kwargs):
        TIMELINE.begin_copy(result)
    if changes_arguments and isinstance(result, torch.Tensor):
        return kwargs.get("out", args[0])
    return result if ends_on_host else _wrapped(result)


def _check(operator, args, kwargs):
    """Refuse tensors of two devices, and wait where a real device would make the host wait."""
    name, tags, is_written = _traits(operator)
    on_host = [x for x in tensors_in([*args, *kwargs.values()]) if not isinstance(x, DeviceTensor)]
    if name in ("_to_copy", "copy_"):
        if (on_host or kwargs.get("device") == _CPU) and not _is_non_blocking(name, args, kwargs):
            TIMELINE.wait("a copy that blocks")
    elif name in _INDEXING and isinstance(args[0], DeviceTensor):
        if any(index.dtype == torch.bool or index.is_cpu for index in tensors_in(args[1])):
            TIMELINE.wait("indexing by a mask, or by the host's indices")
        _check_scalars(operator, [x for x in tensors_in(args[2:]) if x.is_cpu], ())
    else:
        _check_scalars(operator, on_host, tensors_in(args[:1]) if is_written or name in ("cat", "stack") else ())
        if tags & _NEEDS_VALUES:
            TIMELINE.wait(name)


def _check_scalars(operator, on_host, must_be_on_device):
    """A kernel may read a host's tensor of no dimension, as it would a number."""
    if on_host and (any(x.ndim for x in on_host) or any(x.is_cpu for x in must_be_on_device)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found cuda:0 and cpu")


def _is_non_blocking(name, args, kwargs):
    return kwargs.get("non_blocking") or (name == "copy_" and args[2:] == (True,))


def _change_layout(operator, args, kwargs):
    """An operator such as `squeeze_` has changed the wrapped tensor's shape, and the wrapper must follow."""
    with no_dispatch():
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            operator(*args, **kwargs)
        finally:
            torch._C._set_meta_in_tls_dispatch_include(False)


@contextlib.contextmanager
def _on_the_devices_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _unwrapped(value):
    if isinstance(value, list | tuple):
        return [_unwrapped(item) for item in value]
    return value.on_host if isinstance(value, DeviceTensor) else value


def _wrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_wrapped, value))
    return DeviceTensor(value) if isinstance(value, torch.Tensor) else value
