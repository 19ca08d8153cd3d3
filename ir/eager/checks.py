"""Run-time checks that go before the primitives which would otherwise clamp an index or divide by zero."""

from typing import Any

from ..context import context
from ..errors import RangeError
from ..graph import Node
from ..primitives.control import check
from ..primitives.elementwise import eq, maximum, where
from ..primitives.memory import copy
from ..primitives.reductions import amax
from ..types import bool_, int64
from .value import Value, full

_LOWEST = -(2**63)


def require_none(wrong: Value, message: str, kind: str = "runtime") -> None:
    """A run-time check that no element is true."""
    if context.graph is None and not wrong.data.any():
        return
    found = amax(wrong, axes=tuple(range(len(wrong.shape)))).reshape(())
    check(~found, full(0, int64), kind=kind, message=message)


def require_divisor(divisor: Value) -> None:
    require_none(eq(divisor, 0), "ZeroDivisionError: integer division by zero")


def checked(index: Value, size: Any, what: str, wrap_negative: bool = True) -> Value:
    """The index as positions from 0, after a run-time check. `what` ends "index 9 is out of bounds for"."""
    if index.dtype.is_floating_point or index.dtype is bool_:
        raise RangeError(f"indices must be integers, and these are {index.type}")
    index = index.cast(int64)
    if (
        context.graph is None
        and (positions := index.data).size
        and 0 <= positions.min() <= positions.max() < size
    ):
        return copy(index) if wrap_negative else index
    outside = (index < (-size if wrap_negative else 0)) | (index >= size)
    worst = where(outside, maximum(index, _LOWEST + 1), _LOWEST)
    worst = amax(worst, axes=tuple(range(len(index.shape)))).reshape(())
    check(eq(worst, _LOWEST), worst, kind="index", message=f"index {{detail}} is out of bounds for {what}")
    return where(index < 0, index + size, index) if wrap_negative else index


def operands_to_check(node: Node) -> range:
    """The positions of the node's indices, or of its integer divisor."""
    first = node.primitive.first_checked
    if first is None or (node.is_elementwise and node.type.dtype.is_floating_point):
        return range(0)
    return range(first, len(node.args))
