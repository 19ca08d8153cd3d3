"""Nested tuples, lists, dicts and dataclasses, as their leaves and a structure that can be compared."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

Structure = Any  # None for a leaf, or the container's type, keys and children


def containers(tree: Any) -> list[Any]:
    """The lists and dicts in it, in a fixed order."""
    if type(tree) not in (tuple, list, dict, OrderedDict):
        return []
    found = [] if type(tree) is tuple else [tree]
    for child in tree.values() if isinstance(tree, dict) else tree:
        found += containers(child)
    return found


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


@functools.lru_cache(maxsize=1 << 10)
def _role(kind: type) -> str:
    if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return "sequence"
    is_record = dataclasses.is_dataclass(kind) and kind.__dictoffset__
    return "mapping" if kind in (dict, OrderedDict) or is_record else "leaf"


def _flatten(tree: Any, leaves: list[Any]) -> Structure:
    kind: Any = type(tree)
    if (role := _role(kind)) == "sequence":
        return kind, None, tuple([_flatten(item, leaves) for item in tree])
    if role == "mapping":
        items = tree if isinstance(tree, dict) else vars(tree)
        return kind, tuple(items), tuple([_flatten(item, leaves) for item in items.values()])
    leaves.append(tree)
    return None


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
