"""`x[...]`, to read and to write, and the checks that every index passes."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from ..core.state import Region, State
from ..core.tensor import Tensor, any_state, read, state_of, tensor_of, wrap
from ..core.trace import Sources
from ..ir.context import context
from ..ir.eager.checks import checked
from ..ir.eager.value import Value
from ..ir.errors import ProgramError, RangeError
from ..ir.layout import Layout, inverse_order
from ..ir.primitives import memory
from ..ir.types import bool_, broadcast_shapes, float32, float64
from .creation import as_tensor
from .creation import tensor as new_tensor
from .exchange import values_of
from .gate import involves_complex
from .masked import Masked, mask_key
from .pairs import as_real, view_as_complex, view_as_real
from .promotion import value_of
from .registry import method, op
from .selected import keep_in_step
from .subscripts import Index, parse, plain_slicing
from .views import expand
from .yielding import yielding


def along(index: Tensor, shape: Sequence[Any], axis: int, wrap_negative: bool = False) -> Value:
    return checked(read(index), shape[axis], f"dimension {axis} with size {shape[axis]}", wrap_negative)


def _gathering(index: Index, shape: Sequence[Any]) -> tuple[list[int], list[Value], list[int]]:
    """The order that puts the indexed axes first, the indices, and the order of the result's axes."""
    indices: dict[int, Value] = {}
    for first, tensor in index.tensors.items():
        parts = nonzero(tensor, as_tuple=True) if tensor.dtype is bool_ else [tensor]
        for axis, part in enumerate(parts, first):
            indices[axis] = along(part, shape, axis, wrap_negative=True)
    axes = list(indices)
    try:
        rank = len(broadcast_shapes(*(part.shape for part in indices.values())))
    except ProgramError as error:
        raise RangeError(f"the indices' {error.message}") from None
    rest = [a for a in range(len(shape)) if a not in indices]
    result = list(range(rank + len(rest)))
    if axes[-1] - axes[0] < len(axes):  # neighbours keep their place
        result = result[rank : rank + axes[0]] + result[:rank] + result[rank + axes[0] :]
    return axes + rest, list(indices.values()), result


@method()
@yielding
def __getitem__(self: Tensor, key: Any) -> Tensor:
    """Integers and slices give a view. Index tensors and masks give a copy."""
    state = any_state(self)
    if not state.is_complex and (relayout := plain_slicing(key)):
        return tensor_of(state.view(relayout))
    index = parse(key, state.elements.shape)
    if state.is_complex:
        return view_as_complex(_selection(state_of(view_as_real(self)), index))
    return _selection(state, index)


def _selection(state: State, index: Index) -> Tensor:
    view = state.view(index.slice)
    if not index.tensors:
        return tensor_of(view)
    if context.graph and index.mask:
        axis, mask = index.mask
        return Masked(wrap(view.read()), mask.clone(), axis, mask_key(mask))
    order, indices, result_order = _gathering(index, view.layout.shape)
    result = wrap(memory.gather(view.read().permute(order), *indices).permute(result_order))
    if not any(part.shape for part in indices):
        keep_in_step(result._state, view, Region(view.layout.permute(order), indices))
    return result


def assign(self: Tensor, key: Any, value: Any, accumulate: bool = False) -> None:
    state = any_state(self)
    if not (state.is_complex or involves_complex([value])) and (relayout := plain_slicing(key)):
        return _assign_slice(self, relayout(state.layout), value)
    index = parse(key, state.elements.shape)
    if index.mask and context.graph and accumulate:  # a mask names no element twice
        return assign(self, key, self[key] + value)
    if state.is_complex or involves_complex([value]):
        value = as_real(value.to(self.dtype) if isinstance(value, Tensor) else as_tensor(value, self.dtype))
        state = state_of(self := as_real(self))
    layout = index.slice(state.layout)
    if index.mask and (context.graph or _is_scalar(value)) and not accumulate:
        return _assign_masked(self, layout, *index.mask, value)
    if not index.tensors:
        return _assign_slice(self, layout, value)
    order, indices, result_order = _gathering(index, layout.shape)
    layout = layout.permute(order)
    gathered = memory.indexed_shape(layout.shape, [part.shape for part in indices])
    values = _fitted(value, self, tuple(gathered[a] for a in result_order))
    state.write(values.permute(inverse_order(result_order)), Region(layout, indices), accumulate)


@method()
def __setitem__(self: Tensor, key: Any, value: Any) -> None:
    """Write `value`, broadcast, into the elements that `key` selects."""
    assign(self, key, value)


def _assign_slice(self: Tensor, layout: Layout, value: Any) -> None:
    state, source = state_of(self), state_of(value) if isinstance(value, Tensor) else None
    if source and (source.variable, source.layout) == (state.variable, layout) and not source.cut:
        return  # the last step of `x[i] += y`
    state.write(_fitted(value, self, layout.shape), Region(layout))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)


def _assign_masked(self: Tensor, layout: Layout, axis: int, mask: Tensor, value: Any) -> None:
    selection = Masked(tensor_of(state_of(self).alias(layout)), mask, axis, context.graph and mask_key(mask))
    value = selection.align(value if isinstance(value, Tensor | int | float) else as_tensor(value))
    region = Region(layout, (), read(selection.wide_mask()))
    state_of(self).write(_fitted(value, self, layout.shape), region)


def _fitted(value: Any, target: Tensor, shape: tuple[Any, ...]) -> Value:
    """What is assigned, in the target's dtype and the region's shape."""
    dtype = target.dtype
    is_ready = isinstance(value, Tensor) or (type(value) in (int, float) and dtype in (float32, float64))
    result = value_of(value if is_ready else as_tensor(value, dtype), dtype)
    extra = len(result.shape) - len(shape)
    if extra > 0 and all(size == 1 for size in result.shape[:extra]):
        result = result.reshape(result.shape[extra:])
    return result.expand(shape)


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@overload
def nonzero(input: Tensor, *, as_tuple: bool) -> Tensor | tuple[Tensor, ...]: ...
@op()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """Like `argwhere`, or with `as_tuple`, a vector for each dimension."""
    instead = "use where(mask, x, 0) or masked_fill, which keep the shape"
    array = values_of(input, "the shape of a selection", instead, Sources.MASKS) != 0
    if as_tuple:
        return tuple(new_tensor(axis, device=input.device) for axis in np.atleast_1d(array).nonzero())
    return wrap(read(new_tensor(np.argwhere(array))), (1, 0), input.device.type)


@op()
def argwhere(input: Tensor) -> Tensor:
    """A row of coordinates for each element that is not zero. Under `compile`, only of a constant."""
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
