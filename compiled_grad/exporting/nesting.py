"""How tensors nest in a function's Python arguments and results, in a form that JSON can hold.

A nesting is ["tensor"], ["constant", value], ["tuple" or "list", items] or ["dict", [[key, item], ...]].
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ..ir.errors import ArgumentError

TENSOR = ["tensor"]


def names(nesting: Any, name: str) -> list[str]:
    """A name for each tensor, such as `batch.image`."""
    match nesting:
        case ["tensor"]:
            return [name]
        case ["tuple" | "list" | "dict" as kind, items]:
            pairs = items if kind == "dict" else enumerate(items)
            return [found for key, item in pairs for found in names(item, f"{name}.{key}")]
    return []


def fill(nesting: Any, tensors: Iterator[Any]) -> Any:
    match nesting:
        case ["tensor"]:
            return next(tensors)
        case ["dict", items]:
            return {key: fill(item, tensors) for key, item in items}
        case ["tuple" | "list" as kind, items]:
            return (tuple if kind == "tuple" else list)(fill(item, tensors) for item in items)
    return nesting[1]


def take(nesting: Any, value: Any, name: str) -> list[Any]:
    """What stands in `value` at the places of the tensors."""
    match nesting:
        case ["tensor"]:
            return [value]
        case ["constant", constant]:
            if type(value) is not type(constant) or value != constant:
                raise ArgumentError(f"`{name}` was {constant!r} at export, and cannot be {value!r} now")
            return []
        case ["dict", pairs]:
            if not isinstance(value, Mapping) or value.keys() != dict(pairs).keys():
                raise ArgumentError(f"`{name}` must be a dict with the keys {list(dict(pairs))}")
        case [_, items]:
            if not isinstance(value, tuple | list) or len(value) != len(items):
                raise ArgumentError(f"`{name}` must be a tuple or a list of {len(items)}")
            pairs = enumerate(items)
    return [found for key, item in pairs for found in take(item, value[key], f"{name}.{key}")]
