"""LU and QR of complex matrices. Pivots and reflections of the real blocks would tear those apart."""

from collections.abc import Callable, Sequence

from ...core.tensor import Tensor, any_state, paired, read, wrap
from ...ir.eager.value import Value
from ...ir.primitives.elementwise import absolute, eq, where
from ...ir.primitives.memory import iota
from ...ir.primitives.reductions import amax
from ...ir.sizes import Size
from ..creation import eye
from ..extremes import first_equal
from ..factorizations import columns_of, matrix_axes, row_numbers, rows_of, swapping
from ..gathering import pick
from ..iteration import for_each
from ..joining import cat
from ..pairs import joined
from .blocks import solve_triangular, with_rule


def _for_each(
    times: Size, body: Callable[..., Sequence[Tensor]], *carried: Tensor, given: Sequence[Tensor] = ()
) -> list[Tensor]:
    """`for_each` on tensors, which may be complex."""

    def values(tensors: Sequence[Tensor]) -> list[Value]:
        return [any_state(x).read() for x in tensors]

    def tensors(values: Sequence[Value]) -> list[Tensor]:
        return [paired(wrap(x)) if y.is_complex() else wrap(x) for x, y in zip(values, [*carried, *given])]

    def step(k: Size, *operands: Value) -> list[Value]:
        return values(body(k, *tensors(operands)))

    return tensors(for_each(times, step, *values(carried), given=values(given)))


def _moved(x: Tensor, move: Callable[[Value], Value]) -> Tensor:
    return joined(wrap(move(read(x.real))), wrap(move(read(x.imag))))


def _row(x: Tensor, k: Size) -> Tensor:
    return _moved(x, lambda part: rows_of(part, k))


def _column(x: Tensor, k: Size) -> Tensor:
    return _moved(x, lambda part: columns_of(part, k))


def _counted_from(k: Size, a: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of the rows and of the columns."""
    rows, columns = (wrap(iota(size=size) - k, None, a.device.type) for size in a.shape[-2:])
    return rows[:, None], columns


def _eliminate(k: Size, a: Tensor, pivots: Tensor, order: Tensor) -> list[Tensor]:
    (rows, columns), column = _counted_from(k, a), _column(a, k)
    sizes = where(read(rows) >= 0, absolute(read(column.real)) + absolute(read(column.imag)), -1)
    axis = matrix_axes(sizes)[0]
    best = first_equal(sizes, amax(sizes, axes=(axis,)), axis)
    swap = swapping(row_numbers(sizes), k, best)
    a = _moved(a, lambda part: pick(part, swap, axis))
    pivot = _column(top := _row(a, k), k)
    factors = _column(a, k) / pivot.masked_fill(pivot == 0, 1)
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


def lu(A: Tensor) -> tuple[Tensor, Tensor]:
    """With partial pivoting: L below the diagonal and U above, and each step's pivot row."""
    size, numbers = min(A.shape[-2:]), _counted_from(0, A)[0].expand(*A.shape[:-1], 1)
    if not size:
        return A.clone(), numbers[..., :0, 0]
    factors, pivots, order = _for_each(size, _eliminate, A.detach(), numbers, numbers)
    return with_rule("lu", factors, A.take_along_dim(order, -2), _lu_backward), pivots[..., :size, 0]


def _reflect(k: Size, a: Tensor, normals: Tensor, factors: Tensor, restores: Tensor) -> list[Tensor]:
    """LAPACK's reflection, which makes the diagonal real."""
    rows, columns = _counted_from(k, a)
    column = _column(a, k).masked_fill(rows < 0, 0)
    largest = column.detach().abs().amax(-2, keepdim=True)
    column = (column / largest.masked_fill(largest == 0, 1)).masked_fill((largest == 0) & (rows == 0), 1)
    length, first = (column.conj() * column).real.sum(-2, keepdim=True).sqrt(), _row(column, k)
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


def qr(A: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The first `width` columns of Q and rows of R, with the phases that LAPACK gives them."""
    count = min(A.shape[-2:])

    def build(number: Size, q: Tensor, normals: Tensor, factors: Tensor, restores: Tensor) -> list[Tensor]:
        k = count - 1 - number
        normal, q = _column(normals, k), (-q).where(restores & (_counted_from(k, q)[0] == 0), q)
        return [q - normal * (_column(factors, k).conj() * (normal.conj() * q).sum(-2, keepdim=True))]

    q = eye(A.shape[-2], width, dtype=A.dtype, device=A.device).expand(*A.shape[:-1], width)
    if not count:
        return q.clone(), A[..., :width, :].clone()
    normals, factors = A.new_zeros(*A.shape[:-1], count), A.new_zeros(*A.shape[:-2], 1, count)
    r, *reflections = _for_each(count, _reflect, A, normals, factors, normals[..., :1].bool())
    r = r[..., :width, :]
    return _for_each(count, build, q, given=reflections)[0], joined(r.real.triu(), r.imag.triu(1))
