"""The short way into a call that is like the last one, and whose arguments are tensors without history.

After a long kernel the interpreter has left the caches, and each step of Python costs several times as much.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

from ..core.tensor import Tensor
from ..guards.reach import Reach
from .binding import Binding

_STATE = attrgetter("_state")
_FORM = attrgetter("layout", "is_complex", "variable.storage.type", "variable.storage.device")
# All else that a signature or a binding looks at.
_ODDITIES = attrgetter(
    *("step", "leaf", "cut", "variable.head", "variable.is_leaf"),
    *("variable.storage.shared", "variable.storage.damage", "variable.storage.graph"),
)
_ORDINARY: Any = (None, None, [], None, False, False, None, None)


def _forms(args: Sequence[Any]) -> list[Any] | None:
    forms, seen = [], set()
    for arg in args:
        if type(arg) is not Tensor or arg.__dict__ or _ODDITIES(state := arg._state) != _ORDINARY:
            return None
        if state in seen:
            return None
        seen.add(state)
        forms.append(_FORM(state))
    return forms


class Shortcut:
    """The last call's binding, and what a call must share with that one to use it."""

    def __init__(self, args: Sequence[Any], modes: Hashable, reach: Reach, binding: Binding) -> None:
        self._forms, self._modes, self._reach, self.binding = _forms(args), modes, reach, binding
        self.objects = reach.objects([])

    def accepts(self, args: Sequence[Any], modes: Hashable) -> list[Any] | None:
        """The states of the call, if the binding can repeat itself for them."""
        if self._forms is None or _forms(args) != self._forms or modes != self._modes:
            return None
        return self.binding.accepts(list(map(_STATE, args))) if self._reach.is_current() else None
