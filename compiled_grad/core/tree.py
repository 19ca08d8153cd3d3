"""Nested tuples, lists, dicts and dataclasses, as their leaves and a structure that can be compared."""

import dataclasses
import functools
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Structure = Any  # None for a leaf, or the container's type, keys and children


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """`is_leaf` is asked of each container."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, is_leaf)


@functools.lru_cache(maxsize=1 << 10)
def _role(kind: type) -> str:
    if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return "sequence"
    is_record = (dataclasses.is_dataclass(kind) or issubclass(kind, UserDict)) and kind.__dictoffset__
    return "mapping" if kind in (dict, OrderedDict) or is_record else "leaf"


def _flatten(tree: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] | None) -> Structure:
    kind: Any = type(tree)
    if (role := _role(kind)) == "leaf" or (is_leaf and is_leaf(tree)):
        leaves.append(tree)
        return None
    if role == "sequence":
        return kind, None, tuple([_flatten(item, leaves, is_leaf) for item in tree])
    items = tree if isinstance(tree, dict) else vars(tree)
    return kind, tuple(items), tuple([_flatten(item, leaves, is_leaf) for item in items.values()])


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_unflatten(child, leaves) for child in children]
    if keys is None:
        return kind(items) if kind in (tuple, list) else kind._make(items)
    if issubclass(kind, dict):
        return kind(zip(keys, items))
    result = object.__new__(kind)
    vars(result).update(zip(keys, items))
    return result


def count_leaves(structure: Structure) -> int:
    return 1 if structure is None else sum(map(count_leaves, structure[2]))
