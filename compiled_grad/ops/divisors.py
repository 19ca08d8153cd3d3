"""Common divisors and multiples of integers."""

from ..ir.eager.value import Value
from ..ir.errors import ProgramError
from ..ir.primitives.elementwise import absolute, eq, ne, rem, where
from ..ir.sizes import Size
from ..ir.types import bool_, broadcast_shapes
from .iteration import anywhere, for_each
from .pointwise import binary
from .registry import op

_MOST_STEPS = 93  # for neighbouring Fibonacci numbers of 64 bits


def gcd(x: Value, y: Value) -> Value:
    """The greatest common divisor."""
    if x.dtype.is_floating_point or x.dtype is bool_:
        raise ProgramError(f"common divisors need integers, and got {x.dtype.name}")

    def step(_: Size, x: Value, y: Value) -> list[Value]:
        return [where(eq(y, 0), x, y), rem(x, where(eq(y, 0), 1, y))]

    start = (z.expand(broadcast_shapes(x.shape, y.shape)) for z in (x, y))
    return absolute(for_each(_MOST_STEPS, step, *start, holds=lambda _, y: anywhere(ne(y, 0)))[0])


def lcm(x: Value, y: Value) -> Value:
    """The least common multiple."""
    divisor = gcd(x, y)
    return absolute(x / where(eq(divisor, 0), 1, divisor) * y)


op(inplace=True)(binary(gcd))
op(inplace=True)(binary(lcm))
