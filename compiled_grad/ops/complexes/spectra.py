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
from ..ties import nan_if_undefined, packed, values_of, vectors_of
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
_NEAR = 0.01  # the vectors of a repeated eigenvalue need not be conjugates, and then are not averaged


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


def _over(g: Tensor, divisor: Tensor) -> Tensor:
    """Only a gradient of 0 survives a divisor of 0."""
    return joined(*(wrap(scale(read(part), 1 / read(divisor))) for part in (g.real, g.imag)))


def _over_gaps(turns: Tensor, values: Tensor, diagonal: Tensor) -> Tensor:
    """Equal values make a ratio infinite. Only a gradient of 0 survives that."""
    is_diagonal = eye(values.shape[-1], dtype=bool_, device=values.device)
    gaps = (values - values.mT).conj()
    is_apart = (is_diagonal | (gaps != 0)).to(turns.real.dtype)
    return diagonal.where(is_diagonal, _over(turns / gaps.masked_fill(gaps == 0, 1), is_apart))


def _eigh_backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    vectors = vectors_of(out)
    turns = vectors.mH @ vectors_of(g)
    inner = _over_gaps((turns - turns.mH) * 0.5, values_of(out).real, values_of(g).real)
    return vectors @ inner @ vectors.mH + nan_if_undefined(g, out)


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
    both = with_rule("eigh", packed(vectors, values=values), A, _eigh_backward)
    vectors = vectors_of(both)
    return values_of(both)[..., 0, :].real.clone(), vectors * _phases(vectors)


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
    vectors, size = vectors_of(x), x.shape[-1]
    return vectors[..., :-size, :], values_of(x).real, vectors[..., -size:, :]


def _svd_backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    """Wan and Zhang, "Automatic differentiation for complex valued SVD" (2019)."""
    (left, values, right), (g_left, g_values, g_right) = _unpacked(out), _unpacked(g)
    turns = left.mH @ g_left, right.mH @ g_right
    first, second = ((turn - turn.mH) * 0.5 for turn in turns)
    result = left @ (_over_gaps(first + second, values, g_values) + _over(first - second, values + values.mT))
    if left.shape != right.shape:
        result = result + _over(g_left - left @ turns[0], values)
    return result @ right.mH + nan_if_undefined(g, out, zero_is_tied=True)


def svd(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, the falling singular values, and V, with as many columns as the shorter side has."""
    rows, columns = matrices(A.real, "svd", square=False).shape[-2:]
    if int(rows) < int(columns):
        return svd(A.mH)[::-1]
    if not columns:
        return A.clone(), A.real.sum(-2), A[..., :0, :].clone()
    require_none(read(~A.isfinite()), "singular values need a matrix whose elements are finite")
    left, values, right = _singular_triples(A.detach())
    left, values, right = _unpacked(with_rule("svd", packed(left, right, values=values), A, _svd_backward))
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
    both = np.concatenate([vectors, values[..., None, :]], -2)
    return both.real, both.imag


def _in_pairs(values: Tensor, vectors: Tensor, A: Tensor) -> tuple[Tensor, Tensor]:
    """Makes each of a real matrix's eigenvalues exactly real, or the conjugate of another.

    Its vector moves with it, to keep the residual small. One that is ill conditioned stays.
    """
    eps = finfo(A.dtype).eps
    misses, nearest = (values.mT - values.conj()).abs().min(-2, keepdim=True)
    rounding = (A.abs() * (256 * eps)).sum(-1, keepdim=True).amax(-2, keepdim=True)
    is_pair = (nearest.gather(-1, nearest) == wrap(iota(size=values.shape[-1]))) & (misses <= rounding)
    mirrored = vectors.take_along_dim(nearest, -1).conj()
    is_near = (vectors - mirrored).abs().amax(-2, keepdim=True) < _NEAR
    is_pair = is_pair & (is_near | (misses * 32 <= rounding))  # alone, a value may move only a little
    values = (values * 0.5 + values.gather(-1, nearest).conj() * 0.5).where(is_pair, values)
    return values, ((vectors + mirrored) * 0.5).where(is_pair & is_near, vectors)


def _eigenpairs(A: Tensor) -> Tensor:
    """Unit vectors and their values, packed in an order that is the same on every target."""
    real = matrices(A.real, "eig")
    imag = read(A.imag) if A.is_complex() else full(0, real.dtype, real.shape)
    both = joined(*map(wrap, with_numpy(_lapack_eig)(schur.eigenpairs)(real, imag)))
    vectors, values = both[..., :-1, :], both[..., -1:, :]
    vectors = vectors / vectors.abs().amax(-2, keepdim=True)
    if not A.is_complex():
        values, vectors = _in_pairs(values, vectors * _phases(vectors), A)
    order = (values.real - values.imag * _SLANT).argsort(-1)
    return packed(vectors / vectors.norm(dim=-2, keepdim=True), values=values).take_along_dim(order, -1)


def eig(A: Tensor, solve: Callable[[Tensor, Tensor], Tensor]) -> Eig:
    def backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
        vectors = vectors_of(out)
        turns = vectors.mH @ vectors_of(g)
        turns = turns - vectors.mH @ (vectors * turns.diagonal(0, -2, -1).real[..., None, :])
        inner = _over_gaps(turns, values_of(out), values_of(g))
        return solve(vectors.mH, inner @ vectors.mH) + nan_if_undefined(g, out)

    a = A.to(A.dtype.to_complex())
    if not A.numel():
        return Eig(a.sum(-1), a.clone())
    require_none(read(~A.isfinite()), "eig needs a matrix of finite numbers")
    both = with_rule("eig", _eigenpairs(A.detach()), a, backward)
    vectors = vectors_of(both)
    return Eig(values_of(both)[..., 0, :].clone(), vectors * _phases(vectors))
