"""The tensors that a Function's `forward` leaves for its `backward`, and how they get there.

Their values are saved values of the step, like any op's. Backward gets the very tensor while that still has
the values and the history that it had, and otherwise a proxy that does.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.state import State
from ..core.tensor import Tensor, any_state, current_trace, tensor_of
from ..ir.context import Location, context
from ..ir.eager.history import Leaf, OutputStep, Step
from ..ir.eager.storage import Storage
from ..ir.eager.value import Value
from ..ir.types import NOTHING
from .ctx import FunctionCtx, holds_data
from .inner import InnerHistory
from .rerun import Forward, RerunStep
from .watch import ForwardWatch, held, hold, is_derived, snapshot

NO_OUTPUT = -1  # the position of what a `once_differentiable` Function made, which has no derivative
_LISTS = ("_saved", "_saved_for_forward")


@dataclass(eq=False)
class Callback:
    """All of the user's objects that a step refers to."""

    function: Any
    ctx: FunctionCtx
    items: list[Any] = field(default_factory=list)  # the tensors, held, and anything else that was saved
    forward: Forward | None = None  # if it may have to run again


class KeepingStep(Step):
    """A tensor is known by its number among the callback's items."""

    __slots__ = (
        "attributes",
        "complex",
        "ends",
        "frozen",
        "inner",
        "is_derived",
        "lists",
        "modes",
        "results",
        "roots",
    )

    def __init__(self, function: Any, ctx: FunctionCtx, parents: Sequence[Step | None]) -> None:
        super().__init__(function.__name__, parents, NOTHING)
        self.callback: Callback = Callback(function, ctx)
        self.lists: dict[str, list[int]] = {}  # the saved ones
        self.attributes: dict[str, int] = {}  # the differentiable inputs and outputs that `ctx` names
        self.frozen: set[int] = set()  # those whose values count as they were when forward ended
        self.complex: set[int] = set()
        self.is_derived: list[bool] = []  # for the first ones, which forward made: see `is_derived`
        self.results: dict[int, int] = {}  # which output each is, if any
        self.inner: InnerHistory | None = None
        self.roots: dict[int, Step] = {}  # the histories that forward recorded under `enable_grad`
        self.ends: dict[Step, int] = {}  # and the tensors from outside at which those end
        self.modes = {"autocast": context.autocast, "examples": context.examples}

    def keep(
        self, forward: Forward, watch: ForwardWatch, outputs: Mapping[State, int], memory: Collection[Storage]
    ) -> None:
        """`outputs` has the position of each differentiable one, and `memory` is theirs."""
        ctx = self.callback.ctx
        made = watch.made_and_kept(ctx)
        saved = [item for name in _LISTS for item in getattr(ctx, name)]
        inputs = {id(x) for x, parent in zip(forward.args, self.parents) if parent}
        aliases = {id(x) for x in made if any_state(x).variable.storage in memory}
        named = {name: x for name, x in vars(ctx).items() if id(x) in inputs | aliases}
        items = {id(item): item for item in (*made, *saved, *named.values())}
        numbers = {key: number for number, key in enumerate(items)}
        self.callback.items = [hold(x) if isinstance(x, Tensor) else x for x in items.values()]
        self.complex = {numbers[id(x)] for x in items.values() if isinstance(x, Tensor) and x.is_complex()}
        self.lists = {name: [numbers[id(x)] for x in getattr(ctx, name)] for name in _LISTS}
        self.attributes = {name: numbers[id(x)] for name, x in named.items()}
        ctx._saved, ctx._saved_for_forward = None, ()
        self.frozen = {numbers[id(x)] for x in (*saved, *named.values()) if isinstance(x, Tensor)}
        self.results = {numbers[id(x)]: outputs[x._state] for x in items.values() if _is_among(x, outputs)}
        self._keep_made(made, forward, watch)
        for i, item in enumerate(items.values()):
            if i in self.frozen or i in self.results:
                value = snapshot(any_state(item))
                self.save(i, value.with_step(None) if i in self.roots or i in self.results else value)
        self._note_data()

    def _keep_made(self, made: Sequence[Tensor], forward: Forward, watch: ForwardWatch) -> None:
        """Keep what it takes to give each of them a history."""
        intermediates = []
        for i, state in enumerate(map(any_state, made)):
            self.is_derived.append(is_derived(state))
            if step := state.history():
                self.roots[i] = step
                self.results.pop(i, None)
            elif state.type.dtype.is_floating_point and i not in self.results:
                intermediates.append(i)
        if getattr(forward.function.backward, "once_differentiable", False):
            self.results |= dict.fromkeys(intermediates, NO_OUTPUT)
        elif intermediates:
            self.callback.forward = forward.for_later(watch)
            self.saved |= {("source", i): x.value for i, x in enumerate(watch.sources.values())}
        if self.roots:
            self._keep_inner(watch)

    def _keep_inner(self, watch: ForwardWatch) -> None:
        outside = {x.value.step: x for x in watch.sources.values() if x.value.step}
        self.inner = InnerHistory(self.roots.values(), outside, watch.start)
        self.saved |= self.inner.values()
        for step, source in outside.items():
            if step in self.inner.ends:
                self.ends[step] = number = len(self.callback.items)
                self.saved[number] = source.value
                self.frozen.add(number)
                self.complex.update([number] * source.tensor.is_complex())
                self.callback.items.append(hold(source.tensor))

    def _note_data(self) -> None:
        """As a saved value, so that a backward which comes after its release is refused."""
        if holds_data(self.callback.ctx):
            self.saved["ctx"] = None  # type: ignore[assignment]

    def release(self, location: Location) -> None:
        if not self.saved:
            self._note_data()
        if self.saved:
            self.callback, self.inner = Callback(self.callback.function, FunctionCtx(())), None
            self.roots, self.ends, self.saved = {}, {}, {"ctx": None}  # type: ignore[dict-item]
        super().release(location)

    def shown(self) -> Collection[Any]:
        return self.frozen

    def parts(self) -> Sequence[Step]:
        return self.inner.steps if self.inner else ()

    def result_step(self, name: Any) -> Step | None:
        return OutputStep(self, self.results[name], self.saved[name].type) if name in self.results else None

    def lend(self) -> tuple[dict[str, Any], list[tuple[Tensor, Tensor]]]:
        """What `ctx` is to show during backward: see `showing`."""
        ctx, items = self.callback.ctx, self.callback.items
        made = {i: x for i in range(len(self.is_derived)) if (x := held(items[i])) is not None}
        values = {i: self.recall(i) for i in self.frozen}
        if context.recording or self.inner:
            values |= {i: snapshot(any_state(x)) for i, x in made.items() if i not in values}
        steps = self._recorded(values) | self._repeated(values)
        lent = {i: self._lend(i, x.with_step(steps.get(i, x.step))) for i, x in values.items()}
        attributes: dict[str, Any] = {"_made": list(made.values())}
        attributes |= {
            name: tuple(lent.get(i, items[i]) for i in saved) for name, saved in self.lists.items()
        }
        for name, i in self.attributes.items():
            if i not in made and getattr(ctx, name, None) is held(items[i]) is not None:
                attributes[name] = lent[i]
        return attributes, [(x, lent[i]) for i, x in made.items() if i in self.frozen or i in steps]

    def _lend(self, number: int, value: Value) -> Tensor:
        return _lend(value, held(self.callback.items[number]), number in self.complex)

    def _recorded(self, values: Mapping[int, Value]) -> dict[int, Step]:
        """The histories that forward recorded, as they are where backward runs."""
        if not self.inner:
            return {}
        ends = {old: any_state(self._lend(i, values[i])).history() for old, i in self.ends.items()}
        copies = self.inner.copy(self, {old: new for old, new in ends.items() if new})
        return {i: copies.get(root, root) for i, root in self.roots.items() if i in values}

    def _repeated(self, values: Mapping[int, Value]) -> dict[int, Step]:
        """For a second derivative, histories for the other tensors that it made."""
        if not context.recording:
            return {}
        made = {i: x for i, x in values.items() if i < len(self.is_derived) and i not in self.roots}
        made = {i: x for i, x in made.items() if x.dtype.is_floating_point and not x.step}
        steps = {i: step for i in made if i in self.results and (step := self.recall(i).step)}
        if forward := self.callback.forward:
            made = {i: x for i, x in made.items() if i not in steps}
            sources = [self.saved["source", i] for i in range(len(forward.sources))]
            rerun = RerunStep(forward, self.modes, sources, made, self.is_derived, self.location)
            steps |= {i: OutputStep(rerun, i, x.type) for i, x in made.items()}
        return steps


def _is_among(item: Any, states: Collection[State]) -> bool:
    return isinstance(item, Tensor) and item._state in states


def _lend(value: Value, original: Tensor | None, is_complex: bool) -> Tensor:
    """A saved value as a tensor, without a copy."""
    step = value.step
    if original is not None and (state := any_state(original)).type == value.type:
        if step and (present := state.history()) and _is_same_history(step, present):
            step = present
        if step is state.history() and (state.variable.storage, state.layout) == (
            value.storage,
            value.layout,
        ):
            return original
    value.storage.owned = True
    state = State.over(value.storage, value.layout, step, value.trail).paired(is_complex)
    state.leaf = step if isinstance(step, Leaf) else None
    return tensor_of(state)


def _is_same_history(first: Step, second: Step) -> bool:
    """A trace may have two proxies for one history outside."""
    return first is second or bool(context.trace and current_trace().is_same_history(first, second))
