"""A small language for kernels. Calling a kernel's Python function does no arithmetic, but emits LLVM IR.

A `Value` stands for a number, or for a vector of `lanes` numbers, and each operator on it emits one instruction.
`loop`, `repeat` and `when` emit control flow, so Python runs their bodies only once. A plain `for` loop is unrolled.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

FLOAT, DOUBLE, INTEGER, TRUTH = "float", "double", "i64", "i1"
_ORDER = [TRUTH, "i8", "i16", "i32", INTEGER, FLOAT, DOUBLE]  # from narrow to wide


@dataclass
class Function:
    """The text of the function that is being written."""

    lines: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    declarations: dict[str, str] = field(default_factory=dict)
    labels: int = 0


CURRENT: ContextVar[Function] = ContextVar("function")


def write(line: str) -> None:
    CURRENT.get().lines.append(line)


def assign(instruction: str, kind: str, lanes: int = 1) -> "Value":
    name = f"%v{len(CURRENT.get().lines)}"
    write(f"{name} = {instruction}")
    return Value(name, kind, lanes)


def type_of(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def _operator(on_floats: str, on_integers: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(value: "Value", other: Any) -> "Value":
        a, b = alike(other, value) if swapped else alike(value, other)
        name = on_floats if a.is_float else on_integers
        return assign(f"{name} {a}, {b.text}", TRUTH if "cmp" in name else a.kind, a.lanes)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or vector in a kernel. Integers are signed. A comparison with NaN is false, except for `differs`."""

    text: str
    kind: str
    lanes: int = 1

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __floordiv__ = _operator("", "udiv")  # only for counts, which are never negative
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's values are unknown while it is written: use `when` or `select`")

    def __neg__(self) -> "Value":
        return assign(f"fneg {self}", self.kind, self.lanes) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.kind in (FLOAT, DOUBLE)

    def to(self, kind: str, signed: bool = True) -> "Value":
        if kind == self.kind:
            return self
        if kind == TRUTH:
            return self.differs(0)
        widens, signed = _ORDER.index(kind) > _ORDER.index(self.kind), signed and self.kind != TRUTH
        if kind in (FLOAT, DOUBLE):
            how = ("fpext" if widens else "fptrunc") if self.is_float else ("sitofp" if signed else "uitofp")
        else:
            how = "fptosi" if self.is_float else ("sext" if signed else "zext") if widens else "trunc"
        result = assign(f"{how} {self} to {type_of(kind, self.lanes)}", kind, self.lanes)
        return assign(f"freeze {result}", kind, self.lanes) if how == "fptosi" else result  # NaN gives some number

    def bits_as(self, kind: str) -> "Value":
        return assign(f"bitcast {self} to {type_of(kind, self.lanes)}", kind, self.lanes)

    def spread(self, lanes: int) -> "Value":
        """Broadcast a scalar to a vector of `lanes` lanes."""
        if lanes == self.lanes:
            return self
        first = Value("poison", self.kind, lanes).with_lane(0, self)
        return first.shuffle(first, [0] * lanes)

    def lane(self, index: int) -> "Value":
        return self if self.lanes == 1 else assign(f"extractelement {self}, i32 {index}", self.kind)

    def with_lane(self, index: int, value: "Value") -> "Value":
        return assign(f"insertelement {self}, {value}, i32 {index}", self.kind, self.lanes)

    def shuffle(self, other: "Value", places: Sequence[int]) -> "Value":
        """The lanes at `places`, where those of `other` are numbered after this vector's."""
        if len(places) == 1:
            return self.lane(places[0])
        mask = ", ".join(f"i32 {place}" for place in places)
        return assign(f"shufflevector {self}, {other}, <{len(places)} x i32> <{mask}>", self.kind, len(places))


def constant(number: float, kind: str) -> Value:
    if kind not in (FLOAT, DOUBLE):
        return Value(str(bool(number)).lower() if kind == TRUTH else str(int(number)), kind)
    exact = struct.unpack("f", struct.pack("f", number))[0] if kind == FLOAT else number
    return Value(f"0x{struct.pack('>d', exact).hex()}", kind)


def alike(*operands: Any) -> list[Value]:
    """Give Python's numbers the kind of the first `Value`, and give all operands the same number of lanes."""
    values = [each for each in operands if isinstance(each, Value)] or [constant(0, INTEGER)]
    kind, lanes = values[0].kind, max(each.lanes for each in values)
    return [(each if isinstance(each, Value) else constant(each, kind)).spread(lanes) for each in operands]


def select(condition: Value, chosen: Any, otherwise: Any) -> Value:
    a, b = alike(chosen, otherwise)
    lanes = max(condition.lanes, a.lanes)
    return assign(f"select {condition.to(TRUTH)}, {a.spread(lanes)}, {b.spread(lanes)}", a.kind, lanes)


def call(name: str, returned: str, *arguments: Value) -> Value:
    """Call a function of LLVM or of the C library, whose result has the type `returned`."""
    CURRENT.get().declarations[name] = f"declare {returned} @{name}({', '.join(each.type for each in arguments)})"
    instruction = f"call {returned} @{name}({', '.join(map(str, arguments))})"
    if returned == "void":
        write(instruction)
        return constant(0, INTEGER)
    return assign(instruction, returned)


def intrinsic(name: str, *operands: Any) -> Value:
    """Apply one of LLVM's floating-point intrinsics, such as `sqrt`, to each lane."""
    first, *_ = values = alike(*operands)
    suffix = f"v{first.lanes}" * (first.lanes > 1) + ("f32" if first.kind == FLOAT else "f64")
    return Value(call(f"llvm.{name}.{suffix}", first.type, *values).text, first.kind, first.lanes)


def reserve(kind: str, count: int = 1) -> Value:
    """The address of some memory on the stack."""
    variables = CURRENT.get().variables
    name = f"%m{len(variables)}"
    variables.append(f"{name} = alloca {kind}, i32 {count}, align 64")
    return Value(name, "ptr")


class Variable:
    """A value that a loop may change. LLVM keeps it in a register."""

    def __init__(self, initial: Any) -> None:
        (self._like,) = alike(initial)
        self._address = reserve(self._like.type)
        self.value = self._like

    @property
    def value(self) -> Value:
        return assign(f"load {self._like.type}, {self._address}", self._like.kind, self._like.lanes)

    @value.setter
    def value(self, new: Any) -> None:
        write(f"store {alike(self._like, new)[1]}, {self._address}")


def _labels(count: int) -> list[str]:
    function = CURRENT.get()
    function.labels += count
    return [f"b{function.labels - i}" for i in range(count)]


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    body, end = _labels(2)
    write(f"br {condition}, label %{body}, label %{end}\n{body}:")
    yield
    write(f"br label %{end}\n{end}:")


@contextlib.contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A `while` loop."""
    head, body, end = _labels(3)
    write(f"br label %{head}\n{head}:")
    write(f"br {condition()}, label %{body}, label %{end}\n{body}:")
    yield
    write(f"br label %{head}\n{end}:")


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """Like `range`, with a step above 0."""
    index = Variable(start)
    with repeat(lambda: index.value < stop):
        yield (now := index.value)
        index.value = now + step


def spans(start: Any, stop: Any, widths: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Loop over a range with vectors of each of the descending `widths` in turn. Yields an index and a width."""
    index = Variable(start)
    for width in widths:
        with repeat(lambda width=width: index.value + width <= stop):  # type: ignore[misc]
            yield (now := index.value), width
            index.value = now + width
