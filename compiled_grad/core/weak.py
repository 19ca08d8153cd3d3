"""A tensor that stands for Python numbers: a loop's index, a carried number, and what follows from those.

A weak float is an ordinary tensor of the default dtype, as `tensor(0.1)` would be, with a float64 shadow.
Code that knows nothing of this sees only the first, and an op that promotes its operands uses the second.
"""

from __future__ import annotations

from typing import Any, TypeGuard

import numpy as np

from ..ir.context import context
from ..ir.eager.value import Value
from ..ir.primitives.elementwise import eq, where
from ..ir.types import float64
from .state import State
from .tensor import Tensor, current_trace, read, state_of, tensor_of


class Weak(Tensor):
    """A tensor that takes the dtype of any floating one that it meets, unless it has a history."""

    __slots__ = ()
    exact: Tensor | None = None

    def __parts__(self) -> list[str]:
        return ["exact"]


def weak_of(state: State, exact: Tensor | None = None) -> Tensor:
    tensor = tensor_of(state, Weak)
    if exact is not None:
        vars(tensor)["exact"] = exact
    return tensor


def is_weak(operand: Any) -> TypeGuard[Weak]:
    return type(operand) is Weak and not operand.requires_grad


def is_weak_float(operand: Any) -> TypeGuard[Weak]:
    return is_weak(operand) and operand.dtype.is_floating_point


def shadow_of(tensor: Any) -> Tensor | None:
    """The float64 one, unless the tensor has since got a history or another shape."""
    exact = tensor.exact if is_weak_float(tensor) else None
    return exact if exact is not None and exact.shape == tensor.shape else None


def exact_value(tensor: Tensor) -> Value:
    """All digits. The shadow counts only where it rounds to the tensor, which anything may write to."""
    if (shadow := shadow_of(tensor)) is None:
        return read(tensor)
    exact, value = read(shadow), read(tensor)
    rounded = exact.cast(value.dtype)
    return exact if _are_equal(rounded, value) else where(eq(rounded, value), exact, value.cast(float64))


def _are_equal(x: Value, y: Value) -> bool:
    """Whether that is known now."""
    if context.graph is None:
        return np.array_equal(x.data, y.data)
    return current_trace().contents.identify(x) == current_trace().contents.identify(y)


def ordinary(tensor: Tensor) -> Tensor:
    """The same memory, and not weak."""
    return tensor_of(state_of(tensor)) if type(tensor) is Weak else tensor
