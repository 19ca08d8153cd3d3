"""A finished trace, and the calls that it is valid for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..core.dimensions import NO_SIZES, require_elements
from ..core.state import State
from ..core.tensor import Tensor, any_state, peek_grad, wrap
from ..core.visibility import require_unseen_copies
from ..guards import holders
from ..guards.signature import signature
from ..guards.snapshot import Edit, Snapshot
from ..ir.alias import apart
from ..ir.context import Location
from ..ir.eager.history import Step
from ..ir.eager.storage import Storage
from ..ir.effects import writes
from ..ir.graph import Graph, Node
from ..ir.layout import Layout
from ..ir.locks import new_lock
from ..ir.placement import common_device
from ..ir.types import Type
from ..runtime.executable import Executable
from .backward import History
from .recipe import Recipe, Template, TensorSpec, as_data
from .trace import Buffer, ProgramTrace


class Options(NamedTuple):
    """The options of a compiled function."""

    name: str
    target: str | None = None
    is_checked: bool = False  # whether each call traces again, and compares
    by_value: bool = False  # no Python will see the results, so they may be copies of lists and dicts


class Program:
    """A graph with its recipe and its guards. The first `fresh` of its states are the arguments."""

    sizes = NO_SIZES  # of the symbols: see `SizedProgram`
    is_exceptional = False

    def __init__(self, trace: ProgramTrace, result: Any, fresh: int, options: Options, programs: Any) -> None:
        self.name, self.fresh, self._compiling = options.name, fresh, new_lock()
        self._executable: Executable | None = None
        snapshot = trace.snapshot
        assert snapshot
        with trace.inside():
            # A later backward gets an argument of dynamic size as a saved value, which has its symbols.
            trace.provided |= {x: trace.proxy(x) for x in trace.states[:fresh] if trace.is_dynamic(x)}
            result = as_data(result, snapshot.index) if options.by_value else result
            recipe = self.recipe = Recipe(trace, snapshot.index, options.by_value)
            hooks = recipe.new_hooks(fresh)
            recipe.plan([result, trace.prints, hooks, [edit[1:3] for edit in snapshot.edits]])
            self._describe(result, trace.prints, hooks, snapshot.edits)
            self.crossings = [  # each with the states whose histories it enters, and their gradients
                (
                    x,
                    list(map(trace.ends.__getitem__, x.gradients)),
                    recipe.template(list(map(wrap, x.gradients.values()))),
                )
                for x in trace.crossings
            ]
            recipe.add_changes_to_inputs()
            inputs = (buffer.storage.device for buffer in trace.buffers)
            self.target = options.target or common_device([*inputs, *recipe.devices])
            self.history = History(trace, recipe, programs.for_backward(self.target))
            if recipe.shared:
                self._describe(result, trace.prints, hooks, snapshot.edits)
            callbacks = self.history.callbacks
            self.needs_objects |= bool(callbacks and any(kind == "object" for kind, _ in callbacks.leaves))
        self.assumed = list(_assumed(snapshot, trace.states[:fresh]))
        self._handed = _handed(trace, snapshot)
        self.dimensions = trace.dimensions
        if self.dimensions:
            visible = [storage.data for storage in recipe.visible().values()]
            require_elements(self.dimensions, trace.graph)
            require_unseen_copies(self.dimensions, trace.graph, visible)
            self.dimensions.is_settled = True
        self.traced = trace.graph  # dead nodes and all
        self.graph, self.buffers = trace.graph.without_dead_nodes(), trace.buffers
        self.sources, self.conditions, self.hazards = trace.sources, trace.conditions, trace.hazards
        self.value_guard = trace.value_guard
        self.conditions += [] if self.dimensions else self.value_guard.conditions(NO_SIZES)
        self.finishers = list(trace.finishers)
        self.traced_states: list[Any] | None = trace.states
        self.indices = [entry.index for entry in trace.captures.values()]
        self.read_grads = {source for source, _ in self.sources if isinstance(source, int)}
        self.writes = _writes(self.graph)
        self.varying = set(range(fresh))  # the arguments and their gradients
        for index, (source, _) in enumerate(self.sources, len(trace.states) - len(self.sources)):
            if isinstance(source, int) and source in self.varying:
                self.varying.add(index)
        self._varying_buffers = {
            buffer.position for buffer in self.buffers if any(x.index in self.varying for x in buffer.members)
        }
        trace.forget_states()
        recipe.forget()

    def _describe(self, result: Any, prints: list[Any], hooks: list[Any], edits: list[Edit]) -> None:
        """What each call returns, and does in Python."""
        recipe, template = self.recipe, self.recipe.template
        self.result, self.prints = template(result), list(map(template, prints))
        self.result.leaves[:] = [x if kind == "array" else (kind, x) for kind, x in self.result.leaves]
        for tensor in (x for kind, x in self.result.leaves if kind == "constant" and isinstance(x, Tensor)):
            any_state(tensor)  # it has escaped, so this raises
        self.hooks = [(index, template(hook)) for index, hook in hooks]
        self.edits = [edit._replace(key=template(edit.key), value=template(edit.value)) for edit in edits]
        templates = [self.result, *self.prints, *(x for _, x in self.hooks)]
        templates += (x for edit in self.edits for x in (edit.key, edit.value))
        makes = recipe.shared or any(kind == "made" for x in templates for kind, _ in x.leaves)
        # The leaves of the blueprint, if a call needs it.
        self.parts = Template(None, [recipe.leaf(x, True) for x in recipe.blueprint.leaves] if makes else [])
        self.makes_objects = bool(makes)
        self.needs_objects = bool(makes or edits) or any(
            kind == "object" for x in templates for kind, _ in x.leaves
        )

    def holds(self, objects: Sequence[Any], states: Sequence[State]) -> bool:
        """To assign the value that was there left no mark in the trace, so that value must be there."""
        for holder, key, kind, expected in self.assumed:
            value = holders.get(objects[holder], key)
            if kind == "state":
                value, expected = getattr(value, "_state", None), states[expected]
            if not holders.is_same(value, objects[expected] if kind == "object" else expected):
                return False
        return not self._handed or all(objects[number] is item for number, item in self._handed)

    def concrete(self, item: Any) -> Any:
        """A type or a layout of the trace, as it is in the call."""
        return item

    def is_varying(self, buffer: Buffer) -> bool:
        return buffer.position in self._varying_buffers

    @cached_property
    def recycled(self) -> dict[int, int]:
        """Outputs that hold only a captured tensor's `.grad`. Until that is read, they can be reused."""
        recipe, found = self.recipe, {}
        for number, ((kind, index), template) in enumerate(recipe.grads):
            what, which = template.leaves[0]
            if kind == "state" and index not in self.varying and what == "tensor":
                spec = recipe.tensors[which]
                memory = recipe.variables[spec.variable].memory
                if memory < 0 and recipe.uses[~memory] == 1 and recipe.mentions[which] == 1 and not spec.step:
                    found[~memory] = number
        return found

    @cached_property
    def unrecycled(self) -> tuple[list[tuple[int, TensorSpec]], list[Any]]:
        """The tensors to make and the gradients to set when those of the last call are written again."""
        recipe, numbers = self.recipe, set(self.recycled.values())
        reused = {recipe.grads[number][1].leaves[0][1] for number in numbers}
        tensors = [(number, spec) for number, spec in enumerate(recipe.tensors) if number not in reused]
        return tensors, [grad for number, grad in enumerate(recipe.grads) if number not in numbers]

    @cached_property
    def has_fixed_history(self) -> bool:
        """Whether a binding's calls can share their steps: all released, and ending in captured tensors."""
        return not (self.history.results or self.history.leaves or self.varying_ends)

    @cached_property
    def varying_ends(self) -> dict[Step, int]:
        """Where the trace's history ends in an argument, with that state's index."""
        return {end: index for end, index in self.history.inputs.items() if index in self.varying}

    @cached_property
    def only_returns_tensors(self) -> bool:
        """Whether all that a repeated call leaves to do is to return new tensors that share no memory."""
        recipe, (tensors, grads), leaves = self.recipe, self.unrecycled, self.result.leaves
        effects: list[Any] = [recipe.flags, recipe.rewritten, recipe.moved]
        effects += self.crossings, self.prints, self.hooks, self.finishers
        variables = [recipe.variables[spec.variable] for _, spec in tensors]
        for_backward = self.history.callbacks.leaves if self.history.callbacks else ()
        return (
            not (self.history.leaves or self.varying_ends or self.edits or self.makes_objects or any(effects))
            and not any(kind == "array" for kind, _ in for_backward)
            and all(owner == "tensor" and grad.leaves[0][0] == "filled" for (owner, _), grad in grads)
            and all(
                kind == "tensor" or (kind == "constant" and type(x) in holders.PLAIN) for kind, x in leaves
            )
            and sorted(x for kind, x in leaves if kind == "tensor") == [number for number, _ in tensors]
            and len({variable.memory for variable in variables}) == len(tensors)
            and all(variable.memory < 0 and not variable.is_tied for variable in variables)
            and not any(spec.cut for _, spec in tensors)
        )

    @cached_property
    def types(self) -> dict[Type, Node]:
        """Each type that the graph takes or makes, with a node that has it."""
        nodes = (*self.graph.all_nodes(), *self.graph.inputs)
        return {node.type: node for node in nodes if node.op != "view"}

    @property
    def executable(self) -> Executable:
        # Python 3.11's `cached_property` has one lock for all objects, so compiles would wait for each other.
        with self._compiling:
            self._executable = self._executable or self._compile()
            return self._executable

    def _compile(self) -> Executable:
        inputs = [position for position, buffer in enumerate(self.buffers) if self.is_varying(buffer)]
        outputs = [len(self.buffers) + n for n in range(len(self.graph.outputs)) if n not in self.recycled]
        return Executable(self.graph, self.target, inputs + outputs)

    def resolve(self, given: Sequence[State]) -> list[Any] | None:
        """The call's states, if the trace holds for them. Their memory may still overlap: see `clashes`."""
        states: list[Any] = list(given)
        for source, expected in self.sources:
            grad = peek_grad(states[source]) if isinstance(source, int) else None
            state = (None if grad is None else grad._state) if isinstance(source, int) else source()
            if (state and signature(state)) != expected:
                return None
            states.append(state)
        distinct = len({states[index] for index in self.indices}) == len(self.indices)
        return states if distinct and all(condition(states) for condition in self.conditions) else None

    def clashes(self, states: Sequence[State]) -> list[State]:
        """The tensors that were traced as separate, though a write to one may show in another."""
        sharing: dict[Storage, list[int]] = defaultdict(list)
        for position, buffer in enumerate(self.buffers):
            sharing[states[buffer.members[0].index].variable.storage].append(position)
        found = []
        for positions in (shared for shared in sharing.values() if len(shared) > 1):
            members = [(p, states[member.index]) for p in positions for member in self.buffers[p].members]
            written = [(p, state.layout.bounds) for p, state in members if p in self.writes]
            if any(p != q and not apart(span, b.layout.bounds) for p, span in written for q, b in members):
                found += [state for _, state in members]
        return found


def _assumed(snapshot: Snapshot, arguments: Sequence[State]) -> Iterator[tuple[int, Any, str, Any]]:
    """A value that the function cannot get hold of is not one that it assigned."""
    for holder, key, value, *_ in snapshot.unchanged:
        if holders.is_atom(value):
            yield holder, key, "constant", value
        elif id(value) in snapshot.index:
            yield holder, key, "object", snapshot.index[id(value)]
        elif isinstance(value, Tensor) and value._state in arguments:
            yield holder, key, "state", arguments.index(value._state)


def _handed(trace: ProgramTrace, snapshot: Snapshot) -> list[tuple[int, Any]]:
    """The graph's callbacks hold these very objects, so equal ones will not do."""
    if not trace.handed:
        return []
    trace.handed.require_unchanged()
    return [(snapshot.index[id(x)], x) for x in trace.handed.objects if snapshot.has_reached(x)]


def _writes(graph: Graph) -> dict[int, dict[Layout, Location]]:
    """The regions of each input that the graph writes."""
    positions = {node: position for position, node in enumerate(graph.inputs)}
    regions: dict[int, dict[Layout, Location]] = defaultdict(dict)
    for write in (write for node in graph.nodes for write in writes(node) if write.storage in positions):
        regions[positions[write.storage]].setdefault(write.layout, write.location)
    return dict(regions)
