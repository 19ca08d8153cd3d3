"""Determinants and eigenvectors of complex matrices, which their real blocks do not give."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...core.tensor import Tensor, any_state, paired, read, wrap
from ...ir.context import context
from ...ir.eager.checks import require_none
from ...ir.eager.value import Value, full, with_derivative
from ...ir.errors import UnsupportedError
from ...ir.primitives.elementwise import absolute, eq, rem, sqrt, where
from ...ir.primitives.memory import iota
from ...ir.primitives.reductions import amax, amin
from ...ir.sizes import Size
from ...ir.types import bool_, int64
from ..creation import eye, tensor
from ..exchange import array_of
from ..factorizations import matrix_axes, row_numbers
from ..floats import negated_where
from ..gathering import pick
from ..iteration import for_each
from ..joining import cat
from ..linalg import matrices
from ..pairs import joined


class Eig(NamedTuple):
    """Eigenvalues in no order, and a column for each."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _with_rule(name: str, result: Tensor, operand: Tensor, rule: Callable[..., Tensor]) -> Tensor:
    """`with_derivative` for complex tensors. The rule gets the cotangent, the operand and the result."""

    def backward(g: Value, x: Value, out: Value) -> Value:
        return any_state(rule(*(paired(wrap(pairs)) for pairs in (g, x, out)))).read()

    return paired(
        wrap(with_derivative(name, any_state(result).read(), [any_state(operand).read()], backward))
    )


def _first_largest(sizes: Value, positions: Value, axis: int) -> Value:
    return amin(where(sizes < amax(sizes, axes=(axis,)), sizes.shape[axis], positions), axes=(axis,))


def _eliminate(k: Size, a: Value, b: Value, is_free: Value, x: Value, y: Value) -> list[Value]:
    """One step of Gauss's on `a + bi`, which swaps no rows. `x + yi` collects the signed pivots."""
    (rows, columns), numbers = matrix_axes(a), row_numbers(a)
    c, d = a.slice(columns, k, 1), b.slice(columns, k, 1)
    row = _first_largest(where(is_free, absolute(c) + absolute(d), -1), numbers, rows)
    p, q, top, top_imag = (pick(part, row, rows) for part in (c, d, a, b))
    is_odd = eq(rem((is_free & (numbers < row)).cast(int64).sum([rows]), 2), 1)
    x, y = (where(eq(numbers, k), negated_where(is_odd, new), old) for new, old in ((p, x), (q, y)))
    unit = absolute(p) + absolute(q)
    c, d, p, q = (where(eq(unit, 0), 0, part / unit) for part in (c, d, p, q))
    size = where(eq(unit, 0), 1, p * p + q * q)
    f, g = (c * p + d * q) / size, (d * p - c * q) / size
    return [a - (f * top - g * top_imag), b - (f * top_imag + g * top), is_free & ~eq(numbers, row), x, y]


def _pivots(A: Tensor) -> Tensor:
    """Numbers whose product is the determinant."""
    a, b = (matrices(part.detach(), "det") for part in (A.real, A.imag))
    column = (*a.shape[:-1], 1)
    start = a, b, full(True, bool_, column), *(full(0, a.dtype, column) for _ in range(2))
    return joined(*map(wrap, for_each(a.shape[-1], _eliminate, *start)[-2:]))[..., 0]


def determinant(A: Tensor, inv: Callable[[Tensor], Tensor]) -> Tensor:
    product = _pivots(A).prod(-1)
    return _with_rule("det", product, A, lambda g, x, out: (g * out.conj())[..., None, None] * inv(x).mH)


def log_determinant(A: Tensor, inv: Callable[[Tensor], Tensor]) -> Tensor:
    """On any branch."""
    total = _pivots(A).log().sum(-1)
    return _with_rule("slogdet", total, A, lambda g, x, out: g[..., None, None] * inv(x).mH)


def _take_longest(k: Size, a: Value, b: Value, x: Value, y: Value, taken: Value) -> list[Value]:
    """One step of Gram and Schmidt's on the columns of `a + bi`. `x + yi` collects the unit vectors."""
    rows, columns = matrix_axes(a)
    squares = (a * a + b * b).sum([rows])
    column = _first_largest(squares, iota(size=a.shape[-1]), columns)
    p, q = (pick(part, column, columns) / sqrt(pick(squares, column, columns)) for part in (a, b))
    f, g = (p * a + q * b).sum([rows]), (p * b - q * a).sum([rows])
    is_due = eq(iota(size=x.shape[-1]), k)
    kept = (where(is_due, new, old) for new, old in ((p, x), (q, y), (column, taken)))
    return [a - (p * f - q * g), b - (p * g + q * f), *kept]


def _with_real_peaks(vectors: Tensor) -> Tensor:
    """Turn each column until its first large element is positive. That settles its phase on every target."""
    sizes = vectors.detach().abs()
    row = (sizes >= 0.7 * sizes.amax(-2, keepdim=True)).byte().argmax(-2, keepdim=True)
    return vectors * vectors.take_along_dim(row, -2).sgn().conj()


def _over_gaps(turns: Tensor, values: Tensor, diagonal: Tensor) -> Tensor:
    """Equal values make a ratio infinite. Only a gradient of 0 survives that."""
    is_diagonal = eye(values.shape[-1], dtype=bool_, device=values.device)
    gaps = (values - values.mT).conj()
    return diagonal.where(is_diagonal, turns / gaps.masked_fill(is_diagonal | (gaps == 0) & (turns == 0), 1))


def _eigh_backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
    vectors, values = out[..., :-1, :], out[..., -1:, :].real
    turns = vectors.mH @ g[..., :-1, :]
    return vectors @ _over_gaps((turns - turns.mH) * 0.5, values, g[..., -1:, :].real) @ vectors.mH


def eigh(A: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Given those of the real blocks, which has each twice. With equal values, not any half will do."""
    if not A.shape[-1]:
        return A.real.sum(-1), A.clone()
    a, b = read(vectors.real), read(vectors.imag)
    start = *(full(0, a.dtype, A.shape) for _ in range(2)), full(0, int64, (*A.shape[:-2], 1, A.shape[-1]))
    x, y, taken = map(wrap, for_each(A.shape[-1], _take_longest, a, b, *start)[2:])
    taken, order = taken.sort(-1)
    both = cat([joined(x, y).take_along_dim(order, -1), values[..., None, :].take_along_dim(taken, -1)], -2)
    both = _with_rule("eigh", both, A, _eigh_backward)
    return both[..., -1, :].real.clone(), _with_real_peaks(both[..., :-1, :])


def eig(A: Tensor, solve: Callable[[Tensor, Tensor], Tensor]) -> Eig:
    def backward(g: Tensor, a: Tensor, out: Tensor) -> Tensor:
        vectors, values = out[..., :-1, :], out[..., -1:, :]
        turns = vectors.mH @ g[..., :-1, :]
        turns = turns - vectors.mH @ (vectors * turns.diagonal(0, -2, -1).real[..., None, :])
        return solve(vectors.mH, _over_gaps(turns, values, g[..., -1:, :]) @ vectors.mH)

    if context.graph:
        raise UnsupportedError("eig cannot be compiled or traced", help="use eigh, or call it outside")
    require_none(read(~A.isfinite()), "eig needs a matrix of finite numbers")
    found, dtype = np.linalg.eig(array_of(A)), A.dtype.to_complex()
    both = tensor(
        np.concatenate([found.eigenvectors, found.eigenvalues[..., None, :]], -2), dtype, device=A.device
    )
    both = _with_rule("eig", both, A.to(dtype), backward)
    values, vectors = both[..., -1, :].clone(), both[..., :-1, :]
    if not A.shape[-1]:
        return Eig(values, vectors.clone())
    peaks = vectors.take_along_dim(vectors.abs().argmax(-2, keepdim=True), -2)
    return Eig(values, vectors * (peaks.sgn().conj() * peaks.detach().sgn()))  # LAPACK keeps these real
