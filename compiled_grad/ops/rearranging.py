"""Ops that copy a tensor's elements into another order, or several times over."""

from typing import Any

from ..core.tensor import Tensor, read, state_of, wrap
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value
from ..ir.errors import ProgramError
from ..ir.primitives import reductions
from ..ir.primitives.elementwise import ne
from ..ir.primitives.memory import copy, iota
from ..ir.types import int64
from .arguments import axes_of, axis_of, integer, integers, shape_of
from .creation import arange
from .exchange import values_of
from .gathering import slices_at
from .joining import concatenate
from .registry import method, op
from .sorting import insertion_points
from .views import transpose


@op(yields=True)
def flip(input: Tensor, *axes: Any, dims: Any = None) -> Tensor:
    """A copy with the given dimensions reversed."""
    x = read(input)
    for axis in axes_of(integers(axes if dims is None else [dims]), input.ndim):
        x = reductions.flip(x, axis)
    return wrap(x, state_of(input).layout.order)


@op(yields=True)
def flipud(input: Tensor) -> Tensor:
    """A copy with dimension 0 reversed."""
    if not input.ndim:
        raise ProgramError("flipud needs at least 1 dimension, and got a 0-d tensor")
    return flip(input, 0)


@method()
def __reversed__(self: Tensor) -> Tensor:
    return flip(self, 0)


@op(yields=True)
def fliplr(input: Tensor) -> Tensor:
    """A copy with dimension 1 reversed."""
    if input.ndim < 2:
        raise ProgramError(f"fliplr needs at least 2 dimensions, and the shape is {tuple(input.shape)}")
    return flip(input, 1)


@op(yields=True)
def rot90(input: Tensor, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    """Turn by `k` right angles, from the first of `dims` towards the second."""
    axes = axes_of(dims, input.ndim)
    if len(axes) != 2:
        raise ProgramError(f"rot90 needs two dimensions of shape {tuple(input.shape)}, and got {dims}")
    flipped = flip(input, [[], axes[1:], axes, axes[:1]][k % 4])
    return transpose(flipped, *axes) if k % 2 else flipped


@op(yields=True)
def roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    """Shift along `dims`. What leaves at one end comes back at the other."""
    x, shifts, dims = read(input), integers([shifts]), integers([() if dims is None else dims])
    if not dims:
        x, dims = x.reshape((input.numel(),)), (0,)
    if len(shifts) != len(dims) or not x.shape:
        raise ProgramError(
            f"roll needs one shift for each dimension, and got {shifts} for {dims} of {x.shape}"
        )
    for shift, dim in zip(shifts, dims):
        axis = axis_of(dim, len(x.shape))
        size = x.shape[axis]
        if not isinstance(size, int) or not isinstance(shift, int):  # either part could be empty
            x = concatenate([x, x], axis).slice(axis, -shift % size, size) if size else x
        elif size and (moved := shift % size):
            x = concatenate([x.slice(axis, size - moved, moved), x.slice(axis, 0, size - moved)], axis)
    return wrap(x.reshape(input.shape))


@method(yields=True)
def repeat(self: Tensor, *counts: Any, repeats: Any = None) -> Tensor:
    """Copies of the whole tensor, so many times along each dimension."""
    counts = shape_of(counts if repeats is None else [repeats])
    if len(counts) < self.ndim:
        raise ProgramError(
            f"repeat needs a count for each dimension of {tuple(self.shape)}, and got {counts}"
        )
    pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape))
    x = read(self).reshape(n for _, size in pairs for n in (1, size))
    copies = copy(x.expand(n for pair in pairs for n in pair))
    return wrap(copies.reshape(count * size for count, size in pairs))


@op(yields=True)
def tile(input: Tensor, *counts: Any, dims: Any = None) -> Tensor:
    """Like `repeat`, but leading dimensions may be left out."""
    counts = shape_of(counts if dims is None else [dims])
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)


def _sources(repeats: Tensor, size: Any, output_size: int | None) -> Value:
    """For each position in the result, the position that it is copied from."""
    if repeats.dtype.is_floating_point or repeats.ndim > 1 or repeats.numel() not in (1, size):
        raise ProgramError(f"repeats must be one integer or {size}, and is {read(repeats).type}")
    counts = read(repeats).cast(int64).expand((size,))
    require_none(counts < 0, "repeats cannot be negative")
    if output_size is None:
        known = values_of(wrap(counts), "the length of repeat_interleave's result", "give output_size")
        output_size = int(known.sum())
    require_none(ne(counts.sum([0]), output_size), f"the repeats do not add up to output_size, {output_size}")
    return insertion_points(reductions.cumsum(counts, axis=0), iota(size=output_size), right=True)


@op(yields=True)
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each element, or each slice along `dim`, next to itself."""
    if repeats is None:
        input, repeats = arange(input.size(0), dtype=input.dtype), input
    x = read(input).reshape((input.numel(),)) if dim is None else read(input)
    axis = axis_of(dim or 0, len(x.shape))
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if isinstance(repeats, Tensor):
        return wrap(slices_at(x, _sources(repeats, size, output_size), axis))
    (count,) = shape_of([integer(repeats)])
    if output_size not in (None, size * count):
        raise ProgramError(f"{count} repeats of {size} elements do not add up to output_size, {output_size}")
    x = x.reshape((*before, size, 1, *after)).expand((*before, size, count, *after))
    return wrap(copy(x).reshape((*before, size * count, *after)))
