"""Formulas for torch's elementwise operators. Each has its operator's name and takes the same arguments.

A formula gets a `Value` for each tensor or number. Any other argument, such as None, is passed unchanged.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from rlpipe.engine.native.language import TRUTH, Value, intrinsic, select
from rlpipe.engine.native.maths import absolute, at_least, exp, from_c, maximum, minimum, sigmoid, sqrt, tanh
from rlpipe.engine.native.memory import Complex

Formulas = dict[str, Callable[..., Any]]


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor is None else x * factor


def _where(condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(a, Complex):
        return select(condition, a, b)
    return Complex(select(condition.real, a.real, b.real), select(condition.real, a.imaginary, b.imaginary))


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _sign(x: Value) -> Value:
    return (x > 0).to(x.kind) - (x < 0).to(x.kind)


def lerp(x: Value, end: Value, weight: Value) -> Value:
    """Interpolate as torch does, so that a weight of 1 gives exactly `end`."""
    return select(absolute(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


def _nan_to_num(x: Value, nan: Value, posinf: Value, neginf: Value) -> Value:
    return select(x.differs(x), nan, select(x.equals(math.inf), posinf, select(x.equals(-math.inf), neginf, x)))


def _softplus(x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    return select(x * beta > threshold, x, from_c("log1p", exp(x * beta)) / beta)


def _elu(x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    return select(x > 0, x, from_c("expm1", x * input_scale) * alpha) * scale


def _normal_cdf(x: Value) -> Value:
    return 0.5 * (1 + from_c("erf", x * math.sqrt(0.5)))


# These also take complex numbers.
COMPLEX: Formulas = {
    "add": lambda a, b, alpha=None: a + _scaled(b, alpha),
    "mul": operator.mul,
    "where": _where,
    "addcmul": lambda a, b, c, value=None: a + _scaled(b, value) * c,
}
# These compute in the dtype of their result.
ARITHMETIC: Formulas = COMPLEX | {
    "sub": lambda a, b, alpha=None: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=None: b - _scaled(a, alpha),
    "neg": operator.neg,
    "abs": absolute,
    "sign": _sign,
    "sgn": _sign,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "relu": lambda x: at_least(x, 0),
    "threshold_backward": lambda grad, x, threshold: select(x <= threshold, 0, grad),
    "masked_fill": lambda x, mask, value: select(mask, value, x),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}
# These give floats.
REAL: Formulas = {
    "div": operator.truediv,
    "addcdiv": lambda a, b, c, value=None: a + _scaled(b, value) / c,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp": exp,
    "lerp": lerp,
    "nan_to_num": _nan_to_num,
    "floor": lambda x: intrinsic("floor", x),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh": tanh,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "softplus": _softplus,
    "softplus_backward": lambda grad, x, beta, threshold: select(x * beta > threshold, grad, grad * sigmoid(x * beta)),
    "leaky_relu": lambda x, slope=0.01: select(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: select(x > 0, grad, grad * slope),
    "hardtanh": lambda x, low=-1, high=1: select(x < low, low, select(x > high, high, x)),
    "hardtanh_backward": lambda grad, x, low, high: select((x <= low) | (x >= high), 0, grad),
    "elu": _elu,
    "elu_backward": lambda grad, alpha, scale, input_scale, is_result, x: select(
        x <= 0,
        grad * input_scale * select(is_result, x + alpha * scale, alpha * scale * exp(x * input_scale)),
        grad * scale,
    ),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": lambda grad, x: grad * (gate := sigmoid(x)) * (1 + x * (1 - gate)),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_backward": lambda grad, x: grad * (_normal_cdf(x) + x * exp(-0.5 * x * x) / math.sqrt(math.tau)),
    **{name: functools.partial(from_c, name) for name in ("log", "log1p", "expm1", "sin", "cos", "erf")},
}
# These compute in the common dtype of their arguments, and give booleans.
TESTS: Formulas = {
    "eq": Value.equals,
    "ne": Value.differs,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "isnan": lambda x: x.differs(x),
    "logical_not": lambda x: x.equals(0),
    "logical_and": lambda a, b: a.to(TRUTH) & b.to(TRUTH),
    "logical_or": lambda a, b: a.to(TRUTH) | b.to(TRUTH),
}
# The formulas for `pow`, keyed by the exponent.
POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -1: lambda x: 1 / x,
}
