"""The factorizations under their older names, with LAPACK's arguments."""

from typing import Any, NamedTuple

from ..core.autocast import SINGLE_ON_CPU
from ..core.tensor import Tensor, wrap
from ..ir.errors import ProgramError
from . import decompositions, factorizations, linalg, uncompiled
from .linalg import QR, by_columns, in_columns, matrices
from .products import same_dtype
from .registry import op


class Reflections(NamedTuple):
    """R, with the normals of Q's reflections below its diagonal, and the factor of each."""

    a: Tensor
    tau: Tensor


class TriangularSolution(NamedTuple):
    """What `triangular_solve` returns."""

    solution: Tensor
    cloned_coefficient: Tensor


@op()
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """`linalg.cholesky`."""
    return linalg.cholesky(input, upper=upper)


@op()
def qr(input: Tensor, some: bool = True) -> QR:
    """`linalg.qr`: reduced, or unless `some`, complete."""
    return linalg.qr(input, "reduced" if some else "complete")


@op()
def lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> Any:
    """`linalg.lu_factor_ex`, with its third result only if `get_infos`."""
    return tuple(decompositions.lu_factor_ex(A, pivot=pivot))[: 2 + get_infos]


@op(autocast=SINGLE_ON_CPU)
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> TriangularSolution:
    """`linalg.solve_triangular`, with the right-hand side first. It also returns a copy of `A`."""
    a = matrices(A, "triangular_solve")
    x = linalg.solve_triangular(
        A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular
    )
    return TriangularSolution(x, by_columns(a.expand((*x.shape[:-2], *a.shape[-2:]))))


@op(autocast=SINGLE_ON_CPU)
def geqrf(input: Tensor) -> Reflections:
    """The QR factorization in the form that `ormqr` and `linalg.householder_product` take."""
    a, compute = matrices(input, "geqrf", square=False), factorizations.packed_reflections
    packed, factors = (compute if a.step else uncompiled.with_numpy(uncompiled.reflections)(compute))(a)
    return Reflections(by_columns(packed), wrap(factors, None, input.device.type))


@op()
def orgqr(input: Tensor, tau: Tensor) -> Tensor:
    """`linalg.householder_product`."""
    return linalg.householder_product(input, tau)


@op(autocast=SINGLE_ON_CPU)
def ormqr(input: Tensor, tau: Tensor, other: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    """The product of a matrix with the Q of `geqrf`, or with its adjoint, on the left or the right."""
    a = matrices(input.real, "ormqr", square=False)
    same_dtype("ormqr", input, tau, other)
    if (
        other.ndim != input.ndim
        or other.shape[:-2] != a.shape[:-2]
        or other.shape[-2 if left else -1] != a.shape[-2]
        or tau.shape[:-1] != a.shape[:-2]
        or not tau.ndim
        or tau.shape[-1] > min(input.shape[-2:])
    ):
        raise ProgramError(f"shapes {a.shape}, {tuple(tau.shape)} and {tuple(other.shape)} do not fit ormqr")
    if left:
        return in_columns(linalg.reflected(input, tau, other, transpose))
    return in_columns(linalg.reflected(input, tau, other.mH, not transpose).mH)
