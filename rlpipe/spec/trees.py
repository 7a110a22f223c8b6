"""Batches and losses as pytrees: nests of dataclasses, tuples and dicts, with tensors for leaves."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import optree

_NAMESPACE = "rlpipe"
_NUMBERS = int, float
T = TypeVar("T")


def node(kind: type[T]) -> type[T]:
    """A decorator that registers a dataclass as a pytree node."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    optree.register_pytree_node(
        kind,  # type: ignore[arg-type]
        lambda value: (tuple(vars(value).values()), None),
        lambda _, children: kind(**dict(zip(names, children, strict=True))),  # type: ignore[arg-type, return-value]
        namespace=_NAMESPACE,
    )
    return kind


def tensors_of(tree: Any) -> list[Any]:
    return [leaf for leaf in optree.tree_leaves(tree, namespace=_NAMESPACE) if not isinstance(leaf, _NUMBERS)]


def map_tensors(change: Callable[[Any], Any], tree: Any) -> Any:
    return optree.tree_map(lambda leaf: change(leaf) if _is_tensor(leaf) else leaf, tree, namespace=_NAMESPACE)


def join_tensors(join: Callable[[tuple[Any, ...]], Any], *trees: Any) -> Any:
    """Apply `join` to the tensors at the same place in each tree. Plain numbers are counts, and are added up."""
    return optree.tree_map(lambda *xs: join(xs) if _is_tensor(xs[0]) else sum(xs), *trees, namespace=_NAMESPACE)


def split_tensors(tree: Any, count: int) -> list[Any]:
    """Split a tree into `count` trees along the first axis of each tensor. The pieces are views."""
    leaves: list[Any]
    leaves, structure = optree.tree_flatten(tree, namespace=_NAMESPACE)
    return [structure.unflatten(own) for own in zip(*(leaf.tensor_split(count) for leaf in leaves), strict=True)]


def _is_tensor(leaf: Any) -> bool:
    return not isinstance(leaf, _NUMBERS)
