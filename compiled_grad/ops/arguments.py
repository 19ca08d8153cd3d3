"""Dimensions and sizes as PyTorch's functions accept them."""

import operator
from collections.abc import Sequence
from typing import Any

from ..ir.errors import ArgumentTypeError, ProgramError, RangeError
from ..ir.sizes import Symbolic
from ..ir.types import bool_


def integer(number: Any) -> Any:
    if type(number) is int:
        return number
    if getattr(number, "dtype", None) is bool_:
        raise ArgumentTypeError("expected an integer, and got a boolean tensor")
    try:
        return number if isinstance(number, Symbolic) else operator.index(number)
    except TypeError:
        raise ArgumentTypeError(f"expected an integer, and got {type(number).__name__}") from None


def axis_of(dim: int, ndim: int) -> int:
    """A 0-d tensor takes dimensions as if it had one."""
    dim, ndim = int(integer(dim)), max(ndim, 1)
    if not -ndim <= dim < ndim:
        raise RangeError(f"dimension {dim} is out of range: expected one in [{-ndim}, {ndim - 1}]")
    return dim % ndim


def axes_of(dims: Any, ndim: int) -> list[int]:
    axes = [axis_of(dim, ndim) for dim in (dims if isinstance(dims, tuple | list | range) else [dims])]
    if len(set(axes)) < len(axes):
        raise ProgramError(f"a dimension appears more than once in {dims}")
    return axes if ndim else []


def integers(given: Sequence[Any]) -> tuple[Any, ...]:
    """The integers of `f(2, 3)` or of `f((2, 3))`."""
    if len(given) == 1 and isinstance(given[0], tuple | list):
        given = given[0]
    return tuple(map(integer, given))


def shape_of(given: Sequence[Any]) -> tuple[Any, ...]:
    shape = integers(given)
    if any(size < 0 for size in shape):
        raise ProgramError(f"the shape {shape} has a negative size")
    return tuple(map(extent, shape))


def extent(size: Any) -> Any:
    """A size, or 0 if it is less. One that stays symbolic is then known to be 1 or more."""
    return size if size > 0 else 0


def repeated(given: Any, count: int) -> tuple[Any, ...]:
    """One value for each of `count` dimensions."""
    values = tuple(given) if isinstance(given, tuple | list) else (given,)
    if len(values) not in (1, count):
        raise ProgramError(f"expected one value or {count}, and got {values}")
    return values if len(values) == count else values * count
