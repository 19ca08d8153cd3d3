"""What stands in for the steps of linear algebra when nothing is traced: LAPACK, or loops over NumPy."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np

from ..core.tensor import Tensor, any_state, paired, wrap
from ..ir.context import context
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value
from ..ir.layout import contiguous
from ..ir.placement import common_device
from ..ir.types import Array, Type, complex_of, dtype_of, pairs_of

F = TypeVar("F", bound=Callable[..., Any])
_BLOCK = 64
ALPHA = (1 + 17**0.5) / 8  # of Bunch and Kaufman's pivots. It bounds the growth of the elements best.


def with_numpy(routine: Callable[..., Any]) -> Callable[[F], F]:
    """For a function of values, or of tensors that may be complex. The routine's results have no history.

    Where it raises, the steps run, and show which matrix failed.
    """

    def decorate(steps: F) -> F:
        @functools.wraps(steps)
        def apply(*operands: Any, **keywords: Any) -> Any:
            if not context.graph:
                with suppress(np.linalg.LinAlgError):
                    return call(routine, *operands, **keywords)
            return steps(*operands, **keywords)

        return cast(F, apply)

    return decorate


def call(routine: Callable[..., Any], *operands: Value | Tensor, **keywords: Any) -> Any:
    """With arrays for the operands. Its results become what the first of those is."""
    values = [x if isinstance(x, Value) else any_state(x).read() for x in operands]
    device = common_device(x.storage.device for x in values)

    def result(array: Array) -> Value | Tensor:
        is_complex = array.dtype.kind == "c"
        array = np.array(pairs_of(array) if is_complex else array, order="C")
        value = Value(
            Storage(array, Type(array.shape, dtype_of(array.dtype)), None, device), contiguous(array.shape)
        )
        return value if isinstance(operands[0], Value) else paired(wrap(value), is_complex)

    arrays = (complex_of(y.data) if x.dtype.is_complex else y.data for x, y in zip(operands, values))
    with np.errstate(all="ignore"):
        results = routine(*arrays, **keywords)
    return tuple(map(result, results)) if isinstance(results, tuple) else result(results)


def _flat(x: Array) -> Array:
    """A copy, with one axis for the batch."""
    return np.array(x, order="C").reshape(np.prod(x.shape[:-2], dtype=int), *x.shape[-2:])


def _swap(x: Array, row: int, others: Array) -> None:
    """In each matrix of a flat batch, one row with another."""
    each = np.arange(len(x))
    x[each, others], x[:, row] = x[:, row].copy(), x[each, others]


def _sizes(x: Array) -> Array:
    """By which LAPACK chooses pivots."""
    return abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)


def order_of(pivots: Array, *, rows: int) -> Array:
    order = _flat(np.broadcast_to(np.arange(rows)[:, None], (*pivots.shape[:-2], rows, 1)))
    for k, others in enumerate(_flat(pivots)[..., 0].T):
        _swap(order, k, others)
    return order.reshape(*pivots.shape[:-2], rows, 1)


def lu(matrices: Array) -> tuple[Array, Array, Array]:
    """NumPy has none. Within a block of columns this is Crout's method, and a product updates the rest."""
    a, (*batch, rows, columns) = _flat(matrices), matrices.shape
    pivots = np.zeros((len(a), size := min(rows, columns)), np.int64)
    for k in range(size):
        block, after = slice(k - k % _BLOCK, k), k + 1
        column = a[:, k:, k:after]
        column -= a[:, k:, block] @ a[:, block, k:after]
        pivots[:, k] = k + _sizes(column[..., 0]).argmax(1)
        _swap(a, k, pivots[:, k])
        column[:, 1:] /= np.where(column[:, :1] == 0, 1, column[:, :1])
        a[:, k:after, after:] -= a[:, k:after, block] @ a[:, block, after:]
        if after % _BLOCK == 0:
            a[:, after:, after:] -= a[:, after:, block.start : after] @ a[:, block.start : after, after:]
    pivots = pivots.reshape(*batch, size, 1)
    return a.reshape(matrices.shape), pivots, order_of(pivots, rows=rows)


def solve_pair(first: Any, right: Any, left: Any, second: Any, x: Any, y: Any) -> Any:
    """The first unknown of `[[first, right], [left, second]]`, scaled so that nothing overflows."""
    return (second / left * (x / right) - y / left) / (first / right * (second / left) - 1)


def ldl(matrices: Array, *, hermitian: bool) -> tuple[Array, Array]:
    """The steps of `indefinite.py`, on only what is left of each matrix."""
    a, size = _flat(matrices), matrices.shape[-1]
    each, pivots = np.arange(len(a)), np.zeros((len(a), size), np.int64)
    for k in range(size - 1):
        rest, is_due = a[:, k:, k:], pivots[:, k] == 0
        own, below = np.split(_sizes(rest[:, :, 0]), [1], 1)
        rival, largest = 1 + below.argmax(1), below.max(1)
        line = _sizes(rest[each, :, rival])
        others = np.where(np.arange(size - k) == rival[:, None], 0, line).max(1)
        moves = is_due & (own[:, 0] < ALPHA * largest * np.minimum(largest / others, 1))
        is_pair = moves & (line[each, rival] < ALPHA * others)
        pivot, last = rival * moves, is_pair.astype(int)
        for side in (rest, rest.mT):
            side[each, last], side[each, pivot] = side[each, pivot], side[each, last]
        pivots[is_due, k] = (k + 1 + pivot)[is_due]
        pivots[is_pair, k : k + 2] = -pivots[is_pair, k, None]
        for width, chosen in (1, is_due & ~is_pair), (2, is_pair):
            if chosen.any():
                part = rest if chosen.all() else rest[chosen]
                _eliminate_block(part, width, hermitian)
                rest[slice(None) if part is rest else chosen] = part
    return a.reshape(matrices.shape), pivots.reshape(*matrices.shape[:-1], 1)


def _eliminate_block(a: Array, width: int, hermitian: bool) -> None:
    x, y = a[:, width:, :1], a[:, width:, 1:2]
    first, below, second = (a[:, i, j, None, None] for i, j in ((0, 0), (1, 0), (1, 1)))
    beside = below.conj() if hermitian else below  # the element there has other rounding, which would grow
    if width == 1:
        factors = x / np.where(first == 0, 1, first)
    else:
        pair = solve_pair(first, below, beside, second, x, y), solve_pair(second, beside, below, first, y, x)
        factors = np.concatenate(pair, 2)
    columns = a[:, width:, :width]
    a[:, width:, width:] -= factors @ (columns.conj() if hermitian else columns).mT
    columns[...] = factors
    if hermitian:
        np.einsum("bii->bi", a)[...] = a.diagonal(0, 1, 2).real


def times_adjugate(upper: Array, b: Array, factor: Array) -> Array:
    x = b.copy()
    for k in reversed(range(x.shape[-2])):
        row, below, pivot = x[..., k : k + 1, :], x[..., k + 1 :, :], upper[..., k : k + 1, k : k + 1]
        row[...] = factor * row - upper[..., k : k + 1, k + 1 :] @ below
        below *= pivot
        factor = factor * pivot
    return x


def logdet(a: Array) -> Array:
    """Of complex matrices."""
    sign, size = np.linalg.slogdet(a)
    return np.asarray(size + 1j * np.angle(sign), a.dtype)


def qr(a: Array, *, width: int) -> tuple[Array, Array]:
    return tuple(np.linalg.qr(a, "complete" if width > a.shape[-1] else "reduced"))  # type: ignore[return-value]


def reflections(a: Array) -> tuple[Array, Array]:
    packed, factors = np.linalg.qr(a, "raw")
    return packed.mT, factors


def eigh(a: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eigh(a)
    return values[..., None, :], vectors


def svd(a: Array) -> tuple[Array, Array, Array]:
    left, values, right = np.linalg.svd(a, full_matrices=False)
    return left, values[..., None, :], right.mT.conj()


def sparse_product(rows: Array, columns: Array, entries: Array, dense: Array, *, height: int) -> Array:
    """The rows that have equally many entries make one batch of products."""
    order, counts = np.argsort(rows, kind="stable"), np.bincount(rows, minlength=height)
    starts, total = np.cumsum(counts) - counts, np.zeros((height, dense.shape[1]), dense.dtype)
    for count in np.unique(counts):
        chosen = np.flatnonzero(counts == count)
        own = order[starts[chosen, None] + np.arange(count)]
        total[chosen] = (entries[own][:, None] @ dense.take(columns[own], 0))[:, 0]
    return total
