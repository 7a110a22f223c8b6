"""Calls to the training environments' methods. Each is one line of JSON, which is sent along with the weights.

Every message holds all of the run's calls so far, so that a copy which is rebuilt or joins late gets each of them, in
order.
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
        """Call `method` with a copy of the arguments, since an environment may keep and change them."""
        method(*copy.deepcopy(self.arguments), **copy.deepcopy(self.options))

    def line(self) -> str:
        """The call as one line of JSON. Raises TypeError for an argument that cannot be saved."""
        parts = self.method, to_plain(self.arguments, path="args"), to_plain(self.options, path="kwargs")
        return json.dumps(parts) + "\n"


def read_calls(lines: str) -> list[Call]:
    return [Call(*from_plain(json.loads(line))) for line in lines.splitlines()]
