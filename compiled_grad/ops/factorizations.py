"""Elimination, substitution and reflection on batches of matrices.

A loop's values keep their shapes, so each step works under a mask. Large matrices go in blocks of columns,
which leaves most of the work to products.
"""

from collections.abc import Sequence

import numpy as np

from ..ir.eager.composite import composite
from ..ir.eager.value import Value, full, with_derivative
from ..ir.eager.variable import Variable
from ..ir.primitives.elementwise import absolute, eq, ne, sqrt, where
from ..ir.primitives.memory import copy, iota
from ..ir.primitives.reductions import amax, flip
from ..ir.sizes import Size
from ..ir.types import bool_, int64
from . import uncompiled
from .creation import identity
from .diagonals import diagonal_numbers
from .extremes import first_equal
from .floats import negated_where
from .gathering import pick
from .iteration import for_each
from .joining import concatenate
from .pointwise import differentiated
from .products import exact_product
from .uncompiled import with_numpy

_BLOCK = 32
_UNROLLED = 8  # so few columns are traced one by one, so that their steps can fuse


def matrix_axes(x: Value) -> tuple[int, int]:
    """Those that count the rows and the columns."""
    return len(x.shape) - 2, len(x.shape) - 1


def rows_of(x: Value, start: Size, count: Size = 1) -> Value:
    return x.slice(len(x.shape) - 2, start, count)


def columns_of(x: Value, start: Size, count: Size = 1) -> Value:
    return x.slice(len(x.shape) - 1, start, count)


def row_numbers(x: Value) -> Value:
    return iota(size=x.shape[-2]).reshape((x.shape[-2], 1))


def transposed(x: Value) -> Value:
    rows, columns = matrix_axes(x)
    return x.permute([*range(rows), columns, rows])


def lower_part(x: Value, diagonal: int = 0) -> Value:
    return where(diagonal_numbers(x) <= diagonal, x, 0)


def upper_part(x: Value) -> Value:
    return where(diagonal_numbers(x) >= 0, x, 0)


def with_unit_diagonal(x: Value) -> Value:
    return where(eq(diagonal_numbers(x), 0), 1, x)


def corner(x: Value, rows: Size, columns: Size) -> Value:
    return columns_of(rows_of(x, 0, rows), 0, columns)


def enlarged(x: Value, rows: Size, columns: Size) -> Value:
    """With zeros below it and to its right."""
    if (rows, columns) == x.shape[-2:]:
        return x
    return placed(full(0, x.dtype, (*x.shape[:-2], rows, columns)), x, 0, 0)


def placed(x: Value, block: Value, row: Size, column: Size) -> Value:
    result, (rows, columns) = Variable.holding(copy(x)), matrix_axes(x)
    result.write(
        result.whole.slice(rows, row, block.shape[-2]).slice(columns, column, block.shape[-1]), block
    )
    return result.finish()


def _blocks(size: Size) -> tuple[int, int]:
    """How many cover the size, and how wide they are."""
    count = max(-(-int(size) // _BLOCK), 1)
    return count, -(-int(size) // count)


def _with_identity(x: Value, size: int) -> Value:
    """A square matrix, continued to that size."""
    large = enlarged(x, size, size)
    return where(row_numbers(large) < x.shape[-1], large, identity(size, size, x.dtype))


def _eliminate_columns(panel: Value, pivots: Value, start: Size, count: int) -> Sequence[Value]:
    """From row `start` down. Also gives the pivots so far, and the order in which it has put the rows."""
    axis = matrix_axes(panel)[0]

    def step(k: Size, panel: Value, pivots: Value, order: Value) -> list[Value]:
        rows, columns = row_numbers(panel) - start, iota(size=panel.shape[-1])
        candidates = where(rows >= k, absolute(columns_of(panel, k)), -1)
        best = first_equal(candidates, amax(candidates, axes=(axis,)), axis)
        swap = swapping(row_numbers(panel), start + k, best)
        panel = pick(panel, swap, axis)
        pivot = columns_of(rows_of(panel, start + k), k)
        factors = columns_of(panel, k) / where(eq(pivot, 0), 1, pivot)
        reduced = where(columns > k, panel - factors * rows_of(panel, start + k), factors)
        panel = where((rows > k) & (columns >= k), reduced, panel)
        return [panel, where(eq(rows, k), best, pivots), pick(order, swap, axis)]

    return for_each(count, step, panel, pivots, row_numbers(panel).expand(pivots.shape), unrolled=_UNROLLED)


def swapping(numbers: Value, first: Size | Value, second: Value) -> Value:
    return where(eq(numbers, first), second, where(eq(numbers, second), first, numbers))


@with_numpy(uncompiled.lu)
@composite("lu")
def _eliminate(a: Value) -> tuple[Value, Value, Value]:
    (rows, columns), size = a.shape[-2:], min(map(int, a.shape[-2:]))
    count, width = _blocks(size)
    a = enlarged(a, rows + count * width - size, columns + count * width - size)
    axis, order = matrix_axes(a)[0], row_numbers(a).expand((*a.shape[:-1], 1))

    def step(block: Size, a: Value, pivots: Value, order: Value) -> list[Value]:
        start = block * width
        panel, pivots, moved = _eliminate_columns(columns_of(a, start, width), pivots, start, width)
        a, is_right = placed(pick(a, moved, axis), panel, 0, start), iota(size=a.shape[-1]) >= start + width
        strip = _substitute(with_unit_diagonal(rows_of(panel, start, width)), rows_of(a, start, width))
        a = placed(a, where(is_right, strip, rows_of(a, start, width)), start, 0)
        a = where(is_right & (row_numbers(a) >= start + width), a - exact_product(panel, strip), a)
        return [a, pivots, pick(order, moved, axis)]

    a, pivots, order = (
        for_each(count, step, a, order, order) if count > 1 else _eliminate_columns(a, order, 0, size)
    )
    return corner(a, rows, columns), rows_of(pivots, 0, size), rows_of(order, 0, rows)


def lu(a: Value) -> tuple[Value, Value, Value]:
    """With partial pivoting: L below the diagonal and U above, each step's pivot row, and the rows' order."""
    factors, pivots, order = _eliminate(a.with_step(None))
    if a.step:
        factors = with_derivative("lu", factors, [pick(a, order, matrix_axes(a)[0])], _lu_backward)
    return factors, pivots, order


def _lu_backward(g: Value, out: Value) -> Value:
    """What lies beyond the square is a solve with one of the square's factors."""
    (rows, columns), size = out.shape[-2:], min(map(int, out.shape[-2:]))
    square, inner, rest = corner(out, size, size), corner(g, size, size), []
    lower_t, upper = transposed(with_unit_diagonal(lower_part(square))), upper_part(square)
    if columns != size:
        rest = [solve_upper(lower_t, columns_of(g, size, columns - size))]
        inner -= lower_part(exact_product(rest[0], transposed(columns_of(out, size, columns - size))), -1)
    elif rows != size:
        rest = [transposed(solve_upper(upper, transposed(rows_of(g, size, rows - size))))]
        inner -= upper_part(exact_product(transposed(rows_of(out, size, rows - size)), rest[0]))
    middle = lower_part(exact_product(lower_t, lower_part(inner, -1)), -1)
    middle += upper_part(exact_product(upper_part(inner), transposed(upper)))
    first = transposed(solve_upper(upper, transposed(solve_upper(lower_t, middle))))
    return concatenate([first, *rest], matrix_axes(out)[columns != size])


@with_numpy(uncompiled.order_of)
def order_of(pivots: Value, *, rows: Size) -> Value:
    """Of that many rows, after each step has swapped its own with its pivot's."""

    def step(k: Size, order: Value, pivots: Value) -> list[Value]:
        return [pick(order, swapping(row_numbers(order), k, rows_of(pivots, k)), matrix_axes(order)[0])]

    order = iota(size=rows).reshape((rows, 1)).expand((*pivots.shape[:-2], rows, 1))
    return for_each(pivots.shape[-2], step, order, given=[pivots.cast(int64)], unrolled=_UNROLLED)[0]


def _substitute(lower: Value, b: Value) -> Value:
    def step(k: Size, b: Value, lower: Value) -> list[Value]:
        known, numbers = rows_of(b, k) / columns_of(rows_of(lower, k), k), row_numbers(lower)
        return [where(numbers > k, b - columns_of(lower, k) * known, where(eq(numbers, k), known, b))]

    return for_each(int(lower.shape[-1]), step, b, given=[lower], unrolled=_UNROLLED)[0]


@differentiated(
    lambda g, x, out: lower_part(-exact_product(solve_upper(transposed(x), g), transposed(out))),
    lambda g, x: solve_upper(transposed(x), g),
)
# In an upper triangle LAPACK's general solver finds nothing to eliminate, and only substitutes.
@with_numpy(lambda a, b: np.linalg.solve(np.tril(a)[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :])
@composite("solve_lower")
def solve_lower(lower: Value, b: Value) -> Value:
    """Forward substitution. The other triangle is not read."""
    count, width = _blocks(size := lower.shape[-1])
    if count == 1:
        return _substitute(lower, b)

    def step(block: Size, x: Value, lower: Value, b: Value) -> list[Value]:
        strip, start = rows_of(lower, block * width, width), block * width
        rest = rows_of(b, start, width) - exact_product(strip, x)
        return [placed(x, _substitute(columns_of(strip, start, width), rest), start, 0)]

    given = [_with_identity(lower_part(lower), count * width), b := enlarged(b, count * width, b.shape[-1])]
    return rows_of(for_each(count, step, full(0, b.dtype, b.shape), given=given)[0], 0, size)


def solve_upper(upper: Value, b: Value) -> Value:
    """Read from its far corner, an upper triangle is a lower one."""
    rows, columns = matrix_axes(upper)
    return flip(solve_lower(flip(flip(upper, rows), columns), flip(b, rows)), rows)


@composite("cholesky_backward")
def _cholesky_backward(g: Value, out: Value) -> Value:
    """Murray, "Differentiation of the Cholesky decomposition" (2016), for a symmetric operand."""
    inner, above = exact_product(transposed(out), g), diagonal_numbers(out)
    symmetric = where(above <= 0, inner, transposed(inner)) * 0.5
    return solve_upper(transposed(out), transposed(solve_upper(transposed(out), symmetric)))


def _factor_columns(panel: Value, start: Size) -> Value:
    """Columns of a Cholesky factor, whose diagonal begins in row `start`."""

    def step(k: Size, panel: Value) -> list[Value]:
        numbers = iota(size=panel.shape[-1])
        column = columns_of(panel, k) / sqrt(columns_of(rows_of(panel, start + k), k))
        rest = panel - column * transposed(rows_of(column, start, panel.shape[-1]))
        return [where(numbers > k, rest, where(eq(numbers, k), column, panel))]

    (panel,) = for_each(panel.shape[-1], step, panel, unrolled=_UNROLLED)
    return where(diagonal_numbers(panel) + start <= 0, panel, 0)


@differentiated(lambda g, out: _cholesky_backward(g, out))
@with_numpy(np.linalg.cholesky)
@composite("cholesky")
def cholesky(a: Value) -> Value:
    """Of the lower triangle. Where that is not positive definite, neither is the result's diagonal."""
    count, width = _blocks(size := a.shape[-1])
    if count == 1:
        return _factor_columns(a, 0)

    def step(block: Size, lower: Value, a: Value) -> list[Value]:
        start = block * width
        panel = columns_of(a, start, width) - exact_product(lower, transposed(rows_of(lower, start, width)))
        return [placed(lower, _factor_columns(panel, start), 0, start)]

    a = _with_identity(a, count * width)
    return corner(for_each(count, step, full(0, a.dtype, a.shape), given=[a])[0], size, size)


def _reflect(x: Value, normal: Value) -> Value:
    """The normal is a column of length √2."""
    return x - normal * exact_product(transposed(normal), x)


def _reflections(a: Value) -> Sequence[Value]:
    """R in the upper triangle, a column for each normal, and the rows whose reflection is undone."""
    rows, count = matrix_axes(a)[0], max(min(int(a.shape[-2]) - 1, int(a.shape[-1])), 0)

    def reduce(k: Size, a: Value, normals: Value, restores: Value) -> list[Value]:
        numbers = row_numbers(a)
        column = where(numbers >= k, columns_of(a, k), 0)
        largest = amax(absolute(column.with_step(None)), axes=(rows,))
        column = where(eq(largest, 0), eq(numbers, k).cast(a.dtype), column / largest)
        length, first = sqrt((column * column).sum([rows])), rows_of(column, k)
        length = where(first < 0, -length, length)
        normal = where(eq(numbers, k), first + length, column) / sqrt(length * (first + length))
        # LAPACK skips a column that is already reduced. Undoing a reflection's sign keeps the gradient.
        restore = eq(numbers, k) & ~amax((numbers > k) & ne(column, 0), axes=(rows,))
        return [
            negated_where(restore, _reflect(a, normal)),
            placed(normals, normal, 0, k),
            restores | restore,
        ]

    kept = full(0, a.dtype, (*a.shape[:-1], count)), full(False, bool_, (*a.shape[:-1], 1))
    return for_each(count, reduce, a, *kept, unrolled=_UNROLLED)


def packed_reflections(a: Value) -> tuple[Value, Value]:
    """As LAPACK has them: below R the normals, scaled to begin with 1, and the factors."""
    (*batch, rows, columns), (r, normals, restores) = a.shape, _reflections(a)
    normals, size = enlarged(normals, rows, columns), min(int(rows), int(columns))
    firsts = where(eq(diagonal_numbers(a), 0) & ~restores, normals, 0).sum(matrix_axes(a)[:1])
    packed = where(diagonal_numbers(a) >= 0, r, normals / where(eq(firsts, 0), 1, firsts))
    return packed, columns_of(firsts * firsts, 0, size).reshape((*batch, size))


@composite("qr")
def _reflect_all(a: Value, *, width: int) -> tuple[Value, Value, Value]:
    """The transposes of Q, of a matrix with R in its upper triangle, and of the normals."""
    a, normals, restores = _reflections(a)
    count = normals.shape[-1]

    def build(number: Size, q: Value, normals: Value, restores: Value) -> list[Value]:
        k = count - 1 - number
        return [_reflect(negated_where(restores & eq(row_numbers(q), k), q), columns_of(normals, k))]

    q = identity(int(a.shape[-2]), width, a.dtype).expand((*a.shape[:-1], width))
    (q,) = for_each(count, build, q, given=[normals, restores], unrolled=_UNROLLED)
    return transposed(q), transposed(a), where(rows_of(restores, 0, count), 0, transposed(normals))


def _householder(a: Value, *, width: int) -> tuple[Value, Value]:
    q, r, _ = map(transposed, _reflect_all(a, width=width))
    return q, upper_part(rows_of(r, 0, width))


def _qr_backward(g: Value, out: Value, height: int) -> Value:
    """Q turns by a skew matrix, whose lower triangle follows from the first columns of the operand."""
    columns, size = out.shape[-2] - height, out.shape[-1]
    (q, r_t), (g_q, g_r_t) = ((rows_of(x, 0, height), rows_of(x, height, columns)) for x in (out, g))
    along = exact_product(transposed(q), g_q)
    turn = along - exact_product(transposed(g_r_t), r_t)
    turn, square = lower_part(turn - transposed(turn), -1), transposed(rows_of(r_t, 0, size))
    if height == size:  # the last column of Q follows from the others, so R may end in a 0
        square, change = where(row_numbers(square) < size - 1, square, 1), exact_product(q, turn)
    else:
        change = g_q + exact_product(q, turn - along)
    solved = transposed(solve_upper(square, transposed(change)))
    return exact_product(q, transposed(g_r_t)) + enlarged(solved, height, columns)


def qr(a: Value, width: int) -> tuple[Value, Value]:
    """The first `width` columns of Q and rows of R, with the signs that LAPACK gives them."""
    rows, columns = map(int, a.shape[-2:])
    if a.step and width > columns:  # only the steps define the extra columns, and so their gradient
        return _householder(a, width=width)
    q, r = with_numpy(uncompiled.qr)(_householder)(a.with_step(None), width=width)
    if not a.step:
        return q, r
    both = concatenate([q, transposed(r)], matrix_axes(a)[0])
    both = with_derivative("qr", both, [a], _qr_backward, height=rows)
    return rows_of(both, 0, rows), upper_part(transposed(rows_of(both, rows, columns)))
