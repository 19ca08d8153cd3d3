"""Writes to the positions that an index tensor gives, each with its out-of-place form."""

from typing import Any

from ..core.autocast import WIDEST_ON_GPU, Autocast, to_widest
from ..core.state import Region
from ..core.tensor import Tensor, read, state_of, wrap
from ..ir.context import setting
from ..ir.eager.checks import checked
from ..ir.eager.composite import composite
from ..ir.eager.value import Value, full
from ..ir.eager.variable import Variable
from ..ir.errors import ProgramError, UnsupportedError
from ..ir.layout import Layout
from ..ir.primitives.elementwise import eq, maximum, ne, where
from ..ir.primitives.memory import copy, gather
from ..ir.sizes import at_most
from ..ir.types import int64, limits_of
from .arguments import axis_of
from .arithmetic import floor_quotient, times
from .formats import CONTIGUOUS, PRESERVE
from .gathering import coordinates_along, pick, positions_with, unravel, vector_index
from .indexing import at_least_1d, leading
from .promotion import element_of, working
from .sorting import sorting_order
from .writes import copy_, scalar, source_for, with_out_of_place


def _layout(self: Tensor) -> Layout:
    layout = state_of(self).layout
    return layout if layout.shape else layout.splice(0, 0, (1,), (1,))


def _write_along(self: Tensor, dim: int, index: Tensor, source: Value, accumulate: bool = False) -> Tensor:
    layout, axis = _layout(self), axis_of(dim, self.ndim)
    order = leading(axis, len(layout.shape))
    positions = vector_index(index, layout.shape, axis, wrap_negative=not source.shape)
    expected = layout.shape[:axis] + positions.shape + layout.shape[axis + 1 :]
    if source.shape not in ((), expected):
        raise ProgramError(
            f"the source has shape {source.shape}, and the index and target ask for {expected}"
        )
    state_of(self).write(
        source.expand(expected).permute(order), Region(layout.permute(order), [positions]), accumulate
    )
    return self


@with_out_of_place(CONTIGUOUS)
def index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    """Add `alpha` times each slice of `source` to the slice along `dim` that `index` names."""
    return _write_along(self, dim, index, times(alpha, source_for(source, self)), accumulate=True)


@with_out_of_place(CONTIGUOUS, Autocast(cpu=to_widest))
def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Copy each slice of the source to the slice along `dim` that `index` names."""
    return _write_along(self, dim, index, source_for(source, self))


@with_out_of_place(PRESERVE)
def index_fill_(self: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Fill the slices along `dim` that `index` names."""
    return _write_along(self, dim, index, scalar(value, self, "index_fill"))


@with_out_of_place(PRESERVE)
def put_(self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Write the source's elements at the given positions.

    The index counts the elements in row-major order.
    """
    if index.numel() != source.numel():
        raise ProgramError(
            f"put's index of shape {tuple(index.shape)} does not fit its source, {tuple(source.shape)}"
        )
    size = self.numel()
    flat = checked(read(index), size, f"a tensor of {size} elements").reshape((index.numel(),))
    region = Region(_layout(self), unravel(flat, _layout(self).shape))
    state_of(self).write(source_for(source, self).reshape(flat.shape), region, accumulate)
    return self


def _scattered(self: Tensor, dim: int, index: Tensor, src: Any) -> tuple[Value, list[Value]]:
    """The values that are scattered, and their coordinates."""
    indices = coordinates_along(index, self.shape, dim, "scatter")
    if not isinstance(src, Tensor):
        return element_of(src, self.dtype), indices
    value, shape = source_for(src, self), index.shape or (1,)
    if len(value.shape) != len(shape) or not all(map(at_most, shape, value.shape)):
        raise ProgramError(f"scatter's index of shape {tuple(shape)} does not fit its source, {value.shape}")
    for axis, size in enumerate(shape):
        value = value.slice(axis, 0, size)
    return value, indices


@with_out_of_place(CONTIGUOUS)
def scatter_(
    self: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    """The reverse of `gather`: write at the positions along `dim` in `index`. The last write wins."""
    if reduce not in (None, "add"):
        raise UnsupportedError(f'scatter can reduce only by "add", not by {reduce!r}')
    if index.numel():
        values, indices = _scattered(self, dim, index, value if src is None else src)
        state_of(self).write(values, Region(_layout(self), indices), reduce == "add")
    return self


@with_out_of_place(CONTIGUOUS, WIDEST_ON_GPU)
def scatter_add_(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Like `scatter_`, but every value is added."""
    return scatter_(self, dim, index, src, reduce="add")


def _written(base: Value, values: Value, indices: list[Value], accumulate: bool = True) -> Value:
    result = Variable.holding(copy(base))
    result.write(result.whole, values, indices, accumulate)
    return result.finish()


@composite("scatter_maximum")
def _scatter_maximum(base: Value, values: Value, index: Value, *, axis: int) -> Value:
    """The last write to a place wins, so the values are written in order."""
    order = sorting_order(values, axis)
    indices = positions_with(pick(index, order, axis), values.shape, axis)
    return maximum(_written(base, pick(values, order, axis), indices, accumulate=False), base)


def _extremes(
    base: Value, values: Value, indices: list[Value], axis: int, largest: bool, include: bool
) -> Value:
    """Ties share the gradient, and so do NaNs."""

    def key(x: Value) -> Value:
        """Its own inverse. The least integer has no negative."""
        return x if largest else -x if x.dtype.is_floating_point else ~x

    with setting(recording=False):
        start = key(base) if include else full(limits_of(base.dtype)[0], base.dtype, base.shape)
        best = key(_scatter_maximum(start, key(values), indices[axis], axis=axis))
    if not base.dtype.is_floating_point:
        return best
    won = eq(values, gather(best, *indices)) | ne(values, values)
    kept = (eq(base, best) | ne(base, base)) & include
    winners = _written(kept.cast(base.dtype), won.cast(base.dtype), indices)
    mean = _written(where(kept, base, 0), where(won, values, 0), indices) / winners
    return Value(best.storage, best.layout, mean.step, mean.trail)


@with_out_of_place(CONTIGUOUS)
def scatter_reduce_(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Like `scatter_`, but values combine by "sum", "mean", "amax" or "amin"."""
    if reduce not in ("sum", "mean", "amax", "amin"):
        raise UnsupportedError(f'scatter_reduce has "sum", "mean", "amax" and "amin", but no {reduce!r}')
    if not index.numel():
        return self
    values, indices = _scattered(self, dim, index, src)
    base, values = (at_least_1d(x).cast(working(self.dtype)) for x in (read(self), values))
    hits = _written(full(0, int64, base.shape), full(1, int64, values.shape), indices)
    if reduce in ("amax", "amin"):
        result = _extremes(base, values, indices, axis_of(dim, self.ndim), reduce == "amax", include_self)
    else:
        result = _written(base if include_self else full(0, base.dtype, base.shape), values, indices)
    if reduce == "mean":
        count = maximum(hits + int(include_self), 1).cast(base.dtype)
        result = result / count if base.dtype.is_floating_point else floor_quotient(result, count)
    return copy_(self, wrap(where(hits > 0, result, base).reshape(self.shape)))


@with_out_of_place(CONTIGUOUS)
def index_reduce_(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Like `index_add_`, but slices combine by "mean", "amax" or "amin"."""
    axis, shape = axis_of(dim, self.ndim), list(self.shape)
    shape[axis : axis + 1] = [index.numel()] * min(self.ndim, 1)
    if index.ndim > 1 or list(source.shape) != shape or reduce == "sum":
        raise ProgramError(
            f"index_reduce needs a source of shape {tuple(shape)}, and a reduction other than sum"
        )
    places = index.long().reshape([size if i == axis else 1 for i, size in enumerate(shape)]).expand(shape)
    return scatter_reduce_(self, dim, places, source, reduce, include_self=include_self)
