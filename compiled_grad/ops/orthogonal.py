"""Orthogonal polynomials, by their recurrences of three terms."""

from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value, full, with_derivative
from ..ir.primitives.elementwise import trunc, where
from ..ir.sizes import Size
from ..ir.types import broadcast_shapes, int64
from .iteration import anywhere, for_each
from .pointwise import pointwise
from .transcendental import no_derivative

Recurrence = Callable[[Value, Value, Value, Value], Value]  # from x, k, P[k] and P[k - 1] to P[k + 1]
_HIGHEST = 1 << 20


def family(
    recurrence: Recurrence, before: Callable[[Value], Any] = lambda x: 0, shifted: bool = False
) -> Callable[[Any, Any], Tensor]:
    """`before` gives P[-1]. A shifted family is for x from 0 to 1."""

    def step(k: Size, left: Value, now: Value, last: Value, x: Value) -> list[Value]:
        following = recurrence(x, full(k, int64).cast(x.dtype), now, last)
        return [left - 1, where(left > 0, following, now), where(left > 0, now, last)]

    def compute(given: Value, degree: Value, known: int | None) -> Value:
        shape, degree = broadcast_shapes(given.shape, degree.shape), trunc(degree.with_step(None))
        x, ones = (2 * given - 1 if shifted else given), full(1, given.dtype, shape)
        if known is not None:
            return for_each(known, step, degree, ones, ones * before(x), given=[x])[1]
        require_none(degree > _HIGHEST, f"a polynomial's degree is at most {_HIGHEST:,}")
        x = x.with_step(None)
        ends = for_each(
            _HIGHEST,
            step,
            degree,
            ones,
            ones * before(x),
            given=[x],
            holds=lambda left, *_: anywhere(left > 0),
        )
        return with_derivative("polynomial", where(degree >= 0, ends[1], 0), [given], _refuse)

    def polynomial(input: Any, n: Any) -> Tensor:
        known = n if isinstance(n, int) and 0 <= n <= _HIGHEST else None
        return pointwise(lambda x, degree: compute(x, degree, known), input, n, to_float=True)

    return polynomial


def _refuse(g: Value) -> Value:
    no_derivative("a polynomial whose degree is not a Python integer")


def chebyshev(x: Value, k: Value, now: Value, last: Value) -> Value:
    return 2 * x * now - last
