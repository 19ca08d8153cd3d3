"""How a primitive is registered, and how its type rule refuses."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..eager.history import Rule
from ..eager.value import Value, apply
from ..errors import ProgramError
from ..graph import PRIMITIVES, Primitive
from ..types import Type

Op = Callable[..., Value]


def define(
    name: str,
    infer: Callable[..., Type],
    evaluate: Callable[..., Any],
    *derivatives: Rule | None,
    **traits: Any,
) -> Op:
    """Register a `Primitive`, and return a function that applies it to values."""
    PRIMITIVES[name] = Primitive(infer, evaluate, derivatives, **traits)
    return partial(apply, name)


def require(holds: bool, op: str, what: str, *found: object) -> None:
    if not holds:
        raise ProgramError(f"`{op}` needs {what}, and got {' and '.join(map(str, found))}")
