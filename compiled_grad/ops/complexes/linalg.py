"""Complex linear algebra, mostly by the real blocks."""

import math
from typing import Any

from ...core.tensor import Tensor
from ...ir.errors import ProgramError
from .. import decompositions, linalg, uncompiled
from ..gate import on_complex, takes_complex
from ..lapack import Reflections, TriangularSolution
from ..pairs import joined
from ..products import same_dtype
from ..uncompiled import with_numpy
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
    with_rule,
)
from .rules import as_they_are, rule

for _function in (
    "vector_norm",
    "vecdot",
    "cross",
    "diagonal",
    "multi_dot",
    "vander",
    "householder_product",
    "tensorinv",
    "tensorsolve",
):
    takes_complex(getattr(linalg, _function))
as_they_are("renorm orgqr ormqr")


@on_complex(linalg.solve_ex)
def _solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> linalg.SolveEx:
    same_dtype("solve", A, B)
    is_vector = left and (B.ndim == 1 or B.shape == A.shape[:-1])
    a, b = as_system(A, B[..., None] if is_vector else B, left)
    x, info = linalg.solve_ex(
        as_blocks(a, "solve"), as_columns(b)[(None,) * (a.ndim - b.ndim)], check_errors=check_errors
    )
    x = from_columns(x)
    return linalg.SolveEx(x[..., 0] if is_vector else x if left else x.mT, halved(info))


@on_complex(linalg.solve)
def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    return _solve_ex(A, B, left=left, check_errors=True).result


@on_complex(linalg.inv_ex)
def _inv_ex(A: Tensor, *, check_errors: bool = False) -> linalg.InvEx:
    inverse, info = linalg.inv_ex(as_blocks(A, "inv"), check_errors=check_errors)
    return linalg.InvEx(from_blocks(inverse), halved(info))


@on_complex(linalg.inv)
def _inv(A: Tensor) -> Tensor:
    return _inv_ex(A, check_errors=True).inverse


@on_complex(linalg.cholesky_ex)
def _cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> linalg.CholeskyEx:
    blocks = hermitian_blocks(A.mH if upper else A, "cholesky")
    factor, info = linalg.cholesky_ex(blocks, check_errors=check_errors)
    lower = joined(factor[..., ::2, ::2], factor[..., 1::2, ::2].tril(-1))
    return linalg.CholeskyEx(lower.mH if upper else lower, halved(info))


@on_complex(linalg.cholesky)
def _cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    return _cholesky_ex(A, upper=upper, check_errors=True).L


@rule("cholesky_solve")
def _cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    lower = input2.mH if upper else input2
    return solve_triangular(lower.mH, solve_triangular(lower, input, upper=False), upper=True)


@rule("cholesky_inverse")
def _cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    inverse = _inv(input.triu().mH if upper else input.tril())
    return inverse.mH @ inverse


@rule("triangular_solve")
def _triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> TriangularSolution:
    x = solve_triangular(
        A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular
    )
    return TriangularSolution(x, A.expand(*x.shape[:-2], -1, -1).clone())


@on_complex(linalg.qr)
def _qr(A: Tensor, mode: str = "reduced") -> linalg.QR:
    linalg.matrices(A.real, "qr", square=False)
    q, r = factorizations.qr(A, linalg.width_of_q(A, mode))
    return linalg.QR(A.new_empty(0) if mode == "r" else q, r)


@rule("geqrf")
def _geqrf(input: Tensor) -> Reflections:
    linalg.matrices(input.real, "geqrf", square=False)
    compute = factorizations.packed_reflections
    packed, factors = (compute if input.requires_grad else with_numpy(uncompiled.reflections)(compute))(input)
    return Reflections(linalg.in_columns(packed), factors)


@on_complex(linalg.matrix_exp)
def _matrix_exp(A: Tensor) -> Tensor:
    return from_blocks(linalg.matrix_exp(as_blocks(A, "matrix_exp")))


@on_complex(linalg.matrix_power)
def _matrix_power(A: Tensor, n: int) -> Tensor:
    return from_blocks(linalg.matrix_power(as_blocks(A, "matrix_power"), n))


@on_complex(linalg.matrix_norm)
def _matrix_norm(
    A: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if dtype and dtype.is_complex != A.is_complex():
        raise ProgramError(f"the norm of {A.dtype.name} numbers cannot be computed in {dtype.name}")
    if ord not in ("nuc", 2, -2):
        return linalg.matrix_norm(A.to(dtype).abs(), ord, dim, keepdim)
    values = spectra.svd(A.to(dtype).movedim(dim, (-2, -1)))[1]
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


@on_complex(decompositions.cond)
def _cond(A: Tensor, p: Any = None) -> Tensor:
    linalg.matrices(A.real, "cond", square=p not in (None, 2, -2))
    if 0 in A.shape[-2:]:
        return A.real.new_zeros(A.shape[:-2])
    if p in (None, 2, -2):
        values = spectra.svd(A)[1]
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    inverse, info = _inv_ex(A)
    inverse = inverse.where((info == 0)[..., None, None], 0)
    return (_matrix_norm(A, p) * _matrix_norm(inverse, p)).where(info == 0, math.inf)


@on_complex(linalg.det)
def _det(A: Tensor) -> Tensor:
    product = factorizations.signed_pivots(A).prod(-1)
    return with_rule(
        "det", product, A, lambda g, x, out: g[..., None, None] * factorizations.cofactors(x, _inv).conj()
    )


@with_numpy(uncompiled.logdet)
def _logdet(A: Tensor) -> Tensor:
    """On any branch."""
    return factorizations.signed_pivots(A).log().sum(-1)


@on_complex(linalg.slogdet)
def _slogdet(A: Tensor) -> linalg.SignedLog:
    linalg.matrices(A.real, "slogdet")
    logarithm = with_rule(
        "slogdet", _logdet(A.detach()), A, lambda g, x, out: g[..., None, None] * _inv(x).mH
    )
    sign = joined(logarithm.imag.cos(), logarithm.imag.sin())
    return linalg.SignedLog(sign.masked_fill(logarithm.real.isneginf(), 0), logarithm.real.clone())


@takes_complex
def eig(A: Tensor) -> spectra.Eig:
    """The complex eigenvalues and eigenvectors of any square matrix."""
    linalg.matrices(A.real, "eig")
    return spectra.eig(A, _solve)


@takes_complex
def eigvals(A: Tensor) -> Tensor:
    """The eigenvalues of `eig`."""
    return eig(A).eigenvalues


rule("inverse")(lambda input: _inv(input))
rule("logdet")(lambda input: (found := _slogdet(input)).sign.log() + found.logabsdet)
rule("cholesky")(lambda input, upper=False: _cholesky(input, upper=upper))
rule("qr")(lambda input, some=True: _qr(input, "reduced" if some else "complete"))
