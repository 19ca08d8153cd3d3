"""Elementwise ops on complex numbers."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...core.tensor import Tensor, wrap
from ...core.weak import is_weak
from ...ir.errors import ProgramError
from ...ir.types import DType, complex128, float64, no_complex
from ..creation import as_tensor
from ..gate import involves_complex
from ..masked import Masked, through_masks
from ..pairs import joined
from ..promotion import value_of
from . import formulas
from .formulas import Parts, choose, magnitude
from .making import result_type
from .rules import as_they_are, named, partwise, rule

_LONGEST_PRODUCT = 16  # a higher power goes by the logarithm


def elementwise(formula: Callable[..., Parts | Tensor], *operands: Any) -> Tensor:
    """Like `pointwise`, for a formula of `Parts`."""
    if Masked in map(type, operands):
        return through_masks(partial(elementwise, formula), *operands)
    operands = tuple(as_tensor(x) if isinstance(x, np.ndarray) else x for x in operands)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    # What stands for Python's numbers keeps their digits. Without dimensions, it widens no tensor.
    are_numbers = tensors and all(is_weak(x) and not x.ndim for x in tensors)
    dtype = float64 if are_numbers else result_type(*operands).part
    given = [_parts(x, dtype) for x in operands]
    result = formula(*given)
    return joined(result.real, result.imag, *(x.real for x in given)) if isinstance(result, Parts) else result


def _parts(operand: Any, dtype: DType) -> Parts:
    def tensor(x: Any) -> Tensor:
        return x.to(dtype) if isinstance(x, Tensor) else wrap(value_of(x, dtype))

    if involves_complex([operand]):
        return Parts(tensor(operand.real), tensor(operand.imag))
    return Parts(tensor(operand), tensor(0), True)


def _unary(name: str, formula: Callable[[Parts], Parts | Tensor]) -> None:
    rule(name)(lambda input: elementwise(formula, input))


def _binary(name: str, formula: Callable[[Parts, Parts], Parts | Tensor]) -> None:
    rule(name)(lambda input, other: elementwise(formula, input, other))


_UNARY: dict[str, Callable[[Parts], Parts | Tensor]] = {
    "neg": operator.neg,
    "abs": magnitude,
    "rsqrt": lambda z: formulas.reciprocal(formulas.sqrt(z)),
    "exp2": lambda z: formulas.exp(z.scaled(math.log(2))),
    "log2": lambda z: formulas.log(z).scaled(1 / math.log(2)),
    "log10": lambda z: formulas.log(z).scaled(1 / math.log(10)),
    "cos": lambda z: formulas.cosh(z.times_i()),
    "tan": lambda z: formulas.tanh(z.times_i()).over_i(),
    "asinh": lambda z: formulas.asin(z.times_i()).over_i(),
    "atan": lambda z: formulas.atanh(z.times_i()).over_i(),
    "isnan": lambda z: z.real.isnan() | z.imag.isnan(),
    "isinf": lambda z: z.real.isinf() | z.imag.isinf(),
    "isfinite": lambda z: z.real.isfinite() & z.imag.isfinite(),
    "isreal": lambda z: z.imag == 0,
    "logical_not": Parts.is_zero,
}
for _name in ("angle", "sgn", "reciprocal", "sqrt", "exp", "expm1", "log", "log1p", "sigmoid", "sinc"):
    _unary(_name, getattr(formulas, _name))
for _name in ("sin", "sinh", "cosh", "tanh", "asin", "acos", "acosh", "atanh"):
    _unary(_name, getattr(formulas, _name))
for _name, _formula in _UNARY.items():
    _unary(_name, _formula)


def _equal(x: Parts, y: Parts) -> Tensor:
    return (x.real == y.real) & (x.imag == y.imag)


_binary("mul", operator.mul)
_binary("logaddexp", formulas.logaddexp)
rule("ldexp")(lambda input, other: input * 2.0**other)
_binary("eq", _equal)
_binary("ne", lambda x, y: ~_equal(x, y))
_binary("logical_and", lambda x, y: ~(x.is_zero() | y.is_zero()))
_binary("logical_or", lambda x, y: ~(x.is_zero() & y.is_zero()))
_binary("logical_xor", lambda x, y: x.is_zero() ^ y.is_zero())
as_they_are("square rsub allclose equal")
partwise("nan_to_num", "input")


def _combined(combine: Callable[[Parts, Parts], Parts], input: Any, other: Any, alpha: Any) -> Tensor:
    _require_complex_result(input, other)
    if type(alpha) is int and alpha == 1:
        return elementwise(combine, input, other)
    return elementwise(lambda x, y, factor: combine(x, factor * y), input, other, alpha)


def _require_complex_result(*operands: Any) -> None:
    if not involves_complex(operands):
        raise ProgramError("a complex factor needs complex operands")


@rule("add")
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _combined(operator.add, input, other, alpha)


@rule("sub")
def _sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return _combined(operator.sub, input, other, alpha)


@rule("div")
def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is not None:
        raise no_complex("a rounded division")
    return elementwise(operator.truediv, input, other)


@rule("pow")
def _pow(input: Any, exponent: Any) -> Tensor:
    if type(exponent) in (int, float):
        if exponent in range(-_LONGEST_PRODUCT, _LONGEST_PRODUCT + 1):
            return elementwise(partial(formulas.whole_power, count=int(exponent)), input)
        if abs(exponent) == 0.5:
            return named("sqrt" if exponent > 0 else "rsqrt")(input)  # type: ignore[no-any-return]
    return elementwise(formulas.power, input, exponent)


@rule("float_power")
def _float_power(input: Any, exponent: Any) -> Tensor:
    return _pow(*(x.to(complex128) if isinstance(x, Tensor) else x for x in (input, exponent)))


@rule("addcmul")
def _addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    _require_complex_result(input, tensor1, tensor2)
    return elementwise(lambda x, a, b, v: x + v * a * b, input, tensor1, tensor2, value)


@rule("addcdiv")
def _addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    _require_complex_result(input, tensor1, tensor2)
    return elementwise(lambda x, a, b, v: x + v * a / b, input, tensor1, tensor2, value)


@rule("lerp")
def _lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    def from_nearer_end(x: Parts, y: Parts, w: Parts) -> Parts:
        return choose(magnitude(w) < 0.5, x + w * (y - x), y - (y - x) * (-w).shifted(1))

    return elementwise(from_nearer_end, input, end, weight)


@rule("isclose")
def _isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    if rtol < 0 or atol < 0:
        raise ProgramError(f"tolerances cannot be negative, and got rtol={rtol} and atol={atol}")
    gap = (input - other).abs()
    close = (input == other) | ((gap < math.inf) & (gap <= other.abs() * rtol + atol))
    return close | (input.isnan() & other.isnan()) if equal_nan else close
