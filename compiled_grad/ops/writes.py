"""Ops that change a tensor's elements, each with its out-of-place form."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.autocast import WIDEST_ON_GPU, Autocast
from ..core.state import Region
from ..core.tensor import Tensor, any_state, read, state_of, wrap
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value
from ..ir.errors import ProgramError
from ..ir.layout import Layout
from ..ir.primitives.memory import copy, gather
from ..ir.primitives.reductions import cumsum
from ..ir.types import bool_, broadcast_shapes, int64
from .arguments import axis_of
from .convert import clone
from .creation import as_tensor
from .formats import PRESERVE, memory_format
from .indexing import assign, at_least_1d
from .promotion import element_of, value_of
from .registry import function, method, op

Write = Callable[..., Tensor]


def with_out_of_place(format: memory_format, autocast: Autocast | None = None) -> Callable[[Write], Write]:
    """Register `name_`, and `name`, which writes to a copy in the given format."""

    def register(write: Write) -> Write:
        write = method()(write)

        def out_of_place(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
            return write(clone(input, memory_format=format), *args, **keywords)

        out_of_place.__doc__ = f"Like `{write.__name__}`, but on a copy, which it returns."
        out_of_place.__name__ = write.__name__.removesuffix("_")
        op(autocast=autocast)(out_of_place)
        return write

    return register


def scalar(value: Any, target: Tensor, name: str) -> Value:
    if isinstance(value, Tensor) and value.ndim:
        raise ProgramError(f"{name} needs a number or a 0-d tensor, and got shape {tuple(value.shape)}")
    return element_of(value, target.dtype)


def source_for(source: Tensor, target: Tensor) -> Value:
    if source.dtype is not target.dtype:
        raise ProgramError(
            f"the source is {source.dtype.name}, and must be {target.dtype.name} like its target"
        )
    return at_least_1d(read(source))


@method()
def copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    """Write the elements of `src`, broadcast and cast, into this tensor."""
    source = src if isinstance(src, int | float) else as_tensor(src)
    state_of(self).write(value_of(source, self.dtype).expand(self.shape))
    return self


@method()
def fill_(self: Tensor, value: Any) -> Tensor:
    """Write `value` into every element."""
    state_of(self).write(scalar(value, self, "fill_"))
    return self


@function()
def fill(input: Tensor, value: Any) -> Tensor:
    """A tensor like `input`, with `value` throughout."""
    return fill_(clone(input), value)


@op()
def zero_(input: Tensor) -> Tensor:
    """Write zero into every element."""
    return fill_(input, 0)


def _masked_region(self: Tensor, mask: Tensor, name: str) -> Region:
    if any_state(mask).type.dtype is not bool_:
        raise ProgramError(f"{name} needs a boolean mask, and got {mask.dtype.name}")
    return Region(state_of(self).layout, (), read(mask).expand(self.shape))


def _broadcast_copy(input: Tensor, mask: Tensor) -> Tensor:
    return wrap(copy(read(input).expand(broadcast_shapes(input.shape, mask.shape))))


@method()
def masked_fill_(self: Tensor, mask: Tensor, value: Any) -> Tensor:
    """Write `value` where the mask is true."""
    state_of(self).write(scalar(value, self, "masked_fill"), _masked_region(self, mask, "masked_fill"))
    return self


@op()
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    """A copy with `value` where the mask is true."""
    return masked_fill_(_broadcast_copy(input, mask), mask, value)


@with_out_of_place(PRESERVE, WIDEST_ON_GPU)
def index_put_(self: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`self[indices] = values`, or with `accumulate`, add every value."""
    assign(self, tuple(indices), values, accumulate)
    return self


@method()
def masked_scatter_(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The source's elements go, in order, to where the mask is true."""
    region = _masked_region(self, mask, "masked_scatter")
    taken = read(mask).expand(self.shape).cast(int64).reshape((self.numel(),))
    counts = cumsum(taken, axis=0)
    require_none(
        counts > source.numel(), f"the mask selects more than the source's {source.numel()} elements"
    )
    values = gather(source_for(source, self).reshape((source.numel(),)), counts - 1)
    state_of(self).write(values.reshape(self.shape), region)
    return self


@op()
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy with the elements of `source`, in order, where the mask is true."""
    return masked_scatter_(_broadcast_copy(input, mask), mask, source)


@method()
def fill_diagonal_(self: Tensor, fill_value: Any) -> Tensor:
    """Write a value into the elements whose indices are all equal."""
    layout = state_of(self).layout
    if self.ndim < 2 or (self.ndim > 2 and len(set(layout.shape)) > 1):
        raise ProgramError(f"fill_diagonal_ needs a matrix or equal sizes, and the shape is {layout.shape}")
    line = Layout((min(self.shape),), (sum(layout.strides),), layout.offset)
    state_of(self).write(scalar(fill_value, self, "fill_diagonal_"), Region(line))
    return self


def _replaced(input: Tensor, part: Callable[[Tensor], Tensor], src: Tensor) -> Tensor:
    result = clone(input)
    target = part(result)
    if target.shape != src.shape:
        raise ProgramError(f"a source of shape {tuple(src.shape)} cannot replace {tuple(target.shape)}")
    copy_(target, src)
    return result


@op()
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy with `src` in the place of one slice along `dim`."""
    return _replaced(input, lambda x: x.select(dim, index), src)


@op()
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A copy with `src` in the place of a range of slices along `dim`."""
    key = (*[slice(None)] * axis_of(dim, input.ndim), slice(start, end, step))
    return _replaced(input, lambda x: x[key], src)


@op()
def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy with `src` in the place of its `diagonal`."""
    return _replaced(input, lambda x: x.diagonal(offset, dim1, dim2), src)
