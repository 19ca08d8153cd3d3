"""The nested tensors that a loop's body takes and returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import tree
from ..ir.context import context
from ..ir.errors import ArgumentTypeError, ProgramError
from ..ir.primitives.memory import copy
from ..ir.value import Value, full
from ..ops.creation import as_tensor
from ..passes.autodiff.variable import Variable
from ..state import State
from ..tensors import Tensor, read, state_of, tensor_of

_SAME = "the body of {name} must return a carry like the one that it was given: it got {}, and returned {}"
_NUMBERS = "shapes and dtypes must agree; a Python int counts as int64[], and a float as float32[]"


class Form:
    """A nest of tensors, without their values. None may stand in a tensor's place."""

    def __init__(self, name: str, nest: Any) -> None:
        leaves, self._structure = tree.flatten(nest)
        self._types = [None if x is None else state_of(_tensor(name, x)).type for x in leaves]
        self.types = [type for type in self._types if type]

    def rebuild(self, items: Sequence[Any]) -> Any:
        given = iter(items)
        return tree.unflatten(self._structure, (type and next(given) for type in self._types))

    def require(self, other: Form, message: str) -> None:
        if (self._structure, self._types) != (other._structure, other._types):
            shown = (repr(x.rebuild(list(map(str, x.types)))).replace("'", "") for x in (self, other))
            raise ProgramError(message.format(*shown), help=_NUMBERS)


def _tensor(name: str, leaf: Any) -> Tensor:
    if isinstance(leaf, str | bytes) or callable(leaf):
        raise ArgumentTypeError(f"{name} takes nested tensors and numbers, and got {type(leaf).__name__}")
    return as_tensor(leaf)


def tensors_of(nest: Any) -> list[Tensor]:
    return [as_tensor(leaf) for leaf in tree.flatten(nest)[0] if leaf is not None]


class Carry:
    """Each turn gets tensors that share memory with no other."""

    def __init__(self, name: str, first: Any, values: Sequence[Value] | None = None) -> None:
        self._name, self._form, self._graph = name, Form(name, first), context.graph
        values = [read(x) for x in tensors_of(first)] if values is None else values
        self._variables = [Variable.holding(copy(value)) for value in values]

    @classmethod
    def like(cls, name: str, nest: Any) -> Carry:
        """From within a body: one outside it, that the body will fill."""
        carry, states = cls(name, nest, ()), list(map(state_of, tensors_of(nest)))
        with context.tracer.outside():
            carry._graph = context.graph
            for state in states:
                carry._variables.append(Variable.holding(full(0, state.type.dtype, state.type.shape)))
                carry._variables[-1].storage.device = state.device
        return carry

    def get(self) -> Any:
        variables = self._variables
        if context.graph is not self._graph:
            variables = list(map(context.tracer.variable, variables))
        states = (State.over(x.storage, x.whole, x.head, x.trail) for x in variables)
        return self._form.rebuild(list(map(tensor_of, states)))

    def set(self, nest: Any, message: str = _SAME) -> None:
        self._form.require(Form(self._name, nest), message.replace("{name}", self._name))
        for position, value in enumerate([read(x) for x in tensors_of(nest)]):
            variable = self._variables[position]
            if context.graph is not self._graph:
                context.tracer.assign(variable, value)
            elif value.storage is variable.storage and value.layout == variable.whole:
                variable.head, variable.trail = value.step, value.trail
            else:
                self._variables[position] = Variable.holding(copy(value))
