"""The trace of a function under `vmap` or `checkpoint`: its forward, or a backward.

The function is a single step in the history outside, which saves only the inputs. Its derivative is another
trace into the same body, so `detach`, hooks and `Function.backward` count as ever, and so do higher orders.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

from ..autograd.captures import reached_by
from ..core import tree
from ..core.state import Link, Region, State, holder, receiver
from ..core.tensor import Tensor, any_state, set_grad, tensor_of, wrap
from ..core.trace import NoValue
from ..core.weak import is_weak
from ..ir.alias import may_overlap, overlaps_itself
from ..ir.context import context, setting
from ..ir.eager.history import Leaf, OutputStep, Step, ViewStep
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value, full
from ..ir.errors import UnsupportedError
from ..ir.graph import Node
from ..ir.layout import contiguous, inverse_order
from ..ir.sizes import Size
from ..ir.types import NOTHING, Array, Type, int64
from ..ops.yielding import digits, weakened
from ..passes.autodiff.backward import Anchor, Seeds, backpropagate, unanchored, upstream
from ..passes.vmap import shared_write
from .body import BodyTrace
from .operands import Operand, axis_first, state_like
from .outside import backpropagate_outside
from .overlap import Hop, Overlap, Side
from .printing import Rows, map_tensors
from .traced import Body

T = TypeVar("T")
Joins = Mapping[Step, Step | None]  # None if that result is in the history of another graph


class TransformTrace(BodyTrace):
    """A proxy has memory of its own, so that backward keeps no more than the function reads."""

    def __init__(self, body: Body, given: Mapping[int, Value] = {}, joins: Joins | None = None) -> None:
        super().__init__(body.name, body)
        self._joins, self._made = joins, weakref.WeakSet[State]()
        self.body, self.provided = body, body.provided
        self.outer_steps |= {body.ends[i]: x.step for i, x in given.items() if x.step and i in body.ends}
        self._given = dict(given)  # what each input is outside
        self._operands: dict[Storage, list[Operand]] = defaultdict(list)  # by their memory outside

    def making(self, state: State) -> None:
        self._made.add(state)

    def input(self, outer: Value, is_mapped: bool) -> Value:
        """What `outer` is inside: if mapped, one of the examples along its first axis."""
        type = Type(outer.shape[1:] if is_mapped else outer.shape, outer.dtype)
        position, layout, step = len(self.graph.inputs), contiguous(type.shape), None
        self._given[position] = outer
        if is_mapped:
            self.body.mapped.add(position)
        if outer.step:
            step = self.body.ends[position] = self.new_end(outer.step, type, isinstance(outer.step, Leaf))
            if is_mapped:  # like `x[i]`, it has its own hooks and `.grad`
                step = ViewStep(step, layout)
        storage = Storage(self.graph.input(type), type, self.graph, outer.storage.device)
        return Value(storage, layout, step, outer.trail)

    def _new_proxy(self, outer: State, axis: int | None = None) -> State:
        layout = outer.layout
        with self.outside(), setting(recording=True):
            value = Value(outer.variable.storage, layout, outer.uncut_history(), outer.variable.trail)
            if axis is not None:
                value, layout = value.permute(axis_first(axis, len(layout.shape))), layout.select(axis, 0)
        proxy = state_like(self.input(value, axis is not None), layout)
        proxy.variable.is_leaf = outer.variable.is_leaf
        # The examples' gradients of a leaf are summed outside.
        capture = self._capture(outer, proxy, can_set_grad=self.body.batch_size is None)
        if axis is not None:
            proxy.grad = capture.grad = None
        new = Operand(outer, axis, capture, self.body.current(proxy.variable.storage.data))
        for old, tie in self._overlapping(new).items():
            if old.axis is None and axis is None and isinstance(tie, Overlap | None):
                self._link(new, old, tie)
        self._operands[outer.variable.storage].append(new)
        return proxy

    def example(self, batch: Tensor, axis: int) -> State:
        """The proxy for one of the examples along an axis."""
        with self.outside():
            outer = any_state(batch)
            outer.variable.storage.require_usable()
        return self._new_proxy(outer, axis)

    def _overlapping(self, operand: Operand) -> dict[Operand, Link | None]:
        """The others whose elements it shares outside: in one storage, or by way of a link."""
        variable, layout = operand.outer.variable, operand.outer.layout
        kin = (x for x in self._operands[variable.storage] if x is not operand)
        found: dict[Operand, Link | None] = {x: None for x in kin if may_overlap(x.outer.layout, layout)}
        for tie in variable.links:
            if (other := tie.other(variable)) and other.storage is not variable.storage:
                found |= dict.fromkeys(self._operands.get(other.storage, ()), tie)
        return found

    def _link(self, new: Operand, old: Operand, tie: Overlap | None) -> None:
        a, b = (Side(x.capture.variable, x.capture.layout.unexpand()) for x in (new, old))
        first, second = (Side(x.outer.variable, x.outer.layout.unexpand()) for x in (new, old))
        if tie:
            overlap = Overlap(a, b, tie.route_between(first, second), tie.shares_history)
        else:
            hop = Hop(first.variable.storage.type, first.layout, second.layout)
            overlap = Overlap(a, b, [hop], first.variable is second.variable)
        if self.body.current(b.variable.storage.data) is not old.contents:
            with setting(recording=old.has_new_history):
                overlap.follow(b.variable, Region(b.layout))

    def _position(self, input: int) -> Size | None:
        return None if input in self.body.mapped else self._outer_position(self._given[input])

    def _example(self, input: int) -> Array:
        given = self._outer_example(self._given[input])
        return given[0, ...] if input in self.body.mapped else given

    def _shared_input(self, input: int) -> Value:
        if input in self.body.mapped or input not in self._given:
            raise NoValue(f"may differ between the runs of the body of {self.name}")
        return self._given[input].with_step(None)

    def propagate(
        self, seeds: Seeds, targets: Sequence[Step] | None, retain: bool, create_graph: bool
    ) -> dict[Step, Value]:
        lost = set(self.body.ends.values()) - self.outer_steps.keys()
        if targets is None and lost.intersection(upstream(step for step, _ in seeds)):
            self.refuse("call backward() through its forward, from its own backward", "use autograd.grad")
        steps = [*(root for root, _ in seeds), *(targets or ())]
        if targets is None or (outer := self._beyond_vmap(steps, len(seeds))) == steps:
            return super().propagate(seeds, targets, retain, create_graph)
        ends = list(map(receiver, outer[len(seeds) :]))
        found = backpropagate_outside([(root, x) for root, (_, x) in zip(outer, seeds)], ends, create_graph)
        gradients = {target: found[end] for target, end in zip(targets, ends) if end in found}
        return {step: x.with_step(x.step and Anchor(unanchored(x), step)) for step, x in gradients.items()}

    def _beyond_vmap(self, steps: list[Step], roots: int) -> list[Step]:
        """Some roots and then targets, outside each `vmap` that all of them come from outside of."""
        if self.body.batch_size is None or not self.outer_steps.keys() >= set(steps):
            return steps
        steps = [self.outer_steps[end] for end in steps]
        if (
            isinstance(self.parent, TransformTrace)
            and (further := self.parent._beyond_vmap(steps, roots)) != steps
        ):
            return further
        if self.parent:
            self.parent.require_apart(steps[roots:], steps[:roots])
        return steps

    def returned(self, tensors: Sequence[Tensor], code: Sequence[Any] = ()) -> list[Tensor]:
        """End a forward. What the function returned becomes tensors outside, and views stay views."""
        with self.inside():
            states, weak = [any_state(digits(x)) for x in tensors], list(map(is_weak, tensors))
        outer = self.finish(states, kept=self.stored_by(code, states))[0]
        return [weakened(tensor_of(outer[x])) if was else tensor_of(outer[x]) for x, was in zip(states, weak)]

    def stored_by(self, code: Sequence[Any], results: Sequence[State] = ()) -> list[State]:
        """The tensors of this trace that the user's code has put somewhere, as on a module."""
        with self.inside():
            own = {x for state in (*results, *self.captures) for x in (state, state.base)}
            if self.body.batch_size is not None or own.issuperset(self._made):  # which saves the walk
                return []
            return [x for x in reached_by(code) if x in self._made and x not in self.captures]

    def finish(
        self,
        states: Sequence[State],
        values: Sequence[Value] = (),
        after: Sequence[Value] = (),
        kept: Sequence[State] = (),
    ) -> tuple[dict[State, State], list[Value]]:
        """Compute these outside, under vmap a batch of each, and repeat there all that the body did."""
        self.require_unmoved()
        if self.handed:
            self.handed.require_unchanged()
        if self.body.batch_size is not None:
            self._require_grads_unused()
        hooks, size = self.new_hooks(), self.body.batch_size
        with self.inside():
            grads = self._new_grads()
            kept = [*kept, *(reached_by([hook for _, hook in hooks]) if size is None else ())]
            states = [*states, *filter(None, grads.values()), *kept]
            map_tensors(lambda x: states.append(any_state(x)), self.prints)
            inner = {state: state.read() for state in states}
        crossed = [gradient for crossing in self.crossings for gradient in crossing.gradients.values()]
        results = iter(self._apply([*inner.values(), *crossed, *values], after))
        outer = {state: self._outer_state(state, x.step, next(results)) for state, x in inner.items()}
        for original, grad in grads.items():
            tensor = tensor_of(outer[grad]) if grad else None
            set_grad(original, tensor if size is None or tensor is None else tensor[0])
        lines = map_tensors(lambda x: tensor_of(outer[x._state]), self.prints)
        if lines and size is not None:
            lines = [Rows(lines, wrap(full(size, int64)), reverse=False)]
        with setting(recording=True):
            crossings = [
                x._replace(
                    gradients={
                        end: next(results).sum_to(self.outer_steps[end].type.shape) for end in x.gradients
                    }
                )
                for x in self.crossings
            ]
        for state in kept:  # stored, or held by a hook that moves outside
            state.restart(outer[state].variable, outer[state].layout, outer[state].step)
        self.hand_over(crossings, hooks, lines)
        return outer, list(results)

    def _require_grads_unused(self) -> None:
        """The body may hold a gradient in a variable, and not ask for `.grad`."""
        behind = upstream(map(self.outer_steps.__getitem__, self.crossed()))
        grads = (state.grad for step in behind if (state := holder(step)))
        if any(isinstance(x, Tensor) and self._operands.get(x._state.variable.storage) for x in grads):
            self.refuse("use a `.grad` that its backward fills only afterwards", "use autograd.grad")

    def _new_grads(self) -> dict[State, State | None]:
        shared = (x for operands in self._operands.values() for x in operands if x.axis is None)
        grads = {x.outer: x.capture.proxy.grad for x in shared if x.capture.has_new_grad}
        states = {outer: None if grad is None else any_state(grad) for outer, grad in grads.items()}
        self._require_shared([self.body.current(x.read().data) for x in states.values() if x])
        return states

    def _require_shared(self, nodes: Sequence[Node]) -> None:
        for node in filter(self.body.varying().__contains__, nodes) if nodes else ():
            raise shared_write(node)

    def _outer_state(self, state: State, step: Step | None, value: Value) -> State:
        is_batched = self.body.batch_size is not None
        for operand in self._all_operands():
            is_viewed = (
                operand.capture.variable is state.variable and (operand.axis is not None) == is_batched
            )
            # A view made outside would pass by the hooks that were registered inside.
            if is_viewed and not (step and any(behind.hooks for behind in upstream([step]))):
                if state is operand.capture.proxy and not is_batched:
                    return operand.outer
                if view := operand.outer_view(state):
                    return view.paired(state.is_complex)
        order = state.layout.order
        order = (0, *(axis + 1 for axis in order)) if is_batched else order
        return State.holding(value, order).paired(state.is_complex)

    def _all_operands(self) -> list[Operand]:
        return [operand for operands in self._operands.values() for operand in operands]

    def _apply(self, results: Sequence[Value], after: Sequence[Value]) -> list[Value]:
        with self.inside(), setting(recording=True):
            written = self._written()
            inner = [*results, *(operand.final() for operand in written)]
            nodes = [self.body.current(value.data) for value in inner]
        outer = self.body.apply(nodes, self._given, after)
        if any(value.step for value in inner) and any(value.step for value in self._given.values()):
            step = TransformStep(self.body, self._given, [value.step for value in inner], self._joins)
            for position, (inside, value) in enumerate(zip(inner, outer)):
                value.step = inside.step and OutputStep(step, position, value.type)
        for inside, value in zip(inner, outer):
            value.trail = inside.trail
        for operand, value in zip(written, outer[len(results) :]):
            self._write_back(operand, value)
        return outer[: len(results)]

    def _written(self) -> list[Operand]:
        finals = {x: self.body.current(x.capture.variable.storage.data) for x in self._all_operands()}
        written = [operand for operand, final in finals.items() if final is not operand.contents]
        self._require_shared([finals[operand] for operand in written if operand.axis is None])
        for operand in written:
            others = self._overlapping(operand)
            axes = {x.axis for other in others for x in (operand, other)}
            is_tied = not all(isinstance(tie, Overlap | None) for tie in others.values())
            if axes - {None} or is_tied or overlaps_itself(operand.outer.layout.unexpand()):
                raise UnsupportedError(
                    f"the body of {self.name} cannot write to an outside tensor that overlaps "
                    + ("another by way of a tensor index" if is_tied else "another example, or itself"),
                    (finals[operand].location, "written here"),
                    help="pass a clone()",
                )
        return written

    def _write_back(self, operand: Operand, value: Value) -> None:
        with setting(recording=operand.has_new_history):
            if operand.axis is not None:
                value = value.permute(inverse_order(axis_first(operand.axis, len(value.shape))))
            elif self.body.batch_size is not None:
                value = value.slice(0, 0, 1).reshape(value.shape[1:])
            core = operand.outer.layout.unexpand()
            operand.outer.write(value.view(contiguous(value.shape)._replace(shape=core.shape)), Region(core))


class TransformStep(Step):
    """A body in the history outside. Its saved values are the body's inputs, by position.

    `roots` are the results' histories in the body. A hook there must get its whole gradient at once, so a
    hooked step counts as one more result. The step of a backward stops at it, and `joins` that result.
    """

    __slots__ = ("body", "can_join", "graph", "inner", "joined", "roots")

    def __init__(
        self, body: Body, given: Mapping[int, Value], roots: Sequence[Step | None], joins: Joins | None
    ) -> None:
        self.body, self.inner = body, upstream(filter(None, roots))
        hooked = [step for step in self.inner if step.hooks]
        joined = {step: joins[step] for step in hooked if joins and step in joins}
        self.joined, self.roots = list(joined), [*roots, *(step for step in hooked if step not in joined)]
        has_deeper = any(x.hooks for step in self.inner for x in step.callers() if x is not step)
        self.graph, self.can_join = context.graph, joins is None or (all(joined.values()) and not has_deeper)
        super().__init__(body.name, [*(x.step for x in given.values()), *joined.values()], NOTHING)
        self.saved = dict(given)  # unguarded: which elements the backward reads is not known yet

    def _joins(self) -> Joins:
        batch = () if self.body.batch_size is None else (self.body.batch_size,)
        return dict(zip(self.joined, self.parents[len(self.saved) :])) | {
            root: OutputStep(self, position, Type((*batch, *root.type.shape), root.type.dtype))
            if self.graph is context.graph
            else None
            for position, root in enumerate(self.roots)
            if root and root.hooks and root not in self.joined
        }

    def nested(self) -> list[Step]:
        return self.inner

    def shown(self) -> Collection[int]:
        return self.saved if any(step.shown() for step in self.inner) else ()

    def vjp(self, gradient: dict[int, Value], wanted: Sequence[bool]) -> Sequence[Value | None]:
        if not self.can_join:
            raise UnsupportedError(
                f"a second derivative would give a hook in this {self.name} its gradient in parts",
                help=f"register the hook outside the {self.name}",
            )
        body, trace = self.body, TransformTrace(self.body, self.saved, self._joins())
        is_batched, code = body.batch_size is not None, self.callbacks()
        ends = [*map(body.ends.get, self.saved), *self.joined]
        targets = {end for end, want in zip(ends, wanted) if end and want}
        examples = (*context.examples, _refuse_draw) if is_batched else context.examples
        with trace.inside(), setting(examples=examples), _stopping_at(self.joined):
            seeds = [
                (root, trace.input(g, is_batched)) for i, g in gradient.items() if (root := self.roots[i])
            ]
            found = backpropagate(seeds, targets, retain=True, create_graph=context.recording)
        reached = {i: unanchored(found[end]) for i, end in enumerate(ends) if end in found}
        # The gradient of an input that the examples share comes as a batch, which backward sums.
        outer = trace.finish((), list(reached.values()), list(gradient.values()), trace.stored_by(code))[1]
        return list(map(dict(zip(reached, outer)).get, range(len(ends))))


@contextlib.contextmanager
def _stopping_at(steps: Sequence[Step]) -> Iterator[None]:
    before = [(step.parents, step.hooks) for step in steps]
    try:
        for step in steps:
            step.parents, step.hooks = (), None
        yield
    finally:
        for step, (parents, hooks) in zip(steps, before):
            step.parents, step.hooks = parents, hooks


def recomputed(name: str, function: Callable[..., T], /, *args: Any, **keywords: Any) -> T:
    """Call it in a trace, which backward repeats."""
    trace = TransformTrace(Body(name))
    with trace.inside():
        leaves, structure = tree.flatten(function(*args, **keywords))
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    for i, result in zip(tensors, trace.returned(list(tensors.values()), [function, args, keywords])):
        leaves[i] = result
    return cast(T, tree.unflatten(structure, leaves))


def _refuse_draw() -> NoReturn:
    raise UnsupportedError("the backward of a function under vmap cannot draw random numbers")
