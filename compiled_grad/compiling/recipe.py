"""What a trace leaves behind, as a recipe that each call follows with its own buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from ..autograd.hooks import Hook
from ..core import tree
from ..core.number import Number, UnknownValue
from ..core.state import State
from ..core.tensor import Tensor, any_state, tensor_of
from ..guards.blueprint import Blueprint
from ..guards.holders import is_atom
from ..ir.eager.history import Leaf, Step, ViewStep
from ..ir.eager.storage import Storage
from ..ir.eager.trail import Trail
from ..ir.eager.variable import Variable
from ..ir.layout import Layout
from ..ir.types import Scalar, Type
from ..ops.masked import Masked
from .arrays import ArrayArgument
from .trace import Input, ProgramTrace


class VariableSpec(NamedTuple):
    """How to make, or where to find, one variable after a call."""

    memory: int  # an input of the graph, or ~n for its output n
    input: int | None  # the state whose variable it is, if it is not new
    trail: Trail
    is_tied: bool  # to another variable, by a Function that returned a view of its input


class Filled(NamedTuple):
    """A gradient that is one number throughout, such as the loss's own. It is made only if it is read."""

    value: Scalar
    type: Type
    device: str


class TensorSpec(NamedTuple):
    """How to make one tensor after a call."""

    variable: int
    layout: Layout
    step: Step | None  # in the trace's own history
    cut: list[Trail]
    route: Trail
    cls: type[Tensor]
    is_complex: bool
    input: int | None = None  # the state that it replaces, if any

    @property
    def is_leaf(self) -> bool:
        return isinstance(self.step, Leaf)


class Template(NamedTuple):
    """A nested value. Each leaf is ("tensor", number), ("state", index), ("object", index), and so on.

    ("made", number) is an object that the function constructed, of which each call gets its own.
    """

    structure: Any
    leaves: list[tuple[str, Any]]


class Recipe:
    """How a call's results and effects are made of the graph's outputs."""

    def __init__(self, trace: ProgramTrace, objects: dict[int, int], by_value: bool) -> None:
        """`objects` numbers those that are there before a call. `by_value` lets containers be copied."""
        self._trace, self._objects, self._by_value = trace, objects, by_value
        self.shared: set[int] = set()  # the ids of what a later backward holds too
        self._outputs: dict[Storage, int] = {}
        self._variables: dict[Variable, int] = {}
        self._tensors: dict[State, int] = {}
        self._input_variables = {entry.variable: entry.index for entry in trace.captures.values()}
        self.variables: list[VariableSpec] = []
        self.tensors: list[TensorSpec] = []
        self.grads: list[tuple[tuple[str, int], Template]] = []
        self.moved: list[int] = []  # the states that got other memory, or another layout
        self.flags: list[tuple[int, bool]] = []
        self.rewritten: list[tuple[int, Step | None]] = []
        self.mentions: Counter[int] = Counter()  # of each tensor
        self.devices: list[str] = []  # of each output
        self.uses: list[int] = []  # how many tensors and saved values lie in each output

    def plan(self, values: Any) -> None:
        """These are all the values that will be asked for, but for gradients."""
        self.blueprint = Blueprint(values, self._is_leaf)

    def _is_leaf(self, item: Any) -> bool:
        if id(item) in self._objects or type(item) in (Number, ArrayArgument, Masked):
            return True
        return isinstance(item, Tensor) and (
            self._by_value or not vars(item) or self._trace.index_of(item._state) is not None
        )

    def template(self, value: Any) -> Template:
        leaves, structure = tree.flatten(value, None if self._by_value else self._has_identity)
        return Template(structure, list(map(self.leaf, leaves)))

    def _has_identity(self, container: Any) -> bool:
        """Whether a copy of it would not do."""
        if is_atom(container):
            return False
        if isinstance(container, dict) and not is_atom(tuple(container)):
            return True
        is_shared = self.blueprint.counts[id(container)] > 1 or id(container) in self.shared
        return is_shared or id(container) in self._objects

    def leaf(self, leaf: Any, as_it_is: bool = False) -> tuple[str, Any]:
        """`as_it_is` is for the leaves of the blueprint."""
        if id(leaf) in self.blueprint.numbers and not (as_it_is or is_atom(leaf)):
            return "made", self.blueprint.numbers[id(leaf)]
        if type(leaf) is ArrayArgument:
            return "array", self.leaf(leaf.tensor)
        if type(leaf) is Number:
            try:  # if it fails, as one that needs a size does, then before any call
                leaf.formula(self._trace.states)
            except UnknownValue:
                return "item", self.leaf(leaf.tensor)
            return "number", leaf.formula
        if isinstance(leaf, Tensor) and not self._has_escaped(leaf):
            state = any_state(leaf)
            entry = self._trace.captures.get(state)
            if entry:
                return "state", entry.index
            number = self._tensor(state, type(leaf))
            self.mentions[number] += 1
            return "tensor", number
        return ("object", self._objects[id(leaf)]) if id(leaf) in self._objects else ("constant", leaf)

    def _has_escaped(self, tensor: Tensor) -> bool:
        """From a body within the function. It raises when it is used, as it would uncompiled."""
        graph = tensor._state.variable.storage.graph
        return graph not in (None, self._trace.graph) and tensor._state not in self._trace.provided

    def makes(self, tensor: Tensor) -> bool:
        """Whether each call makes one like this traced tensor, for the caller."""
        return tensor._state in self._tensors

    def is_outside(self, item: Any) -> bool:
        """Whether the caller has the object too, in which case a backward must not get one of its own."""
        is_returned = id(item) in self.blueprint.numbers and not is_atom(item)
        return is_returned or id(item) in self._objects or type(item) is ArrayArgument

    def leaf_for_backward(self, leaf: Any) -> tuple[str, Any]:
        """A traced tensor stays as it is, and the backward gives it its saved value."""
        if id(leaf) in self._objects:
            return ("constant", leaf) if isinstance(leaf, type) else ("object", self._objects[id(leaf)])
        if isinstance(leaf, Tensor):
            index = None if type(leaf) is Masked else self._trace.index_of(leaf._state)
            if index is None:
                return "constant", leaf
            return (
                ("constant", tensor_of(any_state(leaf)))
                if self._trace.is_dynamic(leaf._state)
                else ("state", index)
            )
        if id(leaf) in self.blueprint.numbers:
            self.shared.add(id(leaf))
        return self.leaf(leaf)

    def memory(self, storage: Storage) -> int:
        if storage.data.op == "input":
            return self._trace.by_storage[storage].position
        if storage not in self._outputs:
            self._outputs[storage] = len(self.uses)
            self.uses.append(0)
            self.devices.append(storage.device)
            self._trace.graph.outputs.append(storage.data)
        self.uses[self._outputs[storage]] += 1
        return ~self._outputs[storage]

    def visible(self) -> dict[int, Storage]:
        """The memory of the tensors that the caller gets."""
        return {
            self.variables[number].memory: variable.storage for variable, number in self._variables.items()
        }

    def outlives(self, storage: Storage) -> bool:
        return storage.data.op == "input" or storage in self._outputs

    def _variable(self, variable: Variable) -> int:
        memory = self.memory(variable.storage)
        if variable not in self._variables:
            self._variables[variable] = len(self.variables)
            input = self._input_variables.get(variable)
            self.variables.append(VariableSpec(memory, input, variable.trail, bool(variable.links)))
        return self._variables[variable]

    def _tensor(self, state: State, cls: type[Tensor], input: int | None = None) -> int:
        if state not in self._tensors:
            if state.base and state.base.leaf and state.base not in self._trace.captures:
                self._tensor(state.base, Tensor)
            spec = TensorSpec(
                self._variable(state.variable),
                state.layout,
                state.uncut_history(),
                state.cut,
                state.route,
                cls,
                state.is_complex,
                input,
            )
            self._tensors[state] = len(self.tensors)
            self.tensors.append(spec)
            if input is None and state.grad is not None:
                self._grad(("tensor", self._tensors[state]), state.grad)
        return self._tensors[state]

    def _grad(self, owner: tuple[str, int], grad: Tensor | None) -> None:
        if grad is not None and owner[0] == "tensor" and (filled := self._filled(any_state(grad))):
            self.grads.append((owner, Template(None, [("filled", filled)])))
        else:
            self.grads.append((owner, self.template(grad)))

    def _filled(self, state: State) -> Filled | None:
        storage = state.variable.storage
        if storage.type.size != 1 or state.history() or state in self._tensors or state.base:
            return None
        node = self._trace.contents.current(storage.data)
        return Filled(node.attrs["value"], state.type, state.device) if node.op == "full" else None

    def new_hooks(self, arguments: int) -> list[tuple[int, Hook]]:
        """Those that the function left on tensors from outside move there."""
        hooks: list[Any] = []
        for entry in self._trace.captures.values():
            if entry.step and entry.step.hooks:
                new = self._trace.take_hooks(entry.step)
                moves = entry.proxy.uncut_history() is entry.step and not (
                    self._by_value and entry.index < arguments
                )
                hooks += [(entry.index, hook) for hook in new if moves]
                entry.step.hooks = [] if moves else new
        return hooks

    def forget(self) -> None:
        self.blueprint.forget()
        self._objects = {}

    def add_changes_to_inputs(self) -> None:
        done = 0
        while done < len(entries := list(self._trace.captures.values())):  # a gradient may be a new input
            for entry in entries[done:]:
                self._changes(entry)
            done = len(entries)

    def _changes(self, entry: Input) -> None:
        proxy = entry.proxy
        step = proxy.uncut_history()
        is_leaf, was_leaf = isinstance(step, Leaf), isinstance(entry.step, Leaf)
        if entry.has_moved:
            self.moved.append(entry.index)
            self._tensor(proxy, Tensor, entry.index)
        if is_leaf != was_leaf:
            self.flags.append((entry.index, is_leaf))
        if entry.variable.head is not entry.head and not entry.variable.is_leaf and entry.variable.head:
            final = step if proxy not in self._tensors else ViewStep(entry.variable.head, entry.layout)
            self.rewritten.append((entry.index, final))
        elif entry.is_cut and not proxy.cut and proxy not in self._tensors:
            self.rewritten.append((entry.index, None))
        # The outside backward that follows a crossing fills the `.grad` of a computed tensor.
        if entry.has_new_grad and (is_leaf or step is None or step is not entry.step):
            self._grad(("state", entry.index), proxy.grad)

    def steps(self) -> Sequence[Step]:
        """The ends of the history that outlives the trace."""
        steps = [spec.step for spec in self.tensors] + [step for _, step in self.rewritten]
        return list(dict.fromkeys(step for step in steps if step and not isinstance(step, Leaf)))


def as_data(value: Any, known: Container[int]) -> Any:
    """Each new object in it that holds tensors, as a key-value cache does, becomes a dict of those parts."""
    seen: set[int] = set()

    def convert(value: Any) -> Any:
        leaves, structure = tree.flatten(value)
        return tree.unflatten(structure, map(opened, leaves))

    def opened(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) or callable(leaf) or id(leaf) in known or id(leaf) in seen:
            return leaf
        seen.add(id(leaf))
        parts = {name: convert(x) for name, x in getattr(leaf, "__dict__", {}).items()}
        held = {
            name: x for name, x in parts.items() if any(isinstance(y, Tensor) for y in tree.flatten(x)[0])
        }
        return held or leaf

    return convert(value)
