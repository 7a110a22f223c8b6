"""The table of rules, and how a rule says that it does not apply."""

from collections.abc import Callable
from typing import Any

import torch

from rlpipe.engine.plan import Unsupported
from rlpipe.engine.views import views_in

Rule = Callable[..., None]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def need(condition: Any) -> None:
    if not condition:
        raise Unsupported


def need_float32(*nest: Any) -> None:
    need(all(view.dtype == torch.float32 for view in views_in(nest)))
