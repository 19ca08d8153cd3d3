"""The nested tensors that a loop's body takes and returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import tree
from ..core.state import State
from ..core.tensor import Tensor, any_state, paired, tensor_of, wrap
from ..core.weak import is_weak
from ..ir.context import context
from ..ir.eager.value import Value, full
from ..ir.eager.variable import Variable
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.primitives.memory import copy
from ..ir.sizes import Shape, Symbolic
from ..ir.types import DType, Type, float64
from ..ops.creation import as_tensor
from ..ops.pairs import stored_value
from ..ops.promotion import can_cast, promote_types
from ..ops.yielding import weakened
from ..passes.autodiff.scope import LoopScope

_SAME = "the body of {name} must return a carry like the one that it was given: it got {}, and returned {}"
_NUMBERS = "shapes and dtypes must agree; a Python number takes the dtype of the tensor in its place"


class Carried(NamedTuple):
    """One tensor of a nest."""

    shape: Shape
    dtype: DType
    is_weak: bool
    is_open: bool  # it has been weak, so its dtype is not the user's choice

    @classmethod
    def of(cls, tensor: Tensor) -> Carried:
        return cls(*any_state(tensor).tensor_type, is_weak(tensor), is_weak(tensor))

    @property
    def exact(self) -> DType:
        return float64 if self.is_weak and self.dtype.is_floating_point else self.dtype

    @property
    def stored(self) -> Type:
        return Type(self.shape, self.exact).stored

    def tensor(self, stored: Tensor) -> Tensor:
        return weakened(stored) if self.is_weak else paired(stored, self.dtype.is_complex)

    def joined(self, other: Carried) -> Carried | None:
        """What this slot must become to take the other's tensor, if it may."""
        if self.shape != other.shape:
            return None
        if other.is_weak and not self.is_weak and can_cast(other.dtype, self.dtype):
            return self
        if not self.is_open:
            return self if self.dtype is other.dtype else None
        yields = self.is_weak and other.dtype.is_floating_point
        dtype = other.dtype if yields else promote_types(self.dtype, other.dtype)
        return Carried(self.shape, dtype, other.is_weak and (self.is_weak or dtype is not self.dtype), True)

    def __str__(self) -> str:
        return str(Type(self.shape, self.dtype))


class Nesting:
    """A nest of tensors, without their values. None may stand in a tensor's place."""

    def __init__(self, nest: Any) -> None:
        leaves, self._structure = tree.flatten(nest)
        self._present = [x is not None for x in leaves]
        self.slots = [Carried.of(x) for x in leaves if x is not None]

    def rebuild(self, tensors: Sequence[Tensor]) -> Any:
        """From what `values` gave."""
        return self._nest(list(map(Carried.tensor, self.slots, tensors)))

    def _nest(self, items: Sequence[Any]) -> Any:
        given = iter(items)
        return tree.unflatten(self._structure, (next(given) if x else None for x in self._present))

    def values(self, nest: Any) -> list[Value]:
        return [stored_value(x, slot.exact) for x, slot in zip(tensors_of(nest), self.slots)]

    def admit(self, nest: Any, message: str) -> bool:
        """Change the slots that were numbers so that the nest fits, and say whether there were any."""
        other = Nesting(nest)
        slots = list(filter(None, map(Carried.joined, self.slots, other.slots)))
        if (self._structure, self._present, len(slots)) != (
            other._structure,
            other._present,
            len(other.slots),
        ):
            shown = (repr(x._nest(list(map(str, x.slots)))).replace("'", "") for x in (self, other))
            raise ProgramError(message.format(*shown), help=_NUMBERS)
        before, self.slots = self.slots, slots
        return slots != before


def as_tensors(name: str, nest: Any) -> Any:
    leaves, structure = tree.flatten(nest)
    return tree.unflatten(structure, (None if x is None else _tensor(name, x) for x in leaves))


def _tensor(name: str, leaf: Any) -> Tensor:
    if isinstance(leaf, str | bytes) or callable(leaf):
        raise ArgumentTypeError(f"{name} takes nested tensors and numbers, and got {type(leaf).__name__}")
    if isinstance(leaf, np.generic) or not isinstance(leaf, int | float | Symbolic):
        return as_tensor(leaf)
    return weakened(as_tensor(leaf, float64 if isinstance(leaf, float) else None))


def tensors_of(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(nest)[0] if leaf is not None]


class Carry:
    """Each iteration gets tensors that share memory with no other."""

    def __init__(self, name: str, first: Any, values: Sequence[Value] | None = None) -> None:
        first = as_tensors(name, first)
        self._name, self._form, self._graph = name, Nesting(first), context.graph
        values = self._form.values(first) if values is None else values
        self._variables = [Variable.holding(copy(value)) for value in values]

    @classmethod
    def like(cls, name: str, nest: Any) -> Carry:
        """From within a body: one outside it, that the body will fill."""
        nest = as_tensors(name, nest)
        carry, devices = cls(name, nest, ()), [any_state(x).device for x in tensors_of(nest)]
        with _loop().outside():
            carry._graph = context.graph
            for slot, device in zip(carry._form.slots, devices):
                carry._variables.append(Variable.holding(full(0, slot.stored.dtype, slot.stored.shape)))
                carry._variables[-1].storage.device = device
        return carry

    def get(self) -> Any:
        variables = self._variables
        if context.graph is not self._graph:
            variables = list(map(_loop().variable, variables))
        states = (State.over(x.storage, x.whole, x.head, x.trail) for x in variables)
        return self._form.rebuild(list(map(tensor_of, states)))

    def set(self, nest: Any, message: str = _SAME) -> None:
        nest = as_tensors(self._name, nest)
        if self._form.admit(nest, message.replace("{name}", self._name)) and context.graph is not self._graph:
            self._convert()
        for position, value in enumerate(self._form.values(nest)):
            variable = self._variables[position]
            if context.graph is not self._graph:
                _loop().assign(variable, value)
            elif value.storage is variable.storage and value.layout == variable.whole:
                variable.head, variable.trail = value.step, value.trail
            else:
                self._variables[position] = Variable.holding(copy(value))

    def _convert(self) -> None:
        """A number has met a tensor. It starts with that dtype instead, and the body is traced again."""
        _loop().is_stale = True
        with _loop().outside():
            for position, (variable, slot) in enumerate(zip(self._variables, self._form.slots)):
                if variable.storage.type != slot.stored:
                    old = variable.read(variable.whole)
                    start = paired(wrap(old), old.shape != slot.shape)
                    self._variables[position] = Variable.holding(stored_value(start, slot.exact))


def _loop() -> LoopScope:
    assert isinstance(context.trace, LoopScope)
    return context.trace
