"""Layers that subtract a mean and divide by a deviation."""

import math
from collections.abc import Sequence
from typing import Any

from ...autograd.modes import no_grad
from ...core.autocast import SINGLE_ON_GPU, autocasting
from ...core.tensor import Tensor, wrap
from ...ir.context import context
from ...ir.eager.blocks import blockwise
from ...ir.eager.composite import composite
from ...ir.eager.value import Value, with_derivative
from ...ir.errors import ArgumentError, ProgramError
from ...ir.primitives.elementwise import scale
from ...ir.sizes import floor_divide
from ...ir.types import DType
from ...ops.arguments import integers
from ...ops.arithmetic import div
from ...ops.floats import finfo
from ...ops.formats import image_order
from ...ops.math import rsqrt
from ...ops.promotion import value_of, working
from ...ops.reductions import Axes, mean_of
from .padding import pad


def _mean(x: Value, axes: Axes, groups: int) -> Value:
    """With groups, each channel gets its group's. So the channels stay one axis, long enough for vectors."""
    mean = mean_of(x, axes)
    if not groups:
        return mean
    grouped = mean.reshape((x.shape[0], groups, floor_divide(x.shape[1], groups)))
    return mean_of(grouped, (2,)).expand(grouped.shape).reshape(mean.shape)


def _moments(x: Value, axes: Axes, groups: int) -> tuple[Value, Value]:
    mean = _mean(x, axes, groups)
    return mean, _mean(_squared_distance(x, mean), axes, groups)


@blockwise
def _squared_distance(x: Value, mean: Value) -> Value:
    distance = x - mean
    return distance * distance


@blockwise
def _standardized(x: Value, mean: Value, factor: Value) -> Value:
    return (x - mean) * factor


@blockwise
def _projected(g: Value, mean: Value, unit: Value, along: Value, factor: Value) -> Value:
    return (g - mean - unit * along) * factor


@composite("standardize")
def _standardize(x: Value, eps: Value, *, axes: Axes, groups: int) -> tuple[Value, Value, Value, Value]:
    mean, variance = _moments(x, axes, groups)
    factor = rsqrt(variance + eps)
    return _standardized(x, mean, factor), mean, variance, factor


@composite("standardize_backward")
def _standardize_backward(
    g: Value, x: Value, mean: Value, factor: Value, *, axes: Axes, groups: int
) -> Value:
    unit = _standardized(x, mean, factor)
    return _projected(g, _mean(g, axes, groups), unit, _mean(g * unit, axes, groups), factor)


def _standardize_rule(
    g: Value, x: Value, mean: Value, factor: Value, eps: Value, axes: Axes, groups: int
) -> Value:
    if context.recording:  # for a second derivative, the statistics too must depend on x
        mean, variance = _moments(x, axes, groups)
        factor = rsqrt(variance + eps)
    return _standardize_backward(g, x, mean, factor, axes=axes, groups=groups)


def standardize(x: Value, axes: Axes, eps: Any, groups: int = 0) -> tuple[Value, Value, Value]:
    """x with mean 0 and variance 1 over the axes; then, without history, its old mean and variance."""
    eps = value_of(eps, x.dtype)
    unit, mean, variance, factor = _standardize(x.with_step(None), eps, axes=axes, groups=groups)
    named = {"mean": mean, "factor": factor, "eps": eps, "axes": axes, "groups": groups}
    return with_derivative("norm", unit, [x], _standardize_rule, **named), mean, variance


def _inverse_rms(x: Value, eps: Value, axes: Axes) -> Value:
    return rsqrt(mean_of(x * x, axes) + eps)


@composite("rms_norm")
def _rms_norm(x: Value, eps: Value, *, axes: Axes) -> tuple[Value, Value]:
    factor = _inverse_rms(x, eps, axes)
    return x * factor, factor


@composite("rms_norm_backward")
def _rms_norm_backward(g: Value, x: Value, factor: Value, *, axes: Axes) -> Value:
    return scale(g, factor) - scale(scale(mean_of(scale(g, x), axes), factor * factor * factor), x)


def _rms_norm_rule(g: Value, x: Value, factor: Value, eps: Value, axes: Axes) -> Value:
    return _rms_norm_backward(g, x, _inverse_rms(x, eps, axes) if context.recording else factor, axes=axes)


def _rms_normalized(x: Value, eps: Value, axes: Axes) -> Value:
    if eps.step:  # which the rule has no gradient for
        return _rms_norm(x, eps, axes=axes)[0]
    unit, factor = _rms_norm(x.with_step(None), eps, axes=axes)
    return with_derivative("rms_norm", unit, [x], _rms_norm_rule, factor=factor, eps=eps, axes=axes)


def fitting(name: str, tensor: Tensor, shape: Sequence[Any], dtype: DType) -> Value:
    """A weight or a statistic, in the shape that broadcasts against the input."""
    if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
        raise ProgramError(f"{name} has shape {tuple(tensor.shape)}, which does not fit {tuple(shape)}")
    return value_of(tensor, dtype).reshape(shape)


def affine(x: Value, weight: Tensor | None, bias: Tensor | None, shape: Sequence[Any], dtype: DType) -> Value:
    x = x if weight is None else x * fitting("weight", weight, shape, x.dtype)
    x = x if bias is None else x + fitting("bias", bias, shape, x.dtype)
    return x.cast(dtype)


def _working_value(input: Tensor) -> Value:
    return value_of(input, working(input.dtype))


def last_axes(input: Tensor, normalized_shape: Any) -> tuple[tuple[int, ...], Axes]:
    shape = integers([normalized_shape])
    if not shape or input.shape[-len(shape) :] != shape:
        raise ProgramError(
            f"an input of shape {tuple(input.shape)} does not end in the normalized shape {shape}"
        )
    return shape, tuple(range(input.ndim - len(shape), input.ndim))


@autocasting(SINGLE_ON_GPU)
def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize over the last dimensions to a mean of 0 and a variance of 1, then scale and shift."""
    shape, axes = last_axes(input, normalized_shape)
    return wrap(affine(standardize(_working_value(input), axes, eps)[0], weight, bias, shape, input.dtype))


@autocasting(SINGLE_ON_GPU)
def rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide by the root mean square over the last dimensions, then scale."""
    x, (shape, axes) = _working_value(input), last_axes(input, normalized_shape)
    least = value_of(finfo(x.dtype).eps if eps is None else eps, x.dtype)
    return wrap(affine(_rms_normalized(x, least, axes), weight, None, shape, input.dtype))


def _channel_shape(input: Tensor) -> tuple[int, ...]:
    if input.ndim < 2:
        raise ProgramError(f"the input needs a batch and channels, and its shape is {tuple(input.shape)}")
    return (input.shape[1],) + (1,) * (input.ndim - 2)


@autocasting(SINGLE_ON_GPU)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each example over each group of its channels."""
    x, shape = _working_value(input), _channel_shape(input)
    if num_groups < 1 or shape[0] % num_groups:
        raise ProgramError(f"the channels of shape {x.shape} do not divide into {num_groups} groups")
    unit = standardize(x, tuple(range(2, input.ndim)), eps, num_groups)[0]
    return wrap(affine(unit, weight, bias, shape, input.dtype), image_order(input))


def _channel_norm(
    input: Tensor,
    axes: Axes | None,
    running: Sequence[Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: Any,
    eps: float,
) -> Value:
    """Use the statistics over the axes, and move the running ones towards them; without axes, use those."""
    x, shape = _working_value(input), _channel_shape(input)
    known = [fitting("a running statistic", old, shape, x.dtype) for old in running if old is not None]
    if axes is None:
        if len(known) < 2:
            raise ProgramError("running_mean and running_var are needed when not training")
        factor = affine(rsqrt(known[1] + value_of(eps, x.dtype)), weight, None, shape, x.dtype)
        return affine((x - known[0]) * factor, None, bias, shape, input.dtype)
    count = math.prod(input.shape[axis] for axis in axes)
    if count == 1:
        raise ArgumentError(
            f"expected more than 1 value per channel when training, and the shape is {x.shape}"
        )
    unit, mean, variance = standardize(x, axes, eps)
    result = affine(unit, weight, bias, shape, input.dtype)
    with no_grad():
        for old, now in zip(running, (mean, variance * value_of(count / (count - 1), x.dtype))):
            if old is not None and input.numel():
                old.copy_(old * (1 - momentum) + wrap(mean_of(now, (0,)).reshape(old.shape)) * momentum)
    return result


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel: in training over the batch, and otherwise by the running statistics."""
    axes = (0, *range(2, input.ndim)) if training else None
    result = _channel_norm(input, axes, (running_mean, running_var), weight, bias, momentum, eps)
    return wrap(result, image_order(input))


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each example over its positions."""
    axes = tuple(range(2, input.ndim)) if use_input_stats else None
    return wrap(_channel_norm(input, axes, (running_mean, running_var), weight, bias, momentum, eps))


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide by a power of the mean square of `size` neighbouring channels."""
    if input.ndim < 3:
        raise ArgumentError(f"the input needs 3 or more dimensions, and its shape is {tuple(input.shape)}")
    if not input.numel():
        return input
    squares = pad(input * input, (0, 0) * (input.ndim - 2) + (size // 2, (size - 1) // 2))
    return div(input, (squares.unfold(1, size, 1).mean(-1) * alpha + k) ** beta)


def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the `p`-norm along `dim`, or by `eps` if that is larger."""
    return div(input, input.norm(p, dim, keepdim=True).clamp_min(eps))
