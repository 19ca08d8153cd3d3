"""The rules of the ops that rest on LU factors, eigenvalues and singular values."""

from collections.abc import Callable
from typing import Any

from ...core.tensor import Tensor, read, wrap
from ...ir.errors import ProgramError
from .. import decompositions, linalg
from ..floats import finfo
from ..gate import on_complex
from ..pairs import joined
from ..products import same_dtype
from . import factorizations, spectra
from .blocks import (
    as_blocks,
    as_columns,
    as_system,
    from_blocks,
    from_columns,
    halved,
    hermitian_blocks,
    solve_triangular,
)
from .rules import rule


@on_complex(decompositions.lu_factor_ex)
def _lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> decompositions.LUFactorEx:
    decompositions.factorable(A.real, "lu_factor", pivot)
    factors, pivots, _ = factorizations.lu(A)
    is_zero = read(factors.diagonal(0, -2, -1)[..., None] == 0)
    return decompositions.LUFactorEx(
        factors, (pivots + 1).int(), decompositions.zero_pivot(is_zero, check_errors)
    )


@on_complex(decompositions.lu_factor)
def _lu_factor(A: Tensor, *, pivot: bool = True) -> decompositions.LUFactor:
    return decompositions.LUFactor(*_lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


@rule("lu_unpack")
def _lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> decompositions.PLU:
    permutation, lower, upper = decompositions.lu_unpack(LU_data.real, LU_pivots, unpack_data, unpack_pivots)
    imag = decompositions.lu_unpack(LU_data.imag, LU_pivots, unpack_data, False)
    lower = joined(lower, imag.L.tril(-1) if unpack_data else imag.L)
    return decompositions.PLU(permutation.to(LU_data.dtype), lower, joined(upper, imag.U))


@on_complex(decompositions.lu)
def _lu(A: Tensor, *, pivot: bool = True) -> decompositions.PLU:
    return _lu_unpack(*_lu_factor_ex(A, pivot=pivot)[:2])


@on_complex(decompositions.lu_solve)
def _lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    same_dtype("lu_solve", LU, B)
    as_system(LU, B, left)
    rows = decompositions.pivoted_rows(linalg.matrices(LU.real, "lu_solve"), pivots)
    b = B if left else B.mH
    order, b = (x[(None,) * (max(LU.ndim, B.ndim) - x.ndim)] for x in (wrap(rows), b))
    if left != adjoint:
        x = solve_triangular(LU, b.take_along_dim(order, -2), upper=False, unitriangular=True)
        x = solve_triangular(LU, x, upper=True)
    else:
        x = solve_triangular(LU.mH, solve_triangular(LU.mH, b, upper=False), upper=True, unitriangular=True)
        x = x.take_along_dim(order.argsort(-2), -2)
    return x if left else x.mH


def _lower(A: Tensor, UPLO: str) -> Tensor:
    if UPLO.upper() not in ("L", "U"):
        raise ProgramError(f'UPLO must be "L" or "U", not {UPLO!r}')
    return A if UPLO.upper() == "L" else A.mH


@on_complex(decompositions.eigh)
def _eigh(A: Tensor, UPLO: str = "L") -> decompositions.Eigh:
    return decompositions.Eigh(*spectra.eigh(_lower(A, UPLO)))


on_complex(decompositions.eigvalsh)(lambda A, UPLO="L": _eigh(A, UPLO).eigenvalues)


@on_complex(decompositions.svd)
def _svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> decompositions.SVD:
    left, values, right = spectra.svd(A)
    left, right = map(spectra.completed, (left, right)) if full_matrices else (left, right)
    return decompositions.SVD(left, values, right.mH)


@rule("svd")
def _older_svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> decompositions.USV:
    left, values, right = _svd(input, compute_uv and not some)
    if not compute_uv:
        left, right = (input.new_zeros(*input.shape[:-2], size, size) for size in input.shape[-2:])
    return decompositions.USV(left, values, right.mH)


def _by_rank(
    compute: Callable[..., Tensor], A: Tensor, limit: Any, hermitian: bool, atol: Any, rtol: Any
) -> Tensor:
    """The default tolerance grows with the size, which must not count twice."""
    blocks = hermitian_blocks(A, compute.__name__) if hermitian else as_blocks(A, compute.__name__, False)
    if limit is atol is rtol is None:
        rtol = finfo(A.dtype).eps * max(A.shape[-2:])
    return compute(blocks, limit, hermitian, atol=atol, rtol=rtol)


@on_complex(decompositions.pinv)
def _pinv(
    A: Tensor, rcond: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    return from_blocks(_by_rank(decompositions.pinv, A, rcond, hermitian, atol, rtol))


@on_complex(decompositions.matrix_rank)
def _matrix_rank(
    A: Tensor, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    return halved(_by_rank(decompositions.matrix_rank, A, tol, hermitian, atol, rtol))


@on_complex(decompositions.lstsq)
def _lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> decompositions.LeastSquares:
    same_dtype("lstsq", A, B)
    blocks, is_vector = as_blocks(A, "lstsq", False), decompositions.has_vectors(A, B)
    rcond = finfo(A.dtype).eps * max(A.shape[-2:]) if rcond is None else rcond
    x, residuals, rank, values = decompositions.lstsq(
        blocks, as_columns(B[..., None] if is_vector else B), rcond, driver=driver
    )
    x = from_columns(x)
    return decompositions.LeastSquares(
        x[..., 0] if is_vector else x, residuals, halved(rank), values[..., ::2].clone()
    )


on_complex(decompositions.svdvals)(lambda A, *, driver=None: spectra.svd(A)[1])
rule("pinverse")(lambda input, rcond=1e-15: _pinv(input, rcond))
rule("lu")(lambda A, pivot=True, get_infos=False: tuple(_lu_factor_ex(A, pivot=pivot))[: 2 + get_infos])
rule("lu_solve")(lambda input, LU_data, LU_pivots: _lu_solve(LU_data, LU_pivots, input))
