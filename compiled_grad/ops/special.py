"""The error and gamma functions. Their coefficients are derived here, on first use, and not tabulated."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev

from ..core.autocast import SINGLE_ON_GPU
from ..ir.eager.value import Value, full
from ..ir.primitives.elementwise import (
    absolute,
    eq,
    erf,
    exp,
    log,
    log1p,
    minimum,
    round_even,
    scale,
    sin,
    sqrt,
    where,
)
from ..ir.types import float64
from .floats import is_infinite, negated_where, signbit
from .pointwise import differentiated, unary
from .registry import op
from .trigonometry import tan

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_ERFC_CENTRE = 3.75
_ERFC_VANISHES = 28.0
ASYMPTOTIC = 10  # from here on, Stirling's series reaches float64's precision
BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = full(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _scaled_erfc(x: float) -> float:
    """exp(x²) erfc(x), by Laplace's continued fraction where the factors would lose digits."""
    if x < 1:
        return math.exp(x * x) * math.erfc(x)
    fraction = x
    for k in range(400, 0, -1):
        fraction = x + k / 2 / fraction
    return 1 / (math.sqrt(math.pi) * fraction)


@cache
def _erfc_coefficients(degree: int) -> list[float]:
    """(1 + 2x) exp(x²) erfc(x) varies little over all x ≥ 0, which t = (x - c) / (x + c) maps to [-1, 1)."""

    def flattened(t: float) -> float:
        x = _ERFC_CENTRE * (1 + t) / (1 - t)
        return (1 + 2 * x) * _scaled_erfc(x)

    target = np.vectorize(flattened)
    fit = chebyshev.chebinterpolate(target, degree)
    fit += chebyshev.chebinterpolate(lambda t: target(t) - chebyshev.chebval(t, fit), degree)  # the last bits
    return list(map(float, chebyshev.cheb2poly(fit)))


def _gaussian(x: Value) -> Value:
    """exp(-x²). Rounding the square would cost digits, so it is split into an exact part and a small one."""
    coarse = round_even(x * 64) / 64
    return exp(-coarse * coarse) * exp((coarse - x) * (coarse + x))


def _erfcx_of_positive(x: Value) -> Value:
    coefficients = _erfc_coefficients(23 if x.dtype is float64 else 11)
    return polynomial((x - _ERFC_CENTRE) / (x + _ERFC_CENTRE), coefficients) / (1 + 2 * x)


@differentiated(lambda g, x, out: scale(g, 2 * x * out - _ERF_SLOPE))
def erfcx(x: Value) -> Value:
    size = absolute(x)
    tail = where(size > 1e10, _ERF_SLOPE / 2 / size, _erfcx_of_positive(size))
    return where(x < 0, 2 / _gaussian(minimum(size, _ERFC_VANISHES)) - tail, tail)


@differentiated(lambda g, x: scale(g, exp(-x * x) * -_ERF_SLOPE))
def erfc(x: Value) -> Value:
    size = minimum(absolute(x), _ERFC_VANISHES)
    return where(x < 0.5, 1 - erf(x), _erfcx_of_positive(size) * _gaussian(size))


@differentiated(lambda g, out: scale(g, exp(out * out) / _ERF_SLOPE))
def erfinv(y: Value) -> Value:
    """Winitzki's approximation, good to two or three digits, which each of Halley's steps triples."""
    size, shape = absolute(y), 0.147
    depth = -(log1p(-size) + log1p(size)) / shape
    middle = 2 / (math.pi * shape) - depth * (shape / 2)
    x = where(size < 0.01, size / _ERF_SLOPE, sqrt(depth / (sqrt(middle * middle + depth) + middle)))
    for _ in range(3 if y.dtype is float64 else 2):
        excess = where(size < 0.8, erf(x) - size, (1 - size) - erfc(x))
        x = x - excess / (exp(-x * x) * _ERF_SLOPE + x * excess)
    return negated_where(signbit(y), where(eq(size, 1), math.inf, x))


def digamma(x: Value) -> Value:
    z = where(x < 0, 1 - x, x)
    far = z + ASYMPTOTIC
    series = polynomial(1 / (far * far), [0, *(b / n for n, b in BERNOULLI.items())])
    result = log(far) - 0.5 / far - series
    for k in reversed(range(ASYMPTOTIC)):
        result = result - 1 / (z + k)
    fraction = x - round_even(x)
    reflected = (
        result - math.pi / tan(fraction * math.pi) + where(eq(fraction, 0), math.nan, full(0, x.dtype))
    )
    return where(x < 0, reflected, where(eq(x, 0), -1 / x, result))


@cache
def _lgamma_coefficients(count: int) -> list[float]:
    """Of the Taylor series at 2: (-1)^k (ζ(k) - 1) / k, with ζ's tail by the Euler-Maclaurin formula."""

    def zeta_minus_one(k: int, stop: float = 20.0) -> float:
        corrections = (
            b / n * math.comb(k + n - 2, n - 1) * stop ** (1 - k - n) for n, b in BERNOULLI.items()
        )
        head = (n**-k for n in range(2, int(stop)))
        return math.fsum([*head, stop ** (1 - k) / (k - 1), stop**-k / 2, *corrections])

    return [0, 1 - np.euler_gamma, *((-1) ** k * zeta_minus_one(k) / k for k in range(2, count))]


def _lgamma_of_positive(x: Value) -> Value:
    """A small argument is moved next to 2, which keeps the relative accuracy at the zeros, 1 and 2."""
    whole = round_even(x)
    offset = x - whole
    near_two = polynomial(offset, _lgamma_coefficients(28 if x.dtype is float64 else 13))
    rising = full(1, x.dtype)
    for k in range(2, ASYMPTOTIC):
        rising = where(whole > k, rising * (offset + k), rising)
    moved = near_two + where(whole > 1, log(rising), -log1p(offset)) - where(whole < 1, log(x), 0)
    series = polynomial(1 / (x * x), [b / (n * (n - 1)) for n, b in BERNOULLI.items()]) / x
    stirling = (x - 0.5) * (log(x) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    return where(x < ASYMPTOTIC, moved, stirling)


@differentiated(lambda g, x: scale(g, digamma(x)))
def lgamma(x: Value) -> Value:
    size = absolute(x)
    result = _lgamma_of_positive(size)
    sine = absolute(sin((x - round_even(x)) * math.pi))
    reflected = -log(sine / math.pi) - log(size) - result
    return where(is_infinite(x) | ((x < 0) & eq(sine, 0)), math.inf, where(x < 0, reflected, result))


op(inplace=True, doc="The error function.")(unary(erf, "erf"))
op(inplace=True, doc="`1 - erf(x)`, accurate for large x.")(unary(erfc))
op(inplace=True, autocast=SINGLE_ON_GPU, doc="The inverse of `erf`.")(unary(erfinv))
op(inplace=True, doc="The derivative of `lgamma`.")(unary(digamma))
op(inplace=True, doc="The logarithm of the gamma function's magnitude.")(unary(lgamma))
