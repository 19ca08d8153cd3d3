"""A call's arguments: tensors and floats for the graph, constants for the key, and objects to look into."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from .. import tree
from ..ir.context import context
from ..ir.layout import Layout, contiguous
from ..ir.storage import Storage
from ..ir.types import Type, float64
from ..ops.creation import as_tensor
from ..passes.autodiff.variable import Variable
from ..state import State
from ..tensors import Tensor, tensor_for
from .reach import PLAIN
from .signature import signature

_FLOAT = Type((), float64)
_TENSORS = {Tensor}


@functools.cache
def _positional(count: int) -> tree.Structure:
    return tree.flatten(((None,) * count, {}))[1]


def _float_state(number: float) -> State:
    storage = Storage(np.array(number, np.float64), _FLOAT)
    storage.shared = True  # so that it is copied to a buffer that is there already
    return State(Variable(storage), contiguous(()))


class Arguments:
    __slots__ = ("_structure", "key", "leaves", "objects", "states")

    def __init__(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.states: list[State] = []
        self.objects: list[Any] = []
        if not keywords and _TENSORS.issuperset(map(type, args)):  # the usual call, and this is quicker
            self.leaves, self._structure = list(args), _positional(len(args))
        else:
            self.leaves, self._structure = tree.flatten((args, keywords))
        kinds = [self._take(position, leaf) for position, leaf in enumerate(self.leaves)]
        repeats = len(self.states) > 1 and len(self.states) > len(set(self.states))
        self.key = (self._structure, repeats and tuple(map(self.states.index, self.states)), *kinds)

    def _take(self, position: int, leaf: Any) -> Hashable:
        if not isinstance(leaf, Tensor):
            if isinstance(leaf, float | np.floating):
                self.states.append(_float_state(float(leaf)))
                return "a float"
            if type(leaf) in PLAIN or isinstance(leaf, np.generic):
                return repr(leaf)
            if not hasattr(type(leaf), "__dlpack__"):
                self.objects.append(leaf)
                return "an object"
            leaf = self.leaves[position] = as_tensor(leaf)
        state = leaf._state
        state.tensor = weakref.ref(leaf)
        self.states.append(state)
        if state.leaf and state.leaf.hooks:  # a backward inside runs them, so they are part of the function
            self.objects += state.leaf.hooks
            return signature(state), len(state.leaf.hooks)
        return signature(state)

    def key_with(self, layouts: dict[int, Layout]) -> tuple[Any, ...]:
        """The key, if the tensors at these places among the leaves had other shapes and strides."""
        key = list(self.key)
        for position, layout in layouts.items():
            state = self.leaves[position]._state
            hooks = state.leaf.hooks if state.leaf else None
            key[position - len(self.leaves)] = signature(state).over(layout), len(hooks or ())
        return tuple(key)

    def for_tracing(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments in new containers, with run-time numbers in place of floats."""
        states, leaves = iter(self.states), []
        for leaf in self.leaves:
            state = next(states) if isinstance(leaf, Tensor | float | np.floating) else None
            leaves.append(
                context.tracer.number(tensor_for(state)) if state and not isinstance(leaf, Tensor) else leaf
            )
        return tree.unflatten(self._structure, leaves)  # type: ignore[no-any-return]
