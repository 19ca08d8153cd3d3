"""The trace of a compiled function. It stands for many calls, so it notes what it assumes of them."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..core.contents import Contents
from ..core.dimensions import NO_SIZES, Sizes, dimensions_of
from ..core.number import Formula, Number
from ..core.state import State, place, receiver
from ..core.tensor import Tensor, peek_grad, state_of, tensor_of
from ..core.trace import Capture, NoValue, Sources, Trace
from ..guards.signature import Signature, signature
from ..guards.snapshot import Snapshot
from ..ir.context import Location, here, setting
from ..ir.eager.checks import require_none
from ..ir.eager.history import Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value
from ..ir.eager.variable import Variable
from ..ir.errors import UnsupportedError
from ..ir.graph import Node
from ..ir.interpreter import interpret
from ..ir.layout import Layout, contiguous, dense
from ..ir.primitives.elementwise import ne
from ..ir.primitives.memory import constant
from ..ir.sizes import symbol
from ..ir.specialize import specialize
from ..ir.types import Array, Type, bool_
from ..ops.exchange import from_numpy
from ..passes.loops.invariants import mentioned
from .calls import Call
from .forms import Form, Symbols
from .values import GuardedInput, ValueGuard

Stray = Callable[[], State]  # a tensor that the function got in a way that no walk follows


@dataclass(eq=False, kw_only=True)
class Input(Capture):
    """A capture, with its place among a call's states and among the graph's inputs."""

    index: int
    buffer: int


@dataclass(eq=False)
class Buffer:
    """An input of the graph: the span of one tensor's elements, or if pinned, a whole storage."""

    position: int
    storage: Storage
    is_pinned: bool
    members: list[Input] = field(default_factory=list)

    def locate(self, states: Sequence[State]) -> tuple[Storage, Any]:
        """The storage that this stands for in a call, and what to add to a position here to get there."""
        member = self.members[0]
        state = states[member.index]
        return state.variable.storage, state.layout.offset - member.layout.offset


class Hazard(NamedTuple):
    """The gradient of `used` is needed inside, so it must not depend on the outside history of `computed`."""

    used: int
    computed: tuple[int, ...]
    location: Location


class ProgramTrace(Trace):
    """A call's *states* are the given ones, then one for each of `sources`: gradients, and strays."""

    captures: dict[State, Input]  # type: ignore[assignment]

    def __init__(
        self,
        call: Call,
        given: Sequence[State],
        pinned: Collection[State],
        symbols: Symbols | None,
        is_final: bool,
    ) -> None:
        """`is_final` says that nobody will trace again, so that a guard on a value must be a check too."""
        with setting(graph=None, trace=None):
            super().__init__("compiled function", Contents())
        self.dimensions = symbols.dimensions if symbols else None
        self._sizes: Sizes = {x: call.sizes[str(x)] for x in symbols.dimensions.all} if symbols else NO_SIZES
        self.value_guard, self._arguments, self._is_final = ValueGuard(), len(call.states), is_final
        self._forms = dict(symbols.forms) if symbols else {}
        self.states: list[Any] = list(given)
        self.sources: list[tuple[int | Stray, Signature | None]] = []  # an index means that state's `.grad`
        self.conditions: list[Formula] = []
        self.buffers: list[Buffer] = []
        self.by_storage: dict[Storage, Buffer] = {}
        self.ends: dict[Step, int] = {}  # the state that each stands for the history of
        self.hazards: list[Hazard] = []
        self.snapshot: Snapshot | None = None  # of the Python objects around the function
        shared = {
            variable for variable, count in Counter(state.variable for state in pinned).items() if count > 1
        }
        self._pinned = {state.variable.storage for state in pinned}
        self._at_once = [state for state in pinned if state.variable in shared]
        self._shared: dict[Storage | Variable, Input] = {}  # the first proxy of each pinned one
        self._index: dict[State, int] = {}
        self._assumed: set[Hashable] = set()
        self._answers: dict[int, Array] = {}  # so that what each layer asks is computed once
        self._floats: dict[int, Number] = {}
        for index in range(len(given)):
            self._note(index)

    def _note(self, index: int) -> None:
        if (first := self._index.setdefault(self.states[index], index)) != index:
            self.conditions.append(lambda states: states[index] is states[first])

    def _add_source(self, source: int | Stray, state: State | None) -> None:
        with self.outside():
            expected = signature(state) if state else None
        form = self._forms.get(state) if state and isinstance(source, int) else None
        self.sources.append((source, expected.over(form.layout) if expected and form else expected))
        self.states.append(state)
        if state:
            self._note(len(self.states) - 1)

    def index_of(self, state: State) -> int | None:
        """Its place among the states, if it is an argument or is captured."""
        index = self._index.get(state)
        return index if index is not None and index < len(self.states) - len(self.sources) else None

    def is_dynamic(self, state: State) -> bool:
        return state in self._forms

    def assume(self, formula: Formula, key: Hashable = None) -> Any:
        answer = formula(self.states)
        if key is None or key not in self._assumed:
            self._assumed.add(key)
            self.conditions.append(lambda states: formula(states) == answer or answer != answer)
        return answer

    def expect(self, formula: Formula) -> bool:
        return self._is_final or bool(self.assume(formula))

    def assume_identity(self, state: State) -> None:
        if (index := self._index.get(state)) is not None and index < self._arguments:
            self.assume(lambda states: (tensor := states[index].tensor) and id(tensor()), ("id", index))

    def evaluate(self, value: Value, sources: Sources) -> Array:
        graph = self.contents.graph_of(value)
        inputs = {node: self._source(node) for node in graph.inputs}
        is_dynamic = bool(self.dimensions) and any(map(_has_symbols, [*graph.inputs, *graph.all_nodes()]))
        if not (inputs or is_dynamic):
            return interpret(graph)[0]
        are_masks = all(node.type.dtype is bool_ and not x.is_argument for node, x in inputs.items())
        if sources is Sources.CONSTANTS or (sources is Sources.MASKS and (is_dynamic or not are_masks)):
            raise NoValue("is known only at run time")
        if (key := self.contents.identify(value)) not in self._answers:
            self._answers[key] = self.value_guard.add(graph, inputs, self.states, self._sizes)
            if self._is_final:
                message = "this line was traced for one value of a tensor, and it now has another"
                require_none(ne(value, constant(value=self._answers[key])), message)
        return self._answers[key]

    def _example(self, input: int) -> Array:
        node = self.contents.result.inputs[input]
        return self._source(node).read(self.states, specialize(node.type, self._sizes), self._sizes)

    def example_sizes(self) -> Sizes:
        return self._sizes

    def _source(self, input: Node) -> GuardedInput:
        member = self.buffers[self.contents.result.inputs.index(input)].members[0]
        return GuardedInput(member.index, member.layout.offset, member.index < self._arguments)

    def number(self, tensor: Tensor) -> Any:
        index = self.captures[proxy := state_of(tensor)].index
        if index not in self._floats:
            self._floats[index] = Number(
                tensor_of(proxy), lambda states: states[index].variable.storage.data.item()
            )
        return self._floats[index]

    def _new_proxy(self, state: State) -> State:
        if state not in self._index:
            self._add_source(self._stray(state), state)
        index, (buffer, layout), outer = self._index[state], self._buffer(state), state.step
        sibling = self._shared.get(state.variable)
        variable = sibling.variable if sibling else Variable(buffer.storage, None, state.variable.trail)
        variable.is_leaf = state.variable.is_leaf
        type = Type(layout.shape, buffer.storage.type.dtype)
        if step := outer and self.new_end(outer, type, outer is state.leaf):
            place(variable, layout, step)
            self.ends[step] = index
        proxy = State(variable, layout, step)
        entry = Input(**vars(self._capture(state, proxy)), index=index, buffer=buffer.position)
        self.captures[proxy] = entry
        buffer.members.append(entry)
        for member in buffer.members:
            if member.variable is variable:
                member.head = member.proxy.head = variable.head
        if buffer.is_pinned:
            first = self._shared.setdefault(state.variable.storage, entry).index
            kin = [member.index for member in buffer.members[:-1]]
            self._shared.setdefault(state.variable, entry)
            self.assume(partial(_placement, index, first, kin))
        return proxy

    def _buffer(self, state: State) -> tuple[Buffer, Layout]:
        storage, layout = state.variable.storage, state.layout
        if state in self._forms and storage in self._pinned:
            raise UnsupportedError(
                "a tensor of dynamic size shares memory with another, and one of them is written",
                help="pass a clone(), or pass the base and take the slices inside",
            )
        if storage in self._shared:
            return self.buffers[self._shared[storage].buffer], layout
        type = storage.type
        if storage not in self._pinned:
            type, layout = self._forms.get(state) or Form.spanning(layout, type)
        inner = Storage(self.graph.input(type), type, self.graph, storage.device)
        self.buffers.append(Buffer(len(self.buffers), inner, storage in self._pinned))
        self.by_storage[inner], inner.owned = self.buffers[-1], True
        return self.buffers[-1], layout

    def outlasts(self, array: Any) -> bool:
        return self._captured_array(array) is not None

    def _captured_array(self, array: Any) -> Any:
        arrays = self.snapshot.arrays if self.snapshot else []
        return next((other for other in arrays if np.may_share_memory(array, other)), None)

    def _stray(self, state: State) -> Stray:
        """A program must not keep a captured array alive, so a tensor in one is made again for each call."""
        storage, layout = state.variable.storage, state.layout
        array = self._captured_array(storage.data) if storage.shared else None
        with self.outside():
            if array is None or from_numpy(array)._state.variable.storage is not storage:
                return lambda: state
        owner: Any = weakref.ref(array)
        is_complex = state.is_complex
        return lambda: State.over(from_numpy(owner())._state.variable.storage, layout).paired(is_complex)

    def is_log(self, item: Any) -> bool:
        return bool(self.snapshot and self.snapshot.is_log(item))

    def is_excerpt(self, storage: Storage) -> bool:
        if storage not in self.by_storage:
            return False
        index = self.by_storage[storage].members[0].index
        return not self.assume(lambda states: _is_whole(states[index]))

    def _outer_grad(self, proxy: State) -> Tensor | None:
        entry, outer = self.captures[proxy], self.originals[proxy]
        grad = peek_grad(outer)
        if grad is not None and outer in self._forms:
            self._forms.setdefault(grad._state, _form_of_grad(grad._state, entry.layout))
        self._add_source(entry.index, None if grad is None else grad._state)
        return grad

    def _require_apart(self, targets: Sequence[Step], reached: Sequence[Step]) -> None:
        if computed := tuple(self.ends[end] for end in reached if end not in self.leaves):
            self.hazards += [Hazard(self.ends[end], computed, here()) for end in targets]

    def has_hooks_outside(self, step: Step) -> bool:
        if step in self.leaves or (i := self.ends.get(step)) is None:
            return False
        return bool(self.assume(lambda states: _has_hooks(states[i]), ("hooks", i)))

    def is_same_history(self, first: Step, second: Step) -> bool:
        i, j = (self.ends.get(step) for step in (first, second))
        if i is None or j is None:
            return False
        return bool(
            self.assume(lambda states: states[i].uncut_history() is states[j].uncut_history(), (i, j))
        )

    def forget_states(self) -> None:
        """What is kept of a trace must not keep the first call's tensors alive."""
        self.states, self.proxies, self._index, self._shared, self._at_once = [], {}, {}, {}, []
        self._pinned, self.snapshot, self._forms, self.provided = set(), None, {}, {}
        self.originals, self.outer_steps, self.inherited = {}, {}, set()
        self.handed, self._examples = None, {}
        for entry in self.captures.values():
            entry.grad = entry.proxy.grad = None

    def run(self, function: Callable[[], Any]) -> Any:
        with self.inside(), setting(location=None, op=None, is_compiling=True):
            for state in self._at_once:  # those that share a history must all be in it before a write
                self.proxy(state)
            return function()


def _form_of_grad(grad: State, owner: Layout) -> Form:
    """For the `.grad` of a tensor of dynamic size, which lies as `backward` would have laid it."""
    for order in (owner.order, contiguous(owner.shape).order):
        if grad.layout.strides == dense(grad.layout.shape, order).strides:
            return Form.spanning(dense(owner.shape, order), grad.type)
    raise UnsupportedError(
        f"the `.grad` of a tensor of dynamic size has the strides {grad.layout.strides}",
        help="make it contiguous",
    )


def _has_symbols(node: Node) -> bool:
    return bool(dimensions_of([*node.type.shape, *map(symbol, mentioned(node))]))


def _has_hooks(state: State) -> bool:
    step = state.uncut_history()
    return bool(step and receiver(step).hooks)


def _is_whole(state: State) -> bool:
    return state.layout.covers(state.variable.storage.type.size)


def _placement(index: int, first: int, kin: Sequence[int], states: Sequence[State]) -> Any:
    """Where a pinned tensor lies, and with which others it shares its storage and its history."""
    variable = states[index].variable
    shares = variable.storage is states[first].variable.storage
    return (
        states[index].layout,
        variable.storage.type,
        shares,
        kin and [states[i].variable is variable for i in kin],
    )
