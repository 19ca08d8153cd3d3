"""Running totals along a dimension, and their inverse, differences."""

import math
from collections.abc import Callable
from typing import Any

from ..core.autocast import SINGLE_ON_GPU
from ..core.tensor import Tensor, read, wrap
from ..ir.eager.value import Value
from ..ir.errors import ProgramError
from ..ir.primitives import elementwise as prim
from ..ir.primitives import reductions
from ..ir.types import DType, bool_, float64
from ..passes.doubling import scan
from .arguments import axis_of
from .extremes import Selection
from .floats import is_nan
from .gathering import pick
from .indexing import at_least_1d
from .joining import cat
from .math import logaddexp
from .promotion import value_of, working
from .reductions import accumulator, positions_along, require_float, sum
from .registry import function, op
from .views import narrow


@op(inplace=True, autocast=SINGLE_ON_GPU, yields=True)
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sum along `dim`."""
    x = at_least_1d(value_of(input, accumulator(input, dtype)))
    return wrap(reductions.cumsum(x, axis=axis_of(dim, input.ndim)).reshape(input.shape))


@op(inplace=True, autocast=SINGLE_ON_GPU, yields=True)
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running product along `dim`."""
    dtype = accumulator(input, dtype)
    # The product of a stretch in the middle can overflow where no running product does.
    x = at_least_1d(value_of(input, dtype)).cast(float64 if dtype.is_floating_point else dtype)
    return wrap(scan(prim.mul, x, axis_of(dim, input.ndim)).cast(dtype).reshape(input.shape))


@op(yields=True)
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(x)))` along `dim`, without its overflow."""

    def combine(x: Value, y: Value) -> Value:
        """Two terms that are both absent have no gradient, where `logaddexp`'s would be NaN."""
        return prim.where(prim.eq(x, -math.inf), y, logaddexp(x, y))

    require_float(input.dtype, "logcumsumexp")
    x = at_least_1d(value_of(input, working(input.dtype)))
    return wrap(scan(combine, x, axis_of(dim, input.ndim)).cast(input.dtype).reshape(input.shape))


def _running_extreme(extreme: Callable[[Value, Value], Value], input: Tensor, dim: int) -> Selection:
    x, axis = at_least_1d(read(input)), axis_of(dim, input.ndim)
    is_record = prim.eq(x, scan(extreme, x.with_step(None), axis)) | is_nan(x)
    index = scan(prim.maximum, prim.where(is_record, positions_along(x, axis), 0), axis)
    return Selection(wrap(pick(x, index, axis).reshape(input.shape)), wrap(index.reshape(input.shape)))


@op(yields=True)
def cummax(input: Tensor, dim: int) -> Selection:
    """The running maximum along `dim`, and the index where each was found."""
    return _running_extreme(prim.maximum, input, dim)


@op(yields=True)
def cummin(input: Tensor, dim: int) -> Selection:
    """The running minimum along `dim`, and the index where each was found."""
    return _running_extreme(prim.minimum, input, dim)


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All but the last, and all but the first."""
    length = max(x.size(dim) - 1, 0)
    return narrow(x, dim, 0, length), narrow(x, dim, x.size(dim) - length, length)


@op(yields=True)
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Each element less the one before it along `dim`, `n` times over."""
    if n < 0 or not input.ndim:
        raise ProgramError(f"there is no difference of order {n} of a tensor of shape {tuple(input.shape)}")
    parts = [part for part in (prepend, input, append) if part is not None]
    result = input if n == 0 or len(parts) == 1 else cat(parts, dim)
    for _ in range(n):
        before, after = _neighbours(result, dim)
        result = after ^ before if result.dtype is bool_ else after - before
    return result if n else wrap(read(input))


def _trapezoids(y: Tensor, x: Tensor | None, dx: Any, dim: int) -> Tensor:
    axis = axis_of(dim, y.ndim)
    if x is not None:
        if dx is not None or (x.ndim == 1 and x.shape[0] != y.shape[axis]):
            shapes = f"{tuple(x.shape)} for dimension {dim} of {tuple(y.shape)}"
            raise ProgramError(
                f"the trapezoid rule needs dx or one x for each y, and got x of shape {shapes}"
            )
        x = x.reshape(-1, *[1] * (y.ndim - axis - 1)) if x.ndim == 1 else x
        dx = diff(x[(None,) * (y.ndim - x.ndim)], dim=axis)
    left, right = _neighbours(y, axis)
    return (left + right) * (1 if dx is None else dx) / 2


@function("trapz", yields=True)
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Any = None, dim: int = -1) -> Tensor:
    """The integral along `dim` by the trapezoid rule, at the points `x` or `dx` apart."""
    return sum(_trapezoids(y, x, dx, dim), axis_of(dim, y.ndim))


@function(yields=True)
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Any = None, dim: int = -1) -> Tensor:
    """The running integral along `dim`, by the trapezoid rule."""
    return cumsum(_trapezoids(y, x, dx, dim), axis_of(dim, y.ndim))
