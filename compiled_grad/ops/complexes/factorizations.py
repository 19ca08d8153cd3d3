"""LU, determinants and QR. Pivots and reflections of the real blocks would tear those apart."""

from collections.abc import Callable, Sequence

from ...core.tensor import Tensor, any_state, read, wrap
from ...ir.eager.composite import composite
from ...ir.eager.value import Value, full
from ...ir.primitives.elementwise import absolute, eq, ne, sqrt, where
from ...ir.primitives.memory import iota
from ...ir.primitives.reductions import amax
from ...ir.sizes import Size
from ...ir.types import bool_
from .. import uncompiled
from ..creation import identity
from ..extremes import first_equal
from ..factorizations import columns_of, matrix_axes, row_numbers, rows_of, swapping, transposed
from ..floats import negated_where
from ..gathering import pick
from ..iteration import for_each
from ..joining import cat
from ..linalg import matrices, require_regular
from ..pairs import joined
from ..uncompiled import with_numpy
from .blocks import planes_of, side_by_side, solve_triangular, with_rule


def _times(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, Value]:
    """The parts of `(a + bi) * (c + di)`. The loops here keep their parts apart."""
    return a * c - b * d, a * d + b * c


def _parts(x: Tensor) -> tuple[Value, Value]:
    return read(x.real), read(x.imag)


def _eliminate(k: Size, a: Value, b: Value, pivots: Value, order: Value) -> list[Value]:
    axis, rows, columns = matrix_axes(a)[0], row_numbers(a), iota(size=a.shape[-1])
    sizes = where(rows >= k, absolute(columns_of(a, k)) + absolute(columns_of(b, k)), -1)
    best = first_equal(sizes, unit := amax(sizes, axes=(axis,)), axis)
    a, b, order = (pick(x, swapping(rows, k, best), axis) for x in (a, b, order))
    c, d = (where(eq(unit, 0), 0, columns_of(x, k) / unit) for x in (a, b))
    p, q = rows_of(c, k), rows_of(d, k)
    f, g = (x / where(eq(unit, 0), 1, p * p + q * q) for x in _times(c, d, p, -q))
    a, b = (
        where((rows > k) & (columns >= k), where(columns > k, x - multiple, factors), x)
        for x, multiple, factors in zip((a, b), _times(f, g, rows_of(a, k), rows_of(b, k)), (f, g))
    )
    return [a, b, where(eq(rows, k), best, pivots), order]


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


@composite("complex_lu")
def _eliminate_all(x: Value) -> tuple[Value, Value, Value]:
    a, b = planes_of(x)
    size, numbers = min(map(int, a.shape[-2:])), row_numbers(a).expand((*a.shape[:-1], 1))
    a, b, pivots, order = for_each(size, _eliminate, a, b, numbers, numbers)
    return side_by_side(a, b), rows_of(pivots, 0, size), order


@with_numpy(uncompiled.lu)
def _eliminated(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    factors, pivots, order = _eliminate_all(side_by_side(*_parts(A)))
    return joined(*map(wrap, planes_of(factors))), wrap(pivots), wrap(order)


def lu(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With partial pivoting: L below the diagonal and U above, each step's pivot row, and the rows' order."""
    factors, pivots, order = _eliminated(A.detach())
    return with_rule("lu", factors, A.take_along_dim(order, -2), _lu_backward), pivots[..., 0], order


def _signs(pivots: Tensor) -> Tensor:
    """-1 for each step that swapped two rows."""
    return 1 - 2 * (pivots != wrap(iota(size=pivots.shape[-1])))


def signed_pivots(A: Tensor) -> Tensor:
    """Numbers whose product is the determinant."""
    matrices(A.real, "det")
    factors, pivots, _ = lu(A.detach())
    return factors.diagonal(0, -2, -1) * _signs(pivots)


@with_numpy(uncompiled.times_adjugate)
def _times_adjugate(upper: Tensor, B: Tensor, factor: Tensor) -> Tensor:
    """Of a triangle, by a back substitution that never divides."""
    size = upper.shape[-1]

    def step(number: Size, x: Value, y: Value, p: Value, q: Value, *factors: Value) -> list[Value]:
        k, rows = size - 1 - number, row_numbers(x)
        a, b = (transposed(rows_of(part, k)) for part in factors)
        pivot, own = (rows_of(a, k), rows_of(b, k)), _times(p, q, rows_of(x, k), rows_of(y, k))
        known = (where(rows > k, part, 0).sum(matrix_axes(x)[:1]) for part in _times(a, b, x, y))
        x, y = (
            where(rows > k, scaled, where(eq(rows, k), first - second, old))
            for old, scaled, first, second in zip((x, y), _times(x, y, *pivot), own, known)
        )
        return [x, y, *_times(p, q, *pivot)]

    return joined(*map(wrap, for_each(size, step, *_parts(B), *_parts(factor), given=_parts(upper))[:2]))


def cofactors(A: Tensor, inv: Callable[[Tensor], Tensor]) -> Tensor:
    """They hold for a singular matrix too."""
    (factors, pivots, order), size = lu(A.detach()), A.shape[-1]

    def backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
        inverse, out = inv(a).mH, out.conj()
        require_regular(read((a * inverse).abs()))
        return (g * out).sum((-2, -1), keepdim=True) * inverse - out @ g.mT @ inverse

    permutation = (order == wrap(iota(size=size))).to(A.dtype)
    x = solve_triangular(factors, permutation, upper=False, unitriangular=True)
    parity = _signs(pivots).prod(-1)[..., None, None].to(A.dtype)
    return with_rule("cofactors", _times_adjugate(factors, x, parity).mT, A, backward)


def _reflected(a: Value, b: Value, x: Value, y: Value, f: Value, g: Value) -> tuple[Value, Value]:
    """`a + bi`, less `f + gi` times its projection on the column `x + yi`."""
    along = (part.sum(matrix_axes(a)[:1]) for part in _times(x, -y, a, b))
    real, imag = _times(x, y, *_times(f, g, *along))
    return a - real, b - imag


def _reduce(k: Size, a: Value, b: Value, restores: Value, *reflections: Value) -> list[Value]:
    """LAPACK's reflection, which makes the diagonal real. Its normal and factor go in column `k`."""
    axes, rows = matrix_axes(a)[:1], row_numbers(a)
    x, y = (where(rows >= k, columns_of(part, k), 0) for part in (a, b))
    unit = amax(absolute(x) + absolute(y), axes=axes).with_step(None)
    x, y = where(eq(unit, 0), eq(rows, k).cast(x.dtype), x / unit), where(eq(unit, 0), 0, y / unit)
    length = negated_where(rows_of(x, k) < 0, sqrt((x * x + y * y).sum(axes)))
    p, q = rows_of(x, k) + length, rows_of(y, k)
    divisor = length * (p * p + q * q)
    reflection = where(eq(rows, k), p, x), y, p / divisor, -q / divisor
    # LAPACK skips a column that is already reduced. Undoing a reflection's sign keeps the gradient.
    restore = eq(rows, k) & ~amax((rows > k) & ne(x, 0) | ne(y, 0), axes=axes)
    return [
        *(negated_where(restore, part) for part in _reflected(a, b, *reflection)),
        restores | restore,
        *(where(eq(iota(size=old.shape[-1]), k), new, old) for new, old in zip(reflection, reflections)),
    ]


def _reflections(A: Tensor) -> Sequence[Value]:
    (*batch, rows, _), count, (a, b) = A.shape, min(A.shape[-2:]), _parts(A)
    kept = (full(0, a.dtype, (*batch, height, count)) for height in (rows, rows, 1, 1))
    return for_each(count, _reduce, a, b, full(False, bool_, (*batch, rows, 1)), *kept)


def packed_reflections(A: Tensor) -> tuple[Tensor, Tensor]:
    """As LAPACK has them: below R the normals, scaled to begin with 1, and the factors."""
    count, (a, b, restores, x, y, f, g) = min(A.shape[-2:]), map(wrap, _reflections(A))
    normals, factors = joined(x, y), joined(f, -g)[..., 0, :].masked_fill(restores[..., :count, 0], 0)
    firsts = normals.diagonal(0, -2, -1)
    below = cat([(normals / firsts[..., None, :]).tril(-1), A.new_zeros(A[..., count:].shape)], -1)
    return joined(a.triu(), b.triu(1)) + below, factors * firsts.abs() ** 2


def _householder(A: Tensor, *, width: int) -> tuple[Tensor, Tensor]:
    (*batch, rows, _), count = A.shape, min(A.shape[-2:])

    def build(number: Size, a: Value, b: Value, restores: Value, *reflections: Value) -> Sequence[Value]:
        k = count - 1 - number
        a, b = (negated_where(restores & eq(row_numbers(a), k), part) for part in (a, b))
        x, y, f, g = (columns_of(part, k) for part in reflections)
        return _reflected(a, b, x, y, f, -g)

    a, b, *reflections = _reflections(A)
    start = identity(rows, width, a.dtype).expand((*batch, rows, width))
    q = for_each(count, build, start, full(0, a.dtype, start.shape), given=reflections)
    real, imag = (wrap(rows_of(part, 0, width)) for part in (a, b))
    return joined(*(wrap(part, None, A.device.type) for part in q)), joined(real.triu(), imag.triu(1))


def _qr_backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    """Roberts and Roberts, "QR and LQ decomposition matrix backpropagation algorithms" (2020)."""
    (q, r), (g_q, g_r) = (x.split(list(a.shape[-2:]), -2) for x in (out, g))
    inner = r @ g_r.mH - g_q.mH @ q
    inner = inner.tril(-1) + inner.tril(-1).mH + inner.real.tril().triu()
    return solve_triangular(r.mH, g_q + q @ inner, upper=False, left=False)


def qr(A: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The first `width` columns of Q and rows of R, with the phases that LAPACK gives them."""
    compute = with_numpy(uncompiled.qr)(_householder)
    if width > A.shape[-1]:  # only the steps define the extra columns, and so their gradient
        return (_householder if any_state(A).history() else compute)(A, width=width)
    first, rows = A[..., :width], A.shape[-2]
    both = cat(compute(first.detach(), width=width), -2)
    q, r = with_rule("qr", both, first, _qr_backward).split([rows, width], -2)
    return q.clone(), cat([r.triu(), q.mH @ A[..., width:]], -1)
