"""Calls to the training environments' methods. They travel with the weights, as one line of JSON each.

All of a run's calls so far travel together, so a copy that is rebuilt or joins late gets each of them, in order.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlpipe.spec.plain import from_plain, to_plain


@dataclass(frozen=True)
class Call:
    method: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def apply(self, method: Callable[..., Any]) -> None:
        """With arguments of its own, since an environment may keep and change them."""
        method(*copy.deepcopy(self.arguments), **copy.deepcopy(self.options))

    def line(self) -> str:
        """Raises TypeError for an argument that cannot be saved."""
        parts = self.method, to_plain(self.arguments, path="args"), to_plain(self.options, path="kwargs")
        return json.dumps(parts) + "\n"


def read_calls(lines: str) -> list[Call]:
    return [Call(*from_plain(json.loads(line))) for line in lines.splitlines()]
