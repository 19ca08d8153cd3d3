"""Special functions that are sums: Hurwitz's zeta and the incomplete gamma."""

import math
from typing import Any, NoReturn

from ..core.tensor import Tensor
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value, apply, full
from ..ir.errors import ProgramError, UnsupportedError
from ..ir.primitives.elementwise import absolute, eq, exp, floor, log, log1p, ne, scale, sqrt, where
from ..ir.sizes import Size
from ..ir.types import bool_, broadcast_shapes, int64
from .arguments import integer
from .floats import finfo, negated_where
from .iteration import anywhere, for_each
from .pointwise import binary, differentiated, pointwise
from .registry import function, method, op
from .special import ASYMPTOTIC, BERNOULLI, digamma, lgamma, polynomial

_MOST_TERMS = 1 << 24  # the incomplete gamma takes some multiple of √a


def no_derivative(what: str) -> NoReturn:
    raise UnsupportedError(f"there is no derivative of {what}", help="detach() it")


def _zeta_of_positive(s: Value, q: Value) -> Value:
    """Some terms, and the rest by the Euler-Maclaurin formula."""
    far = q + ASYMPTOTIC
    total, factor = far / (s - 1) + 0.5, s / far
    for n, number in BERNOULLI.items():
        total += factor * (number / math.factorial(n))
        factor *= (s + (n - 1)) / far * ((s + n) / far)
    power = apply("pow", far, -s)
    total = where(eq(power, 0), apply("pow", far, 1 - s) / (s - 1), total * power)
    for k in reversed(range(ASYMPTOTIC)):
        total += apply("pow", q + k, -s)
    return total


@differentiated(
    lambda g: no_derivative("zeta by its exponent"), lambda g, x, y: scale(g, -x * zeta(x + 1, y))
)
def zeta(s: Value, q: Value) -> Value:
    whole = floor(q)
    fraction, is_odd = q - whole, ne(floor(s / 2) * 2, s)
    below = _zeta_of_positive(s, 1 - fraction) - _zeta_of_positive(s, 1 - q)  # the terms before 0
    result = _zeta_of_positive(s, where(q > 0, q, fraction))
    result = where(q > 0, result, where(eq(s, floor(s)), result + negated_where(is_odd, below), math.nan))
    return where(s < 1, math.nan, where(eq(s, 1) | ((q <= 0) & eq(q, whole)), math.inf, result))


@function()
def polygamma(n: int, input: Tensor) -> Tensor:
    """The derivative of order `n` of `digamma`."""
    if (n := integer(n)) < 0:
        raise ProgramError(f"polygamma needs an order of 0 or more, not {n}")
    factor = (-1) ** (n + 1) * (float(math.factorial(n)) if n <= 170 else math.inf)
    return pointwise(
        lambda x: zeta(full(n + 1, x.dtype), x) * factor if n else digamma(x), input, to_float=True
    )


def _polygamma_method(input: Tensor, n: int) -> Tensor:
    """The derivative of order `n` of `digamma`."""
    return polygamma(n, input)


_polygamma_method.__name__ = "polygamma"
method(inplace=True)(_polygamma_method)


@op(inplace=True)
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `p`."""
    if integer(p) < 1:
        raise ProgramError(f"mvlgamma needs a dimension of 1 or more, not {p}")

    def compute(x: Value) -> Value:
        return sum((lgamma(x - k / 2) for k in range(p)), full(p * (p - 1) / 4 * math.log(math.pi), x.dtype))

    return pointwise(compute, input, to_float=True).contiguous()


def _gamma_weight(a: Value, x: Value) -> Value:
    """x^a exp(-x) / Γ(a). For a large `a` its logarithm's terms cancel, within Stirling's series."""
    gap = (x - a) / a
    excess = where(absolute(gap) < 0.5, log1p(gap), log(x / a)) - gap
    series = polynomial(1 / (a * a), [b / (n * (n - 1)) for n, b in BERNOULLI.items()]) / a
    return where(
        a < ASYMPTOTIC, exp(a * log(x) - x - lgamma(a)), exp(a * excess - series) * sqrt(a / math.tau)
    )


def _is_lower(a: Value, x: Value) -> Value:
    """Which fraction converges sooner. Neither then starts with a denominator near 0."""
    return (x < a) | (x < 0.9)


def gamma_tail(a: Value, x: Value) -> tuple[Value, Value, Value]:
    """Whether it is the lower tail, that tail over its weight, and the derivative of this ratio by `a`.

    Both tails are continued fractions 1 / (b0 + c1 / (b1 + ...)), which Lentz's method takes from the front.
    """
    shape, eps = broadcast_shapes(a.shape, x.shape), finfo(a.dtype).eps
    a, x = a.expand(shape), x.expand(shape)

    def term(k: Size, *values: Value) -> list[Value]:
        is_busy, ratio, slope, above, above_slope, below, below_slope, a, x = values
        n, is_lower = full(k + 1, int64).cast(a.dtype), _is_lower(a, x)
        half = floor(n / 2)
        is_even = eq(half * 2, n)
        c = where(is_lower, where(is_even, half * x, -(a + half) * x), n * (a - n))
        c_slope = where(is_lower, where(is_even, 0, -x), n)
        b, b_slope = where(is_lower, a + n, x - a + (2 * n + 1)), is_lower.cast(a.dtype) * 2 - 1
        above, above_slope = (
            1 / (b + c * above),
            (b_slope + c_slope * above + c * above_slope) / (b + c * above),
        )
        below, below_slope = (
            1 / (b + c * below),
            (b_slope + c_slope * below + c * below_slope) / (b + c * below),
        )
        factor, change = above / below, below_slope - above_slope  # the second, of the first's logarithm
        goes_on = (absolute(factor - 1) > 2 * eps) | (
            absolute(change) > 8 * eps * (absolute(slope) + absolute(above_slope))
        )
        totals = where(is_busy, ratio * factor, ratio), where(is_busy, slope + change, slope)
        return [is_busy & goes_on, *totals, above, -above * above_slope, below, -below * below_slope]

    is_lower = _is_lower(a, x)
    first = 1 / where(is_lower, a, x - a + 1)
    slope, zeros = negated_where(is_lower, first), full(0, a.dtype, shape)
    start = full(True, bool_, shape), first, slope, first, first * slope, zeros, zeros
    is_busy, ratio, slope, *_ = for_each(_MOST_TERMS, term, *start, given=[a, x], holds=anywhere)
    require_none(is_busy, "the incomplete gamma function did not converge")
    return is_lower, ratio, ratio * slope


def _regularized(a: Value, x: Value, lower: bool) -> Value:
    is_lower, ratio, _ = gamma_tail(a, x)
    tail = ratio * _gamma_weight(a, x)
    is_all, is_none = eq(a, 0) | eq(x, math.inf), eq(x, 0) | eq(a, math.inf)
    result = where(eq(is_lower, lower), tail, 1 - tail)
    result = where(is_all, float(lower), where(is_none, float(not lower), result))
    is_valid = (a >= 0) & (x >= 0) & ~(is_all & is_none & eq(a, x))
    return where(is_valid, result, math.nan)


def _by_shape(g: Value) -> Any:
    no_derivative("the incomplete gamma function by its first operand")


def _density(a: Value, x: Value) -> Value:
    return exp((a - 1) * log(x) - x - lgamma(a))


@differentiated(_by_shape, lambda g, x, y: scale(g, _density(x, y)))
def _igamma(a: Value, x: Value) -> Value:
    return _regularized(a, x, lower=True)


@differentiated(_by_shape, lambda g, x, y: scale(g, -_density(x, y)))
def _igammac(a: Value, x: Value) -> Value:
    return _regularized(a, x, lower=False)


op(inplace=True, doc="The regularized lower incomplete gamma function.")(binary(_igamma, "igamma", True))
op(inplace=True, doc="`1 - igamma(a, x)`, accurate for large x.")(binary(_igammac, "igammac", True))
