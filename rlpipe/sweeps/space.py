"""A sweep's search space. Values are kept as text in Hydra's override grammar, so a point is also a command line."""

import contextlib
import functools
import hashlib
import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from rlpipe.config.compose import read_override
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.secrets import redacted
from rlpipe.spec.section import Section

Point = dict[str, str]  # a value for each key

_LONGEST_NAME = 120  # in bytes; wandb cuts groups at 128
_REFERS = re.compile(r"[:/]\$\{oc\.env:\w+\}@$")  # matches a URL whose whole password is an environment variable
MOST_CHECKED = 24  # a sweep with at most this many settings, or a key with this many numbers, is checked in full


class Choices(Section):
    key: str
    values: list[str]
    ordered: bool  # true for a range, in which neighbouring values are similar

    @property
    def size(self) -> float:
        return len(self.values)

    def probes(self) -> list[str]:
        """The values to check.

        For a range or a long list of numbers, these are only the middle one and the two ends.
        """
        if self.ordered or len(self.values) > MOST_CHECKED:
            with contextlib.suppress(ValueError):
                values = sorted(self.values, key=float)
                return [values[len(values) // 2], values[0], values[-1]]
        return self.values


class Interval(Section):
    key: str
    low: float
    high: float
    log: bool
    integer: bool

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.integer else math.inf

    def probes(self) -> list[str]:
        # Dividing by e gives a value that is not a whole number, so a key that needs whole numbers will refuse it.
        inside = self.low + (self.high - self.low) / math.e
        return [self.text(inside) if self.integer else f"{inside:.9g}", self.text(self.low), self.text(self.high)]

    def text(self, value: float) -> str:
        """The value as short text, since it becomes part of a folder's name.

        It is rounded to about a thousandth of the interval's width or, on a log scale, of the value itself.
        """
        if self.integer:
            return str(round(value))
        scale = min(self.high - self.low, value if self.log else math.inf)
        return repr(min(max(round(value, 3 - math.floor(math.log10(scale))), self.low), self.high))


Axis = Choices | Interval


def size(axes: Sequence[Axis]) -> float:
    return math.prod(axis.size for axis in axes)


def grid(axes: Sequence[Axis]) -> Iterator[Point]:
    """Every point of a finite space. The last key changes fastest."""
    columns = [
        axis.values if isinstance(axis, Choices) else [str(n) for n in range(int(axis.low), int(axis.high) + 1)]
        for axis in axes
    ]
    for values in itertools.product(*columns):
        yield {axis.key: value for axis, value in zip(axes, values, strict=True)}


def probes(axes: Sequence[Axis]) -> list[Point]:
    """A few points that represent the space: a base point, and copies of it with one key at another choice or bound."""
    base = {axis.key: axis.probes()[0] for axis in axes}
    others = [(axis.key, value) for axis in axes for value in dict.fromkeys(axis.probes()) if value != base[axis.key]]
    return [base, *(base | {key: value} for key, value in others)]


def overrides_of(point: Point) -> list[str]:
    return [f"{key}={value}" for key, value in point.items()]


def shown_value(key: str, text: str) -> str:
    """An override's value, with a placeholder for each credential that is written out in it."""
    try:
        plain: Any = read_override(f"{key}={text}").value()
    except ConfigError:  # the text lists several values, or is malformed
        plain = text
    for name in reversed(path := key.lstrip("+~").split(".")):
        plain = {name: plain}
    if (hidden := redacted(plain)) == plain:
        return text
    value: Any = functools.reduce(operator.getitem, path, hidden)
    return value if isinstance(value, str) else yaml.safe_dump(value, default_flow_style=True, width=math.inf).strip()


def shown_override(override: str) -> str:
    key, equals, text = override.partition("=")
    return without_passwords(key + equals + shown_value(key, text))


def name_of(point: Point) -> str:
    """A name such as `algorithm=r2d2,seed=1`, using only characters that any file system or object store accepts."""
    pairs = (key.lstrip("+") + "=" + value.strip("'\"[]<>") for key, value in point.items())
    return shorten(",".join(re.sub(r"[^\w.=+-]+", "_", without_passwords(pair)) for pair in pairs))


def shorten(name: str) -> str:
    data = name.encode()
    if len(data) <= _LONGEST_NAME:
        return name
    return f"{data[: _LONGEST_NAME - 9].decode(errors='ignore')}-{hashlib.sha256(data).hexdigest()[:8]}"


def without_passwords(text: str) -> str:
    """Remove the password from any Redis URL in the text, since overrides are saved and printed.

    The password may come before the host or as a query option. A reference to an environment variable is kept.
    """

    def bare(url: re.Match[str]) -> str:
        return url[0] if _REFERS.search(url[0]) else f"{url[1]}://{url[2] + '@' if url[2] else ''}"

    text = re.sub(r"\b(rediss?|unix)://([^\s:@]+:)?\S*@", bare, text)
    return re.sub(r"""(?<=[?&]password=)(?!\$\{oc\.env:)[^\s&'"]+""", "", text)
