"""Ops that read the positions that an index tensor gives."""

from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor, read, wrap
from ..ir.eager.checks import checked
from ..ir.eager.value import Value
from ..ir.errors import ProgramError, RangeError, UnsupportedError
from ..ir.layout import inverse_order
from ..ir.primitives import memory
from ..ir.primitives.elementwise import rem
from .arguments import axis_of
from .indexing import along, at_least_1d, leading
from .registry import op


def positions_with(index: Value, shape: Sequence[Any], axis: int) -> list[Value]:
    """`index` for one axis, and for each other its positions, shaped to broadcast against the rest."""
    return [
        index if a == axis else memory.iota(size=n).reshape((n,) + (1,) * (len(shape) - a - 1))
        for a, n in enumerate(shape)
    ]


def coordinates_along(index: Tensor, shape: Sequence[Any], dim: int, name: str) -> list[Value]:
    """One index for each axis: `index` on `dim`, and each element's own position on the others."""
    axis, shape, own = axis_of(dim, len(shape)), tuple(shape) or (1,), tuple(index.shape) or (1,)
    if len(own) != len(shape) or any(own[a] > shape[a] for a in range(len(own)) if a != axis):
        raise ProgramError(
            f"{name}'s index of shape {own} does not fit a tensor of shape {shape} along {dim}"
        )
    return positions_with(at_least_1d(along(index, shape, axis)), own, axis)


@op()
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """The elements whose positions along `dim` are in `index`, in the shape of `index`."""
    if sparse_grad:
        raise UnsupportedError("there are no sparse gradients")
    if index.numel() == 0:
        return wrap(read(input).reshape((input.numel(),)).slice(0, 0, 0).reshape(index.shape))
    indices = coordinates_along(index, input.shape, dim, "gather")
    return wrap(memory.gather(at_least_1d(read(input)), *indices).reshape(index.shape))


def pick(x: Value, index: Value, axis: int) -> Value:
    """The elements at `index`, which is not checked, along one axis. The other axes broadcast."""
    return memory.gather(x, *positions_with(index, x.shape, axis))


@op()
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Like `gather`, but the other dimensions broadcast. It suits the indices of `argsort`."""
    if dim is None:
        return take(input, indices.reshape(indices.numel()))
    if input.ndim != indices.ndim:
        raise ProgramError(f"indices of shape {tuple(indices.shape)} do not fit {tuple(input.shape)}")
    x, axis = at_least_1d(read(input)), axis_of(dim, input.ndim)
    return wrap(pick(x, along(indices, x.shape, axis, wrap_negative=True), axis))


@op()
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at positions in the flattened tensor."""
    size = input.numel()
    positions = checked(read(index), size, f"a tensor of {size} elements")
    return wrap(memory.gather(read(input).reshape((size,)), positions))


def unravel(flat: Value, shape: Sequence[Any]) -> list[Value]:
    """The coordinates of positions that are counted in row-major order."""
    coordinates = []
    for size in reversed(shape):
        coordinates.append(rem(flat, size))
        flat = flat / size
    return coordinates[::-1]


def vector_index(index: Tensor, shape: Sequence[Any], axis: int, wrap_negative: bool = False) -> Value:
    if index.ndim > 1:
        raise RangeError(f"the index must be a vector, and has shape {tuple(index.shape)}")
    return at_least_1d(along(index, shape, axis, wrap_negative))


def slices_at(x: Value, index: Value, axis: int) -> Value:
    """The slices along one axis at a vector of positions, which is not checked."""
    order = leading(axis, len(x.shape))
    return memory.gather(x.permute(order), index).permute(inverse_order(order))


@op()
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` at a vector of indices."""
    x, axis = at_least_1d(read(input)), axis_of(dim, input.ndim)
    result = slices_at(x, vector_index(index, x.shape, axis), axis)
    return wrap(result if input.ndim else result.reshape(()))
