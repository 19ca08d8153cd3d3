"""What all elementwise ops share: promotion, half types, masked selections and the strides of the result."""

import functools
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from ..core.number import Number
from ..core.state import State
from ..core.tensor import Tensor, not_a_tensor, state_of, tensor_of, wrap
from ..core.weak import Weak, is_weak
from ..ir.context import context
from ..ir.eager.history import Rule
from ..ir.eager.value import Value, literal, with_derivative
from ..ir.sizes import Symbolic
from ..ir.types import DType, bool_, float64
from .anomalies import watched
from .creation import as_tensor
from .formats import order_like
from .gate import involves_complex, on_reals
from .masked import Masked, through_masks
from .promotion import floating, result_type, stays_weak, value_of, working
from .registry import in_place
from .yielding import weak

Compute = Callable[..., Value]
_IS_CONTIGUOUS = attrgetter("is_contiguous")


def pointwise(compute: Compute, *operands: Any, to_float: bool = False, dtype: DType | None = None) -> Tensor:
    """Apply `compute` to the operands' values, all of one dtype. With `to_float`, integers become floats."""
    if (tensor := _without_promotion(compute, operands, to_float, dtype)) is not None:
        return tensor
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


def on_rounded(compute: Compute, input: Any, other: Any) -> Tensor:
    """For an op that jumps, such as `<`: a number counts as a half tensor's own type would hold it."""
    dtype = result_type(*(as_tensor(x) if isinstance(x, np.ndarray) else x for x in (input, other)))
    if dtype.is_half:
        return pointwise(
            lambda *values: compute(*(x.cast(dtype).cast(x.dtype) for x in values)), input, other
        )
    return pointwise(compute, input, other)


def _without_promotion(
    compute: Compute, operands: tuple[Any, ...], needs_float: bool, dtype: DType | None
) -> Tensor | None:
    """The usual case: tensors of one dtype that is computed as it is, and numbers that take it."""
    values: list[Any] = []
    has_numbers, are_whole = False, True
    for x in operands:
        if (kind := type(x)) is float or kind is int:
            has_numbers, needs_float = True, needs_float or kind is float
        elif kind is Tensor or (kind is not Weak and kind is not Masked and isinstance(x, Tensor)):
            x = state_of(x)
            storage = x.variable.storage
            if (dtype := dtype or storage.type.dtype) is not storage.type.dtype:
                return None
            are_whole = are_whole and x.layout is storage.whole
        else:
            return None
        values.append(x)
    if not dtype or dtype.is_half or (needs_float and not dtype.is_floating_point):
        return None
    if not has_numbers:
        result = compute(*map(State.read, values))
    elif dtype is bool_:
        return None
    else:
        result = compute(*[x.read() if type(x) is State else literal(x, dtype) for x in values])
    return tensor_of(State.holding(result, None if are_whole else result_order(result.shape, operands)))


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
            result = compute(*[x.with_step(None) for x in operands])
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
    bare, compute = on_reals(compute), watched(compute, name)

    def left(self: Tensor, other: Any) -> Tensor:
        """The operator's op, with this tensor on the left."""
        if not isinstance(other, known):
            return _declined(other)  # type: ignore[no-any-return]
        return (compute if context.anomalies or involves_complex((self, other)) else bare)(self, other)

    def right(self: Tensor, other: Any) -> Tensor:
        """The operator's op, with this tensor on the right."""
        if not isinstance(other, known):
            return _declined(other)  # type: ignore[no-any-return]
        return (compute if context.anomalies or involves_complex((self, other)) else bare)(other, self)

    setattr(Tensor, f"__{name}__", left)
    if reflected:
        setattr(Tensor, f"__r{name}__", right)
        setattr(Tensor, f"__i{name}__", _augmented(compute))
