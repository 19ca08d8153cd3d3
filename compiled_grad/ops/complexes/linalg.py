"""Complex linear algebra, mostly by real matrices of twice the size, with a 2 x 2 block for each number."""

from collections.abc import Callable
from typing import Any

from ...core.tensor import Tensor
from ...ir.errors import ProgramError
from .. import decompositions, linalg
from ..floats import finfo
from ..gate import on_complex, takes_complex
from ..joining import stack
from ..pairs import joined
from ..products import same_dtype
from . import spectra
from .rules import as_they_are, rule

for _function in ("vector_norm", "vecdot", "cross", "diagonal", "multi_dot", "vander"):
    takes_complex(getattr(linalg, _function))
as_they_are("renorm")


def _columns(x: Tensor) -> Tensor:
    """Each row as two: its real parts, and its imaginary ones."""
    return stack([x.real, x.imag], -2).flatten(-3, -2)


def _blocks(a: Tensor, name: str, square: bool = True) -> Tensor:
    linalg.matrices(a.real, name, square)
    return stack([_columns(a), _columns(joined(-a.imag, a.real))], -1).flatten(-2)


def _hermitian_blocks(a: Tensor, name: str) -> Tensor:
    """For what reads only the lower triangle, and of the diagonal only the real parts."""
    linalg.matrices(a.real, name)
    return _blocks(joined(a.real, a.imag - a.imag.diagonal(0, -2, -1).diag_embed()), name)


def _from_columns(x: Tensor) -> Tensor:
    return joined(x[..., ::2, :], x[..., 1::2, :])


def _from_blocks(a: Tensor) -> Tensor:
    return _from_columns(a[..., ::2])


def _halved(info: Tensor) -> Tensor:
    return (info + 1) // 2


@on_complex(linalg.solve_ex)
def _solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> linalg.SolveEx:
    same_dtype("solve", A, B)
    is_vector = left and (B.ndim == 1 or B.shape == A.shape[:-1])
    a, b = _system(A, B[..., None] if is_vector else B, left)
    x, info = linalg.solve_ex(
        _blocks(a, "solve"), _columns(b)[(None,) * (a.ndim - b.ndim)], check_errors=check_errors
    )
    x = _from_columns(x)
    return linalg.SolveEx(x[..., 0] if is_vector else x if left else x.mT, _halved(info))


def _system(a: Tensor, b: Tensor, left: bool) -> tuple[Tensor, Tensor]:
    """As `a @ x = b`."""
    linalg.as_system(linalg.matrices(a.real, "solve"), linalg.matrices(b.real, "solve", False), left)
    return (a, b) if left else (a.mT, b.mT)


@on_complex(linalg.solve)
def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    return _solve_ex(A, B, left=left, check_errors=True).result


@on_complex(linalg.solve_triangular)
def _solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """The blocks make a triangle only if the diagonal is real, so each row is divided by its pivot."""
    same_dtype("solve_triangular", A, B)
    (a, b), is_upper = _system(A, B, left), upper == left
    rest, pivots = a.triu(1) if is_upper else a.tril(-1), a.diagonal(0, -2, -1)[..., None]
    rest, b = (rest, b) if unitriangular else (rest / pivots, b / pivots)
    x = linalg.solve_triangular(_blocks(rest, "solve"), _columns(b), upper=is_upper, unitriangular=True)
    return _from_columns(x) if left else _from_columns(x).mT


@on_complex(linalg.inv_ex)
def _inv_ex(A: Tensor, *, check_errors: bool = False) -> linalg.InvEx:
    inverse, info = linalg.inv_ex(_blocks(A, "inv"), check_errors=check_errors)
    return linalg.InvEx(_from_blocks(inverse), _halved(info))


@on_complex(linalg.inv)
def _inv(A: Tensor) -> Tensor:
    return _inv_ex(A, check_errors=True).inverse


@on_complex(linalg.cholesky_ex)
def _cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> linalg.CholeskyEx:
    blocks = _hermitian_blocks(A.mH if upper else A, "cholesky")
    factor, info = linalg.cholesky_ex(blocks, check_errors=check_errors)
    lower = joined(factor[..., ::2, ::2], factor[..., 1::2, ::2].tril(-1))
    return linalg.CholeskyEx(lower.mH if upper else lower, _halved(info))


@on_complex(linalg.cholesky)
def _cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    return _cholesky_ex(A, upper=upper, check_errors=True).L


@rule("cholesky_solve")
def _cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    lower = input2.mH if upper else input2
    return _solve_triangular(lower.mH, _solve_triangular(lower, input, upper=False), upper=True)


@on_complex(linalg.matrix_exp)
def _matrix_exp(A: Tensor) -> Tensor:
    return _from_blocks(linalg.matrix_exp(_blocks(A, "matrix_exp")))


@on_complex(linalg.matrix_power)
def _matrix_power(A: Tensor, n: int) -> Tensor:
    return _from_blocks(linalg.matrix_power(_blocks(A, "matrix_power"), n))


@on_complex(decompositions.svdvals)
def _svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """Those of the blocks come twice, and so have no second derivative. These come with their negatives."""
    *batch, rows, columns = linalg.matrices(A.real, "svdvals", square=False).shape
    lower = A.new_zeros(*batch, rows + columns, rows + columns)
    lower[..., columns:, :columns] = A
    return _eigh(lower + lower.mH).eigenvalues.flip(-1)[..., : min(A.shape[-2:])].abs()


def _by_rank(
    compute: Callable[..., Tensor], A: Tensor, limit: Any, hermitian: bool, atol: Any, rtol: Any
) -> Tensor:
    """The default tolerance grows with the size, which must not count twice."""
    blocks = _hermitian_blocks(A, compute.__name__) if hermitian else _blocks(A, compute.__name__, False)
    if limit is atol is rtol is None:
        rtol = finfo(A.dtype).eps * max(A.shape[-2:])
    return compute(blocks, limit, hermitian, atol=atol, rtol=rtol)


@on_complex(decompositions.pinv)
def _pinv(
    A: Tensor, rcond: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    return _from_blocks(_by_rank(decompositions.pinv, A, rcond, hermitian, atol, rtol))


@on_complex(decompositions.matrix_rank)
def _matrix_rank(
    A: Tensor, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    return _halved(_by_rank(decompositions.matrix_rank, A, tol, hermitian, atol, rtol))


@on_complex(decompositions.lstsq)
def _lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> decompositions.LeastSquares:
    same_dtype("lstsq", A, B)
    blocks, is_vector = _blocks(A, "lstsq", False), B.ndim == 1 or B.shape == A.shape[:-1]
    b = B[..., None] if is_vector else B
    if b.ndim != A.ndim or b.shape[-2] != A.shape[-2]:
        raise ProgramError(f"shapes {tuple(A.shape)} and {tuple(B.shape)} do not make a system AX = B")
    rcond = finfo(A.dtype).eps * max(A.shape[-2:]) if rcond is None else rcond
    x, residuals, rank, values = decompositions.lstsq(blocks, _columns(b), rcond, driver=driver)
    x = _from_columns(x)
    return decompositions.LeastSquares(
        x[..., 0] if is_vector else x, residuals, _halved(rank), values[..., ::2]
    )


@on_complex(linalg.matrix_norm)
def _matrix_norm(
    A: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if dtype and dtype.is_complex != A.is_complex():
        raise ProgramError(f"the norm of {A.dtype.name} numbers cannot be computed in {dtype.name}")
    if ord not in ("nuc", 2, -2):
        return linalg.matrix_norm(A.to(dtype).abs(), ord, dim, keepdim)
    values = _svdvals(A.to(dtype).movedim(dim, (-2, -1)))
    result = (
        values.sum(-1) if ord == "nuc" or 0 in A.shape else values.amax(-1) if ord == 2 else values.amin(-1)
    )
    kept = [1 if axis in [x % A.ndim for x in dim] else size for axis, size in enumerate(A.shape)]
    return result.reshape(kept) if keepdim else result


@on_complex(linalg.norm)
def _norm(A: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    axes = range(A.ndim) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    if ord is not None and len(axes) == 2:
        return _matrix_norm(A, ord, tuple(axes), keepdim, dtype=dtype)
    return linalg.norm(A.to(dtype).abs(), ord, dim, keepdim)


@on_complex(linalg.det)
def _det(A: Tensor) -> Tensor:
    return spectra.determinant(A, _inv)


@on_complex(linalg.slogdet)
def _slogdet(A: Tensor) -> linalg.SignedLog:
    logarithm = spectra.log_determinant(A, _inv)
    sign = joined(logarithm.imag.cos(), logarithm.imag.sin())
    return linalg.SignedLog(sign.masked_fill(logarithm.real.isneginf(), 0), logarithm.real.clone())


def _lower(A: Tensor, UPLO: str) -> Tensor:
    if UPLO.upper() not in ("L", "U"):
        raise ProgramError(f'UPLO must be "L" or "U", not {UPLO!r}')
    return A if UPLO.upper() == "L" else A.mH


@on_complex(decompositions.eigh)
def _eigh(A: Tensor, UPLO: str = "L") -> decompositions.Eigh:
    a = _lower(A, UPLO)
    values, vectors = decompositions.eigh(_hermitian_blocks(a.detach(), "eigh"))
    return decompositions.Eigh(*spectra.eigh(a, values, _from_columns(vectors)))


on_complex(decompositions.eigvalsh)(lambda A, UPLO="L": _eigh(A, UPLO).eigenvalues)


@takes_complex
def eig(A: Tensor) -> spectra.Eig:
    """The complex eigenvalues and eigenvectors of any square matrix. It cannot be compiled."""
    linalg.matrices(A.real, "eig")
    return spectra.eig(A, _solve)


@takes_complex
def eigvals(A: Tensor) -> Tensor:
    """The eigenvalues of `eig`."""
    return eig(A).eigenvalues


rule("inverse")(lambda input: _inv(input))
rule("pinverse")(lambda input, rcond=1e-15: _pinv(input, rcond))
rule("logdet")(lambda input: (found := _slogdet(input)).sign.log() + found.logabsdet)
