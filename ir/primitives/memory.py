"""Primitives that make, view and write storage. Autodiff itself handles views, gathers and writes.

Indices address the leading axes of their operand, broadcast against each other, and are clamped to the
valid range so that no graph can touch foreign memory. The front end checks them first.
"""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..alias import overlaps_itself
from ..batching import Batcher, broadcasting
from ..errors import ProgramError
from ..graph import Node
from ..layout import Layout
from ..sizes import Shape, Size, at_most
from ..types import (
    MAX_RANK,
    NOTHING,
    Array,
    Type,
    broadcast_shapes,
    dtype_of,
    int64,
    require_real,
    too_many_axes,
)
from .define import define, require


def _constant_type(*, value: Array) -> Type:
    return Type(value.shape, require_real(dtype_of(value.dtype)))


define(
    "full",
    lambda *, value, type: type,
    lambda *, value, type: np.full(type.shape, value, type.dtype.numpy),
    kind="generator",
    cost=0,
)
define("empty", lambda *, type: type, lambda *, type: np.zeros(type.shape, type.dtype.numpy), kind="buffer")
constant = define("constant", _constant_type, lambda *, value: value.copy(), kind="buffer")
copy = define(
    "copy", lambda x: x, lambda x: np.array(x, order="C"), lambda g: g, batch=broadcasting, takes_halves=True
)


def _iota_type(*, size: Size) -> Type:
    return Type((size,), int64)


iota = define("iota", _iota_type, lambda *, size: np.arange(size), kind="generator")


@lru_cache(maxsize=1 << 12)
def _view_type(x: Type, *, layout: Layout) -> Type:
    low, high = layout.bounds
    inside = layout.size == 0 or (at_most(0, low) and at_most(high + 1, x.size))
    require(
        inside and len(layout.shape) == len(layout.strides), "view", "a layout inside its base", layout, x
    )
    return Type(layout.shape, x.dtype)


def _view(x: Array, *, layout: Any) -> Array:
    (shape, strides, offset), size = layout, x.itemsize
    if 0 in shape:
        return np.empty(shape, x.dtype)
    return np.ndarray(shape, x.dtype, np.ascontiguousarray(x), offset * size, _in_bytes(shape, strides, size))


@lru_cache(maxsize=1 << 12)
def _in_bytes(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    if len(shape) > MAX_RANK:
        raise too_many_axes(shape)
    if math.prod(shape) * itemsize > sys.maxsize:
        raise ProgramError(f"the shape {shape} has more elements than memory has addresses")
    return tuple(stride * itemsize for stride in strides)


def _batched_layout(batcher: Batcher, node: Node) -> Layout:
    """The same region in each example of the node's first operand."""
    layout: Layout = node.attrs["layout"]
    return layout.splice(0, 0, (batcher.size,), (node.args[0].type.size,))


def _batch_view(batcher: Batcher, node: Node) -> Node:
    return batcher.view(batcher.new[node.args[0]], _batched_layout(batcher, node))


define("view", _view_type, _view, kind="view", batch=_batch_view, takes_halves=True)


def indexed_shape(shape: Shape, indices: Sequence[Shape]) -> Shape:
    return broadcast_shapes(*indices) + shape[len(indices) :]


@lru_cache(maxsize=1 << 10)
def _gather_type(x: Type, *indices: Type) -> Type:
    valid = len(indices) <= len(x.shape) and all(index.dtype is int64 for index in indices)
    require(valid, "gather", "at most one int64 index for each axis", x, *indices)
    return Type(indexed_shape(x.shape, [index.shape for index in indices]), x.dtype)


def _clamped(x: Array, indices: Sequence[Array]) -> tuple[Array, ...]:
    return tuple([np.minimum(np.maximum(index, 0), size - 1) for index, size in zip(indices, x.shape)])


def _gather(x: Array, *indices: Array) -> Array:
    if x.size == 0:
        return np.zeros(indexed_shape(x.shape, [index.shape for index in indices]), x.dtype)
    return np.array(x[_clamped(x, indices)], copy=None if any(index.ndim for index in indices) else True)


def _batched_indices(batcher: Batcher, indices: Sequence[Node]) -> list[Node]:
    """An index that picks each example's own part, followed by the given ones."""
    rank = max((len(index.type.shape) for index in indices), default=0)
    example = batcher.reshape(batcher.add("iota", size=batcher.size), (batcher.size, *(1,) * rank))
    return [example, *(batcher.aligned(index, rank) for index in indices)]


def _batch_gather(batcher: Batcher, node: Node) -> Node:
    table, (example, *indices) = node.args[0], _batched_indices(batcher, node.args[1:])
    return batcher.add("gather", batcher.new[table], *[example] * (table in batcher.batched), *indices)


gather = define("gather", _gather_type, _gather, batch=_batch_gather, takes_halves=True, first_checked=1)


@lru_cache(maxsize=1 << 10)
def _write_type(
    target: Type, value: Type, *indices: Type, accumulate: bool = False, distinct: bool = False
) -> Type:
    region = _gather_type(target, *indices)
    fits = value.dtype is region.dtype and broadcast_shapes(region.shape, value.shape) == region.shape
    require(fits, "write", f"a value that fits {region}", value)
    require(bool(indices) or not accumulate, "write", "indices to accumulate", "none")
    return NOTHING


def _add_at(target: Array, indices: tuple[Array, ...], value: Array) -> None:
    """NumPy is several times faster if all three are vectors."""
    if not target.flags.c_contiguous:
        return np.add.at(target, indices, value)
    rows = np.ravel_multi_index(indices, target.shape[: len(indices)])
    row = np.arange(math.prod(shape := target.shape[len(indices) :])).reshape(shape)
    places = np.add.outer(rows * row.size, row)
    np.add.at(target.reshape(-1), places.reshape(-1), np.broadcast_to(value, places.shape).reshape(-1))


def _write(
    target: Array, value: Array, *indices: Array, accumulate: bool = False, distinct: bool = False
) -> tuple[()]:
    if not indices:
        target[...] = value
    elif target.size and accumulate:
        _add_at(target, _clamped(target, indices), value)
    elif target.size:
        # NumPy visits indices in their memory order, and the last in row-major order must win.
        flat = [np.ravel(index) for index in np.broadcast_arrays(*_clamped(target, indices))]
        values = np.broadcast_to(
            value, np.broadcast_shapes(*(i.shape for i in indices)) + target.shape[len(flat) :]
        )
        target[tuple(flat)] = np.array(values, order="C").reshape(flat[0].shape + target.shape[len(flat) :])
    return ()


define("write", _write_type, _write, effect="writes first", first_checked=2)


@lru_cache(maxsize=1 << 12)
def _update_type(
    base: Type, value: Type, *indices: Type, layout: Layout, accumulate: bool = False, distinct: bool = False
) -> Type:
    _write_type(_view_type(base, layout=layout), value, *indices, accumulate=accumulate)
    require(not overlaps_itself(layout), "update", "a layout whose elements are distinct", layout)
    return base


def _update(
    base: Array,
    value: Array,
    *indices: Array,
    layout: Layout,
    accumulate: bool = False,
    distinct: bool = False,
) -> Array:
    result = np.array(base, order="C")
    _write(_view(result, layout=layout), value, *indices, accumulate=accumulate)
    return result


def _batch_update(batcher: Batcher, node: Node) -> Node:
    base, value, *indices = node.args
    region = indexed_shape(node.attrs["layout"].shape, [index.type.shape for index in indices])
    operands = [batcher.spread(base), batcher.aligned(value, len(region))]
    operands += _batched_indices(batcher, indices) if indices else []
    return batcher.add("update", *operands, **node.attrs | {"layout": _batched_layout(batcher, node)})


# The functional form of a write: the whole base, with the region replaced.
define("update", _update_type, _update, batch=_batch_update, takes_halves=True, first_checked=2)
