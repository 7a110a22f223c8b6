"""Rules for operators that read or write at the positions in an index tensor."""

import functools
from collections.abc import Sequence

import torch

from rlpipe.engine.kernels import indexing
from rlpipe.engine.kernels.pointwise import copy, scalar
from rlpipe.engine.plan import Plan
from rlpipe.engine.rules.registry import RULES, need, rule
from rlpipe.engine.views import View


@rule("gather")
def _gather(plan: Plan, out: View, x: View, dim: int, index: View, *, sparse_grad: bool = False) -> None:
    need(x.shape and len(x.shape) == len(index.shape))
    indexing.gather(plan, out, x, dim, index)


@rule("index_select")
def _index_select(plan: Plan, out: View, x: View, dim: int, index: View, wraps: bool = False) -> None:
    need(x.shape and len(index.shape) == 1)
    for _ in x.shape[dim % len(x.shape) + 1 :]:
        index = index.unsqueeze(-1)
    indexing.gather(plan, out, x, dim, index, wraps)


@rule("index")
def _index(plan: Plan, out: View, x: View, indices: Sequence[View | None]) -> None:
    given = [(dim, index) for dim, index in enumerate(indices) if index]
    need(len(given) == 1 and given[0][1].dtype in (torch.int64, torch.int32))
    _index_select(plan, out, x, *given[0], wraps=True)


def _scatter(adds: bool, plan: Plan, out: View, x: View, dim: int, index: View, source: View | float) -> None:
    need(x.shape and len(x.shape) == len(index.shape))
    if out != x:
        copy(plan, out, x)
    indexing.scatter(plan, out, dim, index, source if isinstance(source, View) else scalar(source, out.dtype), adds)


RULES |= {"scatter": functools.partial(_scatter, False), "scatter_add": functools.partial(_scatter, True)}
