"""NumPy's ways to join tensors, and to combine them into grids."""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..core.tensor import Size, Tensor
from ..ir import types
from ..ir.errors import ProgramError
from .arguments import shape_of
from .creation import tensor, zeros
from .joining import cat, stack
from .products import same_dtype
from .promotion import promote_types
from .registry import function, op
from .views import expand, reshape, view


def _tensors(given: Sequence[Any]) -> Sequence[Tensor]:
    """The tensors of `f(x, y)` or of `f([x, y])`."""
    return given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given


def _with_rank(x: Tensor, rank: int) -> Tensor:
    while x.ndim < rank:
        x = x[..., None] if x.ndim == 2 else x[None]
    return x


def _at_least(rank: int) -> None:
    def raised(*tensors: Any) -> Tensor | Any:
        results = tuple(_with_rank(x, rank) for x in _tensors(tensors))
        return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else results

    raised.__name__ = f"atleast_{rank}d"
    raised.__doc__ = f"A view of each tensor, with dimensions of size 1 added until it has {rank} or more."
    function(yields=True)(raised)


for _rank in (1, 2, 3):
    _at_least(_rank)


@function(yields=True)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 1, or vectors end to end."""
    return cat([_with_rank(x, 1) for x in tensors], int(any(x.ndim > 1 for x in tensors[:1])))


@function("row_stack", yields=True)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 0, with each vector as a row."""
    return cat([_with_rank(x, 2) for x in tensors])


@function(yields=True)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along dimension 2, after `atleast_3d`."""
    return cat([_with_rank(x, 3) for x in tensors], 2)


@function(yields=True)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join side by side, with each vector as a column."""
    return cat([x if x.ndim > 1 else reshape(x, x.numel(), 1) for x in tensors], 1)


@function(yields=True)
def block_diag(*tensors: Tensor) -> Tensor:
    """A matrix with the given ones along its diagonal, and zeros elsewhere."""
    blocks = [_with_rank(x, 2) for x in tensors] or [zeros(1, 0)]
    if any(block.ndim > 2 for block in blocks):
        raise ProgramError(f"block_diag needs matrices, and got shapes {[tuple(x.shape) for x in tensors]}")
    shape = [sum(sizes) for sizes in zip(*(block.shape for block in blocks))]
    dtype = reduce(promote_types, (x.dtype for x in blocks))
    result, row, column = zeros(shape, dtype=dtype, device=blocks[0].device), 0, 0
    for block in blocks:
        height, width = block.shape
        result[row : row + height, column : column + width] = block
        row, column = row + height, column + width
    return result


@function(yields=True)
def broadcast_shapes(*shapes: Any) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    return Size(types.broadcast_shapes(*(shape_of([shape]) for shape in shapes)))  # type: ignore[arg-type]


@function(yields=True)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """A view of each tensor, in the shape that they all broadcast to."""
    shape = types.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(expand(x, shape) for x in tensors)


@function(yields=True)
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """For each vector, a view that repeats it over the grid of them all."""
    vectors = _tensors(tensors)
    same_dtype("meshgrid", *vectors)
    if not vectors or any(x.ndim > 1 for x in vectors):
        raise ProgramError(f"meshgrid needs vectors, and got shapes {[tuple(x.shape) for x in vectors]}")
    if indexing not in (None, "ij", "xy"):
        raise ProgramError(f'indexing must be "ij" or "xy", not {indexing!r}')
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [
        view(x, [x.numel() if a == axis else 1 for a in range(len(axes))]) for x, axis in zip(vectors, axes)
    ]
    return broadcast_tensors(*lines)


@function(yields=True)
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element from each vector."""
    grids = meshgrid(*tensors)
    return tensors[0] if len(grids) == 1 else reshape(stack(grids, -1), grids[0].numel(), len(grids))


@function(yields=True)
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose `r` of a vector's elements."""
    if input.ndim != 1 or r < 0:
        raise ProgramError(f"combinations needs a vector and r >= 0, and got {tuple(input.shape)} and {r}")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    chosen = np.array(list(choose(range(len(input)), r)), np.int64)
    return input[tensor(chosen.reshape(-1, r))] if r else zeros(0, dtype=input.dtype)


@op(yields=True)
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a copy of `other` for each element of `input`, scaled by it."""
    rank = max(input.ndim, other.ndim)
    outer, inner = ((1,) * (rank - x.ndim) + x.shape for x in (input, other))
    blocks = reshape(input, [n for size in outer for n in (size, 1)])
    blocks = blocks * reshape(other, [n for size in inner for n in (1, size)])
    return reshape(blocks, [m * n for m, n in zip(outer, inner)])
