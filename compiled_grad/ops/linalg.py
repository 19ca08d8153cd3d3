"""Linear algebra on matrices and batches of them."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ..core.autocast import HALF, SINGLE_ON_CPU, autocasting
from ..core.tensor import Tensor, read, wrap
from ..ir.eager.checks import require_none
from ..ir.eager.composite import composite
from ..ir.eager.value import Value, apply, full, with_derivative, with_joint_derivative
from ..ir.errors import ProgramError
from ..ir.primitives.elementwise import absolute, eq, floor, log, ne, where
from ..ir.primitives.memory import iota
from ..ir.primitives.reductions import amax, amin, prod
from ..ir.sizes import Size, is_always_one
from ..ir.types import DType, broadcast_shapes, float64, int32
from . import blas, factorizations, reductions, spectra, uncompiled, views
from .arguments import axes_of, integer
from .convert import clone
from .creation import identity
from .diagonals import diagonal_of
from .factorizations import (
    columns_of,
    matrix_axes,
    row_numbers,
    rows_of,
    solve_lower,
    solve_upper,
    transposed,
    with_unit_diagonal,
)
from .floats import finfo, negated_where, sign
from .gate import gated
from .gathering import pick
from .iteration import anywhere, for_each
from .joining import cat, concatenate
from .pairs import joined
from .pointwise import differentiated
from .products import exact_product, matmul, same_dtype
from .promotion import working
from .registry import op, with_common_keywords
from .stepwise import exact_matmul
from .uncompiled import with_numpy
from .writes import copy_

_MOST_HALVINGS = 1024


class QR(NamedTuple):
    """The factors that `qr` returns."""

    Q: Tensor
    R: Tensor


class SignedLog(NamedTuple):
    """A determinant, as its sign and the logarithm of its magnitude."""

    sign: Tensor
    logabsdet: Tensor


class SolveEx(NamedTuple):
    """A solution, and where each matrix's first pivot of 0 is, counted from 1, or else 0."""

    result: Tensor
    info: Tensor


class InvEx(NamedTuple):
    """The same for an inverse."""

    inverse: Tensor
    info: Tensor


class CholeskyEx(NamedTuple):
    """A factor, and the order of each matrix's first leading minor that is not positive, or else 0."""

    L: Tensor
    info: Tensor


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
        stacked = matrices(views.movedim(A.to(dtype or A.dtype), axes, (-2, -1)), "matrix_norm", square=False)
        values = wrap(spectra.svd(stacked)[1])
        reduction = (
            reductions.amin
            if ord == -2
            else reductions.amax
            if ord == 2 and 0 not in A.shape
            else reductions.sum
        )
        result = reduction(values, (-2, -1))
        return result.reshape([1 if i in axes else n for i, n in enumerate(A.shape)]) if keepdim else result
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


def matrices(A: Tensor, name: str, square: bool = True) -> Value:
    a = read(A)
    if len(a.shape) < 2 or (square and a.shape[-1] != a.shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise ProgramError(f"{name} needs {kind}, and the shape is {a.shape}")
    if not a.dtype.is_floating_point or a.dtype.is_half:
        raise ProgramError(f"{name} needs float32 or float64, and got {a.dtype.name}")
    return a


def by_columns(x: Value, device: str | None = None) -> Tensor:
    """PyTorch's factorizations return their matrices in column-major order."""
    rank = len(x.shape)
    return wrap(x, [*range(rank - 2), rank - 1, rank - 2], device)


def in_columns(x: Tensor) -> Tensor:
    """`by_columns`, of a tensor that may be complex."""
    return joined(in_columns(x.real), in_columns(x.imag)) if x.is_complex() else by_columns(read(x))


def as_system(a: Value, b: Value, left: bool) -> tuple[Value, Value]:
    """As `a @ x = b`, with one batch shape."""
    if len(b.shape) < 2 or b.shape[-2 if left else -1] != a.shape[-1]:
        raise ProgramError(
            f"shapes {a.shape} and {b.shape} do not make a system {'AX' if left else 'XA'} = B"
        )
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = a.expand(batch + a.shape[-2:]), b.expand(batch + b.shape[-2:])
    return (a, b) if left else (transposed(a), transposed(b))


def first_failure(failed: Value) -> Tensor:
    """LAPACK's `info`, given a column for each matrix: where it first holds, counted from 1, or else 0."""
    size = failed.shape[-2]
    first = amin(where(failed, row_numbers(failed), size), axes=(len(failed.shape) - 2,))
    return wrap(where(first < size, first + 1, 0).cast(int32).reshape(failed.shape[:-2]))


def solve_factored(factors: Value, order: Value, b: Value) -> Value:
    return solve_upper(factors, solve_lower(with_unit_diagonal(factors), pick(b, order, len(b.shape) - 2)))


@with_numpy(lambda a, b: (np.linalg.solve(a, b), np.zeros((*a.shape[:-1], 1), bool)))
@composite("solve")
def _eliminated(a: Value, b: Value) -> tuple[Value, Value]:
    factors, _, order = factorizations.lu(a)
    return solve_factored(factors, order, b), eq(diagonal_of(factors), 0)


def _solve_backward(g: Value, x: Value, out: Value) -> tuple[Value, Value]:
    solved = _solve(transposed(x), g, False)[0]
    return -exact_product(solved, transposed(out)), solved


def _solve(a: Value, b: Value, is_checked: bool) -> tuple[Value, Value]:
    """Also gives which pivots are 0."""
    x, failed = _eliminated(a.with_step(None), b.with_step(None))
    if is_checked:
        require_none(failed, "the matrix is singular, and has no inverse")
    return with_joint_derivative("solve", x, [a, b], _solve_backward), failed


@autocasting(SINGLE_ON_CPU)
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """X such that `A @ X == B`, or unless `left`, `X @ A == B`."""
    return solve_ex(A, B, left=left, check_errors=True).result


def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> SolveEx:
    """Like `solve`, but a singular matrix is reported and no error."""
    same_dtype("solve", A, B)
    a, b = matrices(A, "solve"), read(B)
    is_vector = left and (len(b.shape) == 1 or b.shape == a.shape[:-1])
    x, failed = _solve(*as_system(a, b.reshape((*b.shape, 1)) if is_vector else b, left), check_errors)
    own = (1,) * (len(failed.shape) - len(a.shape)) + a.shape[:-1] + (1,)  # before it was broadcast
    info = first_failure(amax(failed, axes=tuple(i for i, n in enumerate(own[:-2]) if is_always_one(n))))
    result = wrap(x.reshape(x.shape[:-1])) if is_vector else by_columns(x) if left else wrap(transposed(x))
    return SolveEx(result, info.reshape(a.shape[:-2]))


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Like `solve`, for a matrix that is triangular. Its other half is not read."""
    same_dtype("solve_triangular", A, B)
    a, b = as_system(matrices(A, "solve_triangular"), read(B), left)
    a = with_unit_diagonal(a) if unitriangular else a
    x = (solve_upper if upper == left else solve_lower)(a, b)
    return by_columns(x if left else transposed(x))


def _inverse(a: Value, is_checked: bool = True) -> tuple[Value, Value]:
    size = int(a.shape[-1])
    x, failed = _solve(a.with_step(None), identity(size, size, a.dtype).expand(a.shape), is_checked)
    return with_derivative("inverse", x, [a], _inverse_backward), failed


def _inverse_backward(g: Value, out: Value) -> Value:
    return -exact_product(transposed(out), exact_product(g, transposed(out)))


@autocasting(SINGLE_ON_CPU)
def inv(A: Tensor) -> Tensor:
    """The inverse of each square matrix."""
    return by_columns(_inverse(matrices(A, "inv"))[0])


@autocasting(SINGLE_ON_CPU)
def inv_ex(A: Tensor, *, check_errors: bool = False) -> InvEx:
    """Like `inv`, but a singular matrix is reported and no error."""
    inverse, failed = _inverse(matrices(A, "inv"), check_errors)
    return InvEx(by_columns(inverse), first_failure(failed))


def _pivots(a: Value) -> Value:
    """A column of numbers whose product is the determinant."""
    factors, pivots, _ = factorizations.lu(a.with_step(None))
    return negated_where(ne(pivots, row_numbers(pivots)), diagonal_of(factors))


def require_regular(terms: Value) -> None:
    """Given the size of each element times its like in the transposed inverse, which no scaling changes."""
    condition = terms.with_step(None).sum(matrix_axes(terms))
    require_none(
        condition * finfo(terms.dtype).eps > 0.01,
        "the matrix is too near a singular one for a second derivative of det",
    )


def _cofactors_backward(g: Value, x: Value, out: Value) -> Value:
    inverse = transposed(_inverse(x)[0])
    require_regular(absolute(x * inverse))
    return (g * out).sum(matrix_axes(g)) * inverse - exact_product(out, exact_product(transposed(g), inverse))


@with_numpy(uncompiled.times_adjugate)
def _times_adjugate(upper: Value, b: Value, factor: Value) -> Value:
    """Of a triangle, by a back substitution that never divides."""
    size, rows = int(upper.shape[-1]), matrix_axes(upper)[0]

    def step(number: Size, x: Value, product: Value, upper: Value) -> list[Value]:
        k, numbers = size - 1 - number, row_numbers(x)
        row, pivot = transposed(rows_of(upper, k)), columns_of(rows_of(upper, k), k)
        solved = product * rows_of(x, k) - where(numbers > k, row * x, 0).sum([rows])
        return [where(numbers > k, x * pivot, where(eq(numbers, k), solved, x)), product * pivot]

    return for_each(size, step, b, factor, given=[upper], unrolled=4)[0]


@differentiated(_cofactors_backward)
def _cofactors(a: Value) -> Value:
    """Near a singular matrix, `det * inv` has no correct digit."""
    factors, pivots, order = factorizations.lu(a)
    x = solve_lower(with_unit_diagonal(factors), eq(order, iota(size=a.shape[-1])).cast(a.dtype))
    signs = negated_where(ne(pivots, row_numbers(pivots)), full(1, a.dtype))
    return transposed(_times_adjugate(factors, x, prod(signs, axes=matrix_axes(a)[:1])))


def det(A: Tensor) -> Tensor:
    """The determinant of each square matrix."""
    a = matrices(A, "det")
    result = prod(_pivots(a), axes=(len(a.shape) - 2,))
    result = with_derivative("det", result, [a], lambda g, x: g * _cofactors(x))
    return wrap(result.reshape(a.shape[:-2]))


@with_numpy(lambda a: tuple(np.asarray(x)[..., None, None] for x in np.linalg.slogdet(a)))
def _signed_log(a: Value) -> tuple[Value, Value]:
    pivots, rows = _pivots(a), (len(a.shape) - 2,)
    return prod(sign(pivots), axes=rows), log(absolute(pivots)).sum(rows)


def slogdet(A: Tensor) -> SignedLog:
    """The sign of each determinant, and the logarithm of its magnitude."""
    signs, size = _signed_log(a := matrices(A, "slogdet"))
    size = with_derivative("slogdet", size, [a], lambda g, x: g * transposed(_inverse(x)[0]))
    return SignedLog(*(wrap(x.reshape(a.shape[:-2])) for x in (signs, size)))


@autocasting(SINGLE_ON_CPU)
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L with `L @ L.mT == A`, or with `upper`, its transpose."""
    return cholesky_ex(A, upper=upper, check_errors=True).L


@autocasting(SINGLE_ON_CPU)
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> CholeskyEx:
    """Like `cholesky`, but a matrix that is not positive-definite is reported and no error."""
    a = matrices(A, "cholesky")
    lower = factorizations.cholesky(transposed(a) if upper else a)
    failed = ~(diagonal_of(lower.with_step(None)) > 0)
    if check_errors:
        require_none(failed, "cholesky needs a matrix that is positive-definite")
    return CholeskyEx(by_columns(transposed(lower) if upper else lower), first_failure(failed))


@op(autocast=SINGLE_ON_CPU)
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """X such that `A @ X == input`, where `input2` is the Cholesky factor of A."""
    same_dtype("cholesky_solve", input, input2)
    factor, b = as_system(matrices(input2, "cholesky_solve"), read(input), left=True)
    lower = transposed(factor) if upper else factor
    return by_columns(solve_upper(transposed(lower), solve_lower(lower, b)))


@op(autocast=SINGLE_ON_CPU)
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose Cholesky factor this is."""
    factor = matrices(input, "cholesky_inverse")
    require_none(eq(diagonal_of(factor), 0), "the matrix is singular, and has no inverse")
    return cholesky_solve(wrap(identity(input.shape[-1], input.shape[-1], input.dtype)), input, upper)


def width_of_q(A: Tensor, mode: str) -> int:
    if mode not in ("reduced", "complete", "r"):
        raise ProgramError(f'the mode must be "reduced", "complete" or "r", not {mode!r}')
    return A.shape[-2] if mode == "complete" else min(A.shape[-2:])


@autocasting(SINGLE_ON_CPU)
def qr(A: Tensor, mode: str = "reduced") -> QR:
    """Q with orthonormal columns and an upper triangular R, whose product is the matrix."""
    a = matrices(A, "qr", square=False)
    q, r = factorizations.qr(a, width_of_q(A, mode))
    return QR(A.new_empty(0) if mode == "r" else by_columns(q, a.storage.device), by_columns(r))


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


@differentiated(lambda g, x: _exponential_backward(g, x))
def _matrix_exp(a: Value) -> Value:
    """Taylor's series of degree 19, in powers of the fourth power, for a halved matrix. Then squarings."""
    norm = amax(absolute(a).sum([len(a.shape) - 2]), axes=(len(a.shape) - 1,))
    reach = 1.25 if a.dtype is float64 else 3  # up to which the series is exact
    halvings = where((norm > reach) & (norm < math.inf), floor(log(norm / reach) / math.log(2)) + 1, 0)
    powers = [identity(int(a.shape[-1]), int(a.shape[-1]), a.dtype), a * apply("pow", 0.5, halvings)]
    for _ in range(3):
        powers.append(exact_product(powers[-1], powers[1]))
    parts = (
        sum((powers[k] / math.factorial(4 * j + k) for k in range(4)), full(0, a.dtype))
        for j in range(4, -1, -1)
    )
    series = reduce(lambda total, part: exact_product(total, powers[4]) + part, parts)

    def square(_: Size, x: Value, left: Value) -> list[Value]:
        return [where(left > 0, exact_product(x, x), x), left - 1]

    return for_each(_MOST_HALVINGS, square, series, halvings, holds=lambda _, left: anywhere(left > 0))[0]


def _exponential_backward(g: Value, x: Value) -> Value:
    """A corner of the exponential of `[[x.T, g], [0, x.T]]`, with a g small enough to cost no halvings."""
    (rows, columns), size, x = matrix_axes(x), x.shape[-1], transposed(x)
    unit = absolute(g.with_step(None)).sum([rows, columns])
    unit = where(unit > 0, unit, 1)
    halves = [concatenate(parts, columns) for parts in ([x, g / unit], [full(0, x.dtype, x.shape), x])]
    return columns_of(rows_of(_matrix_exp(concatenate(halves, rows)), 0, size), size, size) * unit


def matrix_exp(A: Tensor) -> Tensor:
    """The exponential of each square matrix."""
    return wrap(_matrix_exp(matrices(A.to(working(A.dtype)), "matrix_exp")).cast(A.dtype))


@autocasting(SINGLE_ON_CPU)
def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    """The first columns of a product of reflections, whose normals lie below the diagonal of `A`."""
    same_dtype("householder_product", A, tau)
    a = matrices(A.real, "householder_product", square=False)
    if (
        tau.ndim != A.ndim - 1
        or tau.shape[:-1] != a.shape[:-2]
        or not tau.shape[-1] <= A.shape[-1] <= A.shape[-2]
    ):
        raise ProgramError(f"shapes {a.shape} and {tuple(tau.shape)} do not describe reflections")
    first = wrap(identity(A.shape[-2], A.shape[-1], a.dtype)).to(A.device, A.dtype)
    return in_columns(reflected(A, tau, first))


def reflected(A: Tensor, tau: Tensor, x: Tensor, adjoint: bool = False) -> Tensor:
    """`x` after those reflections, or after their inverse. Their product is never formed."""
    normals = A[..., : tau.shape[-1]].tril(-1)
    normals = normals + wrap(identity(A.shape[-2], tau.shape[-1], A.dtype.part)).to(A.device, A.dtype)
    # All at once: Joffrain and others, "Accumulating Householder transformations, revisited" (2006).
    scaled = (tau.conj() if adjoint else tau)[..., None] * normals.mH
    weights = gated(solve_triangular)(
        exact_matmul(scaled, normals), exact_matmul(scaled, x), upper=not adjoint, unitriangular=True
    )
    return x - exact_matmul(normals, weights)


@autocasting(SINGLE_ON_CPU)
def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    """The inverse under `tensordot` over `ind` dimensions."""
    if ind < 1 or (size := math.prod(A.shape[:ind])) != math.prod(A.shape[ind:]):
        raise ProgramError(f"tensorinv cannot part shape {tuple(A.shape)} at {ind} into a square matrix")
    return A.reshape(size, size).inverse().reshape(A.shape[ind:] + A.shape[:ind])


@autocasting(SINGLE_ON_CPU)
def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """X such that `tensordot(A, X, X.ndim) == B`, once the dimensions `dims` of `A` have moved to its end."""
    A = views.movedim(A, tuple(dims), tuple(range(-len(dims), 0))) if dims else A
    if (size := math.prod(A.shape[B.ndim :])) != B.numel() or A.numel() != size * size:
        raise ProgramError(f"shapes {tuple(A.shape)} and {tuple(B.shape)} do not make a square system")
    return gated(solve)(A.reshape(size, size), B.reshape(size)).reshape(A.shape[B.ndim :])


def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """For each vector, a matrix whose columns are its powers from 0 to `N - 1`."""
    x = x.reshape(1) if x.ndim == 0 else x
    if (count := x.shape[-1] if N is None else N) < 2:
        raise ProgramError(f"vander needs an N of 2 or more, and got {count}")
    powers = x[..., None].expand(*x.shape, count - 1).cumprod(-1)
    return cat([powers.new_ones(*x.shape, 1), powers], -1)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of several matrices, in the order that takes the fewest multiplications."""
    if (
        len(tensors) < 2
        or any(x.ndim != 2 for x in tensors[1:-1])
        or any(x.ndim not in (1, 2) for x in tensors)
    ):
        raise ProgramError(
            f"multi_dot needs two or more matrices, and got {[tuple(x.shape) for x in tensors]}"
        )
    first, *_, last = tensors
    sizes = [math.prod(first.shape[:-1]), *(x.shape[0] for x in tensors[1:]), math.prod(last.shape[1:])]
    # The search is cubic in the number of matrices, and no order is best for every dynamic size.
    if len(tensors) > 100 or not all(isinstance(size, int) for size in sizes):
        return reduce(matmul, tensors)
    costs, splits = {(i, i + 1): 0 for i in range(len(tensors))}, {}
    for j in range(2, len(sizes)):
        for i in reversed(range(j - 1)):
            costs[i, j], splits[i, j] = min(
                (costs[i, k] + costs[k, j] + sizes[i] * sizes[k] * sizes[j], k) for k in range(i + 1, j)
            )

    def product(i: int, j: int) -> Tensor:
        return matmul(product(i, splits[i, j]), product(splits[i, j], j)) if j > i + 1 else tensors[i]

    return product(0, len(tensors))


@autocasting(HALF)
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The dot product of the vectors along `dim`, which broadcast."""
    same_dtype("vecdot", x, y)
    return reductions.sum(x.conj() * y, dim)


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


for _function in (det, slogdet, matrix_exp, matrix_power):
    op()(_function)
