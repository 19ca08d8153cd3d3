"""Bunch and Kaufman's LDL factorization of symmetric matrices, in LAPACK's compact form."""

from functools import partial
from typing import NamedTuple

from ..core.autocast import SINGLE_ON_CPU, autocasting
from ..core.tensor import Tensor, read, wrap
from ..ir.eager.checks import require_none
from ..ir.eager.value import Value, full
from ..ir.errors import ProgramError
from ..ir.primitives.elementwise import absolute, eq, maximum, ne, where
from ..ir.primitives.reductions import amax, argsort, cumsum
from ..ir.sizes import Size
from ..ir.types import int64
from .diagonals import diagonal_numbers, diagonal_of
from .extremes import first_equal
from .factorizations import (
    columns_of,
    enlarged,
    matrix_axes,
    placed,
    row_numbers,
    rows_of,
    swapping,
    transposed,
)
from .gate import gated, takes_complex
from .gathering import pick
from .iteration import for_each
from .linalg import as_system, first_failure, in_columns, matrices, solve_triangular
from .products import same_dtype
from .stepwise import column_at, in_steps, moved, picked, row_at
from .uncompiled import ALPHA, ldl, solve_pair, with_numpy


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
    moves = (own < ALPHA * largest) & (own < ALPHA * largest * (largest / others))
    return where(moves, rival, full(k, int64)), moves & (pick(line, rival, rows) < ALPHA * others)


def _mirrored(x: Tensor, hermitian: bool) -> Tensor:
    return x.mH if hermitian else x.mT


def _whole(a: Tensor, hermitian: bool) -> Tensor:
    """The matrix that its lower triangle stands for."""
    above = wrap(diagonal_numbers(read(a.real)))
    return a.where(above < 0, _mirrored(a, hermitian).where(above > 0, a.real if hermitian else a))


def _step(hermitian: bool, k: Size, a: Tensor, pivots: Tensor) -> list[Tensor]:
    """The matrix is kept whole from row and column `k` on."""
    sizes = read(a.real.abs() + a.imag.abs() if a.is_complex() else a)
    i, j, (pivot, is_pair) = row_numbers(sizes), transposed(row_numbers(sizes)), _choose(k, sizes)
    last, has_two = is_pair.cast(int64) + k, wrap(is_pair)
    order = swapping(i, last, pivot)
    b = picked(picked(a, order, -2), transposed(order), -1).where(wrap((i >= k) & (j >= k)), a)
    x, y = column_at(b, k), column_at(b, k + 1)
    first, below, beside, second = row_at(x, k), row_at(x, k + 1), row_at(y, k), row_at(y, k + 1)
    u = solve_pair(first, below, beside, second, x, y).where(has_two, x / first.masked_fill(first == 0, 1))
    v = solve_pair(second, beside, below, first, y, x)
    rest = _whole(
        b - u * _mirrored(x, hermitian) - (v * _mirrored(y, hermitian)).where(has_two, 0), hermitian
    )
    b = rest.where(wrap(j > last), u.where(wrap(eq(j, k)), v)).where(wrap((i > last) & (j >= k)), b)
    noted = wrap(where(is_pair, -1 - pivot, pivot + 1)).where(wrap((i >= k) & (i <= last)), pivots)
    is_done = row_at(pivots, k) != 0
    return [a.where(is_done, b), pivots.where(is_done, noted)]


@with_numpy(ldl)
def _factor(a: Tensor, *, hermitian: bool) -> list[Tensor]:
    """The matrix has a spare row and column, for the last step to look at."""
    return in_steps(a.shape[-1] - 1, partial(_step, hermitian), a, a.new_zeros(*a.shape[:-1], 1, dtype=int64))


@takes_complex
@autocasting(SINGLE_ON_CPU)
def ldl_factor_ex(A: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> LDLEx:
    """Like `ldl_factor`, but a singular matrix is reported and no error."""
    size = matrices(A.real, "ldl_factor").shape[-1]
    a = moved(_whole(A.detach(), hermitian), lambda part: enlarged(part, size + 1, size + 1))
    a, pivots = _factor(a, hermitian=hermitian)
    factors, pivots = a[..., :-1, :-1].tril(), pivots[..., :-1, 0]
    is_zero = read(((factors.diagonal(0, -2, -1) == 0) & (pivots > 0))[..., None])
    if check_errors:
        require_none(is_zero, "the matrix is singular, so solving with its factors would divide by zero")
    return LDLEx(in_columns(factors), pivots.int(), first_failure(is_zero))


@takes_complex
def ldl_factor(A: Tensor, *, hermitian: bool = False) -> LDL:
    """The factors of a symmetric or Hermitian matrix, for `ldl_solve`. Only its lower triangle is read."""
    return LDL(*ldl_factor_ex(A, hermitian=hermitian, check_errors=True)[:2])


@takes_complex
@autocasting(SINGLE_ON_CPU)
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    """Like `solve`, given the results of `ldl_factor`."""
    same_dtype("ldl_solve", LD, B)
    if pivots.is_floating_point() or pivots.shape != LD.shape[:-1]:
        raise ProgramError(
            f"factors of shape {tuple(LD.shape)} do not go with pivots that are {read(pivots).type}"
        )
    square, sides = as_system(matrices(LD.real, "ldl_solve"), read(B.real), left=True)
    factors, b = LD.expand(square.shape), B.expand(sides.shape)
    rows, i, size = b.ndim - 2, row_numbers(sides), b.shape[-2]
    steps = read(pivots).cast(int64).reshape((*pivots.shape, 1)).expand((*b.shape[:-1], 1))
    require_none(
        eq(steps, 0) | (absolute(steps) > size),
        f"pivots must lie between 1 and {size}, or be their negatives",
    )
    is_paired = (steps < 0).cast(int64)
    partner = i + is_paired * (2 * (cumsum(is_paired, axis=rows) & 1) - 1)
    last = maximum(i, partner)
    swapped = where(partner < i, last, absolute(steps) - 1)

    def swap(number: Size, order: Value, orders: Value, *swaps: Value) -> list[Value]:
        """Each column of L is to have its rows in the order that the later steps leave."""
        k = size - 1 - number
        return [swapping(order, *(rows_of(x, k) for x in swaps)), placed(orders, order, 0, k)]

    order, orders = for_each(size, swap, i.expand(steps.shape), i.expand(square.shape), given=[last, swapped])
    lower = picked(factors.where(wrap(i > transposed(last)), 0), orders, -2)
    substitute = partial(gated(solve_triangular), unitriangular=True)
    b = substitute(lower, picked(b, order, -2), upper=False)
    whole = _whole(factors, hermitian)
    own, off = moved(whole, diagonal_of), picked(whole, partner, -1)
    other_off, other, other_b = (picked(x, partner, -2) for x in (off, own, b))
    b = solve_pair(own, off, other_off, other, b, other_b).where(wrap(steps < 0), b / own)
    x = substitute(_mirrored(lower, hermitian), b, upper=True)
    return in_columns(picked(x, argsort(order, axis=rows), -2))
