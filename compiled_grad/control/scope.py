"""A loop's body as tensors see it: each one from outside has a twin over a stand-in for its memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

from ..autograd.effects import changeable, taken_back
from ..autograd.engine import Seeds, is_read
from ..core.state import State
from ..core.tensor import Tensor, grad_of, read, set_grad, state_of, tensor_of, wrap
from ..ir.context import Location, setting
from ..ir.eager.history import Leaf, Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value, full
from ..ir.eager.variable import Variable
from ..ir.effects import writes
from ..ir.errors import ProgramError, UnsupportedError
from ..ir.graph import Node
from ..ir.primitives.memory import copy
from ..ir.sizes import Size
from ..ops.selected import Selection
from ..passes.autodiff.backward import Ancestry, backpropagate, upstream
from ..passes.autodiff.scope import Scope, Turns
from ..tracing.captures import captured_by
from ..tracing.nested import Nested
from ..tracing.tracer import Tracer
from .positions import position_of

_UNREAD: Any = object()  # a twin's `.grad`, until the body asks for it
_DETACH = "detach() what comes from there, or call backward() after the loop"
_OUTSIDE = "do that outside, or to a detach() of it"


class TensorScope(Scope, Nested):
    def __init__(self, name: str, turns: Turns, earlier: Self | None) -> None:
        self._tracer = Tracer((), ())
        super().__init__(name, turns, earlier, self._tracer.graph)
        self.identify = self._tracer.identify
        self.code: list[Any] = []  # the user's part of the body
        self.twins: dict[State, State] = {}
        self.provided = self._tracer.provided
        self._outer: dict[State, State] = {}  # by twin
        self._grads: dict[State, Tensor | None] = {}  # each twin's, as the body found it
        # The tensors outside that were given a `.grad` of their own, for the body's turns to pass on.
        self._regraded: set[State] = earlier._regraded if earlier else set()
        self._changing: set[Storage] = earlier._changing if earlier else set()
        self._assumed: dict[Storage, Size | None] = {}  # integers from outside that indices were made of
        self._written: dict[Node, Location] = {}

    def inside(self) -> AbstractContextManager[None]:
        return setting(graph=self.graph, tracer=self)

    def twin(self, state: State) -> State:
        if state.variable.storage.graph is self.graph:
            return state
        if state in self.provided:
            return self.provided[state]
        if state not in self.twins:
            with self.outside():
                outer = state_of(tensor_of(state))
            self.twins[state] = self.twins[outer] = self.twins.get(outer) or self._stand_in(outer)
        return self.twins[state]

    def _stand_in(self, outer: State) -> State:
        variable, is_carried = self.variable(outer.variable), outer.variable in self.carried
        twin = State(variable, outer.layout, None if is_carried else self.end(outer.uncut_history()))
        twin.head = None if is_carried else self.starts[outer.variable]
        twin.cut, twin.grad = list(outer.cut), _UNREAD
        twin.leaf = twin.step if isinstance(twin.step, Leaf) else None
        self._outer[twin] = outer
        return twin

    def variable(self, outer: Variable) -> Variable:
        """`x` and a `x[tensor]` come in together, since a write to one shows in the other."""
        ties = () if outer in self.variables else list(outer.links)
        inner = super().variable(outer)
        for tie in (tie for tie in ties if isinstance(tie, Selection)):
            if tie.is_copy(outer):
                tie.repeat_in(self, outer)
            elif copy := tie.other(outer):
                self.variable(copy)
        return inner

    def position(self, tensor: Tensor) -> Size | None:
        """What a 0-d integer tensor holds, if that follows from the loops' indices."""
        return self._position(read(tensor).data)

    def _position(self, node: Node) -> Size | None:
        def given(position: int) -> Size | None:
            outer = list(self.storages)[position]
            if outer not in self._changing and isinstance(self.outer_tracer, TensorScope):
                self._assumed[outer] = self.outer_tracer._position(outer.data)
            return self._assumed.get(outer)

        return position_of(self._tracer.current(node), self._tracer.functional.inputs, given)

    # A `.grad` that the body sets is carried in a tensor outside.

    def reading_grad(self, twin: State) -> None:
        if twin.grad is _UNREAD:
            with self.outside():
                twin.grad = self._grads[twin] = grad_of(self._outer[twin])

    def consulting_grad(self, twin: State) -> None:
        if self.outer_tracer and twin in self._outer:
            self.outer_tracer.consulting_grad(self._outer[twin])

    def end_turn(self) -> None:
        self._carry_grads()
        self._written = {write.storage: write.location for node in self.graph.nodes for write in writes(node)}
        for outer, position in self._assumed.items():
            if position is not None and self.storages[outer].data in self._written:
                self._changing.add(outer)
                self.is_stale = True

    def _carry_grads(self) -> None:
        for twin, outer in list(self._outer.items()):
            if twin.grad is _UNREAD or twin.grad is self._grads.get(twin, _UNREAD):
                continue
            zeros = self._zeros(twin)
            with self.outside(), setting(recording=False):
                old = grad_of(outer)
                if outer not in self._regraded and (old is not None or twin.grad is not None):
                    start = self._zeros(twin) if old is None else copy(read(old))
                    set_grad(outer, wrap(start, None, outer.device))
                    self._regraded.add(outer)
                    self.is_stale = True
            if old is not None and not self.is_stale:
                state_of(old).write(zeros if twin.grad is None else read(twin.grad))

    @staticmethod
    def _zeros(state: State) -> Value:
        return full(0, state.type.dtype, state.type.shape)

    def propagate(
        self, seeds: Seeds, targets: Sequence[Step] | None, retain: bool, create_graph: bool
    ) -> dict[Step, Value]:
        """The body's own backward sees one turn, so it is refused where it would have to go further."""
        reached = set(upstream(step for step, _ in seeds))
        ends = {inner: outer for outer, inner in self.ends.items() if inner in reached}
        carried = reached.intersection(self.starts[outer] for outer in self.carried & self.starts.keys())
        if targets is None:
            goes_on = bool(carried) or any(not isinstance(x, Leaf) or x.hooks for x in ends.values())
        else:
            wanted = {ends[step] for step in targets if step in ends}
            goes_on = bool(wanted and carried) or self._lies_behind(wanted, set(ends.values()) - wanted)
            behind = Ancestry(map(self.originals.get, reached))
            goes_on = goes_on or any(self.originals.get(step) in behind for step in targets)
        if goes_on:
            self._refuse(
                "take a gradient through an earlier turn, or through ops or hooks outside it", _DETACH
            )
        observed = is_read if targets is None else lambda step: False
        return backpropagate(seeds, targets and set(targets), observed, retain, create_graph)

    def is_excerpt(self, storage: Storage) -> bool:
        outer = [outer for outer, inner in self.storages.items() if inner is storage]
        return bool(outer and self.outer_tracer and self.outer_tracer.is_excerpt(outer[0]))

    def close(self) -> None:
        for original, inner in self.variables.items():
            is_tied = not all(isinstance(tie, Selection) for tie in original.links)
            if is_tied and (location := self._written.get(inner.storage.data)):
                raise UnsupportedError(
                    f"the body of {self.name} cannot write to what a Function's input and output share",
                    (location, "written here"),
                    help="write to a clone()",
                )
        if any(end.hooks for end in self.ends.values()):
            self._refuse("register a hook on a tensor outside it", "do that outside, or to a clone() of it")
        for twin, outer in self._outer.items():
            variable = self.variables[outer.variable]
            moved = (twin.variable, twin.layout) != (variable, outer.layout)
            if moved or variable.is_leaf != outer.variable.is_leaf:
                self._refuse("change the shape, memory or `requires_grad` of a tensor outside it", _OUTSIDE)
            if not twin.cut:
                outer.cut.clear()
            if twin.grad is None and self.turns.is_certain:
                set_grad(outer, None)

    def outer_step(self, step: Step) -> Step | None:
        return next((outer for outer, inner in self.ends.items() if inner is step), None)

    def made_by_turn(self, callbacks: list[Any]) -> list[Any]:
        if not callbacks:
            return []
        shared = set(map(id, changeable(self.code)))
        return [holder for holder in changeable(callbacks) if id(holder) not in shared]

    @contextmanager
    def calling(self, callbacks: list[Any], own: list[Any]) -> Iterator[None]:
        """The body is traced more than once, and each trace stands for any turn."""
        self.code = callbacks
        with taken_back(callbacks) as changed:
            yield
        if not set(map(id, changed)).issubset(map(id, own)):
            raise ProgramError(
                f"a backward or a hook in the body of {self.name} changes a Python object "
                "that the turns share, but its Python runs only while tracing",
                help="keep the value in a tensor, and write it with copy_()",
            )

    def captured_by(self, step: Step) -> dict[Hashable, Value]:
        with self.inside():
            return captured_by(step)

    def provide(self, key: State, value: Value) -> None:
        self.provided[key] = State.over(value.storage, value.layout, value.step)
