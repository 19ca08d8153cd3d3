"""Bessel functions of orders 0 and 1. Far out, Hankel's expansion. Nearer, a series or an integral."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from ..core.tensor import read
from ..ir.eager.value import Value, full
from ..ir.primitives.elementwise import absolute, cos, exp, expm1, log, scale, sin, sqrt, where
from ..ir.types import Array, float64
from .creation import tensor
from .floats import finfo, negated_where
from .pointwise import differentiated, unary
from .registry import op
from .special import polynomial

_TINY = 1e-9  # below it, the first term at 0 has every digit


def _switch(x: Value) -> int:
    """From where Hankel's expansion reaches the dtype's precision."""
    return 20 if x.dtype is float64 else 10


def _hankel(x: Value, order: int) -> list[float]:
    terms = [1.0]
    for k in range(1, 24 if x.dtype is float64 else 12):
        terms.append(terms[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return terms


@cache
def _gauss(count: int) -> tuple[Array, Array]:
    points, weights = np.polynomial.legendre.leggauss(count)
    return (points + 1) / 2, weights / 2


def _integral(integrand: Callable[[Value, Value], Value], x: Value, stop: Value) -> Value:
    """Of `integrand(x, t)` over t from 0, by Gauss's rule."""
    points, weights = (read(tensor(y, x.dtype)) for y in _gauss(96 if x.dtype is float64 else 48))
    values = integrand(x.reshape((*x.shape, 1)), stop.reshape((*stop.shape, 1)) * points)
    return (values * weights).sum([len(x.shape)]).reshape(x.shape) * stop


def _growing(x: Value, order: int, is_scaled: bool) -> Value:
    """I. Its series is in powers of a ratio to the switch, so that no coefficient underflows."""
    size, switch = absolute(x), _switch(x)
    terms = [
        (switch / 2) ** (2 * k) / math.factorial(k) / math.factorial(k + order) for k in range(2 * switch)
    ]
    near = polynomial(size * size / switch**2, terms) * (size / 2 if order else 1)
    far, half = polynomial(-1 / size, _hankel(x, order)) / sqrt(size * math.tau), exp(size / 2)
    near, far = (near * exp(-size), far) if is_scaled else (near, far * half * half)
    result = where(size < switch, near, far)
    return negated_where(x < 0, result) if order else result


def _decaying(x: Value, order: int) -> Value:
    """K, times exp(x)."""

    def integrand(x: Value, t: Value) -> Value:
        excess = expm1(t) * expm1(-t) / -2  # cosh t - 1
        return exp(-x * excess) * (1 + order * excess)

    near = _integral(integrand, x, log(2 + 90 / x))
    near = where(x < _TINY, 1 / absolute(x) + 1 if order else (-log(x / 2) - np.euler_gamma) * (1 + x), near)
    far = polynomial(1 / x, _hankel(x, order)) * sqrt(math.pi / 2 / x)
    return where(x < 0, math.nan, where(x < _switch(x), near, far))


def _far_wave(x: Value, order: int, is_second: bool) -> Value:
    terms, cosine, sine = _hankel(x, order), cos(x) + sin(x), sin(x) - cos(x)
    for _ in range(order + is_second):  # each delays the phase by a quarter turn
        cosine, sine = sine, -cosine
    even, odd = (polynomial(-1 / (x * x), terms[start::2]) for start in (0, 1))
    return (even * cosine - odd / x * sine) / sqrt(x * math.pi)


def _first_wave(x: Value, order: int) -> Value:
    """J."""
    size, quarter = absolute(x), full(math.pi / 2, x.dtype)
    near = (
        _integral(lambda x, t: sin(x * sin(t)) * sin(t) if order else cos(x * sin(t)), size, quarter)
        / quarter
    )
    result = where(size < _switch(x), near, _far_wave(size, order, is_second=False))
    return negated_where(x < 0, result) if order else result


def _second_wave(x: Value, order: int) -> Value:
    """Y."""

    def tail(x: Value, t: Value) -> Value:
        sinh = (expm1(t) - expm1(-t)) / 2
        return exp(-x * sinh) * (sinh if order else 1)

    quarter = full(math.pi / 2, x.dtype)
    near = _integral(lambda x, t: -cos(x * sin(t)) * sin(t) if order else sin(x * sin(t)), x, quarter)
    near -= _integral(tail, x, log(2 + 90 / x))
    near = where(x < _TINY, -1 / absolute(x) if order else log(x / 2) + np.euler_gamma, near) / quarter
    return where(x < 0, math.nan, where(x < _switch(x), near, _far_wave(x, order, is_second=True)))


def airy(x: Value) -> Value:
    """Ai. Away from 0 it is an integral, which for a negative x is taken along a ray at 60°."""
    is_near, size = absolute(x) < 2, where(absolute(x) < 2, 2, absolute(x))
    cube, root = where(is_near, x * x * x, 0), sqrt(size)
    even, odd = [3 ** (-2 / 3) / math.gamma(2 / 3)], [3 ** (-1 / 3) / math.gamma(1 / 3)]
    for k in range(3, 40, 3):
        even.append(even[-1] / (k * (k - 1)))
        odd.append(odd[-1] / (k * (k + 1)))

    def integral(wave: Callable[[Value], Value], decay: float) -> Value:
        stop = sqrt((38 if x.dtype is float64 else 18) / decay / root.with_step(None))
        return _integral(
            lambda c, t: exp(-decay * c * t * t) * cos(t * t * t / 3) * wave(c * t * t / 2), root, stop
        )

    phase, decay = size * root * (2 / 3), math.sqrt(0.75)
    right = exp(-phase) * integral(lambda angle: full(1, x.dtype), 1)
    left = cos(phase) * integral(lambda angle: cos(math.pi / 3 - angle), decay)
    left += sin(phase) * integral(lambda angle: sin(math.pi / 3 - angle), decay)
    near = polynomial(cube, even) - x * polynomial(cube, odd)
    return where(is_near, near, where(x > 0, right, 2 * left) / math.pi)


def _first_slope(x: Value, zeroth: Value, first: Value) -> Value:
    """That of a function of order 1 which is 0 at 0."""
    is_tiny = absolute(x) < finfo(x.dtype).eps
    return zeroth - where(is_tiny, zeroth / 2, first / where(is_tiny, 1, x))


def _signed(x: Value, y: Value) -> Value:
    return where(x > 0, y, where(x < 0, -y, 0))


@differentiated(lambda g, x: scale(g, i1(x)))
def i0(x: Value) -> Value:
    return _growing(x, 0, is_scaled=False)


@differentiated(lambda g, x, out: scale(g, _first_slope(x, i0(x), out)))
def i1(x: Value) -> Value:
    return _growing(x, 1, is_scaled=False)


@differentiated(lambda g, x, out: scale(g, i1e(x) - _signed(x, out)))
def i0e(x: Value) -> Value:
    return _growing(x, 0, is_scaled=True)


@differentiated(lambda g, x, out: scale(g, _first_slope(x, i0e(x), out) - _signed(x, out)))
def i1e(x: Value) -> Value:
    return _growing(x, 1, is_scaled=True)


@differentiated(lambda g, x, out: scale(g, out - k1e(x)))
def k0e(x: Value) -> Value:
    return _decaying(x, 0)


@differentiated(lambda g, x, out: scale(g, out - k0e(x) - out / x))
def k1e(x: Value) -> Value:
    return _decaying(x, 1)


@differentiated(lambda g, x: scale(g, -j1(x)))
def j0(x: Value) -> Value:
    return _first_wave(x, 0)


@differentiated(lambda g, x, out: scale(g, _first_slope(x, j0(x), out)))
def j1(x: Value) -> Value:
    return _first_wave(x, 1)


@differentiated(lambda g, x: scale(g, -y1(x)))
def y0(x: Value) -> Value:
    return _second_wave(x, 0)


@differentiated(lambda g, x, out: scale(g, y0(x) - out / x))
def y1(x: Value) -> Value:
    return _second_wave(x, 1)


op(inplace=True, doc="The modified Bessel function of the first kind, of order 0.")(unary(i0))
