"""Roots, exponentials and logarithms, and the activations that are methods of a tensor."""

import math
from typing import Any

from ..core.autocast import SINGLE_ON_GPU
from ..core.tensor import Tensor
from ..ir.eager.blocks import blockwise
from ..ir.eager.value import Value, with_derivative
from ..ir.primitives import elementwise as prim
from ..ir.types import float64
from .floats import is_infinite, is_nan
from .pointwise import Compute, binary, differentiated, pointwise, unary
from .promotion import result_type, value_of
from .registry import op


@differentiated(blockwise(lambda g, out: prim.scale(g, out * (1 - out))))
@blockwise
def sigmoid(x: Value) -> Value:
    return 1 / (1 + prim.exp(-x))


@differentiated(lambda g, out: prim.where(out <= 0, 0, g))
def relu(x: Value) -> Value:
    return prim.maximum(x, 0)


@differentiated(lambda g, out: prim.scale(g, -0.5 * out * out * out))
def rsqrt(x: Value) -> Value:
    return 1 / prim.sqrt(x)


@differentiated(lambda g, out: prim.scale(g, out * math.log(2)))
def exp2(x: Value) -> Value:
    return prim.power(2, x)


def _logarithm(base: int) -> Compute:
    def compute(x: Value) -> Value:
        """A power of the base gets its exponent exactly, so that `log2(x).floor()` is right."""
        plain = x.with_step(None)
        result = prim.log(plain) / math.log(base)
        whole = prim.round_even(result)
        result = prim.where(prim.eq(prim.power(base, whole), plain), whole, result)
        return with_derivative(f"log{base}", result, [x], lambda g, x: prim.scale(g, 1 / x / math.log(base)))

    return compute


@differentiated(lambda g, x, y: prim.scale(g, sigmoid(x - y)), lambda g, x, y: prim.scale(g, sigmoid(y - x)))
def logaddexp(x: Value, y: Value) -> Value:
    result = prim.maximum(x, y) + prim.log1p(prim.exp(-prim.absolute(x - y)))
    return prim.where(is_infinite(x) & prim.eq(x, y), x, result)


@differentiated(
    lambda g, x, y: prim.scale(g, 1 / (1 + exp2(y - x))), lambda g, x, y: prim.scale(g, 1 / (1 + exp2(x - y)))
)
def logaddexp2(x: Value, y: Value) -> Value:
    result = prim.maximum(x, y) + prim.log1p(exp2(-prim.absolute(x - y))) / math.log(2)
    return prim.where(is_infinite(x) & prim.eq(x, y), x, result)


@differentiated(
    lambda g, x, y: prim.scale(g, prim.where(prim.eq(x, 0) & (y <= 0), 0, prim.log(y))),
    lambda g, x, y: prim.scale(g, x / y),
)
def xlogy(x: Value, y: Value) -> Value:
    return prim.where(prim.eq(x, 0) & ~is_nan(y), 0, x * prim.log(y))


def _shifted(x: Value, y: Value) -> Value:
    """In three steps, since the power alone can overflow where the result does not."""
    reach = 3000 if x.dtype is float64 else 300  # no finite number survives a longer shift
    y = prim.minimum(prim.maximum(y, -reach), reach)
    third = prim.trunc(y / 3)
    return x * exp2(third) * exp2(third) * exp2(y - third - third)


@op(inplace=True)
def ldexp(input: Any, other: Any) -> Tensor:
    """`input * 2**other`.

    As in PyTorch, only a float with an integer exponent is safe from an overflow of the power.
    """
    is_shift = result_type(input).is_floating_point and not result_type(other).is_floating_point
    return pointwise(_shifted if is_shift else lambda x, y: x * exp2(y), input, other, to_float=True)


@op(inplace=True)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """`log(x / (1 - x))`. With `eps`, x is first clamped that far inside 0 and 1."""

    @differentiated(lambda g, x: prim.scale(g, prim.where((x < 0) | (x > 1), math.nan, 1 / (x * (1 - x)))))
    def logit(x: Value) -> Value:
        return prim.where(x < 0.25, prim.log(x / (1 - x)), prim.log1p((2 * x - 1) / (1 - x)))

    def clamped(x: Value) -> Value:
        low = value_of(eps, x.dtype)
        return logit(prim.where(x < low, low, prim.where(x > 1 - low, 1 - low, x)))

    return pointwise(logit if eps is None or eps < 0 else clamped, input, to_float=True)


@op(inplace=True)
def float_power(input: Any, exponent: Any) -> Tensor:
    """`pow`, computed and returned in float64."""
    return pointwise(prim.power, input, exponent, dtype=float64)


op(inplace=True, doc="The square root.")(unary(prim.sqrt, "sqrt"))
op(inplace=True, autocast=SINGLE_ON_GPU, doc="`1 / sqrt(x)`.")(unary(rsqrt))
op(inplace=True, autocast=SINGLE_ON_GPU, doc="`1 / x`.")(unary(lambda x: 1 / x, "reciprocal"))
op(inplace=True, autocast=SINGLE_ON_GPU, doc="e to the power of each element.")(unary(prim.exp, "exp"))
op(inplace=True, doc="2 to the power of each element.")(unary(exp2))
op(inplace=True, autocast=SINGLE_ON_GPU, doc="`exp(x) - 1`, accurate near 0.")(unary(prim.expm1, "expm1"))
op(inplace=True, autocast=SINGLE_ON_GPU, doc="The natural logarithm.")(unary(prim.log, "log"))
op(inplace=True, autocast=SINGLE_ON_GPU, doc="`log(1 + x)`, accurate near 0.")(unary(prim.log1p, "log1p"))
op(inplace=True, autocast=SINGLE_ON_GPU, doc="The logarithm to base 2.")(unary(_logarithm(2), "log2"))
op(inplace=True, autocast=SINGLE_ON_GPU, doc="The logarithm to base 10.")(unary(_logarithm(10), "log10"))
op(inplace=True, doc="`1 / (1 + exp(-x))`.")(unary(sigmoid))
op(inplace=True, doc="`max(x, 0)`.")(unary(relu, to_float=False))
op(doc="`log(exp(x) + exp(y))`, without its overflow.")(binary(logaddexp, to_float=True))
op(doc="`log2(2**x + 2**y)`, without its overflow.")(binary(logaddexp2, to_float=True))
op(inplace=True, doc="`x * log(y)`, and 0 where x is 0.")(binary(xlogy, to_float=True))
