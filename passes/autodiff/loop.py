"""Trace a loop, and differentiate it: the backward is a loop too, over the same iterations in reverse."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from compiled_grad.ir.alias import Alias
from compiled_grad.ir.context import context, here, setting
from compiled_grad.ir.eager.history import Guard, OutputStep, Step, ViewStep
from compiled_grad.ir.eager.scope import Scope
from compiled_grad.ir.eager.storage import run
from compiled_grad.ir.eager.value import Value, full
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.effects import rows, writes
from compiled_grad.ir.errors import UnsupportedError
from compiled_grad.ir.graph import Node
from compiled_grad.ir.layout import contiguous
from compiled_grad.ir.primitives.control import UNBOUNDED
from compiled_grad.ir.primitives.memory import copy
from compiled_grad.ir.sizes import loop_indices
from compiled_grad.ir.types import NOTHING, Type

from .backward import Plan, backpropagate, influences, plan, pushforward, unanchored, upstream
from .checkpoints import Schedule
from .replay import Replay, Replayer
from .saved import SavedValues
from .scope import Iterations, LoopScope
from .tape import Tape

S = TypeVar("S", bound=LoopScope)
Saved = dict[Any, Value]
_LIMIT = "limit"  # among a loop's saved values


class _Operand(NamedTuple):
    """The key, among a loop's saved values, of an operand that its replay takes, as it was at first."""

    position: int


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
    if step and step.replay and iterations.checkpoints:
        step.stack = _run_with_checkpoints(scope, step.replay.schedule(whole=True))
    else:
        run("loop", [storage.data for storage in scope.storages], _attributes(scope), NOTHING)
    for outer, inner in scope.variables.items():
        outer.trail = inner.trail
    if step:
        step.finish(scope)
    for position, (row, whole) in enumerate(zip(results, stacked)):
        whole.step, whole.trail = step and row.step and OutputStep(step, position, whole.type), row.trail
    scope.finish(extras)
    return stacked


def _run_with_checkpoints(scope: LoopScope, schedule: Schedule) -> list[Value]:
    """Add the loop in a form that leaves checkpoints, and return their stack: see `Schedule`."""
    operands = list(map(Value.over, scope.storages))
    finals, stack = schedule.run(operands, scope.iterations.count())
    for storage, node, final in zip(scope.storages, schedule.body.inputs, finals):
        if node in schedule.body.updates:  # whoever needed the old contents has left already
            run("write", [storage.data, final.data], {}, NOTHING)
    return stack


def _attributes(scope: LoopScope) -> dict[str, Any]:
    iterations = scope.iterations
    flags = {"limited": iterations.limit is not None, "reverse": iterations.reverse}
    attrs = {"body": scope.graph, "times": iterations.times, "index": iterations.index}
    return attrs | {name: True for name, is_set in flags.items() if is_set}


def _evict(scope: LoopScope) -> None:
    """Give a copy to each saved value whose memory the loop is about to overwrite."""
    outer = {storage.data: storage for storage in scope.storages}
    for node, region, location, _ in writes(Node("loop", tuple(outer), _attributes(scope), NOTHING, here())):
        if outer[node] in scope.lent:
            raise UnsupportedError(
                "a loop's backward cannot write to a tensor that its forward used", (location, "written here")
            )
        outer[node].evict(region, location)
    for storage in scope.storages:
        storage.require_usable()  # a conjugate of what the loop writes is not


class LoopStep(Step):
    """Its results are the rows that the body returned, the carried variables, and the saved values' rows.

    Its parents are the carried variables as they were before, and then the histories that did not change.
    With a `replay`, the rows that would be copies are zeros that take no memory, and only carry the history.
    """

    __slots__ = (
        "carried",
        "ends",
        "inner",
        "iterations",
        "kind",
        "positions",
        "replay",
        "roots",
        "shared",
        "stack",
        "trace",
    )

    def __init__(self, scope: LoopScope, tape: Tape, results: Sequence[Value]) -> None:
        carried = [outer for outer in scope.variables if outer in scope.carried]
        super().__init__(scope.name, [*(outer.head for outer in carried), *scope.ends], NOTHING)
        self.kind, self.iterations = type(scope), replace(scope.iterations, limit=None)
        self.ends: list[Any] = [*(scope.starts[outer] for outer in carried), *scope.ends.values()]
        self.roots = [*(x.step for x in results), *(scope.variables[outer].head for outer in carried)]
        self.carried = dict(enumerate(self.ends[: len(carried)], len(results)))  # by the result's position
        self.positions: dict[int, int] = {}  # of each saved value that is a result
        self.shared: set[int] = set()  # the saved values that have no axis for the iterations
        self.trace = weakref.ref(_outermost() or scope)
        self.stack: list[Value] = []  # the checkpoints, which only a backward in the same graph can use up
        numbers: dict[Any, int] = {}
        replayed: dict[int, Value] = {}
        replays = bool(self.iterations.checkpoints) or context.forward_mode

        def keep(value: Value, step: Step | None) -> int:
            number = numbers.setdefault((value.storage, value.layout, step), len(numbers))
            if number in self.saved:
                return number
            kept = tape.viewed(value) if replays else tape.stack(value)
            if kept and kept.layout.strides[0] == 0 and (outside := _view_outside(step, scope.outer_steps)):
                kept = Value(kept.storage, kept.layout.select(0, 0), outside)
                self.shared.add(number)
            elif step:
                self.positions[number] = len(self.roots)
                self.roots.append(step)
            if not kept:
                replayed[number] = value
            self.saved[number] = kept or full(0, value.dtype).expand(
                (rows(self.iterations.times), *value.shape)
            )
            return number

        has_room = replays or self.iterations.times != UNBOUNDED
        self.inner = SavedValues(list(filter(None, self.roots)) if has_room else [], keep, scope.captured_by)
        self.replay = Replay(scope, replayed) if replays else None
        for position, operand in enumerate(scope.storages):
            if self.replay and position in self.replay.operands:
                value = Value.over(operand)
                self.saved[_Operand(position)] = (
                    copy(value) if tape.writes[scope.graph.inputs[position]] else value
                )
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
        """After the loop has been added, make this step the history of the variables that it carried."""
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
        # Once a trace has ended, the user's code in its steps is at hand only during their own backward.
        defers = context.transposing and (self.trace() is _outermost() or not self.runs_user_code())
        is_tapeless = self.replay and (defers or self.iterations.checkpoints)
        if self.iterations.times == UNBOUNDED and not is_tapeless:
            with setting(location=None):
                raise UnsupportedError(
                    f"this {self.name} has no bound, so backward has no room for what it would save",
                    (self.location, "the loop"),
                    (here(), "differentiated here"),
                    help="use while_loop with `max_steps`, or detach() the results",
                )
        saved = {name: self.recall(name) for name in self.saved}
        if defers:
            step = TransposedStep(self, gradient, saved)
            return [
                _zeros(x.type).with_step(OutputStep(step, i, x.type)) if want else None
                for i, (x, want) in enumerate(zip(self.ends, wanted))
            ]
        # Each iteration replaces a carried variable's cotangent, and adds to any other's.
        totals = {
            start: Variable.holding(copy(gradient[i])) for i, start in self.carried.items() if i in gradient
        }
        targets = [end for i, end in enumerate(self.ends) if wanted[i] or i < len(self.carried)]
        replayer, iterations = self._backwards(saved), self._again(saved, not self.iterations.reverse)
        reached = set() if iterations.is_certain else set(totals)  # no iteration: passed straight on
        finals = {start: self.roots[position] for position, start in self.carried.items()}

        def iteration(scope: LoopScope) -> Sequence[Value]:
            seeds = [(self.roots[i], _row(scope, x)) for i, x in gradient.items() if i not in self.carried]
            seeds += [(finals.get(end, end), scope.read(x)) for end, x in totals.items()]
            roots = [(root, seed) for root, seed in seeds if root]
            del seeds  # or the sums could not grow in place
            with scope.calling(self._inner_callbacks(), self.callback):
                self._recall_in(scope, saved, replayer, plan((root for root, _ in roots), set(targets)))
                found = backpropagate(roots, set(targets), retain=True, create_graph=context.recording)
            _carry_on(
                scope, totals, {end: unanchored(found[end]) if end in found else None for end in targets}
            )
            reached.update(found)
            return ()

        repeat(self.kind, self.name, iterations, iteration)
        return [totals[end].finish() if end in reached else None for end in self.ends]

    def jvp(self, saved: Saved, tangents: dict[int, Value], results: Sequence[int]) -> dict[int, Value]:
        """The tangents of some results, given the parents'. This loop runs in the forward's direction."""
        starts = list(self.carried.values())
        totals = {
            start: Variable.holding(copy(tangents[i])) for i, start in enumerate(starts) if i in tangents
        }
        roots = {i: root for i in (*results, *self.carried) if (root := self.roots[i])}
        replayer, returned = self.replay.forwards(_operands(saved)) if self.replay else None, list[int]()

        def iteration(scope: LoopScope) -> Sequence[Value]:
            given = {self.ends[i]: scope.value(x) for i, x in tangents.items() if i >= len(starts)}
            given |= {start: scope.read(total) for start, total in totals.items()}
            with scope.calling(self._inner_callbacks(), self.callback):
                self._recall_in(scope, saved, replayer, plan(roots.values(), given.keys()))
                found = dict(zip(roots, pushforward(list(roots.values()), given)))
            _carry_on(scope, totals, {start: found.pop(i, None) for i, start in self.carried.items()})
            returned[:] = filter(found.get, found)
            return list(filter(None, found.values()))

        stacked = repeat(self.kind, self.name, self._again(saved, self.iterations.reverse), iteration)
        finals = {i: totals[start].finish() for i, start in self.carried.items() if start in totals}
        return dict(zip(returned, stacked)) | finals

    def _again(self, saved: Saved, reverse: bool) -> Iterations:
        """The iterations that the forward ran."""
        limit = Variable(copy(saved[_LIMIT]).storage) if _LIMIT in saved else None
        return Iterations(self.iterations.index, limit, reverse)

    def _backwards(self, saved: Saved) -> Replayer | None:
        if not (replay := self.replay):
            return None
        operands, iterations = _operands(saved), self._again(saved, self.iterations.reverse)
        if self.iterations.checkpoints:
            is_at_hand = self.stack[0].storage.graph is context.graph
            stack = self.stack if is_at_hand else replay.schedule().run(operands, iterations.count())[1]
            return replay.backwards(operands, stack)
        forwards = replay.forwards(operands)
        tape = repeat(LoopScope, self.name, iterations, lambda scope: list(forwards(scope).values()))
        return lambda scope: {number: _row(scope, x) for number, x in zip(replay.numbers, tape)}

    def _recall_in(self, scope: LoopScope, saved: Saved, replayer: Replayer | None, steps: Plan) -> None:
        """In another loop's body, give the steps and the user's code what that iteration saved."""
        replayed = replayer(scope) if replayer else {}

        @cache  # one tensor has one history, however many steps saved it
        def value(number: int) -> Value:
            if number in self.shared:
                return scope.value(saved[number])
            result = _row(scope, saved[number], number in self.shown())
            if result.step and number in self.positions:
                scope.saved_steps[result.step] = self.roots[self.positions[number]]
            return replayed[number].with_step(result.step) if number in replayed else result

        for key, number in self.inner.captured.items():
            scope.provide(key, value(number))
        self.inner.substitute(steps, value)


class TransposedStep(Step):
    """A loop's backward as forward mode takes it, at zero. It runs nothing, and its derivative is `jvp`."""

    __slots__ = ("loop", "results")

    def __init__(self, loop: LoopStep, gradient: dict[int, Value], saved: Saved) -> None:
        super().__init__(loop.name, [x.step for x in (*gradient.values(), *saved.values())], NOTHING)
        self.loop, self.results, self.saved, self.callback = loop, list(gradient), saved, loop.callback

    def nested(self) -> Iterable[Step]:
        return self.loop.nested()

    def shown(self) -> set[int]:
        return self.loop.shown()

    def vjp(self, gradient: dict[int, Value], wanted: Sequence[bool]) -> Sequence[Value | None]:
        found = self.loop.jvp(self.saved, gradient, list(compress(self.results, wanted)))
        return [*map(found.get, self.results), *[None] * len(self.saved)]


def _outermost() -> Scope | None:
    trace = context.trace
    while trace and trace.parent:
        trace = trace.parent
    return trace


def _operands(saved: Saved) -> list[Value]:
    return [x.with_step(None) for name, x in saved.items() if isinstance(name, _Operand)]


def _zeros(type: Type) -> Value:
    return full(0, type.dtype, type.shape)


def _row(scope: LoopScope, stacked: Value, is_shown: bool = False) -> Value:
    inner, index = scope.value(stacked), scope.iterations.index
    step = inner.step and ViewStep(inner.step, contiguous(inner.shape).select(0, index))
    return Value(
        inner.storage, inner.layout.select(0, index), step if context.recording or is_shown else None
    )


def _carry_on(scope: LoopScope, totals: dict[Step, Variable], parts: dict[Step, Value | None]) -> None:
    """Leave the parts to the next iteration. One that has no variable yet calls for another trace."""
    for end, part in parts.items():
        if end in totals:
            scope.assign(totals[end], part or _zeros(end.type))
        elif part:
            with scope.outside():
                totals[end] = Variable.holding(_zeros(end.type))
            totals[end].storage.device, scope.is_stale = part.storage.device, True


def _view_outside(step: Step | None, outer_steps: dict[Step, Step]) -> Step | None:
    """If a history is only fixed views of one from outside, the same views there."""
    if type(step) is ViewStep and not (step.saved or step.hooks or loop_indices([step.layout.offset])):
        parent = _view_outside(step.parents[0], outer_steps)
        return parent and ViewStep(parent, step.layout)
    return step and outer_steps.get(step)
