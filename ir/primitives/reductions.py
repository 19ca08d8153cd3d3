"""Primitives that combine elements along axes. A reduced axis stays, with size 1."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ..batching import along_axis, over_axes
from ..eager.history import Rule
from ..eager.value import Value
from ..graph import Monoid
from ..layout import inverse_order
from ..sizes import Shape
from ..types import Array, DType, Type, bool_, broadcast_shapes, dtype_of, float32, int64, limits_of
from .define import Op, define, require
from .elementwise import eq, ne, scale, where

Axes = tuple[int, ...]

# NumPy's own sum is slow for short rows and down columns. The faster ways add in order, so only short runs.
_FEW, _LONGEST_ROW, _BRANCHES = 1 << 12, 256, 16

_SUM, _PRODUCT = Monoid("add", lambda dtype: 0), Monoid("mul", lambda dtype: 1)
_MAXIMUM = Monoid("maximum", lambda dtype: limits_of(dtype)[0])
_MINIMUM = Monoid("minimum", lambda dtype: limits_of(dtype)[1])
_define = partial(define, kind="reduction", batch=over_axes)


@lru_cache(maxsize=1 << 10)
def _reduced(op: str, x: Type, *, axes: Axes) -> Type:
    valid = list(axes) == sorted(set(axes)) and all(0 <= a < len(x.shape) for a in axes)
    require(valid, op, "ascending axes of its operand", axes, x)
    require(x.dtype is not bool_ or op in ("amax", "amin"), op, "numbers", x)
    return Type(tuple(1 if a in axes else size for a, size in enumerate(x.shape)), x.dtype)


def _reduction(name: str, monoid: Monoid, evaluate: Callable[..., Any], rule: Rule) -> Op:
    return _define(name, partial(_reduced, name), evaluate, rule, monoid=monoid)


def _sum(x: Array, *, axes: Axes) -> Any:
    if x.dtype.char in "fd" and x.size >= _FEW and x.flags.c_contiguous and axes:
        shape = [1 if a in axes else size for a, size in enumerate(x.shape)]
        count = x.size // math.prod(shape)
        if axes[0] == x.ndim - len(axes):
            rows = x.reshape(-1, count)
            return (np.einsum("ij->i", rows) if count <= _LONGEST_ROW else rows.sum(1)).reshape(shape)
        if axes[-1] == len(axes) - 1 and count < x.size:
            return _sum_rows(x.reshape(count, -1)).reshape(shape)
    if x.dtype.char in "fd" and (total := _over_windows(np.add, x, axes)) is not None:
        return total
    # NumPy sums pairwise only along a contiguous last axis.
    pairwise = x.itemsize > 2 and axes == (x.ndim - 1,) and x.strides[-1] == x.itemsize
    dtype = np.float64 if x.dtype.kind in "fV" and not pairwise else x.dtype
    return np.add.reduce(x, axes, dtype, keepdims=True)


def _sum_rows(x: Array) -> Array:
    """As a tree, whose error grows only with its depth."""
    while len(x) > _BRANCHES:
        whole = len(x) - len(x) % _BRANCHES
        sums = x[:whole].reshape(_BRANCHES, -1).sum(0).reshape(-1, x.shape[1])
        x = sums if whole == len(x) else np.concatenate([sums, x[whole:]])
    return np.asarray(x.sum(0))


def _over_windows(ufunc: np.ufunc, x: Array, axes: Axes) -> Array | None:
    """NumPy would take a call for each short run. Here it takes one for each place in the window."""
    window = [x.shape[a] for a in axes] if x.size >= _FEW else []
    if not 1 < math.prod(window) <= _BRANCHES:
        return None
    moved = np.moveaxis(x, axes, range(len(axes)))
    return np.expand_dims(reduce(ufunc, (moved[place] for place in np.ndindex(*window))), axes)


def _extreme(ufunc: np.ufunc, monoid: Monoid, x: Array, *, axes: Axes) -> Any:
    if (extremes := _over_windows(ufunc, x, axes)) is not None:
        return extremes
    return ufunc.reduce(x, axes, keepdims=True, initial=monoid.identity(dtype_of(x.dtype)))


def _extreme_rule(g: Value, x: Value, out: Value, axes: Axes) -> Value:
    """Ties share the gradient equally."""
    chosen = eq(x, out) | ne(x, x)
    return where(chosen, g / chosen.cast(g.dtype).sum(axes), 0)


def _prod_rule(g: Value, x: Value, axes: Axes) -> Value:
    """The product of the other elements, in a form that survives zeros and can be differentiated again."""
    zero = eq(x, 0)
    count = zero.cast(int64)
    other_zeros = count.sum(axes) - count
    nonzero, zeros = where(zero, 1, x), where(zero, x, 0)
    rest = where(eq(other_zeros, 0), 1, where(eq(other_zeros, 1), zeros.sum(axes) - zeros, 0))
    return scale(g, prod(nonzero, axes=axes) / nonzero * rest)


_reduction("sum", _SUM, _sum, lambda g, types: g.expand(types[0].shape))
prod = _reduction("prod", _PRODUCT, lambda x, *, axes: x.prod(axes, x.dtype, keepdims=True), _prod_rule)
amax = _reduction("amax", _MAXIMUM, partial(_extreme, np.maximum, _MAXIMUM), _extreme_rule)
amin = _reduction("amin", _MINIMUM, partial(_extreme, np.minimum, _MINIMUM), _extreme_rule)


@lru_cache(maxsize=1 << 10)
def _contract_type(x: Type, y: Type, *, axes: Axes, dtype: DType | None = None) -> Type:
    if dtype is not None:
        fits = dtype is float32 and all(z.dtype is dtype or widens(z.dtype, dtype) for z in (x, y))
        require(fits, "contract", "a dtype of float32, and operands that it holds exactly", dtype, x, y)
        x, y = Type(x.shape, dtype), Type(y.shape, dtype)
    require(x.dtype is y.dtype and len(x.shape) == len(y.shape), "contract", "one dtype and rank", x, y)
    return _reduced("contract", Type(broadcast_shapes(x.shape, y.shape), x.dtype), axes=axes)


def widens(source: DType, target: DType) -> bool:
    """Whether a cast makes floats of more bytes, which hold each number exactly."""
    return target.is_floating_point and source is not bool_ and source.itemsize < target.itemsize


class _Matrices(NamedTuple):
    """How an operand becomes a stack of matrices, or the product becomes the result."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    grouped: tuple[int, ...]
    last: int | None = None  # the innermost axis that has more than one element


_Both = tuple[_Matrices, _Matrices]  # for the matrices, and for their transposes


@lru_cache(maxsize=1 << 10)
def _as_matmul(x: tuple[int, ...], y: tuple[int, ...], axes: Axes) -> tuple[_Both, _Both, _Matrices]:
    """Sort the axes into batch, rows, depth and columns. Batch axes stay apart: joining them could copy."""
    shape = np.broadcast_shapes(x, y)
    free = [a for a in range(len(shape)) if a not in axes]
    batch = [a for a in free if x[a] == y[a] != 1]
    rows = [a for a in free if a not in batch and y[a] == 1]
    columns = [a for a in free if a not in batch + rows]

    def operand(own: tuple[int, ...], first: Sequence[int], second: Sequence[int]) -> _Matrices:
        order = [*batch, *first, *second]
        return _Matrices(
            tuple(n if a in axes else own[a] for a, n in enumerate(shape)),
            (*order, *(a for a in free if a not in order)),
            (*(shape[a] for a in batch), *(math.prod(shape[a] for a in group) for group in (first, second))),
            next((a for a in reversed(second) if shape[a] != 1), None),
        )

    order = [*batch, *rows, *columns, *axes]
    result = _Matrices(tuple(1 if a in axes else shape[a] for a in order), inverse_order(order), ())
    left = operand(x, rows, axes), operand(x, axes, rows)
    return left, (operand(y, axes, columns), operand(y, columns, axes)), result


def _matrices(x: Array, forms: _Both) -> Array:
    form, other = forms
    x = x if x.shape == form.shape else np.broadcast_to(x, form.shape)
    # A convolution's windows must be copied, and that is several times faster in long runs.
    runs = [(abs(x.strides[a]), -x.shape[a]) for a in (form.last, other.last) if a is not None]
    if x.size >= _FEW and runs != sorted(runs):
        x = x.transpose(other.order).reshape(other.grouped).mT
    else:
        x = x.transpose(form.order).reshape(form.grouped)
    return x.astype(np.float32) if dtype_of(x.dtype).is_half else x


def _contract(x: Array, y: Array, *, axes: Axes, dtype: DType | None = None) -> Array:
    """One call of `matmul`."""
    if dtype is not None:
        x, y = (z.astype(dtype.numpy, copy=False) for z in (x, y))
    left, right, result = _as_matmul(x.shape, y.shape, axes)
    return (_matrices(x, left) @ _matrices(y, right)).reshape(result.shape).transpose(result.order)


def contract_cotangent(g: Value, other: Value, shape: Shape) -> Value:
    """The cotangent of a contraction's operand of this shape, given the result's and the other operand."""
    axes = tuple(a for a, size in enumerate(shape) if size == 1 and (g.shape[a], other.shape[a]) != (1, 1))
    return contract(g, other, axes=axes).expand(shape)


def _contract_rule(g: Value, other: Value, own: Type) -> Value:
    return contract_cotangent(g, other.cast(g.dtype), own.shape).cast(own.dtype)


# sum(x * y, axes) without the product in between: every matrix product and convolution.
# With a `dtype`, each element is widened to that as it is read.
contract = _define(
    "contract",
    _contract_type,
    _contract,
    lambda g, y, types: _contract_rule(g, y, types[0]),
    lambda g, x, types: _contract_rule(g, x, types[1]),
    monoid=_SUM,
)


def flip(x: Value, axis: int) -> Value:
    return x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1) if x.shape[axis] != 0 else x


def _along(op: str, x: Type, *, axis: int) -> Type:
    require(0 <= axis < len(x.shape) and x.dtype is not bool_, op, "numbers and one of their axes", x, axis)
    return Type(x.shape, int64 if op == "argsort" else x.dtype)


cumsum: Op = define(
    "cumsum",
    partial(_along, "cumsum"),
    lambda x, *, axis: x.cumsum(axis, np.float64 if x.dtype.kind in "fV" else x.dtype),
    lambda g, axis: flip(cumsum(flip(g, axis), axis=axis), axis),
    batch=along_axis,
)
# Stable, with NaN last.
argsort = define(
    "argsort",
    partial(_along, "argsort"),
    lambda x, *, axis: (x.astype(np.float32) if x.dtype.kind == "V" else x).argsort(axis, kind="stable"),
    batch=along_axis,
)
