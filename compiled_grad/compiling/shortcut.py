"""The short way into a call that is like the last one, and whose arguments are tensors, arrays and floats.

After a long kernel the interpreter has left the caches, and each step of Python costs several times as much.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from ..core.state import State
from ..core.tensor import Tensor
from ..guards.reach import Reach
from ..guards.signature import signature
from ..ops.exchange import from_numpy
from .arguments import float_state
from .binding import Binding

_STATE_OF: dict[type, Callable[[Any], State]] = {
    Tensor: attrgetter("_state"),
    np.ndarray: lambda array: from_numpy(array)._state,
    float: float_state,
}
# All that a signature or a binding looks at.
_FORM = attrgetter(
    *("layout", "is_complex", "variable.storage.type", "variable.storage.device"),
    *("step", "leaf", "cut", "variable.head", "variable.is_leaf"),
    *("variable.storage.shared", "variable.storage.damage", "variable.storage.graph"),
)
_ORDINARY: Any = (None, None, [], None, False, False, None, None)  # the end of a form


class Shortcut:
    """The last call's binding, and what a call must share with that one to use it."""

    def __init__(
        self, args: Sequence[Any], states: list[State], modes: Hashable, reach: Reach, binding: Binding
    ) -> None:
        self._modes, self._reach, self._binding = modes, reach, binding
        # Arguments that keep their forms are used where they lie. Others may have to be copied.
        forms = [_FORM(state)[:4] + _ORDINARY for state in states]
        are_direct = binding.is_direct and forms == list(map(_FORM, states))
        self._run = binding.repeat if are_direct else binding
        self._expected = [
            (type(arg), _STATE_OF[type(arg)], signature(state), form)
            for arg, state, form in zip(args, states, forms)
        ]
        self.objects = reach.objects([])

    @staticmethod
    def takes(args: Sequence[Any], states: list[State]) -> bool:
        return set(map(type, args)) <= _STATE_OF.keys() and len(set(states)) == len(states)

    def accepts(self, args: Sequence[Any], modes: Hashable) -> tuple[Callable[..., Any], list[Any]] | None:
        """If the binding serves for this call too: how to run it, and the call's states."""
        if len(args) != len(self._expected) or modes != self._modes:
            return None
        run: Callable[..., Any] = self._run
        given: list[State] = []
        for arg, (kind, state_of, its_signature, form) in zip(args, self._expected):
            if (
                type(arg) is not kind
                or (kind is Tensor and arg.__dict__)
                or (state := state_of(arg)) in given
            ):
                return None
            if _FORM(state) != form:
                if signature(state) != its_signature or state.leaf:  # which may have hooks
                    return None
                run = self._binding
            given.append(state)
        states = self._binding.accepts(given) if self._reach.is_current() else None
        return None if states is None else (run, states)
