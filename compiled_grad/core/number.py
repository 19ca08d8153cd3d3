"""A number that reaches a compiled function at run time: a float argument, a learning rate or a counter."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ..ir.context import here
from ..ir.eager.value import full
from ..ir.errors import ProgramError
from ..ir.sizes import Symbolic
from ..ir.types import dtype_of, float64
from .state import State
from .tensor import Tensor, current_trace, state_of, wrap

T = TypeVar("T")
Formula = Callable[[Sequence[State]], Any]  # from a call's inputs
EXACT = 2**53  # integers from here on are not computed with at run time
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
NUMPY_FLOATS = (np.float64, np.float32, np.float16)  # the widest first
_REAL = (int, float, *NUMPY_FLOATS)


def _formula(x: Any) -> Formula:
    return x.formula if type(x) is Number else lambda inputs: x


def _numpy_type(*operands: Any) -> Any:
    """Of their sum, if that is one of NumPy's floats."""
    types = [x.numpy_type if type(x) is Number else type(x) for x in operands]
    return next((kind for kind in NUMPY_FLOATS if kind in types), None)


def _computed(compute: Callable[..., Any], operands: Sequence[Any], numpy_type: Any) -> Any:
    """As a float64 tensor, with the roundings of a narrower type."""

    def rounded(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return float(numpy_type(x)) if numpy_type else x
        return (x.to(dtype_of(np.dtype(numpy_type))) if numpy_type else x).double()

    return rounded(compute(*(rounded(x.tensor if type(x) is Number else x) for x in operands)))


def _arithmetic(compute: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def combine(x: Any, y: Any) -> Any:
        if not all(isinstance(z, _REAL) for z in (x, y)):
            return NotImplemented if isinstance(y, Tensor | Symbolic) else compute(*map(_pinned, (x, y)))
        is_integer = isinstance(x, int) and isinstance(y, int) and compute is not operator.truediv
        if is_integer and compute in (operator.floordiv, operator.mod):
            y = _pinned(y)
        left, right = _formula(x), _formula(y)

        def formula(inputs: Sequence[State]) -> Any:
            return compute(left(inputs), right(inputs))

        def is_exact(inputs: Sequence[State]) -> bool:
            return type(result := formula(inputs)) is int and abs(result) < EXACT

        numpy_type = _numpy_type(x, y)
        has_unknown_power = compute is operator.pow and type(y) is Number
        if is_integer and (has_unknown_power or not current_trace().assume(is_exact)):
            return compute(_pinned(x), _pinned(y))
        may_raise = compute is operator.pow or (compute in _DIVISIONS and (type(y) is Number or not y))
        if may_raise and not (is_integer or numpy_type or _is_real(formula)):
            return compute(_pinned(x), _pinned(y))
        if is_integer:
            tensor = compute(*(z.tensor if type(z) is Number else z for z in (x, y)))
        else:
            tensor = _computed(compute, (x, y), numpy_type)
        return Number(tensor, formula, numpy_type) if isinstance(tensor, Tensor) else tensor

    return combine, lambda y, x: combine(x, y)


def _is_real(formula: Formula) -> bool:
    """Whether Python gets a real number and no exception, as far as that can be known before the call."""

    def holds(inputs: Sequence[State]) -> bool:
        with contextlib.suppress(ArithmeticError):
            return not isinstance(formula(inputs), complex)
        return False

    with contextlib.suppress(ProgramError):  # only the graph knows the number
        return current_trace().expect(holds)
    return True


def _question(ask: Any) -> Callable[..., Any]:
    """Python needs the answer now, so the trace is valid only for calls that give the same answer."""

    def answer(*operands: Any) -> Any:
        if any(isinstance(x, Tensor) for x in operands):
            return NotImplemented
        formulas = [_formula(x) for x in operands]
        state_of(operands[0].tensor).variable.storage.require_usable()
        key = ask, *(x.formula if type(x) is Number else repr(x) for x in operands)
        if len(formulas) == 1:  # every call asks again, so it must be quick
            return current_trace().assume(lambda inputs: ask(formulas[0](inputs)), key)
        return current_trace().assume(lambda inputs: ask(*[formula(inputs) for formula in formulas]), key)

    return answer


def answer(ask: Callable[[Any], T], x: Any) -> T:
    """`ask(x)`, with a trace for each answer rather than for each x. `ask` must depend on nothing else."""
    asked: Callable[[Any], T] = _question(ask) if type(x) is Number else ask
    return asked(x)


def _pinned(x: Any) -> Any:
    return x.__pinned__() if type(x) is Number else x


def _pinning(compute: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def combine(x: Any, y: Any) -> Any:
        return NotImplemented if isinstance(y, Tensor) else compute(_pinned(x), _pinned(y))

    return combine, lambda y, x: combine(x, y)


class Number:
    """Passes for a float or an int without being one, so that no C function can read it unseen."""

    __slots__ = ("formula", "numpy_type", "tensor")

    def __init__(self, tensor: Tensor, formula: Formula, numpy_type: Any = None) -> None:
        """`numpy_type` is the class that it stands for, if that is one of NumPy's floats."""
        self.tensor, self.formula, self.numpy_type = tensor, formula, numpy_type

    def example(self) -> Any:
        return (self.numpy_type or self.__class__)(1)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self.tensor._state.type.dtype.is_floating_point else int

    def __traced__(self) -> Tensor:
        return self.tensor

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
    __repr__, __format__, __index__ = map(_question, (repr, format, operator.index))
    __pinned__ = _question(operator.pos)
    __divmod__, __rdivmod__ = _pinning(divmod)
    __and__, __rand__ = _pinning(operator.and_)
    __or__, __ror__ = _pinning(operator.or_)
    __xor__, __rxor__ = _pinning(operator.xor)
    __lshift__, __rlshift__ = _pinning(operator.lshift)
    __rshift__, __rrshift__ = _pinning(operator.rshift)

    def __neg__(self) -> Any:
        return self * -1

    def __deepcopy__(self, memo: Any = None) -> Number:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__class__, (_pinned(self),)

    def __pos__(self) -> Number:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(_pinned(self), dtype)

    def __getattr__(self, name: str) -> Any:
        getattr(self.example(), name)
        return getattr(_pinned(self), name)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        if method == "__call__" and not keywords and ufunc in _UFUNCS:
            return _lifted(ufunc, _UFUNCS[ufunc])(*operands)
        return getattr(ufunc, method)(*map(_pinned, operands), **keywords)


def _lifted(function: Callable[..., Any], op: str) -> Callable[..., Any]:
    """A function of floats that takes run-time numbers too. `op` is its name as a method of tensors."""

    def call(*operands: Any, **keywords: Any) -> Any:
        if Number not in map(type, operands):
            return function(*operands, **keywords)
        formulas = list(map(_formula, operands))

        def formula(inputs: Sequence[State]) -> Any:
            return function(*(operand(inputs) for operand in formulas))

        def is_finite(inputs: Sequence[State]) -> bool:
            with contextlib.suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):
                return isinstance(result := formula(inputs), (float, *NUMPY_FLOATS)) and math.isfinite(result)
            return False

        fits = not keywords and len(operands) == 1 + (op in _BINARY)
        if fits and all(isinstance(x, _REAL) for x in operands) and current_trace().assume(is_finite):
            numpy_type = (_numpy_type(*operands) or np.float64) if isinstance(function, np.ufunc) else None
            given = [x if type(x) is Number else wrap(full(float(x), float64)) for x in operands]
            return Number(_computed(getattr(Tensor, op), given, numpy_type), formula, numpy_type)
        return function(*map(_pinned, operands), **keywords)

    return call


_UNARY = ["acos", "asin", "atan", "cos", "cosh", "erf", "exp", "expm1", "log", "log10", "log1p", "log2"]
_UNARY += ["sin", "sinh", "sqrt", "tan", "tanh"]
_BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power}
_UFUNCS = {getattr(np, name): name for name in _UNARY if hasattr(np, name)}
_UFUNCS |= {ufunc: name for name, ufunc in _BINARY.items()}

# Python's own would take the number's present value, and so need a trace for each.
MATH: dict[str, Callable[..., float]] = {
    name: _lifted(getattr(math, name), name) for name in (*_UNARY, "pow")
}


def as_float(*given: Any) -> float:
    """`float`, for run-time numbers too."""
    if list(map(type, given)) != [Number]:
        return float(*given)
    exact = given[0].formula
    return Number(given[0].tensor.double(), lambda inputs: float(exact(inputs)))  # type: ignore[return-value]


def standing_for(kind: type, number: Any) -> Any:
    """A float that follows NumPy's rules, if `kind` is one of its classes."""
    if kind not in NUMPY_FLOATS:
        return number
    if type(number) is not Number:
        return kind(number)
    exact = number.formula
    return Number(number.tensor, lambda inputs: kind(exact(inputs)), kind)


class UnknownValue(ProgramError):
    """The error when Python asks about a number that only the running graph knows."""


def number_from(tensor: Any) -> Any:
    """A traced 0-d tensor as a number that tensors can use at once, and Python once the call has run."""
    location = here()

    def formula(inputs: Sequence[State]) -> Any:
        raise UnknownValue(
            "this number is computed from a tensor, so Python can read it only after the call",
            (location, "computed here"),
            (here(), "needed here"),
        )

    return Number(tensor, formula) if isinstance(tensor, Tensor) else tensor
