"""Ops that combine the elements along some dimensions. Their names hide Python's `sum`, `max` and so on."""

import math
from collections.abc import Callable
from typing import Any

from ..core.autocast import SINGLE, SINGLE_ON_GPU
from ..core.tensor import Tensor, read, wrap
from ..ir.context import context
from ..ir.eager.checks import require_none
from ..ir.eager.composite import composite
from ..ir.eager.value import Value, with_derivative
from ..ir.errors import ProgramError, RangeError, UnsupportedError
from ..ir.layout import contiguous
from ..ir.primitives import elementwise as prim
from ..ir.primitives import memory, reductions
from ..ir.sizes import product
from ..ir.types import DType, bool_, int64, limits_of, uint8
from .arguments import axes_of, shape_of
from .arithmetic import clamp
from .convert import to
from .floats import is_nan, sign
from .masked import Masked
from .promotion import as_dtype, floating, value_of, working
from .registry import method, op

Axes = tuple[int, ...]
EXTREMES = {"amax": reductions.amax, "amin": reductions.amin}


def reduce(
    compute: Callable[[Value, Axes], Value],
    input: Tensor,
    dim: Any,
    keepdim: bool,
    dtype: DType | None = None,
) -> Tensor:
    """`compute` gets the value, in float32 if it is of a half type, and keeps the reduced axes."""
    x, dtype = read(input), as_dtype(dtype)
    dtype, rank = dtype or x.dtype, len(x.shape)
    axes = tuple(range(rank) if dim is None or dim in ((), []) else sorted(axes_of(dim, rank)))
    result = compute(x.cast(dtype).cast(working(dtype)), axes)
    result = result.cast(dtype) if result.dtype.is_floating_point else result
    return wrap(
        result if keepdim else result.reshape([n for a, n in enumerate(result.shape) if a not in axes])
    )


def _over(primitive: Callable[..., Value]) -> Callable[[Value, Axes], Value]:
    return lambda x, axes: primitive(x, axes=axes)


def _filled(input: Tensor, dim: Any, neutral: Any) -> Tensor:
    """A masked selection can be reduced in full, with a neutral value in place of what it leaves out."""
    return input.filled(neutral) if isinstance(input, Masked) and dim is None else input


def accumulator(input: Tensor, dtype: DType | None) -> DType:
    return dtype or (own if (own := input.dtype).is_floating_point else int64)


def _count(x: Value, axes: Axes) -> Any:
    return product(map(x.shape.__getitem__, axes))


def require_float(dtype: DType, name: str) -> None:
    if not dtype.is_floating_point:
        raise ProgramError(f"{name} needs floating-point numbers, and got {dtype.name}", help="use .float()")


@op(autocast=SINGLE_ON_GPU, yields=True)
def sum(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The sum along `dim`, or of all elements. Integers and booleans give int64."""
    total = _over(reductions.amax) if dtype is bool_ else Value.sum
    return reduce(total, _filled(input, dim, 0), dim, keepdim, accumulator(input, dtype))


@method(autocast=SINGLE_ON_GPU, yields=True)
def sum_to_size(self: Tensor, *size: Any) -> Tensor:
    """Sum over the dimensions along which `size` would broadcast to this shape."""
    shape = shape_of(size)
    contiguous(shape).expand(self.shape)  # refuses a shape that does not broadcast
    if shape and shape == self.shape:
        return self
    return wrap(value_of(self, accumulator(self, None)).sum_to(shape))


@op(autocast=SINGLE, yields=True)
def prod(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The product along `dim`, or of all elements."""
    total = _over(reductions.amin if dtype is bool_ else reductions.prod)
    return reduce(total, _filled(input, dim, 1), dim, keepdim, accumulator(input, dtype))


def mean_of(x: Value, axes: Axes) -> Value:
    return x.sum(axes) / product(map(x.shape.__getitem__, axes))


@op(yields=True)
def mean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The mean along `dim`, or of all elements."""
    require_float(dtype or input.dtype, "mean")
    if isinstance(input, Masked) and dim is None:
        total = sum(input, dtype=working(dtype or input.dtype)) / sum(input.wide_mask())
        return to(total, dtype or input.dtype)
    return reduce(mean_of, input, dim, keepdim, dtype)


@op(yields=True)
def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance along `dim`. The count is lessened by `correction`, by default 1."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    lost = int(unbiased) if correction is None else correction
    require_float(input.dtype, "var")
    if isinstance(input, Masked) and dim is None:
        return sum((input - mean(input)) ** 2) / clamp(sum(input.wide_mask()) - lost, min=0)

    def compute(x: Value, axes: Axes) -> Value:
        centred, count = x - mean_of(x, axes), _count(x, axes)
        return (centred * centred).sum(axes) / prim.maximum(value_of(count - lost, x.dtype), 0)

    return reduce(compute, input, dim, keepdim)


def root(x: Value, power: float = 2) -> Value:
    """A root whose gradient at zero is zero, as that of PyTorch's norms is."""
    if power == 2 and not (x.step and context.recording):
        return prim.sqrt(x)
    zero = prim.eq(x, 0)
    safe = prim.where(zero, 1, x)
    return prim.where(zero, 0, prim.sqrt(safe) if power == 2 else prim.power(safe, 1 / power))


@op(yields=True)
def std(
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    variance = var(to(input, working(input.dtype)), dim, unbiased, keepdim, correction=correction)
    return wrap(root(read(variance)).cast(input.dtype))


@op(autocast=SINGLE_ON_GPU, yields=True)
def norm(
    input: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The `p`-norm along `dim`, or of all elements."""
    require_float(dtype or input.dtype, "norm")
    p = 2 if p in (None, "fro") else p
    if p == "nuc":
        raise UnsupportedError("norm has no nuclear norm", help="use linalg.matrix_norm")
    if isinstance(p, str):
        raise ProgramError(f'the norm must be a number or "fro", not {p!r}')

    def compute(x: Value, axes: Axes) -> Value:
        if p == 2:
            return root((x * x).sum(axes))
        size = prim.absolute(x)
        if math.isinf(p):
            return (reductions.amax if p > 0 else reductions.amin)(not_empty(size, axes), axes=axes)
        if p in (0, 1):
            return (size if p else prim.where(is_nan(x), 1, sign(size))).sum(axes)
        return root(prim.power(size, p).sum(axes), p)

    return reduce(compute, _filled(input, dim, 0 if p >= 0 else math.inf), dim, keepdim, dtype)


def _extreme(name: str, input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    if isinstance(input, Masked) and dim is None:
        require_none(~read(any(input.mask)), f"{name} of a selection that is empty")

    def compute(x: Value, axes: Axes) -> Value:
        return EXTREMES[name](not_empty(x, axes), axes=axes)

    least, greatest = limits_of(input.dtype)
    return reduce(compute, _filled(input, dim, least if name == "amax" else greatest), dim, keepdim)


def not_empty(x: Value, axes: Axes) -> Value:
    if _count(x, axes) == 0:
        kind = ProgramError if len(axes) == len(x.shape) else RangeError
        raise kind(f"there is no largest or smallest of no elements: the shape is {x.shape}")
    return x


@op(yields=True)
def amax(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The largest values along `dim`. Ties share the gradient."""
    return _extreme("amax", input, dim, keepdim)


@op(yields=True)
def amin(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The smallest values along `dim`. Ties share the gradient."""
    return _extreme("amin", input, dim, keepdim)


def positions_along(x: Value, axis: int) -> Value:
    return memory.iota(size=x.shape[axis]).reshape((x.shape[axis],) + (1,) * (len(x.shape) - axis - 1))


def _truth(extreme: Callable[..., Value], input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    """Unlike other reductions, these take an empty list of dimensions at its word, and keep uint8."""
    each = dim in ((), [])
    result = reduce(lambda x, axes: x if each else extreme(x, axes=axes), input, dim, keepdim or each, bool_)
    return to(result, uint8) if input.dtype is uint8 else result


@op(yields=True)
def any(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero, along `dim` or overall."""
    return _truth(reductions.amax, _filled(input, dim, 0), dim, keepdim)


@op(yields=True)
def all(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero, along `dim` or overall."""
    return _truth(reductions.amin, _filled(input, dim, 1), dim, keepdim)


def finite_peak(x: Value, axes: Axes) -> Value:
    """What to subtract before `exp`. It cancels, so it needs no gradient."""
    peak = reductions.amax(x.with_step(None), axes=axes)
    return prim.where(prim.absolute(peak) < math.inf, peak, 0)


@op(autocast=SINGLE_ON_GPU, yields=True)
def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `dim`, without its overflow."""

    def compute(x: Value, axes: Axes) -> Value:
        peak = finite_peak(x, axes)
        return prim.log(prim.exp(x - peak).sum(axes)) + peak

    return reduce(compute, input, dim, keepdim, floating(input.dtype))


@composite("softmax")
def _softmax(x: Value, *, axes: Axes) -> Value:
    grown = prim.exp(x - reductions.amax(x, axes=axes))
    return grown * (1 / grown.sum(axes))


@composite("softmax_backward")
def softmax_backward(g: Value, out: Value, *, axes: Axes) -> Value:
    return out * (g - (g * out).sum(axes))


def softmax_of(x: Value, axes: Axes) -> Value:
    result = _softmax(x.with_step(None), axes=axes)
    return with_derivative(
        "softmax", result, [x], lambda g, out, axes: softmax_backward(g, out, axes=axes), axes=axes
    )


@composite("log_softmax")
def _log_softmax(x: Value, *, axes: Axes) -> Value:
    shifted = x - reductions.amax(x, axes=axes)
    return shifted - prim.log(prim.exp(shifted).sum(axes))


@composite("log_softmax_backward")
def _log_softmax_backward(g: Value, out: Value, *, axes: Axes) -> Value:
    return g - prim.scale(g.sum(axes), prim.exp(out))


def log_softmax_of(x: Value, axes: Axes) -> Value:
    result = _log_softmax(x.with_step(None), axes=axes)
    return with_derivative(
        "log_softmax", result, [x], lambda g, out, axes: _log_softmax_backward(g, out, axes=axes), axes=axes
    )


@op(autocast=SINGLE_ON_GPU, yields=True)
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `dim`."""
    return reduce(softmax_of, input, dim, True, dtype)


@op(autocast=SINGLE_ON_GPU, yields=True)
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return reduce(log_softmax_of, input, dim, True, dtype)
