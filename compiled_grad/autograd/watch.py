"""Which tensors a `Function.forward` makes, and which it takes from outside."""

import gc
import types
import weakref
from collections import deque
from typing import Any, NamedTuple, TypeAlias

from ..core.number import Number
from ..core.state import State
from ..core.tensor import Tensor, any_state
from ..core.weak import is_weak
from ..ir.context import context, setting
from ..ir.eager.history import Step
from ..ir.eager.trail import cuts
from ..ir.eager.value import Value
from ..ir.types import NOTHING

Held: TypeAlias = "Tensor | weakref.ref[Tensor]"
_CLOSED = (type, types.ModuleType, types.FrameType, State, Step, Number)


def hold(tensor: Tensor) -> Held:
    """Weakly, since its history may come to include the holder. A later trace needs the tensor itself."""
    return tensor if context.graph or is_weak(tensor) else weakref.ref(tensor)


def held(reference: Held) -> Tensor | None:
    return reference() if isinstance(reference, weakref.ref) else reference


def snapshot(state: State) -> Value:
    """With its history, in any grad mode."""
    return Value(state.variable.storage, state.layout, state.history(), state.variable.trail)


def is_derived(state: State) -> bool:
    """Whether it is known to be computed from a tensor with history, even if under `no_grad`."""
    return bool(state.variable.head or cuts(state.variable.trail))


class Taken(NamedTuple):
    """A tensor that `forward` took from outside."""

    tensor: Tensor
    value: Value  # when it was first used


class ForwardWatch:
    """The `context.watch` of a `forward`, which hears of each tensor that is made or used."""

    def __init__(self) -> None:
        self._outer, self._graph, self._trace = context.watch, context.graph, context.trace
        self.replaces: bool = bool(self._outer and self._outer.replaces)  # whether `using` gives other states
        self.start = Step("forward", (), NOTHING).time
        self.sources: dict[State, Taken] = {}
        self.made = weakref.WeakKeyDictionary[State, None]()
        self._met: dict[State, State] = {}

    def making(self, state: State) -> None:
        self.made[state] = None
        if self._outer:
            self._outer.making(state)

    def using(self, tensor: Tensor) -> State:
        """The state that the tensor is to have."""
        if (state := tensor._state) in self.made:
            return state
        if state not in self._met:
            with setting(graph=self._graph, trace=self._trace, watch=self._outer):
                self._met[state] = self._meet(tensor)
        return self._met[state]

    def _meet(self, tensor: Tensor) -> State:
        state = any_state(tensor)
        self.sources.setdefault(state, Taken(tensor, snapshot(state)))
        return self._outer.using(tensor) if self._outer else tensor._state

    def made_and_kept(self, holder: Any) -> list[Tensor]:
        """The tensors made under this watch that `holder` reaches, in the order of their making."""
        order = {state: position for position, state in enumerate(self.made)}
        missing, found, queue, visited = set(order), [], deque([holder]), {id(holder)}
        while queue and missing:  # so that a model which it also reaches is seldom searched
            item = queue.popleft()
            if issubclass(type(item), Tensor) and item._state in order:
                found.append(item)
                missing.discard(item._state)
            for part in _parts(item):
                if gc.is_tracked(part) and id(part) not in visited:
                    visited.add(id(part))
                    queue.append(part)
        return sorted(found, key=lambda tensor: order[tensor._state])


def _parts(item: Any) -> list[Any]:
    if type(item) is types.FunctionType:
        return [item.__closure__, item.__defaults__, item.__kwdefaults__]
    return [] if issubclass(type(item), _CLOSED) else gc.get_referents(item)
