"""Backward after a compiled forward has returned.

The forward also returns the values that its history saved. The whole call is then one step outside, and that
step's derivative is a compiled function too: of the saved values and the cotangents. Since it has a history
of its own when asked, derivatives of any order follow.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..autograd.captures import captured_by
from ..autograd.rerun import Forward
from ..core.dimensions import Dimensions, Sizes
from ..core.state import State
from ..core.tensor import current_trace, read, tensor_of, wrap
from ..guards.reach import Reach
from ..guards.signature import signature
from ..ir.context import Location, context, here, setting
from ..ir.eager.history import Guard, Leaf, OutputStep, Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value, full
from ..ir.errors import UnsupportedError
from ..ir.graph import PRIMITIVES
from ..ir.layout import Layout, contiguous
from ..ir.locks import new_lock
from ..ir.types import NOTHING, Type, bool_
from ..passes.autodiff.backward import (
    backpropagate,
    influences,
    is_released,
    plan,
    require_intact,
    second_backward,
    unanchored,
    upstream,
)
from ..passes.autodiff.saved import SavedValues
from ..runtime.precision import roundings
from .callbacks import Callbacks, CallCode
from .calls import Call, global_holders
from .forms import Form, Symbols
from .recipe import Recipe
from .trace import ProgramTrace

if TYPE_CHECKING:
    from .binding import Binding
    from .program import Program
    from .programs import Programs

Locate = Callable[[int, Layout], tuple[Storage, Layout]]  # a region of a graph's buffer, in a call's memory


class Residual(NamedTuple):
    """A value that a compiled forward leaves for its backward."""

    memory: int
    layout: Layout
    step: Step | None
    is_live: bool


class _Live(Value):
    """A tensor that a hook has captured. Unlike a saved value, it shows the writes that come later."""

    __slots__ = ()

    def leave(self, copies: Any, writer: Location | None, touched: Any) -> None:
        pass


def _captured_by(step: Step) -> dict[Any, Value]:
    captured = captured_by(step)
    if any(caller.callback for caller in step.callers()):  # a Function keeps what it has on `ctx`
        return captured
    return {state: _Live(x.storage, x.layout, x.step, x.trail) for state, x in captured.items()}


class Visit(NamedTuple):
    """The steps that one backward passes, those of them that need what they saved, and their guards."""

    steps: frozenset[Step]
    needy: list[Step]
    guards: list[Guard]


class Released(Step):
    """The history of a result whose backward ran inside the call."""

    __slots__ = ()

    def __init__(self, inner: Step, parents: Sequence[Step | None], type: Type) -> None:
        super().__init__(inner.name, parents, type)
        self.location, self.released_at = inner.location, inner.released_at
        self.saved[0] = None  # type: ignore[assignment]


class History:
    """A trace's own history, kept to be differentiated later."""

    def __init__(self, trace: ProgramTrace, recipe: Recipe, programs: Programs) -> None:
        self._programs, self._lock = programs, new_lock()
        self.inputs: dict[Step, int] = {}  # where it ends, with the index of the state outside
        for entry in trace.captures.values():
            self.inputs |= {step: entry.index for step in (entry.step, entry.proxy.leaf) if step}
        leaves = (spec.step for spec in recipe.tensors if isinstance(spec.step, Leaf))
        self.leaves = [leaf for leaf in leaves if leaf not in self.inputs]
        ends = [step for step in recipe.steps() if step not in self.inputs]
        self.released = _released(ends)
        self.results = [step for step in ends if step not in self.released]
        self.positions = {step: position for position, step in enumerate(self.results)}
        self.residuals: dict[Residual, int] = {}
        self.guards: dict[Guard, int] = {}  # those on memory that outlives the call
        self._dimensions, self._buffers = trace.dimensions, dict[int, Type]()
        self._saved = self._collect(recipe)
        self.shown = self._saved.shown
        parents = {parent for step in self._saved.by_step for parent in step.parents}
        # The whole gradient of these is known only inside: other results depend on them, or they have hooks.
        self.inner = [step for step in self.results if step in parents or step.hooks]
        self.targets: list[Any] = [*self.inputs, *self.leaves, *self.inner]
        callers = list(dict.fromkeys(x for step in self._saved.by_step for x in step.callers()))
        self.callbacks = Callbacks(callers, recipe) if callers else None
        self._behind: dict[Step, list[Step]] = {}
        self._visits: dict[Any, Visit] = {}
        self._reaches: dict[bool, Reach] = {}  # as in `CallCode`, if there is none
        self._kept: dict[frozenset[Step], set[int]] = {}
        self._binding: Binding | None = None  # the last backward's

    def _collect(self, recipe: Recipe) -> SavedValues:
        def keep(value: Value, step: Step | None) -> int:
            if step and step not in self.inputs:
                self.positions.setdefault(step, len(self.positions))
            entry = Residual(recipe.memory(value.storage), value.layout, step, type(value) is _Live)
            self._buffers[entry.memory] = value.storage.type
            return self.residuals.setdefault(entry, len(self.residuals))

        saved = SavedValues(self.results, keep, _captured_by)
        self.guards = {g: recipe.memory(g.storage) for g in saved.hits if recipe.outlives(g.storage)}
        return saved

    def joined_ends(self, outer: dict[Step, Step]) -> Step:
        """A step whose parents are those of a call, given the steps outside for the inputs and new leaves."""
        return Step("ends", [*map(outer.get, self.inputs), *map(outer.get, self.leaves)], NOTHING)

    def ends_behind(self, step: Step) -> list[Step]:
        """The inputs and new leaves that a result depends on."""
        if step not in self._behind:
            self._behind[step] = [end for end in upstream([step]) if end in self.inputs or end in self.leaves]
        return self._behind[step]

    def kept(self, released: frozenset[Step]) -> set[int]:
        """The residuals that the other steps may still need."""
        if released not in self._kept:
            self._kept[released] = self._saved.needed_after(released)
        return self._kept[released]

    def differentiate(
        self, call: CompiledStep, seeds: dict[int, Value], wanted: Sequence[bool]
    ) -> list[Value | None]:
        steps = list(self.positions)
        roots = [steps[position] for position in sorted(seeds)]
        targets = [step for step, want in zip(self.targets, wanted) if want]
        key = tuple(sorted(seeds)), tuple(wanted), context.recording, context.transposing
        if key not in self._visits:
            self._visits[key] = _visit(roots, targets)
        call.begin(self._visits[key])
        values = [
            *map(call.recall, range(len(self.residuals))),
            *(seeds[position] for position in sorted(seeds)),
        ]
        forms = self._forms(self._dimensions, roots) if self._dimensions else []
        if forms:
            values = _conform(values, [Form(*map(call.program.concrete, form)) for form in forms])
        histories = (x.step if context.recording or i in self.shown else None for i, x in enumerate(values))
        given = [State.over(x.storage, x.layout, step) for x, step in zip(values, histories)]
        symbols = Symbols(self._dimensions, dict(zip(given, forms))) if self._dimensions else None
        for state in given:
            state.variable.storage.owned = True

        def backward() -> list[Any]:
            with (
                self.callbacks.installed(call.code.objects) if self.callbacks and call.code else nullcontext()
            ):
                return gradients()

        def gradients() -> list[Any]:
            if symbols:
                current_trace().proxy(given[-1])
            for state, number in self._saved.captured.items():
                proxy = current_trace().proxy(given[number])
                with setting(recording=True):
                    proxy = proxy.view(lambda same: same).paired() if state.is_complex else proxy
                current_trace().provided[state] = proxy
            visited = plan(roots, set(targets))
            with setting(recording=True):
                self._saved.substitute(visited, lambda number: read(tensor_of(given[number])))
            cotangents = [
                (root, read(tensor_of(state))) for root, state in zip(roots, given[len(self.residuals) :])
            ]
            found = backpropagate(cotangents, set(targets), retain=True, create_graph=context.recording)
            # The backward outside anchors the gradients, so the anchors made here go.
            return [wrap(unanchored(found[x])) if x in found else None for x in targets]

        with self._lock, setting(location=None):
            sizes = {str(name): size for name, size in call.program.sizes.items()}
            results = iter(
                backward() if context.graph else self._run(call, key, backward, given, symbols, sizes)
            )
        found = [read(result) if want and (result := next(results)) is not None else None for want in wanted]
        for gradient in filter(None, found):
            gradient.storage.owned = False  # so that a `.grad` takes this very buffer, and no host copy of it
        return found

    def _run(
        self,
        step: CompiledStep,
        key: Any,
        backward: Callable[[], Any],
        given: list[State],
        symbols: Symbols | None,
        sizes: Sizes,
    ) -> Any:
        """Compile it if need be, and call it. All its saved values and cotangents are arguments."""

        def run(*_: Any) -> Any:
            with setting(strict=False, hidden=False):
                return backward()

        kinds = (signature(x).over(symbols.forms[x].layout) if symbols else signature(x) for x in given)
        code, keeps_history = step.code, context.recording
        # Only a backward that keeps history can run a Function's forward again.
        reached = code and [code.objects, Forward.run if keeps_history else None]
        modes = context.autocast, context.anomalies, roundings()
        call = Call((modes, key, *kinds), given, reached, [], list, [run], sizes)
        if symbols:
            call = call._replace(symbols=lambda _: symbols)
        else:
            slices = self._slices(step.program, given)
            call = call._replace(pinned=[x for x in given if x.variable.storage not in slices])
        reaches = code.reaches if code else self._reaches
        reach = reaches.get(keeps_history)
        program, states, reaches[keeps_history] = self._programs.find(
            call._replace(is_live=code.is_live) if code else call,
            reach if reach and reach.is_current() else None,
        )
        objects = [*reaches[keeps_history].objects([]), *global_holders()]
        if code and self.callbacks and program.edits:
            self.callbacks.require_repeatable(program.edits, objects)
            step.code = code.detached()
        if self._binding and self._binding.program is program:
            return self._binding(states, objects)
        binding = self._programs.bind(program, states)
        self._binding = binding if binding.is_general else None
        return binding(states, objects)

    def _slices(self, forward: Program, given: Sequence[State]) -> set[Storage]:
        """The memory of which the forward got only a part, as an argument. The next call may get another."""
        return {
            state.variable.storage
            for (memory, *_), state in zip(self.residuals, given)
            if memory >= 0 and forward.is_varying(forward.buffers[memory])
            if state.variable.storage.type.size != self._buffers[memory].size
        }

    def _forms(self, dimensions: Dimensions, roots: Sequence[Step]) -> list[Form]:
        """Of the saved values, of the cotangents, and of an empty tensor whose shape holds every symbol."""
        if context.graph:
            raise UnsupportedError("a transform cannot differentiate an earlier call with dynamic sizes")
        types = [*(root.type for root in roots), Type((0, *dimensions.symbols.values()), bool_)]
        saved = [Form(self._buffers[memory], layout) for memory, layout, *_ in self.residuals]
        return saved + [Form(type, contiguous(type.shape)) for type in types]


def _conform(values: Sequence[Value], forms: Sequence[Form]) -> list[Value]:
    """The values with the strides of their forms, so that one backward serves all. Then the empty tensor."""
    view = PRIMITIVES["view"].evaluate

    def laid_out(value: Value | None, type: Type, layout: Layout) -> Value:
        if value and value.layout.canonical().strides == layout.canonical().strides:
            return value
        storage = Storage(np.empty(type.shape, type.dtype.numpy), type)
        if value:
            view(storage.data, layout=layout.unexpand())[...] = value.storage.view(value.layout.unexpand())
        return Value(storage, layout, value.step if value else None)

    return [laid_out(value, *form) for value, form in zip([*values, None], forms)]


def _released(ends: Sequence[Step]) -> dict[Step, Step]:
    """The ends behind which a backward has released saved values, each with the step that held them."""
    culprits: dict[Step | None, Step] = {}
    for step in upstream(ends):
        if is_released(step, [parent is not None for parent in step.parents]):
            culprits[step] = step
        elif behind := [culprits[parent] for parent in step.parents if parent in culprits]:
            culprits[step] = behind[0]
    return {step: culprits[step] for step in ends if step in culprits}


def _visit(roots: Iterable[Step], targets: Iterable[Step]) -> Visit:
    steps = {step: wanted for step, wanted in plan(roots, set(targets)).items() if any(wanted)}
    needs = {step: list(step.needs(wanted)) for step, wanted in steps.items()}
    guards = [x for step, names in needs.items() for name, x in (step.guards or {}).items() if name in names]
    return Visit(frozenset(steps), [step for step, names in needs.items() if names], guards)


class CompiledStep(Step):
    """One call of a compiled function. It borrows its inputs and results, and copies none."""

    __slots__ = (
        "code",
        "dropped",
        "history",
        "outer_guards",
        "outputs",
        "positions",
        "program",
        "releases",
        "visiting",
    )

    def __init__(
        self, program: Program, outer: dict[Step, Step], locate: Locate, ends: Step, results: dict[Step, Step]
    ) -> None:
        """`outer` maps the ends of the trace's history to the steps outside. `results` gets the results'."""
        history, concrete = program.history, program.concrete
        totals = {step: Step(step.name, (), concrete(step.type)) for step in history.inner}
        super().__init__(program.name, (), NOTHING)
        self.parents = [*ends.parents, *totals.values()] if totals else ends.parents
        self.leaves = ends.leaves
        self.program, self.history, self.outputs, self.positions = program, history, {}, {}
        self.releases: list[tuple[frozenset[Step], Location]] = []
        self.visiting: frozenset[Step] = frozenset()
        self.dropped: dict[int, Type] = {}  # the residuals that were released
        self.code: CallCode | None = None
        for step in history.results:
            output = results[step] = OutputStep(
                self, history.positions[step], concrete(step.type), step.location
            )
            output.total = totals.get(step)
            self.outputs[output.position] = weakref.ref(output)
        for number, (memory, layout, inner, is_live) in enumerate(history.residuals):
            self.saved[number] = (_Live if is_live else Value)(
                *locate(memory, concrete(layout)), outer[inner] if inner in history.inputs else None
            )
            if inner in history.positions:
                self.positions[number] = history.positions[inner]
        self.outer_guards = {}
        for guard, memory in history.guards.items():
            self.outer_guards[guard] = Guard(*locate(memory, concrete(guard.layout)), guard.saved_at)

    def result_step(self, name: int) -> Step | None:
        if name not in self.positions:
            return None
        known = self.outputs.get(self.positions[name])
        return (known and known()) or OutputStep(self, self.positions[name], self.saved[name].type)

    def runs_user_code(self) -> bool:
        return self.code is not None

    def shown(self) -> set[int]:
        return self.history.shown

    def inner_result(self, position: int) -> Step:
        return list(self.history.positions)[position]

    def sources(self, position: int) -> Sequence[Step | None]:
        behind = influences(self.inner_result(position))
        return [parent for inner, parent in zip(self.history.targets, self.parents) if inner in behind]

    def vjp(self, gradient: dict[int, Value], wanted: Sequence[bool]) -> Sequence[Value | None]:
        return self.history.differentiate(self, gradient, wanted)

    def begin(self, visit: Visit) -> None:
        """What a backward needs depends on which results have cotangents, so it is checked only now."""
        with setting(location=None):
            for released, location in self.releases:
                for step in filter(released.__contains__, visit.needy):
                    raise second_backward(step, location, here())
            for guard in filter(self.outer_guards.__contains__, visit.guards):
                require_intact(self.outer_guards[guard], here())
        self.visiting = visit.steps
        if self.dropped:  # it will not read them, but takes them as arguments
            zeros = {type: full(0, type.dtype).expand(type.shape) for type in set(self.dropped.values())}
            self.saved.update((number, zeros[type]) for number, type in self.dropped.items())

    def release(self, location: Location) -> None:
        """Only what the last backward passed, so that an independent result can have its own backward."""
        earlier = [steps for steps, _ in self.releases]
        if self.visiting not in earlier:
            self.releases.append((self.visiting, location))
        kept = self.history.kept(self.visiting.union(*earlier) if earlier else self.visiting)
        self.dropped = self.dropped | {n: self.saved.pop(n).type for n in self.saved.keys() - kept}
        if not kept:
            self.outer_guards, self.code = {}, self.code and self.code.released()
