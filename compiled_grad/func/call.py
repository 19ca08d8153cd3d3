"""One call of a body: its forward, or a backward.

A call is a single step in the history outside, which saves only the inputs. Its derivative is another call
of the same body, so `detach`, hooks and `Function.backward` count as ever, and so do higher orders.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from ..autograd.engine import Seeds
from ..core.state import State
from ..core.tensor import Tensor, state_of, tensor_of
from ..core.weak import is_weak
from ..ir.alias import may_overlap
from ..ir.context import context, setting
from ..ir.eager.history import Leaf, OutputStep, Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value
from ..ir.errors import UnsupportedError
from ..ir.graph import Node
from ..ir.layout import contiguous, inverse_order
from ..ir.types import NOTHING, Type
from ..ops.yielding import digits, weakened
from ..passes.autodiff.backward import backpropagate, unanchored, upstream
from ..passes.vmap import shared_write
from ..tracing.nested import Nested
from .body import Body
from .stand_ins import StandIn, axis_first, state_like


class Call(Nested):
    """While it is entered, ops go into the body, and this is their tracer."""

    def __init__(self, body: Body, given: Mapping[int, Value] = {}) -> None:
        self.body, self.name, self.identify = body, body.name, body.identify
        self.outer_graph, self.outer_tracer = context.graph, context.tracer
        self.twins: dict[State, State] = {}
        self.provided = body.provided
        self._given = dict(given)  # what each input is outside
        self._stand_ins: list[StandIn] = []

    @contextmanager
    def entered(self) -> Iterator[None]:
        with setting(graph=self.body.graph, tracer=self):
            yield

    def _outside(self) -> Any:
        return setting(graph=self.outer_graph, tracer=self.outer_tracer, recording=True)

    def input(self, outer: Value, is_mapped: bool) -> Value:
        """What `outer` is inside: if mapped, one of the examples along its first axis."""
        graph, type = self.body.graph, Type(outer.shape[1:] if is_mapped else outer.shape, outer.dtype)
        position, step = len(graph.inputs), None
        self._given[position] = outer
        if is_mapped:
            self.body.mapped.add(position)
        if outer.step:
            step = Leaf(type) if isinstance(outer.step, Leaf) else Step("argument", (), type)
            step.location, step.leaves = outer.step.location, outer.step.leaves
            self.body.steps[position] = step
        storage = Storage(graph.input(type), type, graph, outer.storage.device)
        return Value(storage, contiguous(type.shape), step, outer.trail)

    def stand_in(self, state: State, axis: int | None = None) -> State:
        """For a tensor from outside, or for one of the examples along its `axis`."""
        with self._outside():
            state = state_of(tensor_of(state))
            state.variable.storage.require_usable()
            layout = state.layout
            value = Value(state.variable.storage, layout, state.uncut_history(), state.variable.trail)
            if axis is not None:
                value, layout = value.permute(axis_first(axis, len(layout.shape))), layout.select(axis, 0)
        inner = state_like(self.input(value, axis is not None), layout)
        variable = inner.variable
        inner.cut, variable.is_leaf = list(state.cut), state.variable.is_leaf
        inner.leaf = inner.step if isinstance(inner.step, Leaf) else None
        contents = self.body.current(variable.storage.data)
        self._stand_ins.append(StandIn(state, axis, inner, variable, inner.layout, variable.head, contents))
        return inner

    def returned(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """End a forward. What the function returned becomes tensors outside, and views stay views."""
        with self.entered():
            states, weak = [state_of(digits(x)) for x in tensors], list(map(is_weak, tensors))
            values = {state: state.read() for state in states}
        results = {}
        for (state, inside), value in zip(values.items(), self.finish(list(values.values()))):
            order = state.layout.order
            order = order if self.body.batch_size is None else (0, *(axis + 1 for axis in order))
            results[state] = self._outer_view(state, inside.step) or State.holding(value, order)
        outside = [tensor_of(results[state]) for state in states]
        return [weakened(x) if was_weak else x for x, was_weak in zip(outside, weak)]

    def _outer_view(self, state: State, step: Step | None) -> State | None:
        for entry in self._stand_ins:
            if entry.variable is state.variable and (entry.axis is None) == (self.body.batch_size is None):
                # A view made outside would pass by the hooks that were registered inside.
                if step and any(behind.hooks for behind in upstream([step])):
                    return None
                return entry.outer if state is entry.inner and entry.axis is None else entry.outer_view(state)
        return None

    def finish(self, results: Sequence[Value], after: Sequence[Value] = ()) -> list[Value]:
        """Compute the results outside, under vmap a batch of each, and repeat the writes there."""
        with self.entered(), setting(recording=True):
            written = self._written()
            finals = [Value(e.variable.storage, e.layout, self._new_history(e)) for e in written]
            inner = [*results, *finals]
            nodes = [self.body.current(value.data) for value in inner]
        outer = self.body.apply(nodes, self._given, after)
        if any(value.step for value in inner) and any(value.step for value in self._given.values()):
            step = CallStep(self.body, self._given, [value.step for value in inner])
            for position, (inside, value) in enumerate(zip(inner, outer)):
                value.step = inside.step and OutputStep(step, position, value.type)
        for inside, value in zip(inner, outer):
            value.trail = inside.trail
        for entry, value in zip(written, outer[len(results) :]):
            self._write_back(entry, value)
        return outer[: len(results)]

    @staticmethod
    def _new_history(entry: StandIn) -> Step | None:
        return None if entry.variable.head is entry.head else entry.inner.uncut_history()

    def _written(self) -> list[StandIn]:
        written: dict[StandIn, Node] = {}
        for entry in self._stand_ins:
            if entry.inner.variable is not entry.variable or entry.inner.layout != entry.layout:
                self._refuse("change the shape, memory or history of an outside tensor", "do that outside")
            if (final := self.body.current(entry.variable.storage.data)) is not entry.contents:
                written[entry] = final
        varying = self.body.varying() if written else set()
        for entry, final in written.items():
            if entry.axis is None and final in varying:
                raise shared_write(final)
            if any(other is not entry and _overlap(entry.outer, other.outer) for other in self._stand_ins):
                raise UnsupportedError(
                    f"a function under {self.body.name} cannot write to an outside tensor "
                    "that overlaps another one that it uses",
                    (final.location, "written here"),
                    help="take the views inside the function, or pass a clone()",
                )
        return list(written)

    def _write_back(self, entry: StandIn, value: Value) -> None:
        with setting(recording=entry.variable.head is not entry.head):
            if entry.axis is not None:
                value = value.permute(inverse_order(axis_first(entry.axis, len(value.shape))))
            elif self.body.batch_size is not None:
                value = value.slice(0, 0, 1).reshape(value.shape[1:])
            entry.outer.write(value)

    # The rest is what tensors and ops ask of a tracer.

    def twin(self, state: State) -> State:
        if state.variable.storage.graph is self.body.graph:
            return state
        if state in self.provided:
            return self.provided[state]
        if state not in self.twins:
            self.twins[state] = self.stand_in(state)
        return self.twins[state]

    def outer_step(self, step: Step) -> Step | None:
        shared = (i for i in self._given if i not in self.body.mapped)
        return next((self._given[i].step for i in shared if self.body.steps.get(i) is step), None)

    def is_excerpt(self, storage: Storage) -> bool:
        return any(entry.variable.storage is storage for entry in self._stand_ins)

    def consulting_grad(self, twin: State) -> None:
        if any(entry.inner is twin for entry in self._stand_ins):
            self._refuse("use the `.grad` of an outside tensor", "pass the gradient as an argument")

    reading_grad = consulting_grad

    def propagate(
        self, seeds: Seeds, targets: Sequence[Step] | None, retain: bool, create_graph: bool
    ) -> dict[Step, Value]:
        if targets is None:
            self._refuse("call backward()", "use func.grad, or call backward() on the result")
        reached = set(upstream(step for step, _ in seeds))
        outer = {step: x.step for i, x in self._given.items() if x.step and (step := self.body.steps.get(i))}
        wanted = {outer[step] for step in targets if step in outer}
        if self._lies_behind(
            wanted, [outer[step] for step in outer if step in reached and step not in targets]
        ):
            self._refuse("take a gradient through ops done outside it", "do them inside the function")
        return backpropagate(seeds, set(targets), retain=retain, create_graph=create_graph)


def _overlap(first: State, second: State) -> bool:
    return first.variable.storage is second.variable.storage and may_overlap(first.layout, second.layout)


class CallStep(Step):
    """Its saved values are the call's inputs, by position. `roots` are the results' histories in the body."""

    __slots__ = ("body", "inner", "roots")

    def __init__(self, body: Body, given: Mapping[int, Value], roots: Sequence[Step | None]) -> None:
        super().__init__(body.name, [value.step for value in given.values()], NOTHING)
        self.body, self.roots, self.inner = body, roots, upstream(filter(None, roots))
        self.saved = dict(given)  # unguarded: which elements the backward reads is not known yet

    def nested(self) -> list[Step]:
        return self.inner

    def shown(self) -> Collection[int]:
        return self.saved if any(step.shown() for step in self.inner) else ()

    def pull(self, gradient: dict[int, Value], wanted: Sequence[bool]) -> Sequence[Value | None]:
        body, call = self.body, Call(self.body, self.saved)
        is_batched = body.batch_size is not None
        targets = {i: body.steps[i] for i, want in zip(self.saved, wanted) if want}
        examples = (*context.examples, _refuse_draw) if is_batched else context.examples
        with call.entered(), setting(examples=examples):
            seeds = [
                (root, call.input(g, is_batched)) for i, g in gradient.items() if (root := self.roots[i])
            ]
            found = backpropagate(seeds, set(targets.values()), retain=True, create_graph=context.recording)
        reached = {i: unanchored(found[step]) for i, step in targets.items() if step in found}
        # The gradient of an input that the examples share comes as a batch, which backward sums.
        parts = dict(zip(reached, call.finish(list(reached.values()), after=list(gradient.values()))))
        return [parts.get(position) for position in self.saved]


def _refuse_draw() -> NoReturn:
    raise UnsupportedError("the backward of a function under vmap cannot draw random numbers")
