"""Linear algebra on matrices and batches of them."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from ..core.autocast import HALF, SINGLE_ON_CPU, autocasting
from ..core.tensor import Tensor, read, wrap
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value, with_derivative
from ..ir.errors import ProgramError, UnsupportedError
from ..ir.primitives.elementwise import absolute, eq, log, where
from ..ir.primitives.reductions import prod
from ..ir.types import DType, broadcast_shapes
from . import blas, factorizations, reductions, views
from .arguments import axes_of, integer
from .convert import clone
from .creation import identity
from .diagonals import diagonal_numbers, diagonal_of
from .factorizations import eliminate, solve_lower, solve_upper, transposed
from .floats import sign
from .pointwise import differentiated
from .products import matmul, matrix_product, same_dtype
from .registry import op, with_common_keywords
from .writes import copy_


class QR(NamedTuple):
    """The factors that `qr` returns."""

    Q: Tensor
    R: Tensor


class SignedLog(NamedTuple):
    """A determinant, as its sign and the logarithm of its magnitude."""

    sign: Tensor
    logabsdet: Tensor


@with_common_keywords
def vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The norm of order `ord` over `dim`, or over all elements."""
    if isinstance(ord, str):
        raise ProgramError(f"the order of a vector's norm is a number, not {ord!r}")
    return reductions.norm(x, ord, dim, keepdim, dtype=dtype)


def matrix_norm(
    A: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """A norm of each matrix: by default, Frobenius's."""
    axes = axes_of(dim, A.ndim)
    if len(axes) != 2:
        raise ProgramError(f"a matrix norm needs two dimensions of shape {tuple(A.shape)}, and got {dim}")
    if ord == "fro":
        return vector_norm(A, 2, axes, keepdim, dtype=dtype)
    if ord in ("nuc", 2, -2):
        raise UnsupportedError(f"the matrix norm of order {ord!r} needs singular values, and there is no svd")
    if ord not in (1, -1, math.inf, -math.inf):
        raise ProgramError(f"there is no matrix norm of order {ord!r}")
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(A, 1, summed, True, dtype=dtype)
    if ord > 0 and A.shape[compared] == 0:
        result = reductions.sum(sums, compared, True)  # the largest of no sums is 0
    else:
        result = (reductions.amax if ord > 0 else reductions.amin)(sums, compared, True)
    return result if keepdim else views.squeeze(result, axes)


@with_common_keywords
def norm(
    A: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """A vector's norm over one dimension, and a matrix's over two."""
    count = A.ndim if dim is None else len(dim) if isinstance(dim, Sequence) else 1
    if count not in (1, 2) and (ord is not None or dim is not None):
        raise ProgramError(
            f"this norm needs one or two dimensions of shape {tuple(A.shape)}, and got {count}"
        )
    if ord is not None and count == 2:
        return matrix_norm(A, ord, (0, 1) if dim is None else dim, keepdim, dtype=dtype)
    return vector_norm(A, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


def _matrices(A: Tensor, name: str, square: bool = True) -> Value:
    a = read(A)
    if len(a.shape) < 2 or (square and a.shape[-1] != a.shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise ProgramError(f"{name} needs {kind}, and the shape is {a.shape}")
    if not a.dtype.is_floating_point or a.dtype.is_half:
        raise ProgramError(f"{name} needs float32 or float64, and got {a.dtype.name}")
    return a


def _by_columns(x: Value, device: str | None = None) -> Tensor:
    """PyTorch's factorizations return their matrices in column-major order."""
    rank = len(x.shape)
    return wrap(x, [*range(rank - 2), rank - 1, rank - 2], device)


def _system(a: Value, b: Value, left: bool) -> tuple[Value, Value]:
    """As `a @ x = b`, with one batch shape."""
    if len(b.shape) < 2 or b.shape[-2 if left else -1] != a.shape[-1]:
        raise ProgramError(
            f"shapes {a.shape} and {b.shape} do not make a system {'AX' if left else 'XA'} = B"
        )
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.expand(batch + a.shape[-2:]), b.expand(batch + b.shape[-2:])
    return (a, b) if left else (transposed(a), transposed(b))


@differentiated(
    lambda g, x, out: -matrix_product(_solve(transposed(x), g), transposed(out)),
    lambda g, x: _solve(transposed(x), g),
)
def _solve(a: Value, b: Value) -> Value:
    upper, b, _ = eliminate(a, b)
    require_none(eq(diagonal_of(upper), 0), "the matrix is singular, and has no inverse")
    return solve_upper(upper, b)


@autocasting(SINGLE_ON_CPU)
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """X such that `A @ X == B`, or unless `left`, `X @ A == B`."""
    same_dtype("solve", A, B)
    a, b = _matrices(A, "solve"), read(B)
    if left and (len(b.shape) == 1 or b.shape == a.shape[:-1]):
        x = _solve(*_system(a, b.reshape((*b.shape, 1)), left))
        return wrap(x.reshape(x.shape[:-1]))
    x = _solve(*_system(a, b, left))
    return _by_columns(x) if left else wrap(transposed(x))


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Like `solve`, for a matrix that is triangular. Its other half is not read."""
    same_dtype("solve_triangular", A, B)
    a, b = _system(_matrices(A, "solve_triangular"), read(B), left)
    a = where(eq(diagonal_numbers(a), 0), 1, a) if unitriangular else a
    x = (solve_upper if upper == left else solve_lower)(a, b)
    return _by_columns(x if left else transposed(x))


@differentiated(lambda g, out: -matrix_product(transposed(out), matrix_product(g, transposed(out))))
def _inverse(a: Value) -> Value:
    size = int(a.shape[-1])
    return _solve(a, identity(size, size, a.dtype).expand(a.shape))


@autocasting(SINGLE_ON_CPU)
def inv(A: Tensor) -> Tensor:
    """The inverse of each square matrix."""
    return _by_columns(_inverse(_matrices(A, "inv")))


def _pivots(a: Value) -> tuple[Value, Value]:
    """A column of numbers and a sign, whose product is the determinant."""
    a = a.with_step(None)
    upper, _, swaps = eliminate(a, a.slice(len(a.shape) - 1, 0, 0))
    return diagonal_of(upper), swaps


def det(A: Tensor) -> Tensor:
    """The determinant. Its gradient needs the inverse, so at a singular matrix backward raises."""
    a = _matrices(A, "det")
    pivots, swaps = _pivots(a)
    result = prod(pivots, axes=(len(a.shape) - 2,)) * swaps
    result = with_derivative("det", result, [a], lambda g, x, out: g * out * transposed(_inverse(x)))
    return wrap(result.reshape(a.shape[:-2]))


def slogdet(A: Tensor) -> SignedLog:
    """The sign of each determinant, and the logarithm of its magnitude."""
    a = _matrices(A, "slogdet")
    (pivots, swaps), rows = _pivots(a), (len(a.shape) - 2,)
    size = with_derivative(
        "slogdet", log(absolute(pivots)).sum(rows), [a], lambda g, x: g * transposed(_inverse(x))
    )
    return SignedLog(*(wrap(x.reshape(a.shape[:-2])) for x in (prod(sign(pivots), axes=rows) * swaps, size)))


@autocasting(SINGLE_ON_CPU)
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L with `L @ L.mT == A`, or with `upper`, its transpose."""
    a = _matrices(A, "cholesky")
    lower = factorizations.cholesky(transposed(a) if upper else a)
    require_none(~(diagonal_of(lower) > 0), "cholesky needs a matrix that is positive-definite")
    return _by_columns(transposed(lower) if upper else lower)


@autocasting(SINGLE_ON_CPU)
def qr(A: Tensor, mode: str = "reduced") -> QR:
    """Q with orthonormal columns and an upper triangular R, whose product is the matrix."""
    if mode not in ("reduced", "complete", "r"):
        raise ProgramError(f'the mode must be "reduced", "complete" or "r", not {mode!r}')
    a = _matrices(A, "qr", square=False)
    q, r = factorizations.householder(a, width=A.shape[-2] if mode == "complete" else min(A.shape[-2:]))
    return QR(A.new_empty(0) if mode == "r" else _by_columns(q, a.storage.device), _by_columns(r))


def matrix_power(A: Tensor, n: int) -> Tensor:
    """Each square matrix multiplied by itself `n` times, or for a negative `n`, its inverse."""
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise ProgramError(f"matrix_power needs square matrices, and the shape is {tuple(A.shape)}")
    if integer(n) < 0:
        return matrix_power(inv(A), -n)
    if n < 2:
        return clone(A) if n else copy_(clone(A), wrap(identity(A.shape[-1], A.shape[-1], A.dtype)))
    half = matrix_power(A, n // 2)
    return matmul(matmul(half, half), A) if n % 2 else matmul(half, half)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of several matrices. From left to right."""
    if len(tensors) < 2 or any(x.ndim != 2 for x in tensors[1:-1]) or any(x.ndim > 2 for x in tensors):
        raise ProgramError(
            f"multi_dot needs two or more matrices, and got {[tuple(x.shape) for x in tensors]}"
        )
    return reduce(matmul, tensors)


@autocasting(HALF)
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The dot product of the vectors along `dim`, which broadcast."""
    same_dtype("vecdot", x, y)
    return reductions.sum(x * y, dim)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product of the vectors of three elements along `dim`."""
    return blas.cross(input, other, dim)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A view of the diagonals of the last two dimensions, or of two others."""
    return views.diagonal(A, offset, dim1, dim2)


@op()
def inverse(input: Tensor) -> Tensor:
    """The inverse of each square matrix."""
    return inv(input)


@op()
def logdet(input: Tensor) -> Tensor:
    """The logarithm of each determinant, which is NaN for a negative one."""
    signs, size = slogdet(input)
    return wrap(where(read(signs) < 0, math.nan, read(size)))


for _function in (det, slogdet, matrix_power):
    op()(_function)
