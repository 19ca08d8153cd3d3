"""Joining and padding."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from ..core.tensor import Tensor, read, state_of, wrap
from ..ir.eager.blocks import evaluated, runs_on_arrays
from ..ir.eager.value import Value, apply, trail_of, with_joint_derivative
from ..ir.eager.variable import Variable
from ..ir.errors import ArgumentError, ProgramError
from ..ir.layout import contiguous
from ..ir.sizes import Size, at_most
from ..ir.types import Type
from .arguments import axis_of
from .formats import CONTIGUOUS, format_of, order_for
from .promotion import element_of, promote_types
from .registry import function

Widths = Sequence[tuple[Any, Any]]


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0].shape
    shape = (*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :])
    if all(runs_on_arrays(part.storage, [parts[0].dtype]) for part in parts):  # writes would cost far more
        joined = evaluated(Type(shape, parts[0].dtype), np.concatenate, [part.data for part in parts], axis)
        return with_joint_derivative("cat", joined, parts, _cut_up, axis=axis)
    result = Variable.holding(apply("empty", type=Type(shape, parts[0].dtype)))
    start: Size = 0
    for part in parts:
        result.write(result.whole.slice(axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    result.trail = trail_of("cat", parts, result.head)
    return result.finish()


def _cut_up(g: Value, types: Sequence[Type], axis: int) -> list[Value]:
    sizes = [type.shape[axis] for type in types]
    return [g.slice(axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]


def split_widths(widths: Widths) -> tuple[Widths, Widths]:
    """What they add, and what they cut. A dynamic width that may be 0 is not asked whether it is."""
    added = [(before if before >= 0 else 0, after if after >= 0 else 0) for before, after in widths]
    return added, [(old[0] - new[0], old[1] - new[1]) for old, new in zip(widths, added)]


def padded(x: Value, widths: Widths, fill: Any = 0) -> Value:
    """`widths` holds what to add before and after on each axis. A negative one cuts."""
    widths, cuts = split_widths(widths)
    left = [size + before + after for size, (before, after) in zip(x.shape, cuts)]
    if all(isinstance(size, int) or at_most(1, size) for size in left):
        return _extended(_cut(x, cuts), widths, fill)
    return _cut(_extended(x, widths, fill), cuts)  # at some sizes, nothing of `x` may be left


def _cut(x: Value, widths: Widths) -> Value:
    for axis, (before, after) in enumerate(widths):
        x = x.slice(axis, -before, x.shape[axis] + before + after)
    return x


def _extended(x: Value, widths: Widths, fill: Any) -> Value:
    if all(at_most(before + after, 0) for before, after in widths):
        return x
    shape = tuple(size + sum(width) for size, width in zip(x.shape, widths))
    result = Variable.holding(element_of(fill, x.dtype).expand(shape))
    whole = contiguous(shape)
    result.write(whole._replace(shape=x.shape).shift(sum(w[0] * s for w, s in zip(widths, whole.strides))), x)
    result.trail = x.trail
    return result.finish()


def _parts(tensors: Sequence[Tensor], name: str) -> list[Value]:
    if not isinstance(tensors, Sequence) or not tensors:
        raise ArgumentError(f"{name} needs a list or tuple of tensors that is not empty")
    values = list(map(read, tensors))
    dtype = reduce(promote_types, dict.fromkeys([x.dtype for x in values]))
    return [x.cast(dtype) for x in values]


def _shared_order(tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
    """Channels stay last if they are last in every operand."""
    format, *others = set(map(format_of, {state_of(x).layout for x in tensors}))
    return None if others or format is CONTIGUOUS else order_for(format, state_of(tensors[0]).layout)


@function("concat", "concatenate", yields=True)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a dimension that they have."""
    parts = _parts(tensors, "cat")
    parts = [part for part in parts if part.shape != (0,)] or parts  # `tensor([])` joins with anything
    axis = axis_of(dim, len(parts[0].shape))
    first, *others = ((len(x.shape), x.shape[:axis] + x.shape[axis + 1 :]) for x in parts)
    if any(other != first for other in others) or not parts[0].shape:
        shapes = ", ".join(map(str, dict.fromkeys(part.shape for part in parts)))
        raise ProgramError(f"cat needs shapes that differ only in dimension {dim}, and got {shapes}")
    return wrap(concatenate(parts, axis), _shared_order(tensors))


@function(yields=True)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    parts = _parts(tensors, "stack")
    shape = parts[0].shape
    for other in (part.shape for part in parts if part.shape != shape):
        raise ProgramError(f"stack needs tensors of one shape, and got {shape} and {other}")
    axis = axis_of(dim, len(shape) + 1)
    return wrap(concatenate([part.reshape((*shape[:axis], 1, *shape[axis:])) for part in parts], axis))
