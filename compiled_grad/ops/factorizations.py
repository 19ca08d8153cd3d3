"""Elimination, substitution and reflection on batches of matrices, a column at a time.

Each step works on the whole matrix under a mask, so n columns trace to O(n) nodes of a few shapes.
"""

from ..ir.eager.composite import composite
from ..ir.eager.value import Value, full
from ..ir.primitives.elementwise import absolute, eq, ne, sqrt, where
from ..ir.primitives.memory import iota
from ..ir.primitives.reductions import amax, flip
from .creation import identity
from .diagonals import diagonal_numbers
from .extremes import first_equal
from .floats import negated_where
from .gathering import pick
from .joining import concatenate
from .pointwise import differentiated
from .products import matrix_product


def _axes(x: Value) -> tuple[int, int]:
    """Those that count the rows and the columns."""
    return len(x.shape) - 2, len(x.shape) - 1


def _row(x: Value, k: int) -> Value:
    return x.slice(_axes(x)[0], k, 1)


def _column(x: Value, k: int) -> Value:
    return x.slice(_axes(x)[1], k, 1)


def _row_numbers(x: Value) -> Value:
    return iota(size=x.shape[-2]).reshape((x.shape[-2], 1))


def transposed(x: Value) -> Value:
    rows, columns = _axes(x)
    return x.permute([*range(rows), columns, rows])


@composite("eliminate")
def eliminate(a: Value, b: Value) -> tuple[Value, Value, Value]:
    """With partial pivoting. Gives the upper triangle, what became of `b`, and the sign of the swaps."""
    (rows, columns), size, numbers = _axes(a), int(a.shape[-1]), _row_numbers(a)
    both, sign = concatenate([a, b], columns), full(1, a.dtype, (*a.shape[:-2], 1, 1))
    for k in range(size - 1):
        candidates = where(numbers >= k, absolute(_column(both, k)), -1)
        best = first_equal(candidates, amax(candidates, axes=(rows,)), rows)
        both = pick(both, where(eq(numbers, k), best, where(eq(numbers, best), k, numbers)), rows)
        sign = where(eq(best, k), sign, -sign)
        pivot = _column(_row(both, k), k)
        both = where((numbers > k) & ne(pivot, 0), both - _column(both, k) / pivot * _row(both, k), both)
    upper = where(diagonal_numbers(a) >= 0, both.slice(columns, 0, size), 0)
    return upper, both.slice(columns, size, b.shape[-1]), sign


@differentiated(
    lambda g, x, out: where(
        diagonal_numbers(x) <= 0, -matrix_product(solve_upper(transposed(x), g), transposed(out)), 0
    ),
    lambda g, x: solve_upper(transposed(x), g),
)
@composite("solve_lower")
def solve_lower(lower: Value, b: Value) -> Value:
    """Forward substitution. The other triangle is not read."""
    numbers = _row_numbers(lower)
    for k in range(int(lower.shape[-1])):
        known = _row(b, k) / _column(_row(lower, k), k)
        b = where(numbers > k, b - _column(lower, k) * known, where(eq(numbers, k), known, b))
    return b


def solve_upper(upper: Value, b: Value) -> Value:
    """Read from its far corner, an upper triangle is a lower one."""
    rows, columns = _axes(upper)
    return flip(solve_lower(flip(flip(upper, rows), columns), flip(b, rows)), rows)


@composite("cholesky_backward")
def _cholesky_backward(g: Value, out: Value) -> Value:
    """Murray, "Differentiation of the Cholesky decomposition" (2016), for a symmetric operand."""
    inner, above = matrix_product(transposed(out), g), diagonal_numbers(out)
    symmetric = where(above <= 0, inner, transposed(inner)) * 0.5
    return solve_upper(transposed(out), transposed(solve_upper(transposed(out), symmetric)))


@differentiated(lambda g, out: _cholesky_backward(g, out))
@composite("cholesky")
def cholesky(a: Value) -> Value:
    """Of the lower triangle. Where that is not positive definite, neither is the result's diagonal."""
    numbers = iota(size=a.shape[-1])
    for k in range(int(a.shape[-1])):
        column = _column(a, k) / sqrt(_column(_row(a, k), k))
        a = where(numbers > k, a - column * transposed(column), where(eq(numbers, k), column, a))
    return where(diagonal_numbers(a) <= 0, a, 0)


def _reflect(x: Value, normal: Value) -> Value:
    """The normal is a column of length √2."""
    return x - normal * matrix_product(transposed(normal), x)


@composite("qr")
def householder(a: Value, *, width: int) -> tuple[Value, Value]:
    """The first `width` columns of Q and rows of R, with the signs that LAPACK gives them."""
    rows, numbers, reflections = _axes(a)[0], _row_numbers(a), []

    for k in range(min(int(a.shape[-2]) - 1, int(a.shape[-1]))):
        column = where(numbers >= k, _column(a, k), 0)
        largest = amax(absolute(column.with_step(None)), axes=(rows,))
        column = where(eq(largest, 0), eq(numbers, k).cast(a.dtype), column / largest)
        length, first = sqrt((column * column).sum([rows])), _row(column, k)
        length = where(first < 0, -length, length)
        normal = where(eq(numbers, k), first + length, column) / sqrt(length * (first + length))
        # LAPACK skips a column that is already reduced. Undoing a reflection's sign keeps the gradient.
        restore = eq(numbers, k) & ~amax((numbers > k) & ne(column, 0), axes=(rows,))
        a = negated_where(restore, _reflect(a, normal))
        reflections.append((normal, restore))
    q = identity(int(a.shape[-2]), width, a.dtype).expand((*a.shape[:-1], width))
    for normal, restore in reversed(reflections):
        q = _reflect(negated_where(restore, q), normal)
    return q, where(diagonal_numbers(a) >= 0, a, 0).slice(rows, 0, width)
