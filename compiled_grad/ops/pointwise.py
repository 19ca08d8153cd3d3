"""What all elementwise ops share: promotion, half types, masked selections and the strides of the result."""

import functools
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from ..core.number import Number
from ..core.tensor import Tensor, not_a_tensor, state_of, wrap
from ..core.weak import Weak, is_weak
from ..ir.eager.history import Rule
from ..ir.eager.value import Value, with_derivative
from ..ir.sizes import Symbolic
from ..ir.types import DType, float64
from .anomalies import watched
from .creation import as_tensor
from .formats import order_like
from .masked import Masked, through_masks
from .promotion import floating, result_type, stays_weak, value_of, working
from .registry import in_place
from .yielding import weak

Compute = Callable[..., Value]
_IS_CONTIGUOUS = attrgetter("is_contiguous")


def pointwise(compute: Compute, *operands: Any, to_float: bool = False, dtype: DType | None = None) -> Tensor:
    """Apply `compute` to the operands' values, all of one dtype. With `to_float`, integers become floats."""
    if Masked in map(type, operands):
        return through_masks(functools.partial(pointwise, compute, to_float=to_float, dtype=dtype), *operands)
    operands = tuple([as_tensor(x) if isinstance(x, np.ndarray) else x for x in operands])
    is_number = dtype is not float64 and stays_weak(operands)
    dtype = dtype or result_type(*operands)
    dtype = floating(dtype) if to_float else dtype
    if is_number:
        return weak(compute(*map(value_of, operands, repeat(float64 if dtype.is_floating_point else dtype))))
    result = compute(*map(value_of, operands, repeat(working(dtype))))
    if dtype.is_half and result.dtype.is_floating_point:
        result = result.cast(dtype)
    return wrap(result, result_order(result.shape, operands))


def result_order(shape: tuple[Any, ...], operands: tuple[Any, ...]) -> tuple[int, ...] | None:
    if len(shape) < 2:
        return None
    layouts = [state_of(x).layout for x in operands if isinstance(x, Tensor)]
    return None if all(map(_IS_CONTIGUOUS, layouts)) else order_like(shape, layouts)


def differentiated(*rules: Rule) -> Callable[[Compute], Compute]:
    """Give a function of values one rule for each operand, in place of the history of its steps."""

    def decorate(compute: Compute) -> Compute:
        @functools.wraps(compute)
        def apply(*operands: Value) -> Value:
            if isinstance(operands[0], np.ndarray | np.generic):  # inside a `blockwise` formula
                return compute(*operands)
            result = compute(*(x.with_step(None) for x in operands))
            return with_derivative(compute.__name__.lstrip("_"), result, operands, *rules)

        return apply

    return decorate


def unary(compute: Compute, name: str = "", to_float: bool = True) -> Callable[[Tensor], Tensor]:
    def apply(input: Tensor) -> Tensor:
        return pointwise(compute, input, to_float=to_float)

    apply.__name__, apply.__doc__ = name or compute.__name__, compute.__doc__
    return apply


def binary(compute: Compute, name: str = "", to_float: bool = False) -> Callable[[Any, Any], Tensor]:
    def apply(input: Any, other: Any) -> Tensor:
        return pointwise(compute, input, other, to_float=to_float)

    apply.__name__, apply.__doc__ = name or compute.__name__, compute.__doc__
    return apply


def _augmented(compute: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    update = in_place(compute)

    def assign(self: Tensor, other: Any) -> Tensor:
        """The operator's op, in place."""
        if type(self) is Weak and is_weak(self) and not self.ndim:  # replaced, as a Python number is
            return compute(self, other)
        return update(self, other)

    return assign


def _declined(other: Any) -> Any:
    """PyTorch would decline our tensor too, and Python would then answer `==` with False."""
    if type(other).__module__.partition(".")[0] == "torch" and hasattr(other, "__dlpack__"):
        raise not_a_tensor(other)
    return NotImplemented


def install_operator(name: str, compute: Callable[[Any, Any], Tensor], reflected: bool = True) -> None:
    """Operators leave operands of other kinds to Python: `x == None` is False."""
    known = (Tensor, int, float, complex, np.ndarray, np.generic, Number, Symbolic)
    compute = watched(compute, name)

    def left(self: Tensor, other: Any) -> Tensor:
        """The operator's op, with this tensor on the left."""
        return compute(self, other) if isinstance(other, known) else _declined(other)

    def right(self: Tensor, other: Any) -> Tensor:
        """The operator's op, with this tensor on the right."""
        return compute(other, self) if isinstance(other, known) else _declined(other)

    setattr(Tensor, f"__{name}__", left)
    if reflected:
        setattr(Tensor, f"__r{name}__", right)
        setattr(Tensor, f"__i{name}__", _augmented(compute))
