"""Ops that put elements in order, or look them up by their order. Every sort is stable."""

import math
from typing import Any, overload

from ..core.autocast import SINGLE_ON_CPU
from ..core.tensor import Tensor, read, state_of, wrap
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value, full
from ..ir.errors import ArgumentError, ProgramError, RangeError
from ..ir.layout import inverse_order
from ..ir.placement import common_device
from ..ir.primitives import reductions
from ..ir.primitives.elementwise import absolute, eq, floor, maximum, minimum, round_even, where
from ..ir.primitives.memory import gather, iota
from ..ir.sizes import product
from ..ir.types import bool_, int32, int64, limits_of, uint8
from ..passes.doubling import for_powers_of_two
from .arguments import axis_of, integer
from .extremes import Selection, first_equal
from .floats import is_nan
from .gathering import pick
from .indexing import along, at_least_1d
from .joining import concatenate
from .promotion import result_type, value_of
from .reductions import require_float
from .registry import function, op

_SHORT_ROW = 32


def sorting_order(x: Value, axis: int, descending: bool = False) -> Value:
    """NaN counts as the largest."""
    x = x.cast(uint8) if x.dtype is bool_ else x
    if not descending:
        return reductions.argsort(x, axis=axis)
    backwards = reductions.argsort(reductions.flip(x, axis), axis=axis)
    return (x.shape[axis] - 1) - reductions.flip(backwards, axis)


def _first_in_order(x: Value, count: int, descending: bool) -> Value:
    """The start of each row's `sorting_order`. It lies in the `count` stretches whose best come first."""
    rows, size = x.shape
    if (
        not isinstance(size, int)
        or not isinstance(count, int)
        or not 0 < 16 * count <= size
        or size <= _SHORT_ROW
    ):
        return sorting_order(x, 1, descending).slice(1, 0, count)
    length = 1 << (size // count).bit_length() // 2
    low, high = limits_of(x.dtype)
    worst = low if descending else math.nan if x.dtype.is_floating_point else high
    if size % length:
        x = concatenate([x, full(worst, x.dtype, (rows, -size % length))], 1)
    stretches = x.reshape((rows, math.ceil(size / length), length))
    if descending:
        best = reductions.amax(stretches, axes=(2,))
    else:
        best = reductions.amin(where(is_nan(stretches), high, stretches), axes=(2,))
        best = where(reductions.amin(is_nan(stretches), axes=(2,)), worst, best)
    chosen = _first_in_order(best.reshape(best.shape[:2]), count, descending)
    chosen = pick(chosen, sorting_order(chosen, 1), 1)  # so that equal elements keep their order
    candidates = gather(stretches, iota(size=rows).reshape((rows, 1)), chosen)
    places = _first_in_order(candidates.reshape((rows, count * length)), count, descending)
    return pick(chosen, places / length, 1) * length + (places & length - 1)


def _operand(input: Tensor, dim: int) -> tuple[Value, int]:
    return at_least_1d(read(input)), axis_of(dim, input.ndim)


def _selection(input: Tensor, axis: int, index: Value, keepdim: bool = True) -> Selection:
    shape = index.shape if keepdim else index.shape[:axis] + index.shape[axis + 1 :]
    parts = pick(at_least_1d(read(input)), index, axis), index
    return Selection(*(wrap(part.reshape(shape if input.ndim else ())) for part in parts))


@op()
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Selection:
    """The sorted values along `dim`, and their indices. It is stable, and NaN counts as largest."""
    x, axis = _operand(input, dim)
    index, order = sorting_order(x, axis, descending), state_of(input).layout.order
    return Selection(*(wrap(part.reshape(input.shape), order) for part in (pick(x, index, axis), index)))


@op()
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """The indices that sort along `dim`. Equal elements keep their order."""
    index = sorting_order(*_operand(input, dim), descending)
    return wrap(index.reshape(input.shape), state_of(input).layout.order)


@op()
def msort(input: Tensor) -> Tensor:
    """The values, sorted along dimension 0."""
    return sort(input, 0).values


@op()
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Selection:
    """The `k` largest values along `dim`, or smallest, and their indices."""
    x, axis = _operand(input, dim)
    if not 0 <= integer(k) <= x.shape[axis]:
        raise ProgramError(f"cannot take {k} elements from dimension {dim} of shape {tuple(input.shape)}")
    order = [*(a for a in range(len(x.shape)) if a != axis), axis]
    keys = (x.cast(uint8) if x.dtype is bool_ else x).with_step(None).permute(order)
    index = _first_in_order(keys.reshape((product(keys.shape[:-1]), keys.shape[-1])), integer(k), largest)
    return _selection(
        input, axis, index.reshape((*keys.shape[:-1], integer(k))).permute(inverse_order(order))
    )


@op()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Selection:
    """The `k`-th smallest values along `dim`, counted from 1, and their indices."""
    x, axis = _operand(input, dim)
    if not 1 <= integer(k) <= x.shape[axis]:
        raise ProgramError(f"there is no element {k} in dimension {dim} of shape {tuple(input.shape)}")
    return _selection(input, axis, sorting_order(x, axis).slice(axis, integer(k) - 1, 1), keepdim)


@op()
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Selection:
    """The most frequent values along `dim`, the smallest of those that tie, and where each last occurs."""
    x, axis = _operand(input, dim)
    if x.shape[axis] == 0:
        raise RangeError(f"there is no mode of no elements: the shape is {x.shape}")
    order = sorting_order(x, axis)
    ordered = wrap(pick(x.with_step(None), order, axis)).movedim(axis, -1)
    earlier = iota(size=x.shape[axis]) - read(searchsorted(ordered, ordered))  # how many equal each
    earlier = read(wrap(earlier).movedim(-1, axis))
    best = first_equal(earlier, reductions.amax(earlier, axes=(axis,)), axis)
    return _selection(input, axis, pick(order, best, axis), keepdim)


def _count_numbers(x: Value, axis: int) -> Value:
    """Which is also where the first NaN lies, once they are sorted."""
    return (~is_nan(x)).cast(int64).sum([axis])


def _median(input: Tensor, dim: int | None, keepdim: bool, skip_nan: bool) -> Any:
    x, axis = _operand(input.reshape(-1) if dim is None else input, dim or 0)
    if x.shape[axis] == 0:
        if dim is not None:
            raise RangeError(f"there is no median of no elements: the shape is {x.shape}")
        return wrap(x.sum([0]).reshape(()) + math.nan)
    count = _count_numbers(x, axis)
    rank = maximum(count - 1, 0) >> 1
    if not skip_nan:
        rank = where(count < x.shape[axis], count, rank)
    index = pick(sorting_order(x, axis), rank, axis)
    if dim is None:  # as for `max`, ties share the gradient
        middle = pick(x, index, axis)
        tied = eq(x, middle) | (is_nan(x) & is_nan(middle))
        return wrap(reductions.amax(where(tied, x, limits_of(x.dtype)[0]), axes=(0,)).reshape(()))
    return _selection(input, axis, index, keepdim)


@overload
def median(input: Tensor) -> Tensor: ...
@overload
def median(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@op()
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two middle elements."""
    return _median(input, dim, keepdim, skip_nan=False)


@overload
def nanmedian(input: Tensor) -> Tensor: ...
@overload
def nanmedian(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@op()
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Like `median`, but NaNs are left out."""
    return _median(input, dim, keepdim, skip_nan=True)


def _at_rank(ordered: Value, rank: Value, interpolation: str) -> Value:
    def at(whole: Value) -> Value:
        return pick(ordered, whole.cast(int64), len(ordered.shape) - 1)

    below, above = floor(rank), -floor(-rank)
    if interpolation in ("lower", "higher", "nearest"):
        return at({"lower": below, "higher": above, "nearest": round_even(rank)}[interpolation])
    if interpolation not in ("linear", "midpoint"):
        raise ArgumentError(
            f"interpolation must be linear, lower, higher, midpoint or nearest, not {interpolation!r}"
        )
    weight = rank - below if interpolation == "linear" else full(0.5, rank.dtype)
    low, high = at(below), at(above)
    return where(weight < 0.5, low + weight * (high - low), high - (1 - weight) * (high - low))


def _quantile(
    input: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str, skip_nan: bool
) -> Tensor:
    require_float(input.dtype, "quantile")
    fractions = value_of(q, input.dtype)
    if len(fractions.shape) > 1 or input.numel() == 0:
        shapes = f"{tuple(input.shape)} and {fractions.shape}"
        raise ProgramError(f"quantile needs some elements, and a number or a vector for q, and got {shapes}")
    require_none(~(absolute(fractions - 0.5) <= 0.5), "quantile needs q between 0 and 1")
    axes = range(input.ndim) if dim is None else [axis_of(dim, input.ndim)]
    kept = [1 if a in axes else size for a, size in enumerate(input.shape) if keepdim or a not in axes]
    x = read(input).permute(sorted(range(input.ndim), key=lambda a: a in axes))
    x = x.reshape((math.prod(kept), input.numel() // math.prod(kept)))
    count = _count_numbers(x, 1)
    rank = fractions * maximum(count - 1, 0).cast(x.dtype)
    rank = rank if skip_nan else where(count < x.shape[1], x.shape[1] - 1, rank)
    result = _at_rank(pick(x, sorting_order(x, 1), 1), rank, interpolation)
    return wrap(result.permute([1, 0]).reshape((*fractions.shape, *kept)))


@op(autocast=SINGLE_ON_CPU)
def quantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The values below which the fractions `q` of the elements lie."""
    return _quantile(input, q, dim, keepdim, interpolation, skip_nan=False)


@op(autocast=SINGLE_ON_CPU)
def nanquantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """Like `quantile`, but NaNs are left out."""
    return _quantile(input, q, dim, keepdim, interpolation, skip_nan=True)


def insertion_points(ordered: Value, x: Value, right: bool) -> Value:
    """A binary search along the last axis, with one step for each bit of the answer."""
    size = ordered.shape[-1]

    def search(step: int | Value, before: Value, ordered: Value, x: Value) -> list[Value]:
        further = minimum(before + step, size)
        probe = pick(ordered, further - 1, len(ordered.shape) - 1)
        return [where(probe > x if right else probe >= x, before, further)]

    return for_powers_of_two(size + 1, search, [full(0, int64, x.shape)], [ordered, x], rising=False)[0]


@function()
def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in a sorted sequence to keep its order."""
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ProgramError(f'side must be "left" or "right", and agree with right={right}, but is {side!r}')
    dtype = result_type(sorted_sequence, input)
    ordered, x = value_of(sorted_sequence, dtype), value_of(input, dtype)
    if not ordered.shape or ordered.shape[:-1] not in ((), x.shape[:-1]):
        raise ProgramError(f"cannot search sequences of shape {ordered.shape} for values of shape {x.shape}")
    if sorter is not None:
        last = len(ordered.shape) - 1
        ordered = pick(ordered, along(sorter, ordered.shape, last).expand(ordered.shape), last)
    points = insertion_points(ordered, x, right or side == "right").cast(int32 if out_int32 else int64)
    return wrap(points, device=common_device([ordered.storage.device, x.storage.device]))


@function()
def bucketize(input: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """For each element, the index of its interval among the ascending `boundaries`."""
    if boundaries.ndim != 1:
        raise ProgramError(f"the boundaries must be a vector, and have shape {tuple(boundaries.shape)}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)
