"""LU, determinants and QR. Pivots and reflections of the real blocks would tear those apart."""

from collections.abc import Callable

from ...core.tensor import Tensor, read, wrap
from ...ir.primitives.elementwise import absolute, eq, where
from ...ir.primitives.memory import iota
from ...ir.primitives.reductions import amax
from ...ir.sizes import Size
from ..creation import eye
from ..extremes import first_equal
from ..factorizations import matrix_axes, row_numbers, swapping
from ..gathering import pick
from ..joining import cat
from ..linalg import matrices, require_regular
from ..pairs import joined
from ..stepwise import column_at, in_steps, picked, row_at
from .blocks import solve_triangular, with_rule


def _counted_from(k: Size, a: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of the rows and of the columns."""
    rows, columns = (wrap(iota(size=size) - k, None, a.device.type) for size in a.shape[-2:])
    return rows[:, None], columns


def _eliminate(k: Size, a: Tensor, pivots: Tensor, order: Tensor) -> list[Tensor]:
    (rows, columns), column = _counted_from(k, a), column_at(a, k)
    sizes = where(read(rows) >= 0, absolute(read(column.real)) + absolute(read(column.imag)), -1)
    axis = matrix_axes(sizes)[0]
    best = first_equal(sizes, amax(sizes, axes=(axis,)), axis)
    swap = swapping(row_numbers(sizes), k, best)
    a = picked(a, swap, -2)
    pivot = column_at(top := row_at(a, k), k)
    factors = column_at(a, k) / pivot.masked_fill(pivot == 0, 1)
    a = (a - factors * top).where(columns > 0, factors).where((rows > 0) & (columns >= 0), a)
    return [a, wrap(where(eq(read(rows), 0), best, read(pivots))), wrap(pick(read(order), swap, axis))]


def _lu_backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    """What lies beyond the square is a solve with one of the square's factors."""
    size = min(out.shape[-2:])
    square, inner = out[..., :size, :size].mH, g[..., :size, :size]

    def by_lower(x: Tensor) -> Tensor:
        return solve_triangular(square, x, upper=True, unitriangular=True)

    def by_upper(x: Tensor) -> Tensor:
        return solve_triangular(square, x, upper=False, left=False)

    if is_wide := out.shape[-1] > size:
        rest = by_lower(g[..., size:])
        inner = inner - (rest @ out[..., size:].mH).tril(-1)
    else:
        rest = by_upper(g[..., size:, :])
        inner = inner - (out[..., size:, :].mH @ rest).triu()
    below = inner.tril(-1)
    middle = (below + square.triu(1) @ below).tril(-1) + (inner.triu() @ square.tril()).triu()
    return cat([by_upper(by_lower(middle)), rest], -1 if is_wide else -2)


def lu(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With partial pivoting: L below the diagonal and U above, each step's pivot row, and the rows' order."""
    size, numbers = min(A.shape[-2:]), _counted_from(0, A)[0].expand(*A.shape[:-1], 1)
    if not size:
        return A.clone(), numbers[..., :0, 0], numbers
    factors, pivots, order = in_steps(size, _eliminate, A.detach(), numbers, numbers)
    return with_rule("lu", factors, A.take_along_dim(order, -2), _lu_backward), pivots[..., :size, 0], order


def _signs(pivots: Tensor) -> Tensor:
    """-1 for each step that swapped two rows."""
    return 1 - 2 * (pivots != wrap(iota(size=pivots.shape[-1])))


def signed_pivots(A: Tensor) -> Tensor:
    """Numbers whose product is the determinant."""
    matrices(A.real, "det")
    factors, pivots, _ = lu(A.detach())
    return factors.diagonal(0, -2, -1) * _signs(pivots)


def cofactors(A: Tensor, inv: Callable[[Tensor], Tensor]) -> Tensor:
    """By a back substitution that never divides, and so holds for a singular matrix too."""
    (factors, pivots, order), size = lu(A.detach()), A.shape[-1]

    def step(number: Size, x: Tensor, product: Tensor, factors: Tensor) -> list[Tensor]:
        k = size - 1 - number
        rows, row = _counted_from(k, x)[0], row_at(factors, k)
        solved = product * row_at(x, k) - (row.mT * x).where(rows > 0, 0).sum(-2, keepdim=True)
        return [
            (x * column_at(row, k)).where(rows > 0, solved.where(rows == 0, x)),
            product * column_at(row, k),
        ]

    def backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
        inverse, out = inv(a).mH, out.conj()
        require_regular(read((a * inverse).abs()))
        return (g * out).sum((-2, -1), keepdim=True) * inverse - out @ g.mT @ inverse

    permutation = (order == _counted_from(0, A)[1]).to(A.dtype)
    x = solve_triangular(factors, permutation, upper=False, unitriangular=True)
    parity = _signs(pivots).prod(-1)[..., None, None].to(A.dtype)
    return with_rule("cofactors", in_steps(size, step, x, parity, given=[factors])[0].mT, A, backward)


def _reflect(k: Size, a: Tensor, normals: Tensor, factors: Tensor, restores: Tensor) -> list[Tensor]:
    """LAPACK's reflection, which makes the diagonal real."""
    rows, columns = _counted_from(k, a)
    column = column_at(a, k).masked_fill(rows < 0, 0)
    largest = column.detach().abs().amax(-2, keepdim=True)
    column = (column / largest.masked_fill(largest == 0, 1)).masked_fill((largest == 0) & (rows == 0), 1)
    length, first = (column.conj() * column).real.sum(-2, keepdim=True).sqrt(), row_at(column, k)
    length = (-length).where(first.real < 0, length)
    normal, factor = (first + length).where(rows == 0, column), 1 / (length * (first + length))
    # LAPACK skips a column that is already reduced. Undoing a reflection's sign keeps the gradient.
    restore = (rows == 0) & (first.imag == 0) & ~((rows > 0) & (column != 0)).any(-2, keepdim=True)
    a = a - normal * (factor * (normal.conj() * a).sum(-2, keepdim=True))
    is_due = columns[: normals.shape[-1]] == 0
    return [
        (-a).where(restore, a),
        normal.where(is_due, normals),
        factor.where(is_due, factors),
        restores | restore,
    ]


def _reflections(A: Tensor) -> list[Tensor]:
    """R, a column for each normal, a row of the factors, and the rows whose reflection is undone."""
    count = min(A.shape[-2:])
    normals, factors = A.new_zeros(*A.shape[:-1], count), A.new_zeros(*A.shape[:-2], 1, count)
    r, *reflections = in_steps(count, _reflect, A, normals, factors, normals[..., :1].bool())
    return [joined(r.real.triu(), r.imag.triu(1)), *reflections]


def packed_reflections(A: Tensor) -> tuple[Tensor, Tensor]:
    """As LAPACK has them: below R the normals, scaled to begin with 1, and the factors."""
    if not (count := min(A.shape[-2:])):
        return A.clone(), A.new_zeros(*A.shape[:-2], 0)
    r, normals, factors, restores = _reflections(A)
    firsts = normals.diagonal(0, -2, -1)
    below = cat([(normals / firsts[..., None, :]).tril(-1), A.new_zeros(r[..., count:].shape)], -1)
    return r + below, (factors[..., 0, :].conj() * firsts.abs() ** 2).masked_fill(restores[..., :count, 0], 0)


def qr(A: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The first `width` columns of Q and rows of R, with the phases that LAPACK gives them."""
    count = min(A.shape[-2:])

    def build(number: Size, q: Tensor, normals: Tensor, factors: Tensor, restores: Tensor) -> list[Tensor]:
        k = count - 1 - number
        normal, q = column_at(normals, k), (-q).where(restores & (_counted_from(k, q)[0] == 0), q)
        return [q - normal * (column_at(factors, k).conj() * (normal.conj() * q).sum(-2, keepdim=True))]

    q = eye(A.shape[-2], width, dtype=A.dtype, device=A.device).expand(*A.shape[:-1], width)
    if not count:
        return q.clone(), A[..., :width, :].clone()
    r, *reflections = _reflections(A)
    return in_steps(count, build, q, given=reflections)[0], r[..., :width, :].clone()
