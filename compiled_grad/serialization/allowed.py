"""The classes and functions that a checkpoint may name. Loading looks among those, and imports nothing."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from .. import nn
from ..ir.context import printable
from ..ir.errors import ProgramError
from ..ops import FUNCTIONS

_added: list[Any] = []


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` make objects of these classes, and refer to these functions."""
    _added.extend(safe_globals)


def get_safe_globals() -> list[Any]:
    """The classes and functions that `add_safe_globals` has allowed."""
    return list(_added)


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """`add_safe_globals`, for the length of a `with` block."""
    add_safe_globals(items := list(safe_globals))
    try:
        yield
    finally:
        for item in items:
            _added.remove(item)


@functools.cache
def _public() -> dict[str, Any]:
    """Ours go by their public names, which outlast the files that define them."""
    layers = {f"nn.{name}": getattr(nn, name) for name in nn.modules.__all__}
    return (
        layers
        | {f"nn.functional.{name}": getattr(nn.functional, name) for name in nn.functional.__all__}
        | FUNCTIONS
    )


def name_of(item: Any) -> str:
    return next(
        (name for name, x in _public().items() if x is item), f"{item.__module__}.{item.__qualname__}"
    )


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield from (subclass, *_subclasses(subclass))


def look_up(name: str, any_module: bool) -> Any:
    if name in _public():
        return _public()[name]
    modules = (x for x in _subclasses(nn.Module) if any_module or x.__module__.startswith(f"{nn.__name__}."))
    for item in reversed([*modules, *_added]):  # the latest of that name
        if f"{item.__module__}.{item.__qualname__}" == name:
            return item
    raise ProgramError(
        f"the file needs `{printable(name)}`, which `load` has not been told to trust",
        help="if you trust the file, load it inside `with serialization.safe_globals([that]):`",
    )
