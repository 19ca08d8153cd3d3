"""The nested tensors that a loop's body takes and returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import tree
from ..core.state import State
from ..core.tensor import Tensor, state_of, tensor_of
from ..core.weak import is_weak
from ..ir.context import context
from ..ir.eager.value import Value, full
from ..ir.eager.variable import Variable
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.primitives.memory import copy
from ..ir.sizes import Shape, Symbolic
from ..ir.types import DType, Type, float64
from ..ops.creation import as_tensor
from ..ops.promotion import can_cast, promote_types, value_of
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
        return cls(*state_of(tensor).type, is_weak(tensor), is_weak(tensor))

    @property
    def stored(self) -> DType:
        return float64 if self.is_weak and self.dtype.is_floating_point else self.dtype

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
        return self._nest([weakened(x) if slot.is_weak else x for x, slot in zip(tensors, self.slots)])

    def _nest(self, items: Sequence[Any]) -> Any:
        given = iter(items)
        return tree.unflatten(self._structure, (next(given) if x else None for x in self._present))

    def values(self, nest: Any) -> list[Value]:
        return [value_of(x, slot.stored) for x, slot in zip(tensors_of(nest), self.slots)]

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
        carry, devices = cls(name, nest, ()), [state_of(x).device for x in tensors_of(nest)]
        with _loop().outside():
            carry._graph = context.graph
            for slot, device in zip(carry._form.slots, devices):
                carry._variables.append(Variable.holding(full(0, slot.stored, slot.shape)))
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
                if variable.storage.type.dtype is not slot.stored:
                    self._variables[position] = Variable.holding(
                        variable.read(variable.whole).cast(slot.stored)
                    )


def _loop() -> LoopScope:
    assert isinstance(context.trace, LoopScope)
    return context.trace
