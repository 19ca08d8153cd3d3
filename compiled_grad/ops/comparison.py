"""Elementwise comparison and logic."""

import math
import operator
from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor
from ..ir.eager.value import Value
from ..ir.errors import ProgramError
from ..ir.primitives import elementwise as prim
from ..ir.types import bool_
from .pointwise import install_operator, on_rounded, pointwise
from .promotion import value_of
from .registry import op


def _comparison(
    name: str, sign: str, compare: Callable[[Value, Value], Value], *aliases: str
) -> Callable[[Any, Any], Tensor]:
    def apply(input: Any, other: Any) -> Tensor:
        return on_rounded(compare, input, other)

    apply.__name__, apply.__doc__ = name, f"Where `input {sign} other`."
    install_operator(name, registered := op(*aliases, inplace=True)(apply), reflected=False)
    return registered


eq = _comparison("eq", "==", prim.eq)
ne = _comparison("ne", "!=", prim.ne, "not_equal")
lt = _comparison("lt", "<", operator.lt, "less")
le = _comparison("le", "<=", operator.le, "less_equal")
gt = _comparison("gt", ">", operator.gt, "greater")
ge = _comparison("ge", ">=", operator.ge, "greater_equal")


def _logical(name: str, compute: Callable[..., Value]) -> None:
    def apply(*operands: Tensor) -> Tensor:
        return pointwise(compute, *operands, dtype=bool_)

    apply.__name__ = f"logical_{name}"
    op(inplace=True, doc=f"The elementwise {name.upper()}, where all but zero counts as true.")(apply)


_logical("and", prim.bit_and)
_logical("or", prim.bit_or)
_logical("xor", prim.bit_xor)
_logical("not", operator.invert)


@op()
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `abs(input - other) <= atol + rtol * abs(other)`."""
    if rtol < 0 or atol < 0:
        raise ProgramError(f"tolerances cannot be negative, and got rtol={rtol} and atol={atol}")
    if not (rtol or atol or equal_nan):
        return eq(input, other)  # exact for large integers too

    def compute(x: Value, y: Value) -> Value:
        gap = prim.absolute(x - y)
        allowed = prim.absolute(y) * value_of(rtol, y.dtype) + value_of(atol, y.dtype)
        close = prim.eq(x, y) | ((gap < math.inf) & (gap <= allowed))
        return close | (prim.ne(x, x) & prim.ne(y, y)) if equal_nan else close

    return pointwise(compute, input, other, to_float=True)


@op()
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds for every element, as a Python bool."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@op()
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes and all elements are equal, as a Python bool."""
    return input.shape == other.shape and bool(eq(input, other).all())
