"""What stands between the brackets of `x[...]`, as slices and index tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from ..core.state import Relayout
from ..core.tensor import Tensor
from ..ir.context import context
from ..ir.errors import ArgumentError, RangeError
from ..ir.layout import Layout
from ..ir.types import bool_, uint8
from .arguments import extent, integer
from .creation import as_tensor
from .exchange import is_foreign, is_traced_array
from .moving import Moving, moving
from .views import position


def _bound(end: Any, default: Any, size: Any) -> Any:
    """One end of a slice, as `slice.indices` gives it, but also for a symbolic size."""
    if end is None:
        return default
    if end < 0:
        return end + size if end + size >= 0 else 0
    return end if end <= size else size


class Index(NamedTuple):
    """A parsed subscript. Slices, integers and None apply first, and then tensors."""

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
                layout = layout.slice(axis, start, (extent(stop - start) - 1) // step + 1, step)
            axis += 1
        return layout

    @property
    def mask(self) -> tuple[int, Tensor] | None:
        """A mask that is the only tensor, with its axis."""
        only = list(self.tensors.items())
        return only[0] if len(only) == 1 and only[0][1].dtype is bool_ else None


_ALL = slice(None)
_PLAIN = frozenset({int, NoneType, EllipsisType})
# PyTorch keeps an old rule of NumPy's: a short list that holds one of these is read as a tuple.
_LONG_LIST, _NOT_NUMBERS = 32, (list, tuple, range, slice, np.ndarray, Tensor, NoneType, EllipsisType)


def _items(key: Any) -> list[Any]:
    """Each item as None, an ellipsis, a slice, an integer, a bool or a tensor."""
    is_short_list = isinstance(key, list) and len(key) < _LONG_LIST
    if is_short_list and any(isinstance(item, _NOT_NUMBERS) or is_foreign(item) for item in key):
        key = tuple(key)
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, list | tuple | range | np.ndarray):
            parts = item if isinstance(item, list) else [item]
            are_plain = _PLAIN.issuperset(map(type, parts))
            if are_plain or not any(isinstance(part, Tensor) or is_traced_array(part) for part in parts):
                array = np.asarray(item, None if np.size(item) else np.int64)
                if array.dtype == bool and array.ndim:  # known while tracing, so its shape is too
                    items += [
                        _Known(as_tensor(part), size) for part, size in zip(array.nonzero(), array.shape)
                    ]
                    continue
                item = array
            item = as_tensor(item)
        elif is_foreign(item):  # with one element, it would pass for an integer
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


def plain_slicing(key: Any) -> Relayout | None:
    """What a key of Python's integers, slices, None and `...` does, if no size can be symbolic."""
    if context.graph is not None:
        return None
    if type(key) is int:
        return partial(_row, key)
    items = []
    for item in key if type(key) is tuple else (key,):
        if type(item) is slice:  # which has no hash
            item = item.start, item.stop, item.step
            if not _PLAIN.issuperset(map(type, item)):
                return None
        elif type(item) not in _PLAIN:
            return None
        items.append(item)
    return partial(_sliced, tuple(items))


def _row(index: int, layout: Layout) -> Layout:
    if not layout.shape:
        return _sliced((index,), layout)
    shape, strides, offset = layout
    return Layout(shape[1:], strides[1:], offset + position(index, shape[0], 0) * strides[0])


@lru_cache(maxsize=1 << 12)
def _sliced(items: tuple[Any, ...], layout: Layout) -> Layout:
    return parse(tuple([slice(*x) if type(x) is tuple else x for x in items]), layout.shape).slice(layout)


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
