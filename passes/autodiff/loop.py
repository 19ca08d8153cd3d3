"""Trace a loop, and differentiate it: the backward is a loop too, over the same iterations in reverse."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from compiled_grad.ir.alias import Alias
from compiled_grad.ir.context import context, here, setting
from compiled_grad.ir.eager.history import Guard, OutputStep, Step, ViewStep
from compiled_grad.ir.eager.storage import run
from compiled_grad.ir.eager.value import Value, full
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.effects import writes
from compiled_grad.ir.errors import UnsupportedError
from compiled_grad.ir.graph import Node
from compiled_grad.ir.layout import contiguous
from compiled_grad.ir.primitives.control import UNBOUNDED
from compiled_grad.ir.primitives.memory import copy
from compiled_grad.ir.sizes import loop_indices
from compiled_grad.ir.types import NOTHING

from .backward import backpropagate, influences, plan, unanchored, upstream
from .saved import SavedValues
from .scope import Iterations, LoopScope
from .tape import Tape

S = TypeVar("S", bound=LoopScope)
_LIMIT = "limit"  # among a loop's saved values


def repeat(
    kind: type[S], name: str, iterations: Iterations, body: Callable[[S], Sequence[Value]]
) -> list[Value]:
    """Add a loop to the trace. What its body returns comes back stacked, a row for each iteration."""
    scope = None
    while scope is None or not scope.is_final:
        scope = kind(name, iterations, scope)
        with scope.inside():
            results = body(scope)
            extras = scope.end_iteration()
    scope.close()
    tape = Tape(scope)
    _evict(scope)
    stacked = [tape.stack(value, for_user=True) for value in results]
    extras = [tape.stack(value, for_user=True) for value in extras]
    with setting(recording=True):
        step = LoopStep(scope, tape, results) if scope.rewritten() or any(x.step for x in results) else None
    run("loop", [storage.data for storage in scope.storages], _attributes(scope), NOTHING)
    for outer, inner in scope.variables.items():
        outer.trail = inner.trail
    if step:
        step.finish(scope)
    for position, (row, rows) in enumerate(zip(results, stacked)):
        rows.step, rows.trail = step and row.step and OutputStep(step, position, rows.type), row.trail
    scope.finish(extras)
    return stacked


def _attributes(scope: LoopScope) -> dict[str, Any]:
    iterations = scope.iterations
    flags = {"limited": iterations.limit is not None, "reverse": iterations.reverse}
    attrs = {"body": scope.graph, "times": iterations.times, "index": iterations.index}
    return attrs | {name: True for name, is_set in flags.items() if is_set}


def _evict(scope: LoopScope) -> None:
    """Whoever needs what the loop will overwrite takes a copy now."""
    outer = {storage.data: storage for storage in scope.storages}
    for node, region, location, _ in writes(Node("loop", tuple(outer), _attributes(scope), NOTHING, here())):
        if outer[node] in scope.lent:
            raise UnsupportedError(
                "a loop's backward cannot write to a tensor that its forward used", (location, "written here")
            )
        outer[node].evict(region, location)


class LoopStep(Step):
    """Its results are the rows that the body returned, the carried variables, and the saved values' rows.

    Its parents are the carried variables as they were before, and then the histories that did not change.
    """

    __slots__ = ("carried", "ends", "inner", "iterations", "kind", "positions", "roots", "shared")

    def __init__(self, scope: LoopScope, tape: Tape, results: Sequence[Value]) -> None:
        carried = [outer for outer in scope.variables if outer in scope.carried]
        super().__init__(scope.name, [*(outer.head for outer in carried), *scope.ends], NOTHING)
        self.kind, self.iterations = type(scope), replace(scope.iterations, limit=None)
        self.ends: list[Any] = [*(scope.starts[outer] for outer in carried), *scope.ends.values()]
        self.roots = [*(x.step for x in results), *(scope.variables[outer].head for outer in carried)]
        self.carried = dict(enumerate(self.ends[: len(carried)], len(results)))  # by the result's position
        self.positions: dict[int, int] = {}  # of each saved value that is a result
        self.shared: set[int] = set()  # the saved values that have no axis for the iterations
        numbers: dict[Any, int] = {}

        def keep(value: Value, step: Step | None) -> int:
            number = numbers.setdefault((value.storage, value.layout, step), len(numbers))
            if number not in self.saved:
                self.saved[number] = kept = tape.stack(value)
                if kept.layout.strides[0] == 0 and (outside := _view_outside(step, scope.outer_steps)):
                    self.saved[number] = Value(kept.storage, kept.layout.select(0, 0), outside)
                    self.shared.add(number)
                elif step:
                    self.positions[number] = len(self.roots)
                    self.roots.append(step)
            return number

        roots = [] if self.iterations.times == UNBOUNDED else list(filter(None, self.roots))
        self.inner = SavedValues(roots, keep, scope.captured_by)
        self.callback = scope.made_by_iteration(self._inner_callbacks())
        if scope.iterations.is_certain:  # then a start that the body ignores does not matter
            used = set(upstream(filter(None, self.roots)))
            self.parents = [parent if end in used else None for end, parent in zip(self.ends, self.parents)]
        self._guard(scope, tape)
        if context.observer:
            context.observer.looping(self, scope.graph, tape)

    def _guard(self, scope: LoopScope, tape: Tape) -> None:
        """Under on_overwrite="error": the writes of later iterations count, as do those after the loop."""
        for step, numbers in self.inner.by_step.items():
            for name, guard in (step.guards or {}).items():
                if (value := step.saved[name]) is None or value.storage is not guard.storage:
                    continue
                for write, answer in tape.overwrites(value) if scope.iterations.limit is None else ():
                    if answer is Alias.OVERLAPPING and write.is_certain:
                        guard.writes.append((write.location, None))
                        self.inner.hits[guard].append(None)
                if (kept := self.saved[numbers[name]]).storage.owned:
                    outer = Guard(kept.storage, kept.layout, guard.saved_at)
                    self.guards = (self.guards or {}) | {numbers[name]: outer}

    def finish(self, scope: LoopScope) -> None:
        """Once the loop has run."""
        carried = (outer for outer in scope.variables if outer in scope.carried)
        for outer, position in zip(carried, self.carried):
            has_history = self.roots[position] or (outer.head and not scope.iterations.is_certain)
            outer.head = OutputStep(self, position, outer.storage.type) if has_history else None
        if limit := scope.iterations.limit:
            self.saved[_LIMIT] = Value(limit.storage, limit.whole)

    def nested(self) -> Iterable[Step]:
        return self.inner.by_step

    def _inner_callbacks(self) -> list[Any]:
        return [code for step in self.inner.by_step for code in step.callbacks()]

    def shown(self) -> set[int]:
        return self.inner.shown

    def sources(self, position: int) -> Sequence[Step | None]:
        found: set[Step | None] = {self.carried.get(position)}
        pending, finals = [self.roots[position]], {x: self.roots[i] for i, x in self.carried.items()}
        while pending:
            behind = influences(root) if (root := pending.pop()) else set()
            pending += (finals.pop(start) for start in behind & finals.keys())
            found |= behind
        return [parent for end, parent in zip(self.ends, self.parents) if end in found]

    def result_step(self, name: Any) -> Step | None:
        return (
            OutputStep(self, self.positions[name], self.saved[name].type) if name in self.positions else None
        )

    def vjp(self, gradient: dict[int, Value], wanted: Sequence[bool]) -> Sequence[Value | None]:
        if self.iterations.times == UNBOUNDED:
            with setting(location=None):
                raise UnsupportedError(
                    f"this {self.name} has no bound, so backward has no room for what it would save",
                    (self.location, "the loop"),
                    (here(), "differentiated here"),
                    help="use while_loop with `max_steps`, or detach() the results",
                )
        # Each iteration replaces a carried variable's cotangent, and adds to any other's.
        totals = {
            start: Variable.holding(copy(gradient[i])) for i, start in self.carried.items() if i in gradient
        }
        targets = [end for i, end in enumerate(self.ends) if wanted[i] or i < len(self.carried)]
        saved = {name: self.recall(name) for name in self.saved}
        limit = Variable(copy(saved.pop(_LIMIT)).storage) if _LIMIT in saved else None
        iterations = Iterations(self.iterations.index, limit, not self.iterations.reverse)
        reached = set() if iterations.is_certain else set(totals)  # no iteration: passed straight on

        def iteration(scope: LoopScope) -> Sequence[Value]:
            with scope.calling(self._inner_callbacks(), self.callback):
                reached.update(self._iteration(scope, gradient, saved, totals, targets))
            return ()

        repeat(self.kind, self.name, iterations, iteration)
        return [totals[end].finish() if end in reached else None for end in self.ends]

    def _iteration(
        self,
        scope: LoopScope,
        gradient: dict[int, Value],
        saved: dict[int, Value],
        totals: dict[Step, Variable],
        targets: list[Step],
    ) -> Iterable[Step]:
        """Returns the targets that a gradient reaches."""

        def row(stacked: Value, is_shown: bool = False) -> Value:
            inner, index = scope.value(stacked), scope.iterations.index
            step = inner.step and ViewStep(inner.step, contiguous(inner.shape).select(0, index))
            step = step if context.recording or is_shown else None
            return Value(inner.storage, inner.layout.select(0, index), step)

        @cache  # one tensor has one history, however many steps saved it
        def value(number: int) -> Value:
            if number in self.shared:
                return scope.value(saved[number])
            result = row(saved[number], number in self.shown())
            if result.step and number in self.positions:
                scope.saved_steps[result.step] = self.roots[self.positions[number]]
            return result

        finals = {start: self.roots[position] for position, start in self.carried.items()}
        seeds = [(self.roots[i], row(part)) for i, part in gradient.items() if i not in self.carried]
        seeds += [(finals.get(end, end), scope.variable(x).read(x.whole)) for end, x in totals.items()]
        roots = [(root, seed) for root, seed in seeds if root]
        del seeds  # or the sums could not grow in place
        for key, number in self.inner.captured.items():
            scope.provide(key, value(number))
        self.inner.substitute(plan((root for root, _ in roots), set(targets)), value)
        found = backpropagate(roots, set(targets), retain=True, create_graph=context.recording)
        for end in targets:
            part = unanchored(found[end]) if end in found else None
            if end in totals:
                scope.assign(totals[end], part or full(0, end.type.dtype, end.type.shape))
            elif part:
                with scope.outside():
                    totals[end] = Variable.holding(full(0, end.type.dtype, end.type.shape))
                totals[end].storage.device, scope.is_stale = part.storage.device, True
        return found


def _view_outside(step: Step | None, outer_steps: dict[Step, Step]) -> Step | None:
    """If a history is only fixed views of one from outside, the same views there."""
    if type(step) is ViewStep and not (step.saved or step.hooks or loop_indices([step.layout.offset])):
        parent = _view_outside(step.parents[0], outer_steps)
        return parent and ViewStep(parent, step.layout)
    return step and outer_steps.get(step)
