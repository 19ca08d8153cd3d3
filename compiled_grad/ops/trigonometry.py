"""Circular and hyperbolic functions, in forms that neither cancel nor overflow before their result does."""

import math

from ..core.autocast import SINGLE_ON_GPU, WIDEST_ON_GPU
from ..ir.eager.value import Value
from ..ir.primitives.elementwise import (
    absolute,
    atan,
    cos,
    eq,
    exp,
    expm1,
    log,
    log1p,
    maximum,
    minimum,
    scale,
    sin,
    sqrt,
    tanh,
    where,
)
from .floats import is_infinite, negated_where, signbit
from .pointwise import binary, differentiated, unary
from .registry import op

_HUGE = 2.0**28  # from here on, 1 vanishes beside the square
_STEEP = 20.0  # from here on, exp(-x) vanishes beside exp(x)


def _root_of_one_minus_square(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x))


@differentiated(lambda g, out: scale(g, 1 + out * out))
def tan(x: Value) -> Value:
    return sin(x) / cos(x)


@differentiated(lambda g, x: scale(g, 1 / _root_of_one_minus_square(x)))
def asin(x: Value) -> Value:
    return atan(x / _root_of_one_minus_square(x))


@differentiated(lambda g, x: scale(g, -1 / _root_of_one_minus_square(x)))
def acos(x: Value) -> Value:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


@differentiated(lambda g, x, out: scale(g, x / out), lambda g, y, out: scale(g, y / out))
def hypot(x: Value, y: Value) -> Value:
    large, small = maximum(absolute(x), absolute(y)), minimum(absolute(x), absolute(y))
    ratio = where(eq(large, 0), 0, small / large)
    return where(is_infinite(x) | is_infinite(y), math.inf, large * sqrt(1 + ratio * ratio))


def _over_squared_radius(g: Value, x: Value, y: Value) -> Value:
    radius = hypot(x, y)
    return scale(g, where(eq(radius, 0), 0, x / radius / radius))


@differentiated(lambda g, x, y: _over_squared_radius(g, y, x), lambda g, x, y: _over_squared_radius(g, -x, y))
def atan2(rise: Value, run: Value) -> Value:
    slope = where(is_infinite(rise) & is_infinite(run), 1, absolute(rise / run))
    angle = atan(where(eq(rise, 0) & eq(run, 0), 0, slope))
    return negated_where(signbit(rise), where(signbit(run), math.pi - angle, angle))


def _half_exp(x: Value) -> Value:
    root = exp(x * 0.5)
    return root * 0.5 * root


@differentiated(lambda g, x: scale(g, cosh(x)))
def sinh(x: Value) -> Value:
    size = absolute(x)
    grown = expm1(size)
    return negated_where(
        signbit(x), where(size > _STEEP, _half_exp(size), (grown + grown / (grown + 1)) * 0.5)
    )


@differentiated(lambda g, x: scale(g, sinh(x)))
def cosh(x: Value) -> Value:
    size = absolute(x)
    grown = exp(size)
    return where(size > _STEEP, _half_exp(size), (grown + 1 / grown) * 0.5)


@differentiated(lambda g, x: scale(g, 1 / where(absolute(x) > _HUGE, absolute(x), sqrt(1 + x * x))))
def asinh(x: Value) -> Value:
    size = absolute(x)
    moderate = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    return negated_where(signbit(x), where(size > _HUGE, log(size) + math.log(2), moderate))


@differentiated(lambda g, x: scale(g, 1 / where(x > _HUGE, x, sqrt((x - 1) * (x + 1)))))
def acosh(x: Value) -> Value:
    return where(x > _HUGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@differentiated(lambda g, x: scale(g, 1 / ((1 - x) * (1 + x))))
def atanh(x: Value) -> Value:
    size = absolute(x)
    return negated_where(signbit(x), 0.5 * log1p(2 * size / (1 - size)))


def sinc(x: Value) -> Value:
    """Near zero the quotient's derivatives cancel, and those of its series do not."""
    angle = x * math.pi
    square = angle * angle
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72)))
    return where(absolute(angle) < 0.1, series, sin(angle) / angle)


for _name, _title, _compute, _autocast in [
    ("sin", "sine, for angles in radians", sin, None),
    ("cos", "cosine, for angles in radians", cos, None),
    ("tan", "tangent, for angles in radians", tan, SINGLE_ON_GPU),
    ("sinh", "hyperbolic sine", sinh, SINGLE_ON_GPU),
    ("cosh", "hyperbolic cosine", cosh, SINGLE_ON_GPU),
    ("tanh", "hyperbolic tangent", tanh, None),
    ("asin", "inverse sine, for angles in radians", asin, SINGLE_ON_GPU),
    ("acos", "inverse cosine, for angles in radians", acos, SINGLE_ON_GPU),
    ("atan", "inverse tangent, for angles in radians", atan, None),
    ("asinh", "inverse hyperbolic sine", asinh, None),
    ("acosh", "inverse hyperbolic cosine", acosh, None),
    ("atanh", "inverse hyperbolic tangent", atanh, None),
]:
    _aliases = [f"arc{_name[1:]}"] if _name.startswith("a") else []
    op(*_aliases, inplace=True, autocast=_autocast, doc=f"The {_title}.")(unary(_compute, _name))
op(inplace=True, doc="`sin(pi * x) / (pi * x)`, and 1 at 0.")(unary(sinc))
op(inplace=True, doc="Degrees as radians.")(unary(lambda x: x * (math.pi / 180), "deg2rad"))
op(inplace=True, doc="Radians as degrees.")(unary(lambda x: x * (180 / math.pi), "rad2deg"))
op(
    "arctan2",
    inplace=True,
    autocast=WIDEST_ON_GPU,
    doc="The angle of the point (`other`, `input`), from -pi to pi.",
)(binary(atan2, to_float=True))
op(inplace=True, doc="`sqrt(x**2 + y**2)`, without its overflow.")(binary(hypot, to_float=True))
