"""Activations."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from ...core.autocast import HALF, SINGLE_ON_GPU, autocasting
from ...core.tensor import Tensor, not_a_tensor, wrap
from ...ir.eager.blocks import blockwise
from ...ir.eager.value import Operand, Value, with_derivative
from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives import elementwise as prim
from ...ir.primitives.elementwise import erf, exp, expm1, log1p, scale, where
from ...ir.types import DType, limits_of
from ...ops import reductions
from ...ops.floats import is_nan
from ...ops.math import relu as rectified
from ...ops.math import sigmoid as logistic
from ...ops.pointwise import Compute, pointwise
from ...ops.promotion import require_range
from ...ops.random import uniform
from ...ops.registry import in_place
from ...ops.views import detach

_SLOPE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
LEAST_SELU = -_SELU_ALPHA * _SELU_SCALE


def activate(compute: Compute, input: Tensor, *options: Any, inplace: bool = False) -> Tensor:
    """`compute` gets the input and the options as values of the input's dtype."""
    if not isinstance(input, Tensor):
        raise not_a_tensor(input)
    if not input.dtype.is_floating_point and any(option % 1 for option in options):
        raise ProgramError(
            f"this needs floating-point numbers, and got {input.dtype.name}", help="use .float()"
        )
    if options and not input.dtype.is_floating_point:
        require_range(min(options), max(options), input.dtype)
        if min(options) < limits_of(input.dtype)[0]:
            raise ProgramError(f"{min(options)} is negative, and the tensor is {input.dtype.name}")
    return (in_place(_apply) if inplace else _apply)(input, compute, *options)


def _apply(input: Tensor, compute: Compute, *options: Any) -> Tensor:
    return pointwise(compute, input, *options, dtype=input.dtype)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    return activate(rectified, input, inplace=inplace)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return pointwise(logistic, input, to_float=True)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return pointwise(prim.tanh, input, to_float=True)


def _clip(x: Value, low: Operand, high: Operand) -> Value:
    """Unlike `clamp`, this passes on no gradient at a bound."""
    return where(x <= low, low, where(x >= high, high, x))


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x, clamped between `min_val` and `max_val`."""
    if min_val > max_val:
        raise ArgumentError(f"min_val {min_val} is greater than max_val {max_val}")
    return activate(_clip, input, min_val, max_val, inplace=inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x, clamped between 0 and 6."""
    return hardtanh(input, 0, 6, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`x / 6 + 1 / 2`, clamped between 0 and 1."""

    def compute(x: Value, half: Value) -> Value:
        return where(is_nan(x), math.nan, _clip(x, -3, 3)) / 6 + half  # a NaN gets no gradient

    return activate(compute, input, 0.5, inplace=inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return activate(
        lambda x, half: where(x < 3, x * (_clip(x, -3, 3) / 6 + half), x), input, 0.5, inplace=inplace
    )


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x where it is over `threshold`, and `value` elsewhere."""
    return activate(
        lambda x, least, fill: where(x <= least, fill, x), input, threshold, value, inplace=inplace
    )


def _leaky(x: Value, slope: Value) -> Value:
    return where(x > 0, x, x * slope)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where x > 0, and `negative_slope * x` elsewhere."""
    return activate(_leaky, input, negative_slope, inplace=inplace)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """A `leaky_relu` whose slope is drawn for each element in training, and is the mean otherwise."""
    if lower > upper:
        raise ProgramError(f"lower {lower} is greater than upper {upper}")

    def compute(x: Value, low: Value, width: Value) -> Value:
        return _leaky(x, low + width * (uniform(x.shape, x.dtype) if training else 0.5))

    return activate(compute, input, lower, upper - lower, inplace=inplace)


@autocasting(HALF)
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """x where x > 0, and elsewhere x times the one `weight`, or its channel's."""
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise ProgramError(
            f"slopes of shape {tuple(weight.shape)} do not fit an input of shape {tuple(input.shape)}"
        )
    return pointwise(_leaky, input, weight.reshape((-1,) + (1,) * (input.ndim - 2) if channels > 1 else ()))


def _elu(x: Value, alpha: Operand, exponent: Value) -> Value:
    exponent = where(x <= 0, exponent, 0)
    # The rule of `expm1` adds 1 to its result, which leaves no digit of a small slope.
    curve = with_derivative("elu", expm1(exponent.with_step(None)), [exponent], lambda g, x: scale(g, exp(x)))
    return where(x <= 0, curve * alpha, x)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where x > 0, and `alpha * (exp(x) - 1)` elsewhere."""
    return activate(lambda x, alpha: _elu(x, alpha, x), input, alpha, inplace=inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where x > 0, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if alpha == 0:
        raise ProgramError("celu divides by alpha, which must not be 0")
    return activate(lambda x, alpha: _elu(x, alpha, x / alpha), input, alpha, inplace=inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """An `elu` that is scaled to keep a mean of 0 and a variance of 1."""
    return activate(lambda x: _elu(x, _SELU_ALPHA, x) * _SELU_SCALE, input, inplace=inplace)


def _always_in_place(activation: Any) -> Callable[..., Tensor]:
    def update(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
        return activation(input, *args, **keywords, inplace=True)  # type: ignore[no-any-return]

    update.__name__ = update.__qualname__ = f"{activation.__name__}_"
    update.__doc__ = f"Like `{activation.__name__}`, but in place."
    return update


celu_, elu_, hardtanh_, leaky_relu_ = map(_always_in_place, (celu, elu, hardtanh, leaky_relu))
relu_, rrelu_, selu_, threshold_ = map(_always_in_place, (relu, rrelu, selu, threshold))


def _normal_cdf(x: Value) -> Value:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


@blockwise
def _normal_gated(x: Value) -> Value:
    return x * _normal_cdf(x)


@blockwise
def _normal_gated_rule(g: Value, x: Value) -> Value:
    return scale(g, _normal_cdf(x) + x * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))


def _gelu(x: Value) -> Value:
    return with_derivative(
        "gelu", _normal_gated(x.with_step(None)), [x], lambda g, x: _normal_gated_rule(g, x)
    )


def _quadratic(x: Value, factor: float) -> Value:
    result = x * x
    result *= factor  # uncompiled, in place
    result += _SLOPE
    return result


def _gate(x: Value) -> Value:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and keeps its digits in the left tail."""
    return logistic(x * _quadratic(x, _SLOPE * _CUBIC))


@blockwise
def _tanh_gated(x: Value) -> Value:
    return x * _gate(x)


@blockwise
def _tanh_gated_rule(g: Value, x: Value) -> Value:
    gate = _gate(x)
    slope = x * gate
    slope *= 1 - gate
    slope *= _quadratic(x, 3 * _SLOPE * _CUBIC)
    return scale(g, gate + slope)


def _gelu_tanh(x: Value) -> Value:
    return with_derivative("gelu", _tanh_gated(x.with_step(None)), [x], lambda g, x: _tanh_gated_rule(g, x))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x times the normal distribution function of x, or its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ProgramError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return pointwise(_gelu if approximate == "none" else _gelu_tanh, input)


def _silu(x: Value) -> Value:
    def rule(g: Value, x: Value) -> Value:
        gate = logistic(x)
        return scale(g, gate * (1 + x * (1 - gate)))

    plain = x.with_step(None)
    return with_derivative("silu", plain * logistic(plain), [x], rule)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return activate(_silu, input, inplace=inplace)


def log1p_exp(x: Value) -> Value:
    """log(1 + exp(x)), without overflow, and smooth at 0 although its parts are not."""
    plain = x.with_step(None)
    result = prim.maximum(plain, 0) + log1p(exp(-prim.absolute(plain)))
    return with_derivative("softplus", result, [x], lambda g, x: scale(g, logistic(x)))


@autocasting(SINGLE_ON_GPU)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and just x where `beta * x` is over `threshold`."""
    return activate(lambda x, b, most: where(x * b > most, x, log1p_exp(x * b) / b), input, beta, threshold)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without its underflow."""
    return activate(lambda x: -log1p_exp(-x), input.contiguous())


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return activate(lambda x: x * prim.tanh(log1p_exp(x)), input, inplace=inplace)


def softsign(input: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return pointwise(lambda x: x / (1 + prim.absolute(x)), input, to_float=True)


def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`."""
    return pointwise(lambda x: x - prim.tanh(x), input, to_float=True)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 within `lambd` of zero, and x elsewhere."""
    return activate(lambda x, width: where(prim.absolute(x) <= width, 0, x), input, lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x, moved towards zero by `lambd` and no further than to zero."""
    if lambd < 0:
        raise ProgramError(f"lambd must not be negative, and is {lambd}")
    return activate(lambda x, w: where(prim.absolute(x) <= w, 0, x - where(x > 0, w, -w)), input, lambd)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    if not input.ndim or input.size(dim) % 2:
        raise ProgramError(f"glu cannot halve dimension {dim} of shape {tuple(input.shape)}")
    return pointwise(lambda x, gate: x * logistic(gate), *input.chunk(2, dim))


def _given_or_guessed(dim: int | None, input: Tensor) -> int:
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warnings.warn(f"softmax was given no dim, and takes dim={dim} as PyTorch does", stacklevel=3)
    return dim


def softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `dim`."""
    return reductions.softmax(input, _given_or_guessed(dim, input), dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return reductions.log_softmax(input, _given_or_guessed(dim, input), dtype)


def softmin(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    """The `softmax` of -x."""
    return reductions.softmax(-input, _given_or_guessed(dim, input), dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, *, dim: int = -1) -> Tensor:
    """A softmax of noisy logits. With `hard` it is one-hot, and keeps the soft one's gradient."""
    noise = wrap(-prim.log(-prim.log(uniform(logits.shape))))
    soft = softmax((logits + noise) / tau, dim, dtype=logits.dtype)
    if not hard:
        return soft
    chosen: Tensor = soft.new_zeros(soft.shape).scatter_(dim, soft.argmax(dim, True), 1)
    return chosen + (soft - detach(soft))
