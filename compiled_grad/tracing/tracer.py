"""One run of a function on stand-ins. A tensor from outside is left alone, and gets a twin in the graph."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..autograd.engine import Finisher, Seeds, is_read
from ..core.number import Formula, Number
from ..core.state import State, place
from ..core.tensor import Tensor, peek_grad, state_of, tensor_of, wrap
from ..guards.signature import Signature, signature
from ..guards.snapshot import Snapshot
from ..ir.context import Location, here, setting
from ..ir.eager.history import Leaf, Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value
from ..ir.eager.variable import Variable
from ..ir.errors import ProgramError, UnsupportedError
from ..ir.graph import Graph, Node, attribute_key
from ..ir.layout import Layout, contiguous, dense
from ..ir.types import Type
from ..ops.exchange import from_numpy
from ..passes.autodiff.backward import backpropagate, upstream
from ..passes.functionalize import Functionalizer
from .forms import Form, Symbols

Stray = Callable[[], State]  # a tensor that the function got in a way that no walk follows
_UNREAD: Any = object()  # a twin's `.grad`, until the trace depends on it


@dataclass(eq=False)
class Input:
    """A tensor from outside. `index` is its place among a call's states."""

    index: int
    twin: State
    buffer: int
    variable: Variable  # these four are the twin's at first
    layout: Layout
    step: Step | None
    is_cut: bool
    head: Step | None = None
    grad: Any = _UNREAD
    outer_hooks: Sequence[Any] = ()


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


class Crossing(NamedTuple):
    """A backward that reached tensors computed outside, and must go on there after the call."""

    gradients: dict[int, Tensor]
    retain: bool
    create_graph: bool
    location: Location


class Hazard(NamedTuple):
    """The gradient of `used` is needed inside, so it must not depend on the outside history of `computed`."""

    used: int
    computed: tuple[int, ...]
    location: Location


class Tracer:
    """A call's *states* are the given ones, then one for each of `sources`: gradients, and strays."""

    def __init__(
        self, given: Sequence[State], pinned: Collection[State], symbols: Symbols | None = None
    ) -> None:
        self.graph = Graph()
        self.dimensions = symbols.dimensions if symbols else None
        self._forms = dict(symbols.forms) if symbols else {}
        self.states: list[Any] = list(given)
        self.sources: list[tuple[int | Stray, Signature | None]] = []  # an index means that state's `.grad`
        self.conditions: list[Formula] = []
        self.inputs: dict[State, Input] = {}  # by twin
        self.buffers: list[Buffer] = []
        self.by_storage: dict[Storage, Buffer] = {}
        self.crossings: list[Crossing] = []
        self.hazards: list[Hazard] = []
        self.finishers: dict[Finisher, Location] = {}  # to run after the call, for the backward there
        self.prints: list[Any] = []
        self.snapshot: Snapshot | None = None  # of the Python objects around the function
        self.twins: dict[State, State] = {}
        self.provided: dict[State, State] = {}  # in a backward, the twins of its forward's traced tensors
        shared = {
            variable for variable, count in Counter(state.variable for state in pinned).items() if count > 1
        }
        self._pinned = {state.variable.storage for state in pinned}
        self._at_once = [state for state in pinned if state.variable in shared]
        self._shared: dict[Storage | Variable, Input] = {}  # the first twin of each pinned one
        self._index: dict[State, int] = {}
        self._ends: dict[Step, int] = {}  # the state that each stands for the history of
        self._assumed: set[Hashable] = set()
        self._floats: dict[int, Number] = {}
        self._functionalizer = Functionalizer(self.graph)
        self._numbers: dict[Node | Hashable, int] = {}
        self._numbered = 0
        for index in range(len(given)):
            self._note(index)

    def _note(self, index: int) -> None:
        if (first := self._index.setdefault(self.states[index], index)) != index:
            self.conditions.append(lambda states: states[index] is states[first])

    def _add_source(self, source: int | Stray, state: State | None) -> None:
        with setting(graph=None, tracer=None):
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
        """The formula's value now. The trace holds for calls in which it is the same. `key` spots repeats."""
        answer = formula(self.states)
        if key is None or key not in self._assumed:
            self._assumed.add(key)
            self.conditions.append(lambda states: formula(states) == answer or answer != answer)
        return answer

    def number(self, tensor: Tensor) -> Any:
        index = self.inputs[twin := state_of(tensor)].index
        if index not in self._floats:
            self._floats[index] = Number(
                tensor_of(twin), lambda states: states[index].variable.storage.data.item()
            )
        return self._floats[index]

    def twin(self, state: State) -> State:
        if state in self.provided:
            return self.provided[state]
        if state not in self.twins:
            with setting(graph=None, tracer=None):
                state.variable.storage.require_usable()
                step = state.uncut_history()
            if state not in self._index:
                self._add_source(self._stray(state), state)
            self.twins[state] = self._stand_in(state, step)
        return self.twins[state]

    def _stand_in(self, state: State, outer: Step | None) -> State:
        index, (buffer, layout) = self._index[state], self._buffer(state)
        sibling = self._shared.get(state.variable)
        variable = sibling.variable if sibling else Variable(buffer.storage, None, state.variable.trail)
        variable.is_leaf = state.variable.is_leaf
        type = Type(layout.shape, buffer.storage.type.dtype)
        step = outer and (Leaf(type) if outer is state.leaf else Step("argument", (), type))
        if step and outer:
            step.location, step.leaves = outer.location, outer.leaves
            place(variable, layout, step)
            self._ends[step] = index
        twin = State(variable, layout, step)
        twin.cut, twin.grad = list(state.cut), _UNREAD
        entry = self.inputs[twin] = Input(
            index, twin, buffer.position, variable, layout, step, bool(state.cut)
        )
        if isinstance(step, Leaf) and outer:
            twin.leaf, entry.outer_hooks, step.hooks = step, list(outer.hooks or ()), list(outer.hooks or ())
        buffer.members.append(entry)
        for member in buffer.members:
            if member.variable is variable:
                member.head = member.twin.head = variable.head
        if buffer.is_pinned:
            first = self._shared.setdefault(state.variable.storage, entry).index
            kin = [member.index for member in buffer.members[:-1]]
            self._shared.setdefault(state.variable, entry)
            self.assume(partial(_placement, index, first, kin))
        return twin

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
        stand_in = Storage(self.graph.input(type), type, self.graph, storage.device)
        self.buffers.append(Buffer(len(self.buffers), stand_in, storage in self._pinned))
        self.by_storage[stand_in], stand_in.owned = self.buffers[-1], True
        return self.buffers[-1], layout

    def captures(self, array: Any) -> bool:
        """Whether the array's memory outlasts the trace."""
        return self._captured_array(array) is not None

    def _captured_array(self, array: Any) -> Any:
        arrays = self.snapshot.arrays if self.snapshot else []
        return next((other for other in arrays if np.may_share_memory(array, other)), None)

    def _stray(self, state: State) -> Stray:
        """A program must not keep a captured array alive, so a tensor in one is made again for each call."""
        storage, layout = state.variable.storage, state.layout
        array = self._captured_array(storage.data) if storage.shared else None
        with setting(graph=None, tracer=None):
            if array is None or from_numpy(array)._state.variable.storage is not storage:
                return lambda: state
        owner: Any = weakref.ref(array)
        return lambda: State.over(from_numpy(owner())._state.variable.storage, layout)

    def is_log(self, item: Any) -> bool:
        """Whether the whole function does nothing with this list but append to it."""
        return bool(self.snapshot and self.snapshot.is_log(item))

    def is_excerpt(self, storage: Storage) -> bool:
        """Whether this stands for only a part of a storage outside."""
        if storage not in self.by_storage:
            return False
        index = self.by_storage[storage].members[0].index
        return not self.assume(lambda states: _is_whole(states[index]))

    def reading_grad(self, twin: State) -> None:
        if twin.grad is _UNREAD:
            entry = self.inputs[twin]
            with setting(graph=None, tracer=None):
                twin.grad = entry.grad = peek_grad(self.states[entry.index])
            grad = entry.grad._state if entry.grad is not None else None
            if grad and self.states[entry.index] in self._forms:
                self._forms.setdefault(grad, _form_of_grad(grad, entry.layout))
            self._add_source(entry.index, grad)

    def grad_was_set(self, entry: Input) -> bool:
        return entry.twin.grad is not _UNREAD and entry.twin.grad is not entry.grad

    def consulting_grad(self, twin: State) -> None:
        for finisher, backward in self.finishers.items():
            if twin.leaf and finisher in (twin.leaf.hooks or ()):
                raise ProgramError(
                    "this gradient is averaged over the ranks only after the compiled call",
                    (backward, "computed here"),
                    (here(), "needed here"),
                    help="compile two functions: one that ends with backward(), and one with the update",
                )
        if self.crossings and twin in self.inputs:
            computed = tuple(index for crossing in self.crossings for index in crossing.gradients)
            self.hazards.append(Hazard(self.inputs[twin].index, computed, here()))

    def propagate(
        self, seeds: Seeds, targets: Sequence[Step] | None, retain: bool, create_graph: bool
    ) -> dict[Step, Value]:
        entries = {entry.step: entry.index for entry in self.inputs.values() if entry.step}
        computed = {step: index for step, index in entries.items() if not isinstance(step, Leaf)}
        if targets is not None:
            reached = upstream(step for step, _ in seeds) if computed else ()
            if behind := tuple(computed[step] for step in reached if step in computed):
                self.hazards += [Hazard(entries[step], behind, here()) for step in targets if step in entries]
            return backpropagate(seeds, set(targets), retain=retain, create_graph=create_graph)
        gradients = backpropagate(
            seeds, None, lambda step: step in computed or is_read(step), retain, create_graph
        )
        arrived = {index: gradients[step] for step, index in computed.items() if step in gradients}
        if arrived:
            crossed = {index: wrap(gradient) for index, gradient in arrived.items()}
            self.crossings.append(Crossing(crossed, retain, create_graph, here()))
        return gradients

    def is_same_history(self, first: Step, second: Step) -> bool:
        """Whether two steps stand for one outside."""
        i, j = (self._ends.get(step) for step in (first, second))
        if i is None or j is None:
            return False
        return bool(
            self.assume(lambda states: states[i].uncut_history() is states[j].uncut_history(), (i, j))
        )

    def position(self, tensor: Tensor) -> None:
        """Only in a loop can an index be known without being a number."""

    @property
    def functional(self) -> Graph:
        self._functionalizer.catch_up()
        return self._functionalizer.result

    def current(self, node: Node) -> Node:
        """What the node holds now, in functional form."""
        return self._functionalizer.current(node)

    def identify(self, value: Value) -> int:
        """A number that two values share if they are computed in the same way from the same contents."""
        node, nodes, numbers = self.current(value.data), self._functionalizer.result.nodes, self._numbers
        for new in nodes[self._numbered :]:
            key = new.op, attribute_key(new.attrs), *(numbers.get(arg, id(arg)) for arg in new.args)
            numbers[new] = numbers.setdefault(key, id(new))
        self._numbered = len(nodes)
        return numbers.get(node, id(node))

    def forget_states(self) -> None:
        """What is kept of a trace must not keep the first call's tensors alive."""
        self.states, self.twins, self._index, self._shared, self._at_once = [], {}, {}, {}, []
        self._pinned, self.snapshot, self._forms, self.provided = set(), None, {}, {}
        for entry in self.inputs.values():
            entry.grad = entry.twin.grad = None
            entry.outer_hooks = ()

    def run(self, function: Callable[[], Any]) -> Any:
        with setting(graph=self.graph, tracer=self, location=None):
            for state in self._at_once:  # those that share a history must all be in it before a write
                self.twin(state)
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
