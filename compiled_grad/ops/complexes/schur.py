"""Eigenvalues of any square matrix, by shifted QR steps in complex arithmetic.

Golub and Van Loan, "Matrix computations", sections 7.4 to 7.6. One kind of plane rotation does all the work,
and touches only two rows and two columns. The matrix is carried above the product of the rotations so far.
"""

import math
from collections.abc import Callable, Sequence

from ...core.tensor import read, wrap
from ...ir.eager.checks import require_none
from ...ir.eager.composite import composite
from ...ir.eager.value import Value, full
from ...ir.primitives.elementwise import absolute, eq, maximum, ne, rem, where
from ...ir.primitives.reductions import amax, amin, argsort
from ...ir.sizes import Size
from ...ir.types import bool_, int64
from ..creation import identity
from ..diagonals import diagonal_numbers, diagonal_of
from ..factorizations import (
    columns_of,
    corner,
    enlarged,
    matrix_axes,
    placed,
    row_numbers,
    rows_of,
    transposed,
    upper_part,
)
from ..floats import finfo
from ..gathering import pick
from ..iteration import anywhere, for_each
from ..joining import concatenate
from ..products import exact_product
from .blocks import planes_of, side_by_side
from .formulas import Parts, choose, magnitude, sqrt

Planes = Sequence[Value]  # the real parts of a matrix, and the imaginary ones

_SWEEPS = 60  # for each row. Two or three are usual.
_BALANCINGS = 200


def _taken(planes: Planes, take: Callable[[Value], Value]) -> Parts:
    return Parts(wrap(take(planes[0])), wrap(take(planes[1])))


def _planes(z: Parts) -> Planes:
    return read(z.real), read(z.imag)


def _sizes(planes: Planes) -> Value:
    return maximum(absolute(planes[0]), absolute(planes[1]))


def _negligible(x: Value) -> float:
    """Beside 1. The product of two such numbers does not underflow."""
    return math.sqrt(finfo(x.dtype).tiny)


def _rotated(planes: Planes, k: Size, x: Parts, y: Parts, is_due: Value) -> Planes:
    """Rows and columns `k` and `k + 1`, by the rotation that takes `(x, y)` to `(length, 0)`."""
    length = magnitude(x).hypot(magnitude(y))
    turns = wrap(is_due & (_sizes(_planes(y)) > finfo(planes[0].dtype).tiny))
    cosine, sine = (
        choose(turns, Parts(z.real / length, z.imag / length), z.constant(still))
        for z, still in ((x, 1), (y, 0))
    )

    def turned(planes: Planes, axis: int, c: Parts, s: Parts) -> Planes:
        p = _taken(planes, lambda part: part.slice(axis, k, 1))
        q = _taken(planes, lambda part: part.slice(axis, k + 1, 1))
        pairs = zip(_planes(c * p + s * q), _planes(c.conj() * q - s.conj() * p))
        start = (k, 0) if axis == rows else (0, k)
        return [placed(part, concatenate(pair, axis), *start) for part, pair in zip(planes, pairs)]

    rows, columns = matrix_axes(planes[0])
    return turned(turned(planes, rows, cosine.conj(), sine.conj()), columns, cosine, sine)


def _hessenberg(planes: Planes) -> Planes:
    """Each column is cleared from the bottom up to its subdiagonal."""
    size = int(planes[0].shape[-1])

    def clear_column(column: Size, *planes: Value) -> Planes:
        def clear(number: Size, *planes: Value) -> Planes:
            k = size - 2 - number
            x = _taken(planes, lambda part: columns_of(rows_of(part, k), column))
            y = _taken(planes, lambda part: columns_of(rows_of(part, k + 1), column))
            return _rotated(planes, k, x, y, full(k, int64) > column)

        return for_each(size - 2, clear, *planes)

    return for_each(size - 2, clear_column, *planes) if size > 2 else planes


def _band(x: Value, offset: int) -> Value:
    """Each row's element that lies so far to the right of the diagonal, or else 0."""
    square = rows_of(x, 0, x.shape[-1])
    return where(eq(diagonal_numbers(square), offset), square, 0).sum(matrix_axes(x)[1:])


def _above(column: Value) -> Value:
    return pick(column, maximum(row_numbers(column) - 1, 0), matrix_axes(column)[0])


def _is_linked(*planes: Value) -> Value:
    """For each row, whether its subdiagonal element still ties it to the row above."""
    own, below = (_sizes([_band(part, offset) for part in planes]) for offset in (0, -1))
    return below > maximum((own + _above(own)) * finfo(own.dtype).eps, _negligible(own))


def _shifts(planes: Planes, is_linked: Value, is_stuck: Value) -> Planes:
    """For each row, Wilkinson's shift for the block of linked rows that it is in."""
    (rows, columns), numbers = matrix_axes(is_linked), row_numbers(is_linked)
    later = transposed(numbers)
    ends = amin(where((later > numbers) & ~transposed(is_linked), later, numbers.shape[0]), axes=(columns,))

    def last(take: Callable[[Value], Value]) -> Parts:
        return _taken(planes, lambda part: pick(take(part), ends - 1, rows))

    a, b = last(lambda part: _above(_band(part, 0))), last(lambda part: _above(_band(part, 1)))
    c, d = last(lambda part: _band(part, -1)), last(lambda part: _band(part, 0))
    half, product = (a - d).scaled(0.5), b * c
    root = sqrt(half * half + product)
    divisor = choose((half.conj() * root).real < 0, half - root, half + root)
    nearest = choose(divisor.is_zero(), d, d - product / divisor)
    return _planes(choose(wrap(is_stuck), d + Parts(magnitude(c) * 0.75, magnitude(c) * 0.4), nearest))


def _chase(k: Size, real: Value, imag: Value, is_linked: Value, *shifts: Value) -> Planes:
    """A block's first rotation brings in its shift. The others push the resulting bulge down and out."""
    planes, goes_on = (real, imag), rows_of(is_linked, k)
    column, axis = where(goes_on, full(k - 1, int64), k), matrix_axes(real)[1]
    x = _taken(planes, lambda part: pick(rows_of(part, k), column, axis))
    y = _taken(planes, lambda part: pick(rows_of(part, k + 1), column, axis))
    shift = _taken(shifts, lambda part: where(goes_on, 0, rows_of(part, k)))
    return _rotated(planes, k, x - shift, y, rows_of(is_linked, k + 1))


@composite("schur")
def _schur(a: Value) -> tuple[Value, Value, Value]:
    """The triangle, the unitary factor's transpose, and whether the iteration failed.

    The triangle has spare columns, where a kernel keeps a rotation for each row. They also put the elements
    of one column into different sets of a cache.
    """
    (real, imag), size, axis = planes_of(a), int(a.shape[-2]), matrix_axes(a)[0]

    def sweep(number: Size, is_linked: Value, *planes: Value) -> Planes:
        is_kept = concatenate([is_linked, full(True, bool_, is_linked.shape)], axis)
        first = where(row_numbers(is_kept) < size, -is_kept.cast(int64), -2 * size)
        planes = tuple(where(diagonal_numbers(part) >= first, part, 0) for part in planes)
        # The usual shift leaves some matrices as they are, such as a cyclic permutation.
        shifts = _shifts(planes, is_linked, eq(rem(full(number, int64), 10), 9))
        swept = for_each(size - 1, _chase, *planes, given=[is_linked, *shifts])
        return [_is_linked(*swept), *swept]

    planes: Planes = [concatenate(pair, axis) for pair in zip((real, imag), _identity_like(real))]
    is_linked = _is_linked(*(planes := _hessenberg(planes)))
    if size > 1:
        is_linked, *planes = for_each(_SWEEPS * size, sweep, is_linked, *planes, holds=anywhere)
    triangle = side_by_side(*(rows_of(part, 0, size) for part in planes))
    basis = side_by_side(*(transposed(rows_of(part, size, size)) for part in planes))
    return enlarged(triangle, size, 2 * size + 4 + (12 - 2 * size) % 32), basis, amax(is_linked, axes=(axis,))


def _identity_like(x: Value) -> Planes:
    size = int(x.shape[-1])
    return identity(size, size, x.dtype).expand(x.shape), full(0, x.dtype, x.shape)


def _substitute(number: Size, x: Value, y: Value, *triangle: Value) -> Planes:
    """One more row of a triangle's eigenvectors `x + yi`, from the bottom up."""
    k, axis = x.shape[-1] - 1 - number, matrix_axes(x)[0]
    terms = _taken(triangle, lambda part: transposed(rows_of(part, k))) * Parts(wrap(x), wrap(y))
    values = _taken(triangle, lambda part: transposed(diagonal_of(part)))
    gaps = values - _taken(triangle, lambda part: columns_of(rows_of(part, k), k))
    least = (magnitude(values) * finfo(x.dtype).eps).clamp(min=_negligible(x))
    gaps = choose(magnitude(gaps) < least, Parts(least, least * 0), gaps)
    row = _planes(_taken(_planes(terms), lambda part: part.sum([axis])) / gaps)
    is_due = eq(row_numbers(x), k) & (diagonal_numbers(x) > 0)
    return [where(is_due, new, old) / maximum(_sizes(row), 1) for new, old in zip(row, (x, y))]


def _reach(sizes: Value) -> Value:
    """Whether a chain of elements that are not 0 leads from the row to the column."""

    def double(_: Size, reach: Value) -> list[Value]:
        return [(exact_product(reach, reach) > 0).cast(reach.dtype)]

    start = (ne(sizes, 0) | eq(diagonal_numbers(sizes), 0)).cast(sizes.dtype)
    return for_each(int(sizes.shape[-1]).bit_length(), double, start)[0]


def _power_of_two(x: Value, root: int = 1) -> Value:
    """The nearest to that root, or 1 for what is 0 or not finite. Scaling by it rounds nothing."""
    exponent = (wrap(x).log2() / root).round().nan_to_num(0, 0, 0)
    return read(exponent.clamp(max=math.log2(finfo(x.dtype).max) // 1 - 2).exp2())


def _balance(_: Size, is_busy: Value, sizes: Value, scales: Value) -> list[Value]:
    """Osborne's, which makes each row as large as its column. All move at once, so each goes half the way."""
    rows, columns = matrix_axes(sizes)
    factors = _power_of_two(sizes.sum([columns]) / transposed(sizes.sum([rows])), 4)
    return [ne(factors, 1), sizes * (transposed(factors) / factors), scales * factors]


def eigenpairs(real: Value, imag: Value) -> tuple[Value, ...]:
    """The parts of the eigenvectors, of any length, above a row of the eigenvalues."""
    (rows, columns), size, sizes = matrix_axes(real), int(real.shape[-1]), _sizes((real, imag))
    reach, column = _reach(sizes), (*real.shape[:-1], 1)
    start = full(True, bool_, column), sizes * reach * transposed(reach), full(1, real.dtype, column)
    scales = for_each(_BALANCINGS, _balance, *start, holds=anywhere)[2]
    # In this order a matrix that is triangular, but for a permutation, needs no rotation at all.
    order = argsort(-reach.sum([columns]), axis=rows)
    planes: Planes = [
        pick(pick(part * (transposed(scales) / scales), order, rows), transposed(order), columns)
        for part in (real, imag)
    ]
    unit = _power_of_two(amax(_sizes(planes), axes=(rows, columns)))
    whole, basis, failed = _schur(side_by_side(*(part / unit for part in planes)))
    require_none(failed, "the iteration for eigenvalues did not converge")
    triangle, (p, q) = (
        [upper_part(corner(x, size, size)) for x in planes_of(whole)],
        map(transposed, planes_of(basis)),
    )
    x, y = for_each(size, _substitute, *_identity_like(real), given=triangle)
    vectors = exact_product(p, x) - exact_product(q, y), exact_product(p, y) + exact_product(q, x)
    restored = (pick(part, argsort(order, axis=rows), rows) * scales for part in vectors)
    values = (transposed(diagonal_of(part)) * unit for part in triangle)
    return tuple(concatenate(pair, rows) for pair in zip(restored, values))
