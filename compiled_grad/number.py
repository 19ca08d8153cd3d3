"""A float that reaches a compiled function at run time, such as an argument or a learning rate."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .ir.context import context
from .ir.sizes import Symbolic
from .state import State
from .tensors import Tensor, state_of

Formula = Callable[[Sequence[State]], Any]  # from a call's inputs


def _formula(x: Any) -> Formula:
    return x.formula if type(x) is Number else lambda inputs: x


def _arithmetic(compute: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def combine(x: Any, y: Any) -> Any:
        if not all(isinstance(z, int | float) for z in (x, y)):
            return NotImplemented if isinstance(y, Tensor | Symbolic) else compute(*map(_pinned, (x, y)))
        left, right = _formula(x), _formula(y)
        tensor = compute(*(z.tensor if type(z) is Number else z for z in (x, y)))
        return Number(tensor, lambda inputs: compute(left(inputs), right(inputs)))

    return combine, lambda y, x: combine(x, y)


def _question(ask: Any) -> Callable[..., Any]:
    """Python needs the answer now, so the trace is valid only for calls that give the same answer."""

    def answer(*operands: Any) -> Any:
        if any(isinstance(x, Tensor) for x in operands):
            return NotImplemented
        formulas = [_formula(x) for x in operands]
        state_of(operands[0].tensor).variable.storage.require_usable()
        key = ask, *(x.formula if type(x) is Number else repr(x) for x in operands)
        if len(formulas) == 1:  # every call asks again, so it must be quick
            return context.tracer.assume(lambda inputs: ask(formulas[0](inputs)), key)
        return context.tracer.assume(lambda inputs: ask(*[formula(inputs) for formula in formulas]), key)

    return answer


def _pinned(x: Any) -> Any:
    return float(x) if type(x) is Number else x


class Number:
    """Passes for a float without being one, so that no C function can read it unseen."""

    __slots__ = ("formula", "tensor")
    __class__ = float  # type: ignore[assignment]

    def __init__(self, tensor: Tensor, formula: Formula) -> None:
        self.tensor, self.formula = tensor, formula

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __lt__, __le__, __gt__, __ge__ = map(_question, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__, __hash__ = map(_question, (operator.eq, operator.ne, hash))
    __bool__, __float__, __int__, __round__ = map(_question, (bool, float, int, round))
    __floor__, __ceil__, __trunc__ = map(_question, (math.floor, math.ceil, math.trunc))
    __repr__, __format__ = map(_question, (repr, format))

    def __neg__(self) -> Any:
        return self * -1.0

    def __pos__(self) -> Number:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(float(self), dtype)

    def __getattr__(self, name: str) -> Any:
        getattr(0.0, name)
        return getattr(float(self), name)
