"""Bunch and Kaufman's LDL factorization of symmetric matrices, in LAPACK's compact form."""

import math
from typing import NamedTuple

from ..core.autocast import SINGLE_ON_CPU, autocasting
from ..core.tensor import Tensor, read, wrap
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value, full
from ..ir.errors import ProgramError
from ..ir.primitives.elementwise import absolute, eq, maximum, minimum, ne, where
from ..ir.primitives.reductions import amax, cumsum
from ..ir.sizes import Size
from ..ir.types import int32, int64
from .diagonals import diagonal_numbers, diagonal_of
from .extremes import first_equal
from .factorizations import (
    columns_of,
    corner,
    enlarged,
    lower_part,
    matrix_axes,
    row_numbers,
    rows_of,
    swapping,
    transposed,
)
from .gathering import pick
from .iteration import for_each
from .linalg import as_system, by_columns, first_failure, matrices
from .products import same_dtype

_ALPHA = (1 + math.sqrt(17)) / 8  # which bounds the growth of the elements best


class LDL(NamedTuple):
    """L below the diagonal, and D's blocks of one or two rows. Both pivots of a block of two are negative."""

    LD: Tensor
    pivots: Tensor


class LDLEx(NamedTuple):
    """The same, and where D's first 0 is, counted from 1, or else 0."""

    LD: Tensor
    pivots: Tensor
    info: Tensor


def _choose(k: Size, a: Value) -> tuple[Value, Value]:
    """The row to swap in, and whether it starts a block of two."""
    (rows, columns), numbers = matrix_axes(a), row_numbers(a)
    below = where(numbers > k, absolute(columns_of(a, k)), 0)
    largest, own = amax(below, axes=(rows,)), absolute(columns_of(rows_of(a, k), k))
    rival = first_equal(below, largest, rows)
    line = absolute(pick(a, rival, columns))
    others = amax(where((numbers >= k) & ne(numbers, rival), line, 0), axes=(rows,))
    moves = (own < _ALPHA * largest) & (own < _ALPHA * largest * (largest / others))
    return where(moves, rival, full(k, int64)), moves & (pick(line, rival, rows) < _ALPHA * others)


def _solve_pair(first: Value, off: Value, second: Value, x: Value, y: Value) -> Value:
    """The first unknown of `[[first, off], [off, second]]`, scaled so that nothing overflows."""
    return (second / off * (x / off) - y / off) / (first / off * (second / off) - 1)


def _step(k: Size, a: Value, pivots: Value) -> list[Value]:
    """The matrix is kept whole from row and column `k` on."""
    (rows, columns), i, j = matrix_axes(a), row_numbers(a), transposed(row_numbers(a))
    is_done, (pivot, is_pair) = ne(rows_of(pivots, k), 0), _choose(k, a)
    last = is_pair.cast(int64) + k
    order = swapping(i, last, pivot)
    b = where((i >= k) & (j >= k), pick(pick(a, order, rows), transposed(order), columns), a)
    x, y = columns_of(b, k), columns_of(b, k + 1)
    first, off, second = rows_of(x, k), rows_of(x, k + 1), rows_of(y, k + 1)
    u = where(is_pair, _solve_pair(first, off, second, x, y), x / where(eq(first, 0), 1, first))
    v = _solve_pair(second, off, first, y, x)
    rest = b - u * transposed(x) - where(is_pair, v * transposed(y), 0)
    b = where((i > last) & (j >= k), where(j > last, rest, where(eq(j, k), u, v)), b)
    noted = where((i >= k) & (i <= last), where(is_pair, -1 - pivot, pivot + 1), pivots)
    return [where(is_done, a, b), where(is_done, pivots, noted)]


@autocasting(SINGLE_ON_CPU)
def ldl_factor_ex(A: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> LDLEx:
    """Like `ldl_factor`, but a singular matrix is reported and no error."""
    a = matrices(A, "ldl_factor").with_step(None)
    size = a.shape[-1]
    a = enlarged(where(diagonal_numbers(a) <= 0, a, transposed(a)), size + 1, size + 1)
    a, pivots = for_each(size, _step, a, full(0, int64, (*a.shape[:-1], 1)))
    factors, pivots = lower_part(corner(a, size, size)), rows_of(pivots, 0, size)
    is_zero = eq(diagonal_of(factors), 0) & (pivots > 0)
    if check_errors:
        require_none(is_zero, "the matrix is singular, so solving with its factors would divide by zero")
    vectors = wrap(pivots.cast(int32).reshape(pivots.shape[:-1]), None, a.storage.device)
    return LDLEx(by_columns(factors), vectors, first_failure(is_zero))


def ldl_factor(A: Tensor, *, hermitian: bool = False) -> LDL:
    """The factors of a symmetric matrix, for `ldl_solve`. Only its lower triangle is read."""
    return LDL(*ldl_factor_ex(A, check_errors=True)[:2])


@autocasting(SINGLE_ON_CPU)
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    """Like `solve`, given the results of `ldl_factor`."""
    same_dtype("ldl_solve", LD, B)
    if pivots.is_floating_point() or pivots.shape != LD.shape[:-1]:
        raise ProgramError(
            f"factors of shape {tuple(LD.shape)} do not go with pivots that are {read(pivots).type}"
        )
    factors, b = as_system(matrices(LD, "ldl_solve"), read(B), left=True)
    (rows, columns), i, size = matrix_axes(b), row_numbers(b), b.shape[-2]
    steps = read(pivots).cast(int64).reshape((*pivots.shape, 1)).expand((*b.shape[:-1], 1))
    require_none(
        eq(steps, 0) | (absolute(steps) > size),
        f"pivots must lie between 1 and {size}, or be their negatives",
    )
    is_paired = (steps < 0).cast(int64)
    partner = i + is_paired * (2 * (cumsum(is_paired, axis=rows) & 1) - 1)
    last = maximum(i, partner)
    lower, swapped = where(i > transposed(last), factors, 0), where(partner < i, last, absolute(steps) - 1)

    def swap(k: Size, b: Value, last: Value, swapped: Value) -> Value:
        return pick(b, swapping(row_numbers(b), rows_of(last, k), rows_of(swapped, k)), rows)

    def down(k: Size, b: Value, lower: Value, *swaps: Value) -> list[Value]:
        b = swap(k, b, *swaps)
        return [b - columns_of(lower, k) * rows_of(b, k)]

    def up(number: Size, b: Value, lower: Value, *swaps: Value) -> list[Value]:
        k = size - 1 - number
        return [swap(k, where(eq(row_numbers(b), k), b - (columns_of(lower, k) * b).sum([rows]), b), *swaps)]

    (b,) = for_each(size, down, b, given=[lower, last, swapped])
    own, off = diagonal_of(factors), pick(pick(factors, last, rows), minimum(i, partner), columns)
    b = where(steps < 0, _solve_pair(own, off, pick(own, partner, rows), b, pick(b, partner, rows)), b / own)
    return by_columns(for_each(size, up, b, given=[lower, last, swapped])[0], b.storage.device)
