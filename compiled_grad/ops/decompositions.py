"""The part of `linalg` that rests on LU factors, eigenvalues and singular values."""

from typing import Any, NamedTuple

from ..core.autocast import SINGLE_ON_CPU, autocasting
from ..core.tensor import Tensor, read, wrap
from ..ir.context import context
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value
from ..ir.errors import ProgramError, UnsupportedError
from ..ir.primitives.elementwise import absolute, eq, maximum
from ..ir.primitives.reductions import amax, argsort
from ..ir.types import broadcast_shapes, int32
from . import factorizations, spectra
from .creation import as_tensor
from .diagonals import diagonal_of
from .factorizations import (
    columns_of,
    lower_part,
    matrix_axes,
    order_of,
    row_numbers,
    rows_of,
    solve_lower,
    solve_upper,
    transposed,
    upper_part,
    with_unit_diagonal,
)
from .floats import finfo
from .gathering import pick
from .linalg import as_system, by_columns, first_failure, inv_ex, matrices, matrix_norm, solve_factored
from .products import exact_product, same_dtype
from .registry import function, op


class LUFactor(NamedTuple):
    """Both factors in one matrix, and the row that each step swapped in, counted from 1."""

    LU: Tensor
    pivots: Tensor


class LUFactorEx(NamedTuple):
    """The same, and where the first pivot of 0 is, counted from 1, or else 0."""

    LU: Tensor
    pivots: Tensor
    info: Tensor


class PLU(NamedTuple):
    """A permutation and two triangles, whose product is the matrix."""

    P: Tensor
    L: Tensor
    U: Tensor


class Eigh(NamedTuple):
    """Rising eigenvalues, and a column for each."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    """The factors that `linalg.svd` returns."""

    U: Tensor
    S: Tensor
    Vh: Tensor


class USV(NamedTuple):
    """The factors that the older `svd` returns."""

    U: Tensor
    S: Tensor
    V: Tensor


class LeastSquares(NamedTuple):
    """What `lstsq` returns. The driver decides which of the last three are empty."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _vectors(x: Value, like: Value) -> Tensor:
    """Of rows or columns."""
    return wrap(x.reshape((*x.shape[:-2], x.shape[-2] * x.shape[-1])), None, like.storage.device)


def factorable(A: Tensor, name: str, pivot: bool) -> Value:
    if not pivot:
        raise UnsupportedError(f"{name} always pivots")
    return matrices(A, name, square=False)


def zero_pivot(is_zero: Value, is_checked: bool) -> Tensor:
    if is_checked:
        require_none(is_zero, "a pivot of the LU factorization is 0, so solving with it would divide by zero")
    return first_failure(is_zero)


def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> LUFactorEx:
    """Like `lu_factor`, but a pivot of 0 is reported and no error."""
    factors, pivots, _ = factorizations.lu(factorable(A, "lu_factor", pivot))
    is_zero = eq(diagonal_of(rows_of(factors.with_step(None), 0, pivots.shape[-2])), 0)
    return LUFactorEx(
        by_columns(factors), _vectors((pivots + 1).cast(int32), factors), zero_pivot(is_zero, check_errors)
    )


def lu_factor(A: Tensor, *, pivot: bool = True) -> LUFactor:
    """The LU factorization with partial pivoting, in the form that `lu_solve` takes."""
    return LUFactor(*lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


def _triangles(factors: Value) -> tuple[Tensor, Tensor]:
    size = min(map(int, factors.shape[-2:]))
    lower = with_unit_diagonal(lower_part(columns_of(factors, 0, size)))
    return wrap(lower), wrap(upper_part(rows_of(factors, 0, size)))


def _permutation(order: Value, like: Value) -> Tensor:
    return wrap(eq(row_numbers(order), transposed(order)).cast(like.dtype), None, like.storage.device)


def lu(A: Tensor, *, pivot: bool = True) -> PLU:
    """A permutation P, a lower triangular L with ones on its diagonal, and an upper U: `P @ L @ U == A`."""
    factors, _, order = factorizations.lu(factorable(A, "lu", pivot))
    return PLU(_permutation(order, factors), *_triangles(factors))


def pivoted_rows(factors: Value, pivots: Tensor) -> Value:
    rows, size = factors.shape[-2], min(map(int, factors.shape[-2:]))
    if pivots.dtype is not int32 or pivots.shape != (*factors.shape[:-2], size):
        raise ProgramError(
            f"factors of shape {factors.shape} do not go with pivots that are {read(pivots).type}"
        )
    steps = read(pivots).reshape((*pivots.shape, 1)) - 1
    require_none((steps < 0) | (steps >= rows), f"pivots must lie between 1 and {rows}")
    return order_of(steps, rows=rows)


@function()
def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> PLU:
    """The three matrices of `linalg.lu`, from the results of `linalg.lu_factor`."""
    factors, nothing = matrices(LU_data, "lu_unpack", square=False), LU_data.new_empty
    permutation = _permutation(pivoted_rows(factors, LU_pivots), factors) if unpack_pivots else nothing(0)
    return PLU(permutation, *_triangles(factors) if unpack_data else (nothing(0), nothing(0)))


def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    """Like `solve`, given the results of `lu_factor`. With `adjoint`, for the transposed matrix."""
    same_dtype("lu_solve", LU, B)
    order = pivoted_rows(matrices(LU, "lu_solve"), pivots)
    factors, b = as_system(read(LU), read(B), left)
    order = order.expand((*factors.shape[:-1], 1))
    if left != adjoint:
        x = solve_factored(factors if left else transposed(factors), order, b)
    else:
        factors, axis = transposed(factors) if left else factors, matrix_axes(b)[0]
        x = pick(
            solve_upper(with_unit_diagonal(factors), solve_lower(factors, b)), argsort(order, axis=axis), axis
        )
    return by_columns(x if left else transposed(x))


def _older_lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """`linalg.lu_solve`, with the right-hand side first."""
    return lu_solve(LU_data, LU_pivots, input)


def _symmetric(A: Tensor, name: str, UPLO: str) -> tuple[Value, Value]:
    if UPLO.upper() not in ("L", "U"):
        raise ProgramError(f'UPLO must be "L" or "U", not {UPLO!r}')
    a = matrices(A, name)
    return spectra.eigh(a if UPLO.upper() == "L" else transposed(a))


@autocasting(SINGLE_ON_CPU)
def eigh(A: Tensor, UPLO: str = "L") -> Eigh:
    """The eigenvalues and eigenvectors of a symmetric matrix, of which only one triangle is read."""
    values, vectors = _symmetric(A, "eigh", UPLO)
    return Eigh(_vectors(values, vectors), by_columns(vectors))


@autocasting(SINGLE_ON_CPU)
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`. Their gradient is finite even where some are equal."""
    return _vectors(*_symmetric(A, "eigvalsh", UPLO))


@autocasting(SINGLE_ON_CPU)
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SVD:
    """Orthonormal U and Vh, and falling singular values S, with `U @ diag(S) @ Vh == A`."""
    left, values, right = spectra.svd(a := matrices(A, "svd", square=False))
    left, right = map(spectra.completed, (left, right)) if full_matrices else (left, right)
    return SVD(
        by_columns(left, A.device.type), _vectors(values, a), by_columns(transposed(right), A.device.type)
    )


def _older_svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> USV:
    """`linalg.svd`, with V in place of its transpose. `some` is the opposite of `full_matrices`."""
    if not compute_uv:
        left, right = (input.new_zeros(*input.shape[:-2], size, size) for size in input.shape[-2:])
        return USV(left, svdvals(input), right)
    left, values, right = svd(input, not some)
    return USV(left, values, right.mT)


@autocasting(SINGLE_ON_CPU)
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values, from the largest down."""
    return _vectors(spectra.svd(a := matrices(A, "svdvals", square=False))[1], a)


def _factors(a: Value, hermitian: bool) -> tuple[Value, Value, Value]:
    """As `svd` gives them, but for the values' signs and order."""
    if not hermitian:
        return spectra.svd(a)
    values, vectors = spectra.eigh(a)
    return vectors, values, vectors


def _is_significant(a: Value, values: Value, atol: Any, rtol: Any) -> Value:
    def limit(given: Any) -> Value:
        tolerance = read(as_tensor(given, a.dtype)).with_step(None)
        return tolerance.reshape((*tolerance.shape, 1, 1))

    sizes, absolutely = absolute(values.with_step(None)), limit(0 if atol is None else atol)
    usual = (absolutely <= 0).cast(a.dtype) * (finfo(a.dtype).eps * max(map(int, a.shape[-2:])))
    largest = amax(sizes, axes=(len(sizes.shape) - 1,))
    return sizes > maximum(absolutely, largest * (usual if rtol is None else limit(rtol)))


@autocasting(SINGLE_ON_CPU)
def matrix_rank(
    A: Tensor, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    """How many singular values exceed both `atol`, and `rtol` times the largest. `tol` is an `atol` alone."""
    a = matrices(A, "matrix_rank", square=hermitian).with_step(None)
    tolerances = (atol, rtol) if tol is None else (tol, 0)
    return _vectors(_is_significant(a, _factors(a, hermitian)[1], *tolerances), a).sum(-1)


@autocasting(SINGLE_ON_CPU)
def pinv(
    A: Tensor, rcond: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    """The pseudoinverse, from the singular values that `matrix_rank` counts. `rcond` is `rtol`."""
    a = matrices(A, "pinv", square=hermitian)
    left, values, right = _factors(a.with_step(None), hermitian)
    is_kept = _is_significant(a, values, atol, rtol if rcond is None else rcond)
    return wrap(spectra.pseudoinverse(a, left, values, right, is_kept))


@op()
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`, with a smaller default tolerance."""
    return pinv(input, rcond)


def has_vectors(A: Tensor, B: Tensor) -> bool:
    """Whether the right-hand sides of `lstsq` are vectors, or else matrices."""
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    if B.ndim + is_vector != A.ndim or B.shape[is_vector - 2] != A.shape[-2]:
        raise ProgramError(f"shapes {tuple(A.shape)} and {tuple(B.shape)} do not make a system AX = B")
    return is_vector


@autocasting(SINGLE_ON_CPU)
def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> LeastSquares:
    """The shortest X that brings `A @ X` nearest to `B`. Every driver uses the singular values."""
    same_dtype("lstsq", A, B)
    if (driver := (driver or "gelsy").lower()) not in ("gels", "gelsy", "gelsd", "gelss"):
        raise ProgramError(f'the driver must be "gels", "gelsy", "gelsd" or "gelss", not {driver!r}')
    a, b = matrices(A, "lstsq", square=False), read(B)
    b = b.reshape((*b.shape, 1)) if (is_vector := has_vectors(A, B)) else b
    a = a.expand(broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:])
    left, values, right = spectra.svd(a.with_step(None))
    is_kept = _is_significant(a, values, None, 0 if driver == "gels" else rcond)
    x = spectra.least_squares(a, b, left, values, right, is_kept)
    has_residuals = driver != "gelsy" and A.shape[-2] > A.shape[-1]
    if driver == "gels" or (has_residuals and context.graph):  # there no shape can depend on the rank
        message = (
            f"with driver={driver!r}, lstsq needs a matrix of full rank here; the default driver takes any"
        )
        require_none(~is_kept, message)
    has_residuals = has_residuals and bool(context.graph or is_kept.data.all())
    misses = exact_product(a, x) - b
    return LeastSquares(
        _vectors(x, a) if is_vector else by_columns(x),
        _vectors((misses * misses).sum([len(a.shape) - 2]), a) if has_residuals else A.new_empty(0),
        A.new_empty(0).long() if driver == "gels" else _vectors(is_kept, a).sum(-1),
        _vectors(values, a) if driver in ("gelsd", "gelss") else A.new_empty(0),
    )


@autocasting(SINGLE_ON_CPU)
def cond(A: Tensor, p: Any = None) -> Tensor:
    """The condition number in a matrix norm: by default, the largest singular value over the smallest."""
    a = matrices(A, "cond", square=p not in (None, 2, -2))
    if 0 in a.shape[-2:]:
        return A.new_zeros(a.shape[:-2])
    if p in (None, 2, -2):
        values = svdvals(A)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    inverse, info = inv_ex(A)
    inverse = inverse.where((info == 0)[..., None, None], 0)
    return (matrix_norm(A, p) * matrix_norm(inverse, p)).where(info == 0, float("inf"))


for _older, _name in ((_older_lu_solve, "lu_solve"), (_older_svd, "svd")):
    _older.__name__ = _name
    op()(_older)
