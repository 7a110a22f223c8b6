"""Turns recorded calls into a plan: native steps where a rule or a formula exists, and torch for the rest."""

import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from rlpipe.engine import formulas
from rlpipe.engine.kernels.pointwise import apply, join_passes
from rlpipe.engine.plan import Activation, Plan, Unsupported
from rlpipe.engine.recorder import Call
from rlpipe.engine.rules import RULES
from rlpipe.engine.views import Buffer, View, views_in

_TAKE_ACTIVATIONS = {"mm", "addmm", "convolution", "native_layer_norm"}
_TAKE_EMPTY_TENSORS = {"cat", "new_zeros", "new_ones", "new_full", "new_empty"}
_signature = functools.cache(inspect.signature)


def lower(calls: Sequence[Call], outputs: Sequence[View], densities: dict[Buffer, float]) -> Plan:
    plan = Plan(readers=Counter(view for call in calls for view in views_in(call.args)), densities=densities)
    users: dict[Buffer, list[int]] = defaultdict(list)
    for index, views in enumerate([*(call.views for call in calls), outputs]):
        for buffer in dict.fromkeys(view.buffer for view in views):
            users[buffer].append(index)
    fused = set()
    for index, call in enumerate(calls):
        if index in fused or not (call.has_side_effects or any(view.size for view in call.writes)):
            continue
        if call.name in _TAKE_ACTIVATIONS and (found := _with_activation(calls, index, users)):
            follower, joined = found
            if _lowered(plan, joined):
                fused.add(follower)
                continue
        if not _lowered(plan, call):
            plan.add(call)
    join_passes(plan)
    return plan


def _lowered(plan: Plan, call: Call) -> bool:
    """Add the call's native steps to the plan. Returns False, and adds nothing, if no kernel covers the call."""
    with plan.attempt():
        has_empty = any(not view.size for view in call.views)
        if "out" in call.kwargs or call.has_side_effects or (has_empty and call.name not in _TAKE_EMPTY_TENSORS):
            raise Unsupported
        if any(isinstance(each, complex) for each in call.args) or _is_tangled(call):
            raise Unsupported
        out: Any = call.results[0] if len(call.results) == 1 else call.results
        if call.name in RULES:
            _bind(RULES[call.name], plan, out, *call.args, **call.kwargs)
            RULES[call.name](plan, out, *call.args, **call.kwargs)
        else:
            _entry_by_entry(plan, out, call)
        return True
    return False


def _is_tangled(call: Call) -> bool:
    """Whether the call works in place in a way that the native kernels could get wrong.

    That is so if it reads float64 and writes another dtype, or reads a different view that overlaps the one it writes.
    """
    return any(
        (view.dtype == torch.float64 != changed.dtype) or (view != changed and view.may_overlap(changed))
        for changed in call.changes
        for view in views_in(call.args)
    )


def _bind(function: Callable[..., Any], *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """Raise Unsupported if a rule or formula does not take these arguments, which means another overload was called."""
    try:
        return _signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise Unsupported from error


def _entry_by_entry(plan: Plan, out: View, call: Call) -> None:
    formula = formulas.TESTS.get(call.name) or formulas.ARITHMETIC.get(call.name) or formulas.REAL.get(call.name)
    if formula is None or not isinstance(out, View):
        raise Unsupported
    dtype = _common_dtype(call.args) if call.name in formulas.TESTS else out.dtype
    is_known = call.name in formulas.COMPLEX if dtype.is_complex else dtype.is_floating_point
    if not is_known and (dtype.is_complex or call.name in formulas.REAL):
        raise Unsupported
    bound = _bind(formula, *call.args, **call.kwargs)
    if bound.kwargs or any(each is None and call.name != "clamp" for each in bound.args):
        raise Unsupported
    if not all(isinstance(each, View | int | float | None) for each in bound.args):
        raise Unsupported
    apply(plan, formula, out, *bound.args, dtype=dtype)


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    examples = [torch.empty([0] * len(x.shape), dtype=x.dtype) if isinstance(x, View) else x for x in operands]
    return torch.result_type(examples[0], examples[-1])


def _with_activation(calls: Sequence[Call], index: int, users: dict[Buffer, list[int]]) -> tuple[int, Call] | None:
    """Fuse a call with the ReLU, or the ReLU's gradient, that uses its result next.

    Returns the index of that activation and the fused call, or None if they cannot be fused.
    """
    call = calls[index]
    made = call.results[0]
    if made is None or call.changes or not made.fills_buffer:
        return None
    _, *later = users[made.buffer]
    if not later or later[0] == len(calls) or calls[later[0]].name not in ("relu", "threshold_backward"):
        return None
    follower = calls[later[0]]
    read, (result,) = follower.args[0], views_in(follower.results)
    is_plain = read.buffer is made.buffer and read.fills_buffer and read.order == result.order and not follower.kwargs
    if not is_plain or (result.buffer is not made.buffer and len(later) > 1):
        return None
    activation = Activation(rectifies=True)
    if follower.name == "threshold_backward":
        _, gate, threshold = follower.args
        is_ready = not any(view.buffer is gate.buffer for each in calls[index : later[0]] for view in each.writes)
        if not (is_ready and threshold == 0 and (gate.order, gate.dtype) == (read.order, read.dtype)):
            return None
        activation = Activation(gate=replace(made, buffer=gate.buffer, offset=gate.offset))
    results = replace(made, buffer=result.buffer), *call.results[1:]
    return later[0], replace(call, results=results, kwargs=call.kwargs | {"activation": activation})
