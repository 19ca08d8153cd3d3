"""Layers that subtract a mean and divide by a deviation."""

from collections.abc import Sequence
from typing import Any

from ...autograd.modes import no_grad
from ...ir.context import context
from ...ir.errors import ArgumentError, ProgramError
from ...ir.types import DType
from ...ir.value import Value, with_derivative
from ...ops.arguments import integers
from ...ops.math import rsqrt
from ...ops.promotion import value_of, working
from ...ops.reductions import Axes, mean_of
from ...tensors import Tensor, wrap


def _moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    mean = mean_of(x, axes)
    return mean, mean_of((x - mean) * (x - mean), axes)


def _standardize_rule(g: Value, x: Value, mean: Value, factor: Value, eps: Value, axes: Axes) -> Value:
    if context.recording:  # for a second derivative, the statistics too must depend on x
        mean, variance = _moments(x, axes)
        factor = rsqrt(variance + eps)
    unit = (x - mean) * factor
    return (g - mean_of(g, axes) - unit * mean_of(g * unit, axes)) * factor


def standardize(x: Value, axes: Axes, eps: Any) -> tuple[Value, Value, Value]:
    """x with mean 0 and variance 1 over the axes; then, without history, the mean and variance that it had."""
    plain, eps = x.with_step(None), value_of(eps, x.dtype)
    mean, variance = _moments(plain, axes)
    factor = rsqrt(variance + eps)
    named = {"mean": mean, "factor": factor, "eps": eps, "axes": axes}
    return with_derivative("norm", (plain - mean) * factor, [x], _standardize_rule, **named), mean, variance


def fitting(name: str, tensor: Tensor, shape: Sequence[Any], dtype: DType) -> Value:
    """A weight or a statistic, in the shape that broadcasts against the input."""
    if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
        raise ProgramError(f"{name} has shape {tuple(tensor.shape)}, which does not fit {tuple(shape)}")
    return value_of(tensor, dtype).reshape(shape)


def affine(
    x: Value, weight: Tensor | None, bias: Tensor | None, shape: Sequence[Any], dtype: DType
) -> Tensor:
    x = x if weight is None else x * fitting("weight", weight, shape, x.dtype)
    x = x if bias is None else x + fitting("bias", bias, shape, x.dtype)
    return wrap(x.cast(dtype))


def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    shape = integers([normalized_shape])
    if not shape or input.shape[-len(shape) :] != shape:
        raise ProgramError(
            f"an input of shape {tuple(input.shape)} does not end in the normalized shape {shape}"
        )
    axes = tuple(range(input.ndim - len(shape), input.ndim))
    return affine(
        standardize(value_of(input, working(input.dtype)), axes, eps)[0], weight, bias, shape, input.dtype
    )


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    x, channels = value_of(input, working(input.dtype)), input.size(1)
    shape = (channels,) + (1,) * (input.ndim - 2)
    if not training:
        if running_mean is None or running_var is None:
            raise ProgramError("batch_norm needs running statistics when it is not training")
        factor = rsqrt(fitting("running_var", running_var, shape, x.dtype) + value_of(eps, x.dtype))
        return affine(
            (x - fitting("running_mean", running_mean, shape, x.dtype)) * factor,
            weight,
            bias,
            shape,
            input.dtype,
        )
    count = input.numel() // max(channels, 1)
    if count == 1:
        raise ArgumentError(
            f"expected more than 1 value per channel when training, and the shape is {x.shape}"
        )
    unit, mean, variance = standardize(x, (0, *range(2, input.ndim)), eps)
    result = affine(unit, weight, bias, shape, input.dtype)
    with no_grad():
        for running, now in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None and count:
                running.copy_(running * (1 - momentum) + wrap(now.reshape((channels,))) * momentum)
    return result
