"""Elementwise primitives. Operands broadcast as in NumPy, and share one dtype."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from ..batching import broadcasting
from ..eager.blocks import blockwise
from ..eager.history import Rule
from ..eager.value import Value, full
from ..graph import COSTLY
from ..types import DTYPES, Array, DType, Type, bool_, broadcast_shapes, require_real
from .define import Op, define, require

ANY = ("any dtype", set(DTYPES.values()))
NUMBERS = ("numbers", ANY[1] - {bool_})
FLOATS = ("floating-point numbers", {dtype for dtype in ANY[1] if dtype.is_floating_point})
BITS = ("integers or booleans", ANY[1] - FLOATS[1])
INTEGERS = ("integers", BITS[1] - {bool_})

_define = partial(define, kind="elementwise", batch=broadcasting)


def _elementwise(
    name: str,
    arity: int,
    accepts: tuple[str, set[DType]],
    evaluate: Callable[..., Any],
    *rules: Rule,
    result: DType | None = None,
    **traits: Any,
) -> Op:
    @lru_cache(maxsize=1 << 10)
    def infer(*types: Type) -> Type:
        require(len(types) == arity, name, f"{arity} operands", len(types))
        require(len({t.dtype for t in types}) == 1, name, "operands of one dtype", *types)
        require(types[0].dtype in accepts[1], name, accepts[0], *types)
        return Type(broadcast_shapes(*(t.shape for t in types)), result or types[0].dtype)

    return _define(name, infer, evaluate, *rules, **traits)


def _division(name: str, evaluate: Callable[..., Any], *rules: Rule) -> Op:
    """For integers it rounds towards zero, and gives 0 for a zero divisor."""
    return _elementwise(name, 2, NUMBERS, evaluate, *rules, cost=COSTLY, first_checked=1)


def _transcendental(name: str, evaluate: Callable[..., Any], *rules: Rule) -> Op:
    rules = (blockwise(rules[0]),) if len(rules) == 1 else rules
    return _elementwise(name, len(rules), FLOATS, evaluate, *rules, cost=COSTLY, is_exact=False)


def _scale(g: Array, factor: Array) -> Array:
    result = g * factor
    has_nan = result.size and math.isnan(result.item(result.argmax()))  # a NaN counts as the largest
    return np.where(g == 0, 0, result) if has_nan else result


def _divide(x: Array, y: Array) -> Array:
    return x / y if x.dtype.kind not in "iu" else (x - np.fmod(x, y)) // y


def _power(x: Array, y: Array) -> Array:
    # For some layouts NumPy takes `** 0.5` as a square root, which differs at -0 and minus infinity.
    root = y == 0.5
    return np.power(np.where(root & np.isin(x, (0, -np.inf)), abs(x), x) if root.any() else x, y)


_ERF_STEPS = 1 << 12  # of the table, in each unit


@cache
def _erf_table() -> tuple[Array, Array]:
    """The function and its slope. Beyond 4 it is 1 in float32."""
    points = np.arange(4 * _ERF_STEPS + 1) / _ERF_STEPS
    slopes = np.exp(-points * points) * (2 / math.sqrt(math.pi))
    return _erf(points).astype(np.float32), slopes.astype(np.float32)


def _erf(x: Array) -> Array:
    """NumPy has none, and Python's takes a call for each element, so narrow types step from a table."""
    if x.dtype == np.float64:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)
    x = x.astype(np.float32, copy=False)
    size = np.minimum(abs(x), 4)
    place = np.rint(size * _ERF_STEPS)
    index, point = place.astype(np.intp), place / _ERF_STEPS
    value, slope = (column.take(index, mode="clip") for column in _erf_table())
    step = size - point
    return np.asarray(np.copysign(value + slope * step * (1 - point * step), x))


def _zero(g: Value) -> Value:
    return where(full(False, bool_), g, 0)  # a function of g, so that it has history when g has


def _share(g: Value, x: Value, y: Value) -> Value:
    """x's part of the gradient of max(x, y): half, on a tie."""
    return where(x < y, 0, where(eq(x, y), g * 0.5, g))


# `g * factor`, but zero where g is zero, even if the factor is infinite or NaN.
scale: Op = _elementwise("scale", 2, FLOATS, _scale, lambda g, y: scale(g, y), lambda g, x: scale(g, x))

add = _elementwise("add", 2, NUMBERS, np.add, lambda g: g, lambda g: g)
sub = _elementwise("sub", 2, NUMBERS, np.subtract, lambda g: g, lambda g: -g)
mul = _elementwise("mul", 2, NUMBERS, np.multiply, lambda g, y: scale(g, y), lambda g, x: scale(g, x))
div = _division("div", _divide, lambda g, y: scale(g, 1 / y), lambda g, x, y: scale(g, -(x / y) / y))
rem = _division("rem", np.fmod, lambda g: g, lambda g, x, y: scale(g, -trunc(x / y)))
maximum = _elementwise("maximum", 2, ANY, np.maximum, _share, lambda g, x, y: _share(g, y, x))
minimum = _elementwise(
    "minimum", 2, ANY, np.minimum, lambda g, x, y: _share(g, -x, -y), lambda g, x, y: _share(g, -y, -x)
)
power: Op = _transcendental(
    "pow",
    _power,
    lambda g, x, y: scale(g, where(eq(y, 0), 0, y * power(x, y - 1))),
    lambda g, x, y, out: scale(g, where(eq(x, 0) & (y >= 0), 0, out * log(x))),
)

neg = _elementwise("neg", 1, NUMBERS, np.negative, lambda g: -g)
absolute = _elementwise("abs", 1, NUMBERS, np.abs, lambda g, x: where(x > 0, g, where(x < 0, -g, 0)))
floor = _elementwise("floor", 1, FLOATS, np.floor, _zero)
trunc: Op = _elementwise("trunc", 1, FLOATS, np.trunc, _zero)
round_even = _elementwise("round", 1, FLOATS, np.rint, _zero)
sqrt = _elementwise("sqrt", 1, FLOATS, np.sqrt, lambda g, out: scale(g, 0.5 / out), cost=COSTLY)
exp = _transcendental("exp", np.exp, lambda g, out: scale(g, out))
expm1 = _transcendental("expm1", np.expm1, lambda g, out: scale(g, out + 1))
log: Op = _transcendental("log", np.log, lambda g, x: scale(g, 1 / x))
log1p = _transcendental("log1p", np.log1p, lambda g, x: scale(g, 1 / (x + 1)))
sin = _transcendental("sin", np.sin, lambda g, x: scale(g, cos(x)))
cos: Op = _transcendental("cos", np.cos, lambda g, x: scale(g, -sin(x)))
atan = _transcendental("atan", np.arctan, lambda g, x: scale(g, 1 / (1 + x * x)))
tanh = _transcendental("tanh", np.tanh, lambda g, out: scale(g, 1 - out * out))
erf = _transcendental("erf", _erf, lambda g, x: scale(g, exp(-x * x) * (2 / math.sqrt(math.pi))))

eq: Op = _elementwise("eq", 2, ANY, np.equal, result=bool_)
ne = _elementwise("ne", 2, ANY, np.not_equal, result=bool_)
lt = _elementwise("lt", 2, ANY, np.less, result=bool_)
le = _elementwise("le", 2, ANY, np.less_equal, result=bool_)
bit_and = _elementwise("and", 2, BITS, np.bitwise_and)
bit_or = _elementwise("or", 2, BITS, np.bitwise_or)
bit_xor = _elementwise("xor", 2, BITS, np.bitwise_xor)
shift_left = _elementwise("shl", 2, INTEGERS, np.left_shift)
shift_right = _elementwise("shr", 2, INTEGERS, np.right_shift)


@lru_cache(maxsize=1 << 10)
def _where_type(condition: Type, x: Type, y: Type) -> Type:
    require(condition.dtype is bool_, "where", "a boolean condition", condition)
    require(x.dtype is y.dtype, "where", "choices of one dtype", x, y)
    return Type(broadcast_shapes(condition.shape, x.shape, y.shape), x.dtype)


def _where(condition: Array, x: Array, y: Array) -> Array:
    """NumPy branches on each element, which on a large and irregular mask is slower than masking bits."""
    if condition.size < 1 << 13:
        return np.where(condition, x, y)
    chosen, other = x.view(f"i{x.itemsize}"), y.view(f"i{y.itemsize}")
    bits: Array = (chosen ^ other) * condition
    bits ^= other
    return bits.view(x.dtype)


where: Op = _define(
    "where",
    _where_type,
    _where,
    None,
    lambda g, x: where(x, g, 0),
    lambda g, x: where(x, 0, g),
    takes_halves=True,
)


def _cast(x: Array, *, dtype: DType) -> Array:
    if x.dtype.kind in "fV" and dtype in INTEGERS[1]:
        # C leaves floats that do not fit undefined. Every target saturates them to int64, which then wraps.
        x = x.astype(np.float64)
        x = np.where(x >= 2.0**63, 2**63 - 1, np.nan_to_num(x).clip(-(2.0**63)).astype(np.int64))
    if dtype.is_half:  # through float32, as in a kernel and in PyTorch
        x = x.astype(np.float32, copy=False)
    return x.astype(dtype.numpy)


cast = _define(
    "cast",
    lambda x, *, dtype: Type(x.shape, require_real(dtype)),
    _cast,
    lambda g, types: g.cast(types[0].dtype),
    takes_halves=True,
)
