"""Elementwise mathematical functions."""

import math

from ..ir.primitives import elementwise as prim
from ..ir.value import Value, with_derivative
from .pointwise import Compute, unary
from .registry import op


def sigmoid(x: Value) -> Value:
    result = 1 / (1 + prim.exp(-x.with_step(None)))
    return with_derivative("sigmoid", result, [x], lambda g, out: prim.scale(g, out * (1 - out)))


def relu(x: Value) -> Value:
    result = prim.maximum(x.with_step(None), 0)
    if not x.dtype.is_floating_point:
        return result
    return with_derivative("relu", result, [x], lambda g, out: prim.where(out <= 0, 0, g))


def rsqrt(x: Value) -> Value:
    result = 1 / prim.sqrt(x.with_step(None))
    return with_derivative("rsqrt", result, [x], lambda g, out: prim.scale(g, -0.5 * out * out * out))


def sign(x: Value) -> Value:
    steps = (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    return (
        with_derivative("sign", steps, [x], lambda g: prim.where(g < g, g, 0))
        if x.dtype.is_floating_point
        else steps
    )


def _rounding(round: Compute) -> Compute:
    return lambda x: round(x) if x.dtype.is_floating_point else x


_TO_FLOAT: dict[str, Compute] = {
    "sqrt": prim.sqrt,
    "rsqrt": rsqrt,
    "reciprocal": lambda x: 1 / x,
    "exp": prim.exp,
    "expm1": prim.expm1,
    "log": prim.log,
    "log1p": prim.log1p,
    "log2": lambda x: prim.log(x) / math.log(2),
    "log10": lambda x: prim.log(x) / math.log(10),
    "sin": prim.sin,
    "cos": prim.cos,
    "tan": lambda x: prim.sin(x) / prim.cos(x),
    "atan": prim.atan,
    "tanh": prim.tanh,
    "erf": prim.erf,
    "sigmoid": sigmoid,
}
_SAME_DTYPE: dict[str, Compute] = {
    "relu": relu,
    "sign": sign,
    "floor": _rounding(prim.floor),
    "ceil": _rounding(lambda x: -prim.floor(-x)),
    "trunc": _rounding(prim.trunc),
    "round": _rounding(prim.round_even),
}
for _name, _compute in (_TO_FLOAT | _SAME_DTYPE).items():
    op(inplace=True)(unary(_compute, _name, to_float=_name in _TO_FLOAT))
