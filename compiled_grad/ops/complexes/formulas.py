"""Functions of a complex number, in forms that neither cancel nor overflow before their result does.

Each branch of a formula is analytic in the two parts, so its real gradient is the right one, at any order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...core.tensor import Tensor
from ...ir.primitives import elementwise as prim
from ...ir.types import bool_
from ..arithmetic import where
from ..pointwise import pointwise


@dataclass(frozen=True)
class Parts:
    """Complex numbers, as two real tensors that broadcast."""

    real: Tensor
    imag: Tensor
    is_real: bool = False  # whether the imaginary part is known to be 0

    def __add__(self, other: Parts) -> Parts:
        return Parts(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Parts) -> Parts:
        return Parts(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> Parts:
        return Parts(-self.real, -self.imag)

    def __mul__(self, other: Parts) -> Parts:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Parts(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Parts) -> Parts:
        """By Smith's method, which squares nothing."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        if other.is_real:
            return Parts(a / c, b / c)
        is_flat = c.abs() >= d.abs()
        large, small = where(is_flat, c, d), where(is_flat, d, c)
        x, y = where(is_flat, a, b), where(is_flat, b, -a)
        ratio = where(large == 0, 0, small / large)
        size, turned = large + small * ratio, where(is_flat, ratio, -ratio)
        return Parts((x + y * turned) / size, (y - x * turned) / size)

    def scaled(self, factor: float) -> Parts:
        return Parts(self.real * factor, self.imag * factor)

    def shifted(self, term: float) -> Parts:
        """Unlike a sum, it keeps the sign of a zero, which says on which side of a cut a number lies."""
        return Parts(self.real + term, self.imag)

    def conj(self) -> Parts:
        return Parts(self.real, -self.imag)

    def times_i(self) -> Parts:
        return Parts(-self.imag, self.real)

    def over_i(self) -> Parts:
        return Parts(self.imag, -self.real)

    def is_zero(self) -> Tensor:
        return (self.real == 0) & (self.imag == 0)

    def constant(self, value: float) -> Parts:
        return Parts(self.real.new_full((), value), self.real.new_zeros(()), True)


def choose(condition: Tensor, x: Parts, y: Parts) -> Parts:
    return Parts(where(condition, x.real, y.real), where(condition, x.imag, y.imag))


def _times(exact: Tensor, large: Tensor) -> Tensor:
    """Zero where the first is, even if the second has overflowed."""
    return pointwise(prim.scale, exact, large)


def magnitude(z: Parts) -> Tensor:
    """As in PyTorch, its gradient at 0 is 0."""
    return where(z.is_zero(), 0, z.real.hypot(z.imag))


def angle(z: Parts) -> Tensor:
    return z.imag.atan2(z.real)


def sgn(z: Parts) -> Parts:
    size = magnitude(z)
    return choose(size == 0, z.constant(0), Parts(z.real / size, z.imag / size))


def reciprocal(z: Parts) -> Parts:
    return z.constant(1) / z


def sqrt(z: Parts) -> Parts:
    is_left, is_below = z.real < 0, z.imag.signbit()
    large = (z.real.hypot(z.imag) * 0.5 + where(is_left, -z.real, z.real) * 0.5).sqrt()
    large = where(z.imag.isinf(), math.inf, large)
    small = where((large == 0) | z.imag.isinf(), z.imag, z.imag / (2 * large))
    left = Parts(small, large)
    return choose(is_left, choose(is_below, -left, left), Parts(large, small))


def exp(z: Parts) -> Parts:
    size = z.real.exp()
    return Parts(z.imag.cos() * size, _times(z.imag.sin(), size))


def expm1(z: Parts) -> Parts:
    return Parts(z.real.expm1() * z.imag.cos() - 2 * (z.imag * 0.5).sin() ** 2, exp(z).imag)


def log(z: Parts) -> Parts:
    return Parts(z.real.hypot(z.imag).log(), angle(z))


def log1p(z: Parts) -> Parts:
    x, y, whole = z.real, z.imag, log(z.shifted(1))
    return Parts(where(x.abs() + y.abs() < 0.5, 0.5 * (x * (2 + x) + y * y).log1p(), whole.real), whole.imag)


def logaddexp(x: Parts, y: Parts) -> Parts:
    small, large = choose(x.real < y.real, x, y), choose(x.real < y.real, y, x)
    return choose(small.real == -math.inf, large, large + log1p(exp(small - large)))


def power(z: Parts, exponent: Parts) -> Parts:
    result = exp(exponent * log(z))
    result = choose(z.is_zero() & (exponent.real > 0), z.constant(0), result)
    return choose(z.is_zero() & exponent.is_zero(), z.constant(1), result)


def whole_power(z: Parts, count: int) -> Parts:
    if count < 0:
        return reciprocal(whole_power(z, -count))
    if count < 2:
        return z if count else choose(z.real.new_ones((), dtype=bool_), z.constant(1), z)
    half = whole_power(z, count // 2)
    return half * half * z if count % 2 else half * half


def sinh(z: Parts) -> Parts:
    return Parts(z.imag.cos() * z.real.sinh(), _times(z.imag.sin(), z.real.cosh()))


def cosh(z: Parts) -> Parts:
    return Parts(z.imag.cos() * z.real.cosh(), _times(z.imag.sin(), z.real.sinh()))


def tanh(z: Parts) -> Parts:
    level, flat, sine, cosine = z.real.tanh(), 1 / z.real.cosh(), z.imag.sin(), z.imag.cos()
    size = cosine**2 + (level * sine) ** 2
    return Parts(level / size, sine * cosine * flat * flat / size)


def sin(z: Parts) -> Parts:
    return sinh(z.times_i()).over_i()


def sigmoid(z: Parts) -> Parts:
    is_left = z.real < 0
    small = exp(choose(is_left, z, -z))
    return choose(is_left, small, z.constant(1)) / small.shifted(1)


def sinc(z: Parts) -> Parts:
    turn = z.scaled(math.pi)
    square, series = turn * turn, z.constant(1)
    for divisor in (72, 42, 20, 6):  # near zero the quotient's derivatives cancel
        series = (square * series).scaled(-1 / divisor).shifted(1)
    return choose(magnitude(turn) < 0.1, series, sin(turn) / turn)


# The inverse functions are Kahan's, from "Branch cuts for complex elementary functions".


def asin(z: Parts) -> Parts:
    a, b = sqrt((-z).shifted(1)), sqrt(z.shifted(1))
    return Parts(z.real.atan2((a * b).real), (a.real * b.imag - a.imag * b.real).asinh())


def acos(z: Parts) -> Parts:
    a, b = sqrt((-z).shifted(1)), sqrt(z.shifted(1))
    return Parts(2 * a.real.atan2(b.real), (b.real * a.imag - b.imag * a.real).asinh())


def acosh(z: Parts) -> Parts:
    a, b = sqrt(z.shifted(-1)), sqrt(z.shifted(1))
    return Parts((a.real * b.real + a.imag * b.imag).asinh(), 2 * a.imag.atan2(b.real))


def atanh(z: Parts) -> Parts:
    return (log1p(z) - log1p(-z)).scaled(0.5)
