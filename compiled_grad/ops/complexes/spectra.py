"""Eigenvectors and singular vectors, which the real blocks do not give."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...core.tensor import Tensor, read, wrap
from ...ir.eager.checks import require_none
from ...ir.eager.value import Value, full
from ...ir.primitives.elementwise import eq, scale, sqrt, where
from ...ir.primitives.memory import iota
from ...ir.primitives.reductions import amax, amin
from ...ir.sizes import Size
from ...ir.types import Array, bool_, int64
from .. import decompositions, linalg, uncompiled
from ..creation import eye
from ..factorizations import matrix_axes
from ..floats import finfo
from ..gathering import pick
from ..iteration import for_each
from ..joining import cat
from ..linalg import matrices
from ..pairs import joined
from ..uncompiled import with_numpy
from . import schur
from .blocks import (
    as_blocks,
    from_blocks,
    from_columns,
    hermitian_blocks,
    solve_triangular,
    with_rule,
)
from .factorizations import qr

_SLANT = 0.0137  # of the order of eigenvalues, so that rounding does not decide between equal real parts


class Eig(NamedTuple):
    """Eigenvalues, and a column for each."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _first_largest(sizes: Value, positions: Value, axis: int) -> Value:
    return amin(where(sizes < amax(sizes, axes=(axis,)), sizes.shape[axis], positions), axes=(axis,))


def _take_longest(k: Size, a: Value, b: Value, x: Value, y: Value, taken: Value) -> list[Value]:
    """One step of Gram and Schmidt's on the columns of `a + bi`. `x + yi` collects the unit vectors."""
    rows, columns = matrix_axes(a)
    squares = (a * a + b * b).sum([rows])
    column = _first_largest(squares, iota(size=a.shape[-1]), columns)
    p, q = (pick(part, column, columns) / sqrt(pick(squares, column, columns)) for part in (a, b))
    f, g = (p * a + q * b).sum([rows]), (p * b - q * a).sum([rows])
    is_due = eq(iota(size=x.shape[-1]), k)
    kept = (where(is_due, new, old) for new, old in ((p, x), (q, y), (column, taken)))
    return [a - (p * f - q * g), b - (p * g + q * f), *kept]


def _phases(vectors: Tensor) -> Tensor:
    """The factor that makes each column's first large element positive. That settles it on every target."""
    sizes = vectors.detach().abs()
    row = (sizes >= 0.7 * sizes.amax(-2, keepdim=True)).byte().argmax(-2, keepdim=True)
    return vectors.take_along_dim(row, -2).sgn().conj()


def _over_gaps(turns: Tensor, values: Tensor, diagonal: Tensor) -> Tensor:
    """Equal values make a ratio infinite. Only a gradient of 0 survives that."""
    is_diagonal = eye(values.shape[-1], dtype=bool_, device=values.device)
    gaps = (values - values.mT).conj()
    return diagonal.where(is_diagonal, turns / gaps.masked_fill(is_diagonal | (gaps == 0) & (turns == 0), 1))


def _eigh_backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    vectors, values = out[..., :-1, :], out[..., -1:, :].real
    turns = vectors.mH @ g[..., :-1, :]
    return vectors @ _over_gaps((turns - turns.mH) * 0.5, values, g[..., -1:, :].real) @ vectors.mH


def _independent(values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Half of those of the real blocks, which has each twice. With equal values, not any half will do."""
    a, b = read(vectors.real), read(vectors.imag)
    *batch, size, _ = a.shape
    start = *(full(0, a.dtype, (*batch, size, size)) for _ in range(2)), full(0, int64, (*batch, 1, size))
    x, y, taken = map(wrap, for_each(size, _take_longest, a, b, *start)[2:])
    taken, order = taken.sort(-1)
    return values[..., None, :].take_along_dim(taken, -1), joined(x, y).take_along_dim(order, -1)


@with_numpy(uncompiled.eigh)
def _hermitian_pairs(A: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = decompositions.eigh(hermitian_blocks(A, "eigh"))
    return _independent(values, from_columns(vectors))


def eigh(A: Tensor) -> tuple[Tensor, Tensor]:
    """Of the lower triangle."""
    if not matrices(A.real, "eigh").shape[-1]:
        return A.real.sum(-1), A.clone()
    values, vectors = _hermitian_pairs(A.detach())
    both = with_rule("eigh", cat([vectors, values], -2), A, _eigh_backward)
    return both[..., -1, :].real.clone(), both[..., :-1, :] * _phases(both[..., :-1, :])


@with_numpy(uncompiled.svd)
def _singular_triples(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, a row of the values, and V. The matrix is not wide."""
    _, values, right = decompositions.svd(as_blocks(A, "svd", False), False)
    values, right = _independent(values, from_columns(right.mT))
    # Dividing by their lengths would give no direction to the columns that are 0.
    left, triangle = qr(A @ right, A.shape[-1])
    left = (-left).where(triangle.real.diagonal(0, -2, -1)[..., None, :] < 0, left)
    return left, values, right


def _unpacked(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.shape[-2] - x.shape[-1] - 1
    return x[..., :rows, :], x[..., rows : rows + 1, :].real, x[..., rows + 1 :, :]


def _over(g: Tensor, divisor: Tensor) -> Tensor:
    """Only a gradient of 0 survives a divisor of 0."""
    return joined(*(wrap(scale(read(part), 1 / read(divisor))) for part in (g.real, g.imag)))


def _svd_backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    """Wan and Zhang, "Automatic differentiation for complex valued SVD" (2019)."""
    (left, values, right), (g_left, g_values, g_right) = _unpacked(out), _unpacked(g)
    turns = left.mH @ g_left, right.mH @ g_right
    first, second = ((turn - turn.mH) * 0.5 for turn in turns)
    result = left @ (_over_gaps(first + second, values, g_values) + _over(first - second, values + values.mT))
    if left.shape != right.shape:
        result = result + _over(g_left - left @ turns[0], values)
    return result @ right.mH


def svd(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, the falling singular values, and V, with as many columns as the shorter side has."""
    rows, columns = matrices(A.real, "svd", square=False).shape[-2:]
    if int(rows) < int(columns):
        return svd(A.mH)[::-1]
    if not columns:
        return A.clone(), A.real.sum(-2), A[..., :0, :].clone()
    require_none(read(~A.isfinite()), "singular values need a matrix whose elements are finite")
    packed = cat(_singular_triples(A.detach()), -2)
    left, values, right = _unpacked(with_rule("svd", packed, A, _svd_backward))
    phases = _phases(right)
    return left * phases, values[..., 0, :].clone(), right * phases


def completed(basis: Tensor) -> Tensor:
    """Orthonormal columns, with more that make them square. Those follow the first by the least motion."""
    rows, size = basis.shape[-2:]
    if rows == size:
        return basis
    rest = qr(basis.detach(), rows)[0][..., size:]
    if basis.requires_grad:
        rest = rest - basis @ (basis.mH @ rest)
        upper = from_blocks(linalg.cholesky(hermitian_blocks(rest.mH @ rest, "svd"))).mH
        rest = solve_triangular(upper, rest, upper=True, left=False)
    return cat([basis, rest], -1)


def _lapack_eig(real: Array, imag: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eig(real + 1j * imag if imag.any() else real)
    packed = np.concatenate([vectors, values[..., None, :]], -2)
    return packed.real, packed.imag


def _in_pairs(values: Tensor, A: Tensor) -> Tensor:
    """The row of a real matrix's eigenvalues, with each exactly real, or the conjugate of another.

    One that is ill conditioned stays, since it would move too far from its vector.
    """
    misses, nearest = (values.mT - values.conj()).abs().min(-2, keepdim=True)
    rounding = (A.abs() * (256 * finfo(A.dtype).eps)).sum(-1, keepdim=True).amax(-2, keepdim=True)
    is_pair = (nearest.gather(-1, nearest) == wrap(iota(size=values.shape[-1]))) & (misses <= rounding)
    return (values * 0.5 + values.gather(-1, nearest).conj() * 0.5).where(is_pair, values)


def _eigenpairs(A: Tensor) -> Tensor:
    """Unit vectors above a row of their values, in an order that is the same on every target."""
    real = matrices(A.real, "eig")
    imag = read(A.imag) if A.is_complex() else full(0, real.dtype, real.shape)
    packed = joined(*map(wrap, with_numpy(_lapack_eig)(schur.eigenpairs)(real, imag)))
    vectors, values = packed[..., :-1, :], packed[..., -1:, :]
    vectors = vectors / vectors.abs().amax(-2, keepdim=True)
    values = values if A.is_complex() else _in_pairs(values, A)
    order = (values.real - values.imag * _SLANT).argsort(-1)
    return cat([vectors / vectors.norm(dim=-2, keepdim=True), values], -2).take_along_dim(order, -1)


def eig(A: Tensor, solve: Callable[[Tensor, Tensor], Tensor]) -> Eig:
    def backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
        vectors, values = out[..., :-1, :], out[..., -1:, :]
        turns = vectors.mH @ g[..., :-1, :]
        turns = turns - vectors.mH @ (vectors * turns.diagonal(0, -2, -1).real[..., None, :])
        return solve(vectors.mH, _over_gaps(turns, values, g[..., -1:, :]) @ vectors.mH)

    a = A.to(A.dtype.to_complex())
    if not A.numel():
        return Eig(a.sum(-1), a.clone())
    require_none(read(~A.isfinite()), "eig needs a matrix of finite numbers")
    both = with_rule("eig", _eigenpairs(A.detach()), a, backward)
    return Eig(both[..., -1, :].clone(), both[..., :-1, :] * _phases(both[..., :-1, :]))
