"""Activations and dropout."""

import math

from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives.elementwise import erf, exp, scale, where
from ...ir.value import Value, with_derivative
from ...ops.math import sigmoid
from ...ops.pointwise import pointwise
from ...ops.promotion import value_of
from ...ops.random import uniform
from ...tensors import Tensor

_SLOPE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu_() if inplace else input.relu()  # type: ignore[no-any-return]


def _normal_cdf(x: Value) -> Value:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def _gelu(x: Value) -> Value:
    def rule(g: Value, x: Value) -> Value:
        return scale(g, _normal_cdf(x) + x * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))

    plain = x.with_step(None)
    return with_derivative("gelu", plain * _normal_cdf(plain), [x], rule)


def _gate(x: Value) -> Value:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and keeps its digits in the left tail."""
    return sigmoid(x * (_SLOPE + x * x * (_SLOPE * _CUBIC)))


def _gelu_tanh(x: Value) -> Value:
    def rule(g: Value, x: Value) -> Value:
        gate = _gate(x)
        return scale(g, gate + x * gate * (1 - gate) * (_SLOPE + x * x * (3 * _SLOPE * _CUBIC)))

    plain = x.with_step(None)
    return with_derivative("gelu", plain * _gate(plain), [x], rule)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ProgramError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return pointwise(_gelu if approximate == "none" else _gelu_tanh, input)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not 0 <= p <= 1:
        raise ArgumentError(f"the dropout probability must be between 0 and 1, not {p}")
    if not training or p == 0:
        return input

    def drop(x: Value) -> Value:
        drawn = uniform(x.shape)
        return x * where(drawn < value_of(p, drawn.dtype), 0, value_of(1 / (1 - p) if p < 1 else 0, x.dtype))

    return input.copy_(pointwise(drop, input)) if inplace else pointwise(drop, input)  # type: ignore[no-any-return]
