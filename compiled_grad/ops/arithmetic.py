"""Elementwise arithmetic, and choices between elements."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, overload

from ..core.autocast import SINGLE_ON_GPU, WIDEST_ON_GPU
from ..core.tensor import Tensor, read, wrap
from ..ir.eager.checks import require_divisor, require_none
from ..ir.eager.value import Literal, Value, apply, full, with_derivative
from ..ir.errors import ArgumentError, ProgramError
from ..ir.primitives import elementwise as prim
from ..ir.types import DType, bool_, float64, int64
from .indexing import nonzero
from .masked import Masked, through_masks
from .pointwise import (
    Compute,
    binary,
    differentiated,
    install_operator,
    on_rounded,
    pointwise,
    result_order,
    unary,
)
from .promotion import are_numbers, element_of, require_range, result_type, stays_weak, value_of
from .registry import function, op
from .yielding import weak


def times(alpha: Any, x: Value) -> Value:
    return x if type(alpha) is int and alpha == 1 else _multiply(x, value_of(alpha, x.dtype))


def _multiply(x: Value, y: Value) -> Value:
    return apply("and" if x.dtype is bool_ else "mul", x, y)


def plus(x: Value, y: Value) -> Value:
    return apply("or" if x.dtype is bool_ else "add", x, y)


def _weighted(combine: Compute, alpha: Any) -> Compute:
    """With the second operand times `alpha`."""
    return combine if type(alpha) is int and alpha == 1 else partial(_with_weight, combine, alpha)


def _with_weight(combine: Compute, alpha: Any, x: Value, y: Value) -> Value:
    if isinstance(alpha, float) and not y.dtype.is_floating_point:
        raise ProgramError(f"for {y.dtype.name} operands alpha must be an integer, not {alpha}")
    return combine(x, times(alpha, y))


def _counting(*operands: Any) -> DType | None:
    """Python's truth values add up as integers."""
    return int64 if are_numbers(*operands) and result_type(*operands) is bool_ else None


@op(inplace=True)
def add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    """`input + alpha * other`."""
    return pointwise(_weighted(plus, alpha), input, other, dtype=_counting(input, other))


@op("subtract", inplace=True)
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    """`input - alpha * other`."""
    return pointwise(_weighted(prim.sub, alpha), input, other, dtype=_counting(input, other))


def _divisor(y: Value) -> Value:
    if not y.dtype.is_floating_point and not (isinstance(y, Literal) and y.number != 0):
        require_divisor(y)
    return y


def _signs_differ(rest: Value, y: Value) -> Value:
    return prim.ne(rest, 0) & ((rest < 0) ^ (y < 0))


@differentiated(lambda g: g, lambda g, x, y: prim.scale(g, -floor_quotient(x, y)))
def _remainder(x: Value, y: Value) -> Value:
    rest = prim.rem(x, _divisor(y))
    return prim.where(_signs_differ(rest, y), rest + y, rest)


def floor_quotient(x: Value, y: Value) -> Value:
    rest = prim.rem(x, _divisor(y))
    borrow = _signs_differ(rest, y).cast(x.dtype)
    if not x.dtype.is_floating_point:
        return x / y - borrow
    # floor(x / y) would be one too large where the quotient rounds up to an integer.
    return prim.where(prim.eq(y, 0), prim.floor(x / y), prim.round_even((x - rest) / y) - borrow)


def _truncating_divide(x: Value, y: Value) -> Value:
    return prim.trunc(x / y) if x.dtype.is_floating_point else x / _divisor(y)


@op("divide", "true_divide", inplace=True)
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    """The true quotient, or one that is rounded by "floor" or "trunc"."""
    modes = {None: prim.div, "floor": floor_quotient, "trunc": _truncating_divide}
    if rounding_mode not in modes:
        raise ProgramError(f'rounding_mode must be None, "trunc" or "floor", not {rounding_mode!r}')
    return pointwise(modes[rounding_mode], input, other, to_float=rounding_mode is None)


def _power(x: Value, y: Value) -> Value:
    exponent = y.number if isinstance(y, Literal) else None
    if isinstance(exponent, int | float):
        if exponent in (1, 2, 3, 4) or not x.dtype.is_floating_point:
            return _repeated_product(x, int(exponent))
        if exponent in (0.5, -0.5, -1, -2):
            return prim.sqrt(x) if exponent == 0.5 else 1 / _power(x, Literal(-exponent, x.dtype))
    if x.dtype.is_floating_point:
        return prim.power(x, y)
    result, square = full(1, x.dtype), x
    for bit in range(8 * x.dtype.itemsize - x.dtype.is_signed):
        result, square = prim.where(prim.ne(y >> bit & 1, 0), result * square, result), square * square
    return prim.where((y < 0) & prim.ne(prim.absolute(x), 1), 0, result)


def _repeated_product(x: Value, count: int) -> Value:
    if count < 0:
        raise ProgramError("integers to negative integer powers are not allowed")
    if count < 2:
        return _multiply(x, full(1, x.dtype)) if count else full(1, x.dtype, x.shape)
    if count == 2 and x.dtype.is_floating_point:
        return with_derivative("square", x * x, [x], lambda g, x: prim.scale(g, 2 * x))
    half = _repeated_product(x, count // 2) if count > 3 else x
    return half * half * x if count % 2 else half * half


def _pythons_power(x: Value, y: Value) -> Value:
    """Python would give a float or an integer by the exponent's sign, and a graph has one dtype for both."""
    if not (x.dtype.is_floating_point or isinstance(y, Literal)):
        message = "an integer to a negative power is a float: make the base one, as in `2.0 ** -t`"
        require_none((y < 0) & prim.ne(prim.absolute(x), 1), message)
    return _power(x, y)


@op(inplace=True, autocast=SINGLE_ON_GPU)
def pow(input: Any, exponent: Any) -> Tensor:
    """Each element to the power `exponent`."""
    if are_numbers(input, exponent):
        return pointwise(_pythons_power, input, exponent, to_float=type(exponent) is int and exponent < 0)
    return pointwise(_power, input, exponent)


@op(inplace=True)
def remainder(input: Any, other: Any) -> Tensor:
    """The remainder with the sign of the divisor, as for `%`."""
    return on_rounded(_remainder, input, other)


@op(inplace=True)
def fmod(input: Any, other: Any) -> Tensor:
    """The remainder with the sign of the dividend."""
    return on_rounded(lambda x, y: prim.rem(x, _divisor(y)), input, other)


mul = op("multiply", inplace=True, doc="`input * other`.")(binary(_multiply, "mul"))
floor_divide = op(inplace=True, doc="The quotient, rounded down.")(binary(floor_quotient, "floor_divide"))
maximum = op(doc="The larger of each pair. A NaN wins.")(binary(prim.maximum, "maximum"))
minimum = op(doc="The smaller of each pair. A NaN wins.")(binary(prim.minimum, "minimum"))
op("negative", "__neg__", inplace=True, doc="`-input`.")(unary(prim.neg, "neg", to_float=False))
op("absolute", "__abs__", inplace=True, doc="The magnitude.")(unary(prim.absolute, "abs", to_float=False))
op("__invert__", inplace=True, doc="`~input`, for integers and booleans.")(
    unary(operator.invert, "bitwise_not", to_float=False)
)


@op(inplace=True)
def square(input: Tensor) -> Tensor:
    """Each element times itself."""
    return pow(input, 2)


@function()
def rsub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@op("__pos__")
def positive(input: Tensor) -> Tensor:
    """The tensor itself."""
    return input


_OPERATORS: dict[str, Callable[[Any, Any], Tensor]] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "truediv": div,
    "floordiv": floor_divide,
    "mod": remainder,
    "pow": pow,
    "and": op(inplace=True, doc="`input & other`.")(binary(prim.bit_and, "bitwise_and")),
    "or": op(inplace=True, doc="`input | other`.")(binary(prim.bit_or, "bitwise_or")),
    "xor": op(inplace=True, doc="`input ^ other`.")(binary(prim.bit_xor, "bitwise_xor")),
    "lshift": op(inplace=True, doc="`input << other`.")(binary(prim.shift_left, "bitwise_left_shift")),
    "rshift": op(inplace=True, doc="`input >> other`.")(binary(prim.shift_right, "bitwise_right_shift")),
}
for _name, _compute in _OPERATORS.items():
    install_operator(_name, _compute)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Any, other: Any) -> Tensor: ...
@function()
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where the condition holds, and `other` elsewhere. With only a condition, its indices."""
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    operands = (condition, input, other)
    if any(isinstance(x, Masked) for x in operands):
        return through_masks(where, *operands)
    dtype = result_type(input, other)
    is_number = stays_weak(operands)
    dtype = float64 if is_number and dtype.is_floating_point else dtype
    convert = value_of if dtype.is_floating_point else element_of  # a float may overflow to infinity
    result = prim.where(read(condition), convert(input, dtype), convert(other, dtype))
    return weak(result) if is_number else wrap(result, result_order(result.shape, operands))


def _where(self: Tensor, condition: Tensor, other: Any) -> Tensor:
    """This tensor where the condition holds, and `other` elsewhere."""
    return where(condition, self, other)


Tensor.where = _where  # type: ignore[method-assign, assignment]


def _bounded(choose: Compute, x: Value, bound: Value) -> Value:
    """Backward needs only masks, so `clamp_` overwrites nothing that it needs."""
    if not (x.step or bound.step):
        return choose(x, bound)
    low, high = (bound, x) if choose is prim.maximum else (x, bound)
    kept, moved = x.step and low <= high, bound.step and high < low
    rules = (lambda g, kept: prim.where(kept, g, 0)), (lambda g, moved: prim.where(moved, g, 0))
    result = choose(x.with_step(None), bound.with_step(None))
    return with_derivative("clamp", result, [x, bound], *rules, kept=kept, moved=moved)


@op("clip", inplace=True)
def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Each element, kept between `min` and `max`.

    Unlike `maximum`, this passes on all of the gradient at a bound.
    """
    if min is None and max is None:
        raise ArgumentError("clamp needs min, max or both")

    def compute(x: Value, *bounds: Value) -> Value:
        for bound in (min, max):
            if type(bound) is int:
                require_range(bound, bound, x.dtype)
        if min is not None:
            x = _bounded(prim.maximum, x, bounds[0])
        if max is not None:
            x = _bounded(prim.minimum, x, bounds[-1])
        return x

    return pointwise(compute, input, *(bound for bound in (min, max) if bound is not None))


@op(inplace=True)
def clamp_min(input: Tensor, min: Any) -> Tensor:
    """Each element, or `min` if that is larger."""
    return clamp(input, min)


@op(inplace=True)
def clamp_max(input: Tensor, max: Any) -> Tensor:
    """Each element, or `max` if that is smaller."""
    return clamp(input, None, max)


@op(inplace=True, autocast=WIDEST_ON_GPU)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return pointwise(lambda x, a, b: x + times(value, a) * b, input, tensor1, tensor2)


@op(inplace=True, autocast=WIDEST_ON_GPU)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    return pointwise(lambda x, a, b: x + times(value, a) / b, input, tensor1, tensor2, to_float=True)


@op(inplace=True)
def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    """`input + weight * (end - input)`."""

    def compute(x: Value, y: Value, w: Value) -> Value:
        """From the nearer end, so that both are met exactly."""
        return prim.where(prim.absolute(w) < 0.5, x + w * (y - x), y - (y - x) * (1 - w))

    return pointwise(compute, input, end, weight)
