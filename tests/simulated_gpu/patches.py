"""Makes torch take the simulated device for "cuda", in the whole process and for good."""

import contextlib
import functools
import types

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from simulated_gpu import graphs
from simulated_gpu.tensors import BACKEND, GENERATOR, DeviceTensor, run
from simulated_gpu.timeline import TIMELINE, Event, Stream

_MEMORY_BYTES = 16e9
_FACTORIES = "arange empty eye full linspace ones rand randint randn randperm zeros empty_like ones_like zeros_like"
# torch builds every other factory, and every copy to the device, from these.
_ALLOCATORS = "empty.memory_format empty_strided arange arange.start arange.start_step eye linspace randperm"
_AUTOCAST = "linear conv2d"

_CUDA = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": lambda: TIMELINE.capturing is not None,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "get_device_name": lambda device=0: "a simulated GPU",
    "mem_get_info": lambda: (_MEMORY_BYTES, _MEMORY_BYTES),
    "manual_seed_all": GENERATOR.manual_seed,
    "get_rng_state": lambda device=0: GENERATOR.get_state(),
    "set_rng_state": lambda state, device=0: GENERATOR.set_state(state),
    "get_amp_supported_dtype": lambda: [torch.bfloat16],
    "_is_in_bad_fork": lambda: False,
    "synchronize": TIMELINE.synchronize,
    "set_sync_debug_mode": TIMELINE.set_debug_mode,
    "get_sync_debug_mode": lambda: TIMELINE.debug_mode,
    "Event": Event,
    "Stream": Stream,
    "current_stream": Stream,
    "default_stream": Stream,
    "stream": contextlib.nullcontext,
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capture,
    "graph_pool_handle": graphs.new_pool,
}
_libraries = []  # their kernels last as long as they do


def install():
    _setup_privateuseone_for_python_backend(BACKEND, types.SimpleNamespace(**_CUDA))
    vars(torch.cuda).update(_CUDA)
    _register("PrivateUse1", _ALLOCATORS, run)
    _register("AutocastPrivateUse1", _AUTOCAST, _in_bfloat16)
    _libraries.append(everything := torch.library.Library("_", "IMPL"))
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    for name in _FACTORIES.split():
        setattr(torch, name, _taking_cuda(getattr(torch, name)))
    torch.tensor, torch.as_tensor = _through_the_host(torch.tensor), _through_the_host(torch.as_tensor)
    torch.Tensor.to = _taking_cuda(_never_pinning(torch.Tensor.to))
    torch.Tensor.pin_memory = torch.Tensor.clone
    # The device's own thread for backward passes would outlive Python, and abort the process as it ends.
    torch.Tensor.backward = _on_the_callers_thread(torch.Tensor.backward)
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a parameter cannot change its class in place


def _register(key, names, kernel):
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name in names.split():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(name, functools.partial(kernel, operator), key)


def _in_bfloat16(operator, *args, **kwargs):
    with torch.autocast(BACKEND, enabled=False):
        return operator(*(x.bfloat16() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)


def _simulated(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return torch.device(str(value).replace("cuda", BACKEND)) if is_cuda else value


def _taking_cuda(function):
    @functools.wraps(function)
    def call(*args, pin_memory=False, **kwargs):
        return function(*map(_simulated, args), **{key: _simulated(value) for key, value in kwargs.items()})

    return call


def _through_the_host(make):
    """As on a real device, Python's numbers arrive by a copy that blocks."""

    @functools.wraps(make)
    def call(data, dtype=None, device=None, **options):
        tensor = make(data, dtype=dtype, **options)
        return tensor if device is None else tensor.to(device)

    return call


def _never_pinning(to):
    """torch would ask for pinned memory, to hold a copy to the host that does not block."""

    def call(tensor, *args, **kwargs):
        if isinstance(tensor, DeviceTensor) and args[:1] == ("cpu",) and kwargs.get("non_blocking"):
            return torch.empty_like(tensor, device="cpu", dtype=(*args, None)[1]).copy_(tensor, non_blocking=True)
        return to(tensor, *args, **kwargs)

    return call


def _on_the_callers_thread(backward):
    def call(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            backward(*args, **kwargs)

    return call
