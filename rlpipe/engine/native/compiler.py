"""Compiles kernels with llvmlite, which is installed with numba, so that a user needs no compiler.

A kernel is a function `(start, stop, *arguments, **options)` in the language of `language.py`. It processes the work
items from `start` to `stop`. Sizes and strides are arguments, which it reads when it runs, so one compiled kernel
serves every shape. Options are Python values, and each combination of them is compiled separately, in a few
milliseconds.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import binding as llvm

from rlpipe.engine.native.language import CURRENT, INTEGER, Function, Value, assign
from rlpipe.engine.native.memory import Pointer

Kernel = Callable[..., None]
Options = tuple[tuple[str, Any], ...]

_lock = threading.Lock()  # LLVM's execution engine is not thread-safe
_numbers = itertools.count()


class Vectors(NamedTuple):
    lanes: int  # float32 numbers in a register
    registers: int


@functools.cache
def _host_features() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        return llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on macOS with ARM, where the CPU's name implies them
        return llvm.FeatureMap()


def vectors() -> Vectors:
    """The width and number of this CPU's vector registers. With other values, kernels are still correct but slower."""
    return _host_vectors()


@functools.cache
def _host_vectors() -> Vectors:
    features = _host_features()
    if not llvm.get_process_triple().startswith("x86"):
        return Vectors(4, 32)
    return Vectors(16, 32) if features.get("avx512f") else Vectors(8 if features.get("avx") else 4, 16)


def source_of(name: str, kernel: Kernel, signature: Any, options: Options) -> str:
    """Return a kernel's LLVM IR.

    Args:
        name: The name of the LLVM function. It takes the address of an int64 array of arguments, `start` and `stop`.
        kernel: The Python function that emits the body.
        signature: Nested tuples like the arguments, with a dtype for each address and `int` for each number.
        options: The kernel's keyword arguments.
    """
    words, function = Pointer(Value("%words", "ptr"), torch.int64), Function()

    def read(kind: Any, places: Iterator[int]) -> Any:
        if isinstance(kind, tuple):
            return tuple(read(each, places) for each in kind)
        if kind is None:
            return None
        word = words[next(places)]
        return word if kind is int else Pointer(assign(f"inttoptr {word} to ptr", "ptr"), kind)

    token = CURRENT.set(function)
    try:
        kernel(Value("%start", INTEGER), Value("%stop", INTEGER), *read(signature, itertools.count()), **dict(options))
    finally:
        CURRENT.reset(token)
    head = f"define void @{name}(ptr %words, i64 %start, i64 %stop) nounwind {{"
    return "\n".join([*function.declarations.values(), head, *function.variables, *function.lines, "ret void", "}"])


def address_of(kernel: Kernel, signature: Any, options: Options = ()) -> int:
    """The address of the kernel's machine code, which stays valid as long as the process lives."""
    return _compiled(kernel, signature, options, vectors())


@functools.cache
def _compiled(kernel: Kernel, signature: Any, options: Options, _: Vectors) -> int:
    name = f"rlpipe{kernel.__name__}{next(_numbers)}"
    source = source_of(name, kernel, signature, options)
    with _lock:
        engine, context, simplify = _engine()
        module = llvm.parse_assembly(source, context)
        module.verify()
        simplify(module)
        engine.add_module(module)
        engine.finalize_object()
        return int(engine.get_function_address(name))


@functools.cache
def _engine() -> tuple[Any, Any, Callable[[Any], None]]:
    """Create LLVM's execution engine, its context, and a function that optimises a module.

    Kernels are already vectorised and unrolled as written, so a few quick optimisation passes are enough.
    """
    features = _host_features().flatten()
    target, context = llvm.Target.from_triple(llvm.get_process_triple()), llvm.create_context()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=2, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), machine)

    def simplify(module: Any) -> None:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_loop_rotate_pass()
        passes.add_instruction_combine_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))

    return engine, context, simplify
