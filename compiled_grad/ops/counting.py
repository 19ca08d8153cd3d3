"""Which values occur, and how often."""

from typing import Any

import numpy as np

from ..core.tensor import Tensor, read, wrap
from ..ir.eager.checks import checked, require_none
from ..ir.eager.value import Value, full
from ..ir.eager.variable import Variable
from ..ir.errors import ProgramError
from ..ir.primitives.elementwise import eq, minimum, where
from ..ir.primitives.memory import gather, iota
from ..ir.primitives.reductions import amax, amin, cumsum
from ..ir.sizes import product
from ..ir.types import bool_, float32, float64, int64, limits_of
from .arguments import axis_of, shape_of
from .creation import tensor
from .exchange import values_of
from .floats import is_infinite, is_nan
from .gathering import index_select, unravel
from .joining import concatenate
from .promotion import result_type, value_of
from .reductions import require_float
from .registry import function, method, op
from .sorting import insertion_points, sorting_order


def _flat(x: Value) -> Value:
    return x.reshape((x.layout.size,))


@method()
def __contains__(self: Tensor, element: Any) -> bool:
    """Whether some element equals this one."""
    return bool(self.eq(element).any())


@function()
def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Where an element is among the test elements."""
    dtype = result_type(elements, test_elements)
    x, known = value_of(elements, dtype), _flat(value_of(test_elements, dtype))
    if known.shape == (0,):
        return wrap(full(invert, bool_, x.shape))
    ordered = gather(known, sorting_order(known, 0))
    searchable = where(is_nan(ordered), limits_of(dtype)[1], ordered)
    found = eq(gather(ordered, insertion_points(searchable, x, right=False)), x)
    return wrap(~found if invert else found)


@op()
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """`nonzero` with a fixed number of rows, which a compiled function can use."""
    found = cumsum(_flat(value_of(input, bool_)).cast(int64), axis=0)
    flat = insertion_points(found, iota(size=shape_of([size])[0]).reshape((size, 1)), right=True)
    columns = [flat.slice(1, 0, 0), *unravel(flat, input.shape)]
    return wrap(where(flat < input.numel(), concatenate(columns, 1), fill_value))


@function()
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    """The coordinates in `shape` of flat positions, as a tensor for each dimension."""
    shape = shape_of([shape])
    flat = checked(read(indices), product(shape), f"shape {shape}")
    return tuple(map(wrap, unravel(flat, shape)))


def _totals(bins: Value, weights: Value, count: int) -> Value:
    result = Variable.holding(full(0, weights.dtype, (count,)))
    result.write(result.whole, weights.expand(bins.shape), [bins], accumulate=True)
    return result.finish()


@op()
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 up occurs, or the sum of its `weights`."""
    array = values_of(
        input, "the length of bincount's result", "count with zeros(n).index_add(0, x, weights)"
    )
    if array.ndim != 1 or array.dtype.kind not in "iu" or (array < 0).any():
        raise ProgramError(f"bincount needs a vector of integers from 0 up, and got {read(input).type}")
    if weights is not None and weights.shape != input.shape:
        raise ProgramError(
            f"weights of shape {tuple(weights.shape)} do not fit values of shape {array.shape}"
        )
    each = full(1, int64)
    if weights is not None and array.size:
        each = value_of(weights, float32 if weights.dtype is float32 else float64)
    count = max(int(array.max()) + 1 if array.size else 0, *shape_of([minlength]))
    return wrap(_totals(value_of(input, int64), each, count), None, input.device.type)


@op()
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in `bins` equal steps from `min` to `max`, by default over the data's range."""
    require_float(input.dtype, "histc")
    if bins < 1 or min > max:
        raise ProgramError(f"histc cannot divide the range from {min} to {max} into {bins} bins")
    x = _flat(value_of(input.detach(), float64))
    low, high = value_of(min, float64), value_of(max, float64)
    if min == max and input.numel():
        low, high = amin(x, axes=(0,)), amax(x, axes=(0,))
    require_none(is_infinite(high - low) | is_nan(high - low), "histc needs a finite range")
    margin = eq(low, high).cast(float64)
    low, high = low - margin, high + margin
    inside = (x >= low) & (x <= high)
    index = minimum(where(inside, (x - low) * bins / (high - low), 0).cast(int64), bins - 1)
    return wrap(_totals(index, inside.cast(int64), bins).cast(input.dtype))


def _runs(input: Tensor, dim: int | None, sort: bool, return_inverse: bool, return_counts: bool) -> Any:
    """The first of each run of equal elements, or of equal slices along `dim`."""
    source = input.detach().reshape(-1) if dim is None else input.detach()
    axis = axis_of(dim or 0, source.ndim)
    array = values_of(source, "the length of unique's result", "sort, which keeps the shape")
    array = np.moveaxis(array.astype(np.float32) if input.dtype.is_half else array, axis, 0)
    rows = array.reshape(len(array), array[:1].size)
    order = np.lexsort(rows.T[::-1]) if sort and rows.size else np.arange(len(rows))
    starts = np.ones(len(rows), bool)
    starts[1:] = (rows[order[1:]] != rows[order[:-1]]).any(1)
    results = [index_select(source, axis, tensor(order[starts]))]
    if return_inverse:
        inverse = (starts.cumsum() - 1)[order.argsort()]
        results.append(tensor(inverse.reshape(input.shape) if dim is None else inverse, device=input.device))
    if return_counts:
        results.append(tensor(np.diff(np.flatnonzero(starts), append=len(rows)), device=input.device))
    return tuple(results) if len(results) > 1 else results[0]


@op()
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Tensor | Any:
    """The distinct elements. Always sorted, which `sorted=False` allows too."""
    return _runs(input, dim, True, return_inverse, return_counts)


@op()
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Tensor | Any:
    """The first element of each run of equal ones."""
    return _runs(input, dim, False, return_inverse, return_counts)
