"""The parts of a float, and the floats next to it, by arithmetic alone."""

from typing import NamedTuple

from ..core.tensor import Tensor, wrap
from ..ir.eager.value import Value, with_derivative
from ..ir.primitives.elementwise import absolute, eq, ne, where
from ..ir.types import broadcast_shapes, int32
from .floats import finfo, is_infinite, is_nan, negated_where, zero_gradient
from .formats import order_like
from .promotion import result_type, value_of, working
from .reductions import require_float
from .registry import op


class Parts(NamedTuple):
    """What `frexp` returns."""

    mantissa: Tensor
    exponent: Tensor


@op()
def frexp(input: Tensor) -> Parts:
    """A mantissa whose size is from 0.5 up to 1, and the power of two that it must be multiplied by."""
    require_float(input.dtype, "frexp")
    x = input.to(working(input.dtype))
    size = x.detach().abs()
    is_ordinary = size.isfinite() & (size > 0)
    guess = size.log2().floor().where(is_ordinary, 0).to(int32)  # the logarithm may have rounded up
    exponent = guess + (is_ordinary & (size.ldexp(-guess) >= 1))
    return Parts(x.ldexp(-exponent).to(input.dtype), exponent)


def _next_up(x: Value) -> Value:
    """Rump, Zimmermann, Boldo and Melquiond: a step of just over half a unit rounds to the neighbour."""
    limits, size = finfo(x.dtype), absolute(x)
    unit, least = limits.eps / 2, limits.tiny * limits.eps
    is_small = size < least / unit**2 / 2  # there the step itself would round
    scaled = where(is_small, x / unit, x)
    moved = scaled + where(size < least / unit, least / unit, absolute(scaled) * (unit * (1 + 2 * unit)))
    moved = where(is_small, moved * unit, moved)
    return where(is_infinite(x), limits.min, where(eq(moved, 0), -0.0, moved))


@op(inplace=True)
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The float next to `input`, in the direction of `other`."""
    require_float(dtype := result_type(input, other), "nextafter")
    operands = [value_of(x, dtype) for x in (input, other)]
    x, y = (value.with_step(None) for value in operands)
    moved = negated_where(y < x, _next_up(negated_where(y < x, x)))
    moved = where(is_nan(x) | is_nan(y), x + y, where(eq(x, y), y, moved))
    moved = with_derivative(
        "nextafter", moved, operands, lambda g, x, y: where(ne(x, y), g, 0), zero_gradient
    )
    return wrap(moved, order_like(broadcast_shapes(x.shape, y.shape), [z.layout for z in operands]))
