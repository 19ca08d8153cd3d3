"""The largest and smallest elements, with where they are."""

from functools import partial
from typing import Any, NamedTuple, overload

import numpy as np

from ..core.tensor import Tensor, read, wrap
from ..ir.eager.blocks import evaluated, runs_on_arrays
from ..ir.eager.value import Value, trail_of, with_derivative
from ..ir.primitives import elementwise as prim
from ..ir.primitives import reductions
from ..ir.types import Type, int64
from .arguments import axis_of
from .arithmetic import maximum, minimum
from .indexing import at_least_1d
from .reductions import EXTREMES, amax, amin, not_empty, positions_along
from .registry import op


class Selection(NamedTuple):
    """The chosen elements, and where they were."""

    values: Tensor
    indices: Tensor


def first_equal(x: Value, extreme: Value, axis: int) -> Value:
    """Where along the axis the extreme, or a NaN, first occurs."""
    found = prim.eq(x, extreme) | prim.ne(x, x)
    return reductions.amin(prim.where(found, positions_along(x, axis), x.shape[axis]), axes=(axis,))


def _with_index(name: str, input: Tensor, dim: int | None, keepdim: bool) -> Selection:
    """Of equal extremes, only the first gets the gradient."""
    x = at_least_1d(read(input)) if dim is not None else read(input).reshape((input.numel(),))
    axis = axis_of(dim or 0, input.ndim)
    extreme = EXTREMES[name](not_empty(x, (axis,)).with_step(None), axes=(axis,))
    if runs_on_arrays(x.storage):  # NumPy too takes the first, and a NaN before all else
        search = partial(np.ndarray.argmax if name == "amax" else np.ndarray.argmin, axis=axis, keepdims=True)
        index = evaluated(Type(extreme.shape, int64), search, x.data)
    else:
        index = first_equal(x.with_step(None), extreme, axis)

    def rule(g: Value, index: Value, axis: int, types: Any) -> Value:
        return prim.where(prim.eq(index, positions_along(g.expand(types[0].shape), axis)), g, 0)

    extreme = with_derivative(name[1:], extreme, [x], rule, index=index, axis=axis)
    index.trail = trail_of(f"arg{name[1:]}", [x], None)
    kept = tuple(1 if dim is None or a == axis else size for a, size in enumerate(input.shape))
    dropped = () if dim is None else kept[:axis] + kept[axis + 1 :]
    shape = kept if keepdim else dropped
    return Selection(wrap(extreme.reshape(shape)), wrap(index.reshape(shape)))


@overload
def max(input: Tensor, *, other: Tensor | None = None) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@overload
def max(input: Tensor, other: Tensor, /) -> Tensor: ...
@op(yields=True)
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The maximum. Of all the elements, along a dimension with the indices, or of two tensors."""
    if other is not None or isinstance(dim, Tensor):
        return maximum(input, dim if other is None else other)
    return amax(input) if dim is None else _with_index("amax", input, dim, keepdim)


@overload
def min(input: Tensor, *, other: Tensor | None = None) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
@overload
def min(input: Tensor, other: Tensor, /) -> Tensor: ...
@op(yields=True)
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The least element; with a dimension, values and indices; with a tensor, `minimum`."""
    if other is not None or isinstance(dim, Tensor):
        return minimum(input, dim if other is None else other)
    return amin(input) if dim is None else _with_index("amin", input, dim, keepdim)


@op(yields=True)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest element along `dim`, or in the flattened tensor."""
    return _with_index("amax", input, dim, keepdim).indices


@op(yields=True)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest element along `dim`, or in the flattened tensor."""
    return _with_index("amin", input, dim, keepdim).indices
