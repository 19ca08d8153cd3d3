"""PyTorch's rules for the dtype of a result, and operands as values of that dtype."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from ..core.names import is_pytorchs
from ..core.number import Number
from ..core.tensor import Tensor, not_a_tensor, read, state_of
from ..core.weak import Weak, exact_value, is_weak, is_weak_float
from ..ir.eager.value import Value, literal
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.sizes import Symbolic
from ..ir.types import (
    DType,
    as_element,
    bool_,
    complex128,
    float32,
    float64,
    int8,
    int16,
    int64,
    limits_of,
    no_complex,
    uint8,
)


class _Default:
    """The holder of the default dtype."""

    def __init__(self) -> None:
        self.dtype = float32


default = _Default()
_PYTHON_DTYPES: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}


def as_dtype(given: Any) -> DType | None:
    """A user's argument, for which Python's number types may stand. None stays None."""
    dtype = _PYTHON_DTYPES.get(given, given) if isinstance(given, type) else given
    if not isinstance(dtype, DType | None):
        raise ArgumentTypeError(f"expected a dtype such as compiled_grad.float32, and got {given!r}")
    return dtype


def _category(dtype: DType) -> int:
    return 2 + dtype.is_complex if dtype.part.is_floating_point else int(dtype is not bool_)


def can_cast(source: DType, target: DType) -> bool:
    """Whether a result of the first dtype may be written into a tensor of the second."""
    return _category(source) <= _category(target)


def promote_types(first: DType, second: DType) -> DType:
    """The dtype that arithmetic on tensors of these two gives."""
    if first.is_complex or second.is_complex:
        return promote_types(first.part, second.part).to_complex()
    if first is not second and first.is_half and second.is_half:
        return float32
    if {first, second} == {uint8, int8}:
        return int16
    return max(first, second, key=lambda dtype: (_category(dtype), dtype.itemsize))


def number_dtype(number: Any) -> DType:
    if isinstance(number, bool | np.bool_):
        return bool_
    if isinstance(number, int | np.integer | Symbolic):
        return int64
    if isinstance(number, float | np.floating):
        return default.dtype
    if isinstance(number, complex | np.complexfloating):
        raise no_complex()
    if is_pytorchs(number):
        raise not_a_tensor(number)
    raise ArgumentTypeError(f"expected a tensor or a real number, and got {type(number).__name__}")


def result_type(*operands: Any) -> DType:
    """Tensors with dimensions decide, unless 0-d tensors, and then numbers, are of a higher category.

    A weak float counts as a number.
    """
    return _promoted(*map(_rank_and_dtype, operands))


def _rank_and_dtype(operand: Any) -> tuple[int, DType]:
    if isinstance(operand, Tensor):
        shape, dtype = state_of(operand).type
        return 2 if type(operand) is Weak and is_weak_float(operand) else not shape, dtype
    return 2, number_dtype(operand)


@lru_cache(maxsize=1 << 8)
def _promoted(*operands: tuple[int, DType]) -> DType:
    ranks = ([dtype for its, dtype in operands if its == rank] for rank in range(3))
    return max((reduce(promote_types, dtypes) for dtypes in ranks if dtypes), key=_category)


def stays_weak(operands: Sequence[Any]) -> bool:
    """Whether an elementwise op has a weak operand, and beside those only numbers and 0-d integers."""
    if Weak not in map(type, operands):
        return False
    strong = [x for x in operands if isinstance(x, Tensor) and not is_weak(x)]
    return not any(x.ndim or x.dtype.is_floating_point for x in strong)


def are_numbers(*operands: Any) -> bool:
    """Whether all stand for Python's numbers, and one is a tensor."""
    return Weak in map(type, operands) and all(is_weak(x) for x in operands if isinstance(x, Tensor))


def floating(dtype: DType) -> DType:
    return dtype if dtype.is_floating_point else default.dtype


def working(dtype: DType) -> DType:
    """Half types are computed in float32, and rounded once."""
    return float32 if dtype.is_half else dtype


def value_of(operand: Any, dtype: DType) -> Value:
    if isinstance(operand, Tensor):
        needs_digits = type(operand) is Weak and (dtype is float64 or not dtype.is_floating_point)
        return (exact_value(operand) if needs_digits else read(operand)).cast(dtype)
    if isinstance(operand, Number):
        return read(operand.tensor).cast(dtype)
    number_dtype(operand)
    return literal(operand.item() if isinstance(operand, np.generic) else operand, dtype)


def require_range(low: Any, high: Any, dtype: DType) -> None:
    """Refuse numbers that `dtype` would wrap or make infinite. As in PyTorch, -1 may stand for 255."""
    least, greatest = limits_of(dtype)
    if dtype.is_floating_point:
        fits = all(math.isfinite(as_element(x, dtype)) or not math.isfinite(x) for x in (low, high))
    else:
        fits = dtype is bool_ or ((least or -greatest) <= low and high <= greatest)
    if not fits:
        numbers = low if low is high or low == high else f"the numbers from {low} to {high}"
        raise ProgramError(f"{numbers} cannot be converted to {dtype.name} without overflow")


def element_of(operand: Any, dtype: DType) -> Value:
    """Like `value_of`, for a number that is stored as it is."""
    if type(operand) in (int, float) and operand not in (0, 1):
        require_range(operand, operand, dtype)
    return value_of(operand, dtype)
