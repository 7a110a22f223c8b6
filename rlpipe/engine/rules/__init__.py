"""How each of torch's operators becomes native steps.

A rule is called with the plan, the operator's results, and then the operator's own arguments, with views in the
place of tensors. It raises Unsupported for a case that it does not cover, and torch then runs that call.
"""

from rlpipe.engine.rules import arithmetic, copies, indexing, layers
from rlpipe.engine.rules.registry import RULES

__all__ = ["RULES", "arithmetic", "copies", "indexing", "layers"]  # importing a module adds its rules
