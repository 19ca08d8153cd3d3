"""Signs, rounding, infinities and NaN."""

import math

import ml_dtypes

from ..core.tensor import Tensor
from ..ir.eager.value import Value, full
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.primitives import elementwise as prim
from ..ir.types import DType, bool_, limits_of
from .pointwise import Compute, binary, differentiated, pointwise, unary
from .promotion import default, value_of
from .registry import FUNCTIONS, op


class finfo:
    """The limits of a floating-point dtype."""

    def __init__(self, type: DType | None = None) -> None:
        dtype = default.dtype if type is None or type is float else type.part  # type: ignore[comparison-overlap]
        if not dtype.is_floating_point:
            raise ArgumentTypeError(f"finfo needs a floating-point dtype, not {dtype.name}", help="use iinfo")
        info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        self.dtype, self.bits = dtype.name, 8 * dtype.itemsize
        self.min, self.max, self.eps = float(info.min), float(info.max), float(info.eps)
        self.tiny = self.smallest_normal = float(info.tiny)
        self.resolution = 10.0 ** -int(info.precision)

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, dtype={self.dtype})"


class iinfo:
    """The limits of an integer dtype."""

    def __init__(self, type: DType) -> None:
        if type.part.is_floating_point or type is bool_:
            raise ArgumentTypeError(f"iinfo needs an integer dtype, not {type.name}", help="use finfo")
        self.dtype, self.bits = type.name, 8 * type.itemsize
        self.min, self.max = map(int, limits_of(type))

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"


FUNCTIONS.update(finfo=finfo, iinfo=iinfo)


def zero_gradient(g: Value) -> Value:
    return prim.where(full(False, bool_), g, 0)


def is_nan(x: Value) -> Value:
    return prim.ne(x, x)


def is_infinite(x: Value) -> Value:
    return prim.eq(prim.absolute(x), math.inf)


def signbit(x: Value) -> Value:
    """Only a reciprocal tells the two zeros apart."""
    return (x < 0) | (1 / x < 0)


def negated_where(condition: Value, x: Value) -> Value:
    return prim.where(condition, -x, x)


@differentiated(zero_gradient)
def sign(x: Value) -> Value:
    return x if x.dtype is bool_ else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


@differentiated(zero_gradient)
def angle(x: Value) -> Value:
    return prim.where(is_nan(x), x, (x < 0).cast(x.dtype) * math.pi)


def _copysign_rule(g: Value, x: Value, y: Value) -> Value:
    """The result over `x`, which is not a number unless `x` is finite."""
    return prim.scale(
        g, prim.where(prim.absolute(x) < math.inf, sign(negated_where(signbit(y), x)), math.nan)
    )


@differentiated(_copysign_rule, zero_gradient)
def copysign(x: Value, y: Value) -> Value:
    return negated_where(signbit(y), prim.absolute(x))


def _rounding(round: Compute) -> Compute:
    return lambda x: round(x) if x.dtype.is_floating_point else x


@op(inplace=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """To the nearest integer, or to `decimals` places. Halves go to the even one."""
    if decimals and not input.dtype.is_floating_point:
        raise ProgramError(f"only floating-point numbers can be rounded to decimals, not {input.dtype.name}")

    def to_decimals(x: Value) -> Value:
        scale = 10.0 ** abs(decimals)
        return prim.round_even(x * scale) / scale if decimals > 0 else prim.round_even(x / scale) * scale

    return pointwise(to_decimals if decimals else _rounding(prim.round_even), input)


@op(inplace=True)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN, by default with 0, and infinities, by default with the extreme finite numbers."""

    def replace(x: Value) -> Value:
        if not x.dtype.is_floating_point:
            return x
        largest = finfo(input.dtype).max
        high = value_of(largest if posinf is None else posinf, x.dtype)
        low = value_of(-largest if neginf is None else neginf, x.dtype)
        finite = prim.where(is_infinite(x), prim.where(x > 0, high, low), x)
        return prim.where(is_nan(x), value_of(0 if nan is None else nan, x.dtype), finite)

    return pointwise(replace, input)


op(inplace=True, doc="-1, 0 or 1, by the sign.")(unary(sign, to_float=False))
op(inplace=True, doc="`x / abs(x)`, and 0 at 0.")(unary(sign, "sgn", to_float=False))
op(doc="The angle from the positive real axis, from -pi to pi.")(unary(angle))
op(doc="Where the imaginary part is 0.")(unary(lambda x: full(True, bool_, x.shape), "isreal"))
op(inplace=True, doc="Rounded down.")(unary(_rounding(prim.floor), "floor", to_float=False))
op(inplace=True, doc="Rounded up.")(unary(_rounding(lambda x: -prim.floor(-x)), "ceil", to_float=False))
op("fix", inplace=True, doc="Rounded towards zero.")(unary(_rounding(prim.trunc), "trunc", to_float=False))
op(inplace=True, doc="`x - trunc(x)`.")(unary(lambda x: x - prim.trunc(x), "frac", to_float=False))
op(doc="Where the sign bit is set, as it is in -0.0.")(unary(signbit))
op(inplace=True, doc="The magnitude of `input` with the sign of `other`.")(binary(copysign, to_float=True))

isnan = op(doc="Where an element is NaN.")(unary(is_nan, "isnan"))
op(doc="Where an element is infinite.")(unary(is_infinite, "isinf"))
op(doc="Where an element is neither infinite nor NaN.")(
    unary(lambda x: prim.absolute(x) < math.inf, "isfinite")
)
op(doc="Where an element is plus infinity.")(unary(lambda x: prim.eq(x, math.inf), "isposinf"))
op(doc="Where an element is minus infinity.")(unary(lambda x: prim.eq(x, -math.inf), "isneginf"))

op(doc="Like `maximum`, but a NaN loses.")(
    binary(lambda x, y: prim.where((x >= y) | is_nan(y), x, y), "fmax")
)
op(doc="Like `minimum`, but a NaN loses.")(
    binary(lambda x, y: prim.where((x <= y) | is_nan(y), x, y), "fmin")
)


@op(inplace=True)
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 below zero, 1 above it, and `values` at zero."""
    return pointwise(lambda x, y: prim.where(prim.eq(x, 0), y, (x > 0).cast(x.dtype)), input, values)
