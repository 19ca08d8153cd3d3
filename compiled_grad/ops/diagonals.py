"""Diagonals and triangles of matrices."""

from typing import Any

import numpy as np

from ..core.autocast import Autocast, to_single, untouched
from ..core.tensor import Tensor, read, wrap
from ..ir.eager.value import Value
from ..ir.errors import ProgramError
from ..ir.primitives.elementwise import eq, where
from ..ir.primitives.memory import iota
from ..ir.types import DType, int64
from .arguments import axes_of, shape_of
from .creation import tensor, zeros
from .reductions import sum
from .registry import function, method, op
from .views import diagonal, reshape


@function(yields=True)
def tril_indices(row: int, col: int, offset: int = 0, *, dtype: DType = int64, **options: Any) -> Tensor:
    """The rows and the columns of a matrix's lower triangle, as two rows."""
    row, col = shape_of([row, col])
    return tensor(np.array(np.tril_indices(row, offset, col)), dtype, **options)


@function(yields=True)
def triu_indices(row: int, col: int, offset: int = 0, *, dtype: DType = int64, **options: Any) -> Tensor:
    """The rows and the columns of a matrix's upper triangle, as two rows."""
    row, col = shape_of([row, col])
    return tensor(np.array(np.triu_indices(row, offset, col)), dtype, **options)


@op(yields=True)
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices whose diagonals are the last dimension of `input`."""
    shape, side = list(input.shape[:-1]), input.size(-1) + abs(offset)
    for axis in sorted(axes_of((dim1, dim2), input.ndim + 1)):
        shape.insert(axis, side)
    result = zeros(shape, dtype=input.dtype, device=input.device)
    diagonal(result, offset, dim1, dim2).copy_(input)
    return result


@op(yields=True)
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A vector as the diagonal of a matrix, or a matrix's diagonal as a vector."""
    if input.ndim not in (1, 2):
        raise ProgramError(f"diag needs a vector or a matrix, and the shape is {tuple(input.shape)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else wrap(read(input.diagonal(diagonal)))


@op(yields=True)
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """A matrix whose diagonal is all the elements of `input`."""
    return diag_embed(reshape(input, input.numel()), offset)


@method(autocast=Autocast(cpu=to_single, gpu=untouched), yields=True)
def trace(input: Tensor) -> Tensor:
    """Only a method: `compiled_grad.trace` also traces a function, and calls this for a tensor."""
    if input.ndim != 2:
        raise ProgramError(f"trace needs a matrix, and the shape is {tuple(input.shape)}")
    return sum(diagonal(input))


def diagonal_numbers(x: Value) -> Value:
    """For each element of a matrix, how far above the main diagonal it lies."""
    if len(x.shape) < 2:
        raise ProgramError(f"a matrix has at least 2 dimensions, and the shape is {x.shape}")
    rows, columns = x.shape[-2:]
    return iota(size=columns) - iota(size=rows).reshape((rows, 1))


@op(inplace=True, yields=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above the given diagonal."""
    x = read(input)
    return wrap(where(diagonal_numbers(x) <= diagonal, x, 0))


@op(inplace=True, yields=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below the given diagonal."""
    x = read(input)
    return wrap(where(diagonal_numbers(x) >= diagonal, x, 0))


def diagonal_of(x: Value) -> Value:
    """As a column."""
    return where(eq(diagonal_numbers(x), 0), x, 0).sum([len(x.shape) - 1])
