"""Eigenvalues of symmetric matrices and singular values, by Jacobi's rotations, and their derivatives.

A round rotates disjoint pairs of rows at once: each of the upper half with its like in the lower. Then the
rows move on as in a round-robin tournament. After a sweep of rounds all pairs have met, and each row is back.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..core.tensor import read, wrap
from ..ir.eager.checks import require_none
from ..ir.eager.composite import composite
from ..ir.eager.value import Value, full, with_derivative
from ..ir.primitives.elementwise import absolute, eq, maximum, scale, sqrt, where
from ..ir.primitives.memory import iota
from ..ir.primitives.reductions import amax, argsort
from ..ir.sizes import Size
from ..ir.types import bool_
from . import ties, uncompiled
from .creation import identity
from .diagonals import diagonal_numbers, diagonal_of
from .extremes import first_equal
from .factorizations import (
    cholesky,
    columns_of,
    corner,
    enlarged,
    matrix_axes,
    qr,
    rows_of,
    solve_lower,
    transposed,
)
from .floats import finfo, negated_where
from .gathering import pick
from .iteration import anywhere, for_each
from .joining import concatenate
from .pointwise import differentiated
from .products import exact_product
from .uncompiled import with_numpy

_SWEEPS = 60  # about ten are usual
_STUCK = "the iteration for eigenvalues or singular values did not converge"
_LARGE = math.e - 2  # no simple vector has elements in this ratio, so rounding does not decide what is large


def _halves(x: Value) -> tuple[Value, Value]:
    half = int(x.shape[-2]) // 2
    return rows_of(x, 0, half), rows_of(x, half, half)


def _rotation(first: Value, second: Value, between: Value, tolerance: Value) -> Callable[[Value], Value]:
    """One round, for the symmetric 2 by 2 matrices with these diagonals and this between."""
    ratio = (second - first) / (2 * between)
    tangent = negated_where(ratio < 0, 1 / (absolute(ratio) + sqrt(1 + ratio * ratio)))
    tangent = where(absolute(between) > tolerance, tangent, 0)
    cosine = 1 / sqrt(1 + tangent * tangent)
    sine, half = tangent * cosine, first.shape[-2]
    seat = iota(size=2 * half).reshape((2 * half, 1))
    before = where(seat < half, seat - 1, where(seat < 2 * half - 1, seat + 1, half - 1))
    before = where(seat < 2, seat * half, before)

    def rotate(x: Value) -> Value:
        (p, q), axis = _halves(x), matrix_axes(x)[0]
        # Written as changes, small rotations do not lengthen the rows by the cosine's rounding.
        lag = sine / (1 + cosine)
        return pick(concatenate([p - sine * (q + lag * p), q + sine * (p - lag * q)], axis), before, axis)

    return rotate


def _converged(x: Value, pairs: Callable[[Value], list[Value]], is_two_sided: bool) -> Sequence[Value]:
    """The rotated matrix, the rotations' product, and whether that failed. `pairs` feeds `_rotation`."""
    size = int(x.shape[-2])

    def round(_: Size, x: Value, turned: Value, is_busy: Value) -> list[Value]:
        first, second, between, tolerance = pairs(x)
        rotate = _rotation(first, second, between, tolerance)
        x = rotate(transposed(rotate(x))) if is_two_sided else rotate(x)
        return [x, rotate(turned), is_busy | (absolute(between) > 4 * tolerance)]

    def sweep(_: Size, x: Value, turned: Value, is_busy: Value) -> Any:
        return for_each(size - 1, round, x, turned, full(False, bool_, is_busy.shape))

    first = identity(size, size, x.dtype).expand((*x.shape[:-1], size))
    is_busy = full(True, bool_, (*x.shape[:-2], size // 2, 1))
    x, turned, is_busy = for_each(
        _SWEEPS, sweep, x, first, is_busy, holds=lambda *values: anywhere(values[2])
    )
    return x, turned, amax(is_busy, axes=matrix_axes(x)[:1])


def _unit(a: Value) -> Value:
    largest = amax(absolute(a), axes=matrix_axes(a))
    return where(eq(largest, 0), 1, largest)


@with_numpy(uncompiled.eigh)
def _eigenpairs(a: Value) -> tuple[Value, Value]:
    values, failed, _, vectors = _diagonalize(a / (unit := _unit(a)))
    require_none(failed, _STUCK)
    return transposed(values * unit), transposed(vectors)


def _room(a: Value, matrices: int) -> Value:
    """For so many matrices and a panel. Spare columns spread a column over the sets of a cache."""
    size = int(a.shape[-1])
    shape = matrices * size + min(64, 4 * size), size + (16 - size) % 32 * (size > 64)
    return full(0, a.dtype, (*a.shape[:-2], *shape))


@composite("eigh")
def _diagonalize(a: Value) -> tuple[Value, ...]:
    """A column of the values, whether it failed, room for a kernel to work in, and the vectors as rows."""
    size, eps = int(a.shape[-1]), finfo(a.dtype).eps

    def pairs(x: Value) -> list[Value]:
        first, second = _halves(_diagonal(x, 0))
        tolerance = (absolute(first) + absolute(second) + 1 / size) * (eps / 2)
        # Rounding leaves the matrix a little asymmetric, and no rotation removes that part.
        return [first, second, (_diagonal(x, even // 2) + _diagonal(x, -even // 2)) * 0.5, tolerance]

    even, axis = size + size % 2, matrix_axes(a)[0]
    x, turned, failed = _converged(enlarged(a, even, even), pairs, is_two_sided=True)
    order = argsort(values := diagonal_of(corner(x, size, size)), axis=axis)
    return pick(values, order, axis), failed, _room(a, 1), pick(corner(turned, size, size), order, axis)


def _diagonal(x: Value, offset: int) -> Value:
    """Of a square matrix, as a column."""
    size, batch = x.shape[-1], x.shape[:-2]
    flat = x.reshape((*batch, size * size, 1))
    return flat.slice(
        len(batch), offset if offset >= 0 else -offset * size, size - abs(offset), int(size) + 1
    )


def _is_reversed(vectors: Value) -> Value:
    """For each column, whether its first large element is negative. That settles its sign on every target."""
    axis, sizes = matrix_axes(vectors)[0], absolute(vectors)
    is_large = (sizes >= amax(sizes, axes=(axis,)) * _LARGE).cast(vectors.dtype)
    return pick(vectors, first_equal(is_large, full(1, vectors.dtype), axis), axis) < 0


def _off_diagonal(g: Value, numerator: Value | int, denominator: Value) -> Value:
    """A product with their ratio, which equal values make infinite. Only a gradient of 0 survives that."""
    is_diagonal = eq(diagonal_numbers(g), 0)
    return scale(where(is_diagonal, 0, g), numerator / where(is_diagonal, 1, denominator))


def _values_and_vectors(pack: Value) -> tuple[Value, Value]:
    return read(ties.values_of(wrap(pack))), read(ties.vectors_of(wrap(pack)))


def _eigh_backward(g: Value, out: Value) -> Value:
    size, (values, vectors) = out.shape[-1], _values_and_vectors(out)
    turn = exact_product(transposed(vectors), rows_of(g, 0, size))
    inner = _off_diagonal((turn - transposed(turn)) * 0.5, 1, values - transposed(values))
    inner = where(eq(diagonal_numbers(inner), 0), rows_of(g, size), inner)
    result = exact_product(vectors, exact_product(inner, transposed(vectors)))
    return result + read(ties.nan_if_undefined(wrap(g), wrap(out)))


@differentiated(_eigh_backward)
def _eigh(a: Value) -> Value:
    values, vectors = _eigenpairs(where(diagonal_numbers(a) <= 0, a, transposed(a)))
    return read(ties.packed(wrap(negated_where(_is_reversed(vectors), vectors)), values=wrap(values)))


def eigh(a: Value) -> tuple[Value, Value]:
    """Of the lower triangle: a row of rising eigenvalues, and the eigenvectors as columns."""
    return _values_and_vectors(_eigh(a)) if int(a.shape[-1]) else (a.sum([len(a.shape) - 2]), a)


@with_numpy(uncompiled.svd)
def _singular_triples(a: Value) -> tuple[Value, Value, Value]:
    """Of a matrix that is not wide. A tall one has the values of its R."""
    unit, (rows, size) = _unit(a), map(int, a.shape[-2:])
    basis, square = qr(a / unit, size) if rows > size else (None, a / unit)
    values, failed, _, left, right = _orthogonalize(square)
    require_none(failed, _STUCK)
    left = transposed(negated_where(values < 0, left))
    return (
        exact_product(basis, left) if basis else left,
        transposed(absolute(values) * unit),
        transposed(right),
    )


@composite("svd")
def _orthogonalize(a: Value) -> tuple[Value, ...]:
    """Like `_diagonalize`, with the vectors of both sides. The values have signs, and fall in magnitude."""
    size, (axis, along), eps = int(a.shape[-1]), matrix_axes(a), finfo(a.dtype).eps

    def pairs(x: Value) -> list[Value]:
        p, q = _halves(x)
        first, second, between = ((y * z).sum([along]) for y, z in ((p, p), (q, q), (p, q)))
        lengths = (maximum(sqrt(square), eps) for square in (first, second))  # a shorter one is only rounding
        return [first, second, between, math.prod(lengths, start=full(eps * size**0.25, a.dtype))]

    x, turned, failed = _converged(enlarged(transposed(a), size + size % 2, size), pairs, is_two_sided=False)
    values = sqrt(rows_of((x * x).sum([along]), 0, size))
    order = argsort(-values, axis=axis)
    # Dividing by their lengths would give no direction to the columns that are 0.
    left, triangle = qr(transposed(pick(x, order, axis)), size)
    values = negated_where(diagonal_of(triangle) < 0, pick(values, order, axis))
    return values, failed, _room(a, 2), transposed(left), pick(corner(turned, size, size), order, axis)


def _unpacked(x: Value) -> tuple[Value, Value, Value]:
    (values, vectors), size = _values_and_vectors(x), x.shape[-1]
    rows = vectors.shape[-2] - size
    return rows_of(vectors, 0, rows), values, rows_of(vectors, rows, size)


def _svd_backward(g: Value, out: Value) -> Value:
    """Townsend, "Differentiating the singular value decomposition" (2016)."""
    (left, values, right), (g_left, g_values, g_right) = _unpacked(out), _unpacked(g)
    turns = exact_product(transposed(left), g_left), exact_product(transposed(right), g_right)
    others = transposed(values)
    first, second = (
        _off_diagonal(turn - transposed(turn), weight / (values + others), values - others)
        for turn, weight in zip(turns, (values, others))
    )
    result = exact_product(left, where(eq(diagonal_numbers(first), 0), g_values, first + second))
    if is_tall := left.shape != right.shape:
        result += scale(g_left - exact_product(left, turns[0]), 1 / values)
    return exact_product(result, transposed(right)) + read(ties.nan_if_undefined(wrap(g), wrap(out), is_tall))


@differentiated(_svd_backward)
def _svd(a: Value) -> Value:
    require_none(~(absolute(a) < math.inf), "singular values need a matrix whose elements are finite")
    left, values, right = _singular_triples(a)
    is_reversed = _is_reversed(right)
    vectors = (wrap(negated_where(is_reversed, side)) for side in (left, right))
    return read(ties.packed(*vectors, values=wrap(values)))


def svd(a: Value) -> tuple[Value, Value, Value]:
    """U, a row of falling singular values, and V, with as many columns as the shorter side has."""
    rows, columns = map(int, a.shape[-2:])
    if rows < columns:
        return svd(transposed(a))[::-1]
    return _unpacked(_svd(a)) if columns else (a, a.sum([len(a.shape) - 2]), rows_of(a, 0, 0))


def completed(basis: Value) -> Value:
    """Orthonormal columns, with more that make them square. Those follow the first by the least motion."""
    rows, size = map(int, basis.shape[-2:])
    if rows == size:
        return basis
    rest = columns_of(qr(basis.with_step(None), rows)[0], size, rows - size)
    if basis.step:
        rest = transposed(rest - exact_product(basis, exact_product(transposed(basis), rest)))
        rest = transposed(solve_lower(cholesky(exact_product(rest, transposed(rest))), rest))
    return concatenate([basis, rest], matrix_axes(basis)[1])


def _pinv_backward(g: Value, x: Value, out: Value) -> Value:
    """Golub and Pereyra (1973), for a constant rank. Unlike the vectors' own, it allows equal values."""
    if int(x.shape[-2]) < int(x.shape[-1]):  # so that each square below is of the shorter side
        return transposed(_pinv_backward(transposed(g), transposed(x), transposed(out)))
    out_t, unit = transposed(out), _unit(out.with_step(None))  # so that its square stays in range
    beyond_columns = exact_product(transposed(g), exact_product(out / unit, out_t))
    beyond_columns -= exact_product(x, exact_product(out, beyond_columns))
    along = exact_product(g, out_t)
    beyond_rows = transposed(along) - exact_product(transposed(along), exact_product(out, x))
    return beyond_columns * unit + exact_product(out_t, beyond_rows - along)


def pseudoinverse(a: Value, left: Value, values: Value, right: Value, is_kept: Value) -> Value:
    """Given its factors, and which of the values count."""
    left, values, right = (x.with_step(None) for x in (left, values, right))
    result = exact_product(right * where(is_kept, 1 / values, 0), transposed(left))
    return with_derivative("pinv", result, [a], _pinv_backward)


def least_squares(a: Value, b: Value, left: Value, values: Value, right: Value, is_kept: Value) -> Value:
    """The factors are applied one by one. With their product, the residual would grow with the condition."""
    along = exact_product(transposed(left), b.with_step(None))
    result = exact_product(right, where(transposed(is_kept), along / transposed(values), 0))
    same = exact_product(pseudoinverse(a, left, values, right, is_kept), b)
    return with_derivative("lstsq", result, [same], lambda g: g)
