"""`x[...]`, to read and to write, and the checks that every index passes."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from ..ir.checks import checked
from ..ir.context import context
from ..ir.errors import ArgumentError, ProgramError, RangeError
from ..ir.layout import Layout, inverse_order
from ..ir.primitives import memory
from ..ir.types import bool_, broadcast_shapes, uint8
from ..ir.value import Value
from ..state import Region
from ..tensors import Tensor, read, state_of, tensor_of, wrap
from .arguments import extent, integer
from .creation import as_tensor
from .creation import tensor as new_tensor
from .exchange import array_of
from .masked import Masked, mask_key
from .moving import Moving, moving
from .registry import method, op
from .selected import keep_in_step
from .views import expand, position


def along(index: Tensor, shape: Sequence[Any], axis: int, wrap_negative: bool = False) -> Value:
    return checked(read(index), shape[axis], f"dimension {axis} with size {shape[axis]}", wrap_negative)


def _bound(end: Any, default: Any, size: Any) -> Any:
    """One end of a slice, as `slice.indices` gives it, but also for a symbolic size."""
    if end is None:
        return default
    if end < 0:
        return end + size if end + size >= 0 else 0
    return end if end <= size else size


class Index(NamedTuple):
    """What stands between the brackets: slices, integers and None first, then tensors."""

    basic: list[Any]
    tensors: dict[int, Tensor]  # by the axis of the sliced view where each starts

    def slice(self, layout: Layout) -> Layout:
        axis = 0
        for dim, item in self.basic:
            if item is None:
                stride = layout.shape[axis] * layout.strides[axis] if axis < len(layout.shape) else 1
                layout = layout.splice(axis, 0, (1,), (stride,))
            elif isinstance(item, Moving):
                layout = item.of(layout, axis)
                axis -= item.length is None
            elif not isinstance(item, slice):
                layout = layout.select(axis, position(item, layout.shape[axis], dim))
                continue
            elif item != _ALL:
                size, step = layout.shape[axis], item.step or 1
                start, stop = _bound(item.start, 0, size), _bound(item.stop, size, size)
                layout = layout.slice(axis, start, (extent(stop - start) + step - 1) // step, int(step))
            axis += 1
        return layout

    @property
    def mask(self) -> tuple[int, Tensor] | None:
        """A mask that is the only tensor, with its axis."""
        only = list(self.tensors.items())
        return only[0] if len(only) == 1 and only[0][1].dtype is bool_ else None

    def gathering(self, shape: Sequence[Any]) -> tuple[list[int], list[Value], list[int]]:
        """The order that puts the indexed axes first, the indices, and the order of the result's axes."""
        indices: dict[int, Value] = {}
        for axis, tensor in self.tensors.items():
            for a, part in enumerate(
                nonzero(tensor, as_tuple=True) if tensor.dtype is bool_ else [tensor], axis
            ):
                indices[a] = along(part, shape, a, wrap_negative=True)
        axes = list(indices)
        try:
            rank = len(broadcast_shapes(*(index.shape for index in indices.values())))
        except ProgramError as error:
            raise RangeError(f"the indices' {error.message}") from None
        rest = [a for a in range(len(shape)) if a not in indices]
        result = list(range(rank + len(rest)))
        if axes[-1] - axes[0] < len(axes):  # neighbours keep their place
            result = result[rank : rank + axes[0]] + result[:rank] + result[rank + axes[0] :]
        return axes + rest, list(indices.values()), result


_ALL = slice(None)
# PyTorch keeps an old rule of NumPy's: a short list that holds one of these is read as a tuple.
_LONG_LIST, _NOT_NUMBERS = 32, (list, tuple, range, slice, np.ndarray, Tensor, NoneType, EllipsisType)


def _items(key: Any) -> list[Any]:
    """Each item as None, an ellipsis, a slice, an integer, a bool or a tensor."""
    if (
        isinstance(key, list)
        and len(key) < _LONG_LIST
        and any(isinstance(item, _NOT_NUMBERS) for item in key)
    ):
        key = tuple(key)
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, list | tuple | range | np.ndarray):
            if not any(isinstance(part, Tensor) for part in (item if isinstance(item, list) else ())):
                array = np.asarray(item, None if np.size(item) else np.int64)
                if array.dtype == bool and array.ndim:  # known while tracing, so its shape is too
                    items += [
                        _Known(as_tensor(part), size) for part, size in zip(array.nonzero(), array.shape)
                    ]
                    continue
                item = array
            item = as_tensor(item)
        if isinstance(item, Tensor):
            item = item.bool() if item.dtype is uint8 else item
            if item.ndim == 0 and not context.graph and not item.dtype.is_floating_point:
                item = item.item()
        elif isinstance(item, bool | np.bool_):
            item = bool(item)
        elif item is not None and item is not ... and not isinstance(item, slice):
            if not hasattr(item, "__index__"):
                raise RangeError(f"a tensor cannot be indexed by {type(item).__name__}")
            item = integer(item)
        items.append(item)
    return items


class _Known(NamedTuple):
    """The positions along one axis of a mask that was given as a list or an array."""

    positions: Tensor
    size: int


def _width(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype is bool_:
        return item.ndim
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def _resolved(item: slice | Tensor, size: Any) -> Any:
    if context.graph and (found := moving(item, size)):
        return found
    if isinstance(item, Tensor) or (item.start is item.stop is item.step is None):
        return item
    item = slice(*(end if end is None else integer(end) for end in (item.start, item.stop, item.step)))
    if item.step is not None and item.step < 1:
        raise ArgumentError("a slice's step must be greater than zero", help="use flip()")
    return item


def _keeps_axis(part: Any) -> bool:
    return part.length is not None if isinstance(part, Moving) else part is None or isinstance(part, slice)


def parse(key: Any, shape: Sequence[Any]) -> Index:
    items = _items(key)
    spare = len(shape) - sum(map(_width, items))
    if spare < 0:
        raise RangeError(f"too many indices for a tensor of shape {tuple(shape)}")
    index, dim, axis = Index([], {}), 0, 0
    for item in items:
        item = _resolved(item, shape[dim]) if isinstance(item, slice | Tensor) and dim < len(shape) else item
        parts, width = [item], _width(item)
        if item is ...:
            parts, width, spare = [_ALL] * spare, spare, 0
        elif isinstance(item, bool):
            parts, index.tensors[axis] = [None], as_tensor(np.zeros(int(item), np.int64))
        elif isinstance(item, Tensor | _Known):
            masked = (item.size,) if isinstance(item, _Known) else item.shape if item.dtype is bool_ else None
            if masked is not None and tuple(masked) != tuple(shape[dim : dim + width]):
                raise RangeError(
                    f"a mask of shape {tuple(masked)} does not fit {tuple(shape)} at dimension {dim}"
                )
            parts, index.tensors[axis] = [_ALL] * width, item.positions if isinstance(item, _Known) else item
        index.basic.extend(enumerate(parts, dim))
        dim, axis = dim + width, axis + sum(map(_keeps_axis, parts))
    return index


@method()
def __getitem__(self: Tensor, key: Any) -> Tensor:
    state = state_of(self)
    index = parse(key, state.layout.shape)
    view = state.view(index.slice)
    if not index.tensors:
        return tensor_of(view)
    if context.graph and index.mask:
        axis, mask = index.mask
        return Masked(wrap(view.read()), mask.clone(), axis, mask_key(mask))
    order, indices, result_order = index.gathering(view.layout.shape)
    result = wrap(memory.gather(view.read().permute(order), *indices).permute(result_order))
    if not any(part.shape for part in indices):
        keep_in_step(result._state, view, Region(view.layout.permute(order), indices))
    return result


def assign(self: Tensor, key: Any, value: Any, accumulate: bool = False) -> None:
    state = state_of(self)
    index = parse(key, state.layout.shape)
    layout = index.slice(state.layout)
    if index.mask and context.graph and accumulate:  # a mask names no element twice
        return assign(self, key, self[key] + value)
    if index.mask and (context.graph or _is_scalar(value)) and not accumulate:
        return _assign_masked(self, layout, *index.mask, value)
    if not index.tensors:
        source = state_of(value) if isinstance(value, Tensor) else None
        if source and (source.variable, source.layout) == (state.variable, layout) and not source.cut:
            return  # the last step of `x[i] += y`
        return state.write(fitted(value, self, layout.shape), Region(layout))
    order, indices, result_order = index.gathering(layout.shape)
    layout = layout.permute(order)
    gathered = memory.indexed_shape(layout.shape, [part.shape for part in indices])
    values = fitted(value, self, tuple(gathered[a] for a in result_order))
    state.write(values.permute(inverse_order(result_order)), Region(layout, indices), accumulate)


@method()
def __setitem__(self: Tensor, key: Any, value: Any) -> None:
    assign(self, key, value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)


def _assign_masked(self: Tensor, layout: Layout, axis: int, mask: Tensor, value: Any) -> None:
    selection = Masked(tensor_of(state_of(self).alias(layout)), mask, axis, context.graph and mask_key(mask))
    value = selection.align(value if isinstance(value, Tensor | int | float) else as_tensor(value))
    region = Region(layout, (), read(selection.wide_mask()))
    state_of(self).write(fitted(value, self, layout.shape), region)


def fitted(value: Any, target: Tensor, shape: tuple[Any, ...]) -> Value:
    """What is assigned, in the target's dtype and the region's shape."""
    result = read(value if isinstance(value, Tensor) else as_tensor(value, target.dtype)).cast(target.dtype)
    extra = len(result.shape) - len(shape)
    if extra > 0 and all(size == 1 for size in result.shape[:extra]):
        result = result.reshape(result.shape[extra:])
    return result.expand(shape)


@op()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """Like `argwhere`, or with `as_tuple`, a vector for each dimension."""
    if context.graph:
        raise ProgramError(
            "in a compiled function no shape may depend on values, and here that of the selection does",
            help="use where(mask, x, 0) or masked_fill, which keep the shape",
        )
    array = array_of(input) != 0
    if as_tuple:
        return tuple(new_tensor(axis, device=input.device) for axis in np.atleast_1d(array).nonzero())
    return wrap(read(new_tensor(np.argwhere(array))), (1, 0), input.device.type)


@op()
def argwhere(input: Tensor) -> Any:
    """A row of coordinates for each element that is not zero. Only outside `compile`."""
    return nonzero(input)


@op()
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where the mask is true, as a vector."""
    if mask.dtype is not bool_:
        raise ProgramError(f"masked_select needs a boolean mask, and got {mask.dtype.name}")
    shape = broadcast_shapes(input.shape, mask.shape) or (1,)
    return expand(input, shape)[expand(mask, shape)]


def at_least_1d(value: Value) -> Value:
    return value if value.shape else value.reshape((1,))


def leading(axis: int, ndim: int) -> list[int]:
    return [axis, *(a for a in range(ndim) if a != axis)]
