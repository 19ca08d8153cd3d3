"""Reach each state of a loop in turn, last first, from a few that are kept: Griewank's binomial schedule.

With `n` slots, fewer than `comb(n + r, r)` iterations each run at most `r` times. The schedule is worked out
at run time, so its code is the same for any number of iterations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from compiled_grad.ir.context import setting
from compiled_grad.ir.eager.composite import input_like
from compiled_grad.ir.eager.value import Value, apply, full
from compiled_grad.ir.graph import Graph
from compiled_grad.ir.primitives.control import UNBOUNDED
from compiled_grad.ir.primitives.elementwise import eq, minimum, where
from compiled_grad.ir.primitives.memory import gather, iota
from compiled_grad.ir.sizes import Size, loop_index, symbols
from compiled_grad.ir.specialize import specialize
from compiled_grad.ir.types import Type, int64

from ..inline import inline, iterate
from .scope import Iterations


@dataclass(frozen=True)
class Schedule:
    """How to run a loop with a *stack*: its top slot, each slot's iteration, and rows for each of `kept`."""

    body: Graph  # functional
    kept: Sequence[int]  # the operands that make up a state
    iterations: Iterations

    def run(self, operands: Sequence[Value], count: Value) -> tuple[list[Value], list[Value]]:
        """The operands after that many iterations, and the stack."""
        slots = self.iterations.checkpoints
        types = (Type((slots, *operands[i].shape), operands[i].dtype) for i in self.kept)
        stack = [full(-1, int64), full(-1, int64, (slots,)), *(apply("empty", type=x) for x in types)]
        return self._advance(full(0, int64), count, operands, stack)

    def restore(self, operands: Sequence[Value], stack: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """In a backward's body: the operands as that iteration found them, and the new stack."""
        index, (top, starts, *states) = self.iterations.index, stack
        goal = full(self.iterations.times - 1 - index if self.iterations.reverse else index, int64)
        top -= (gather(starts, top) > goal).cast(int64)
        restored = {i: gather(rows, top) for i, rows in zip(self.kept, states)}
        operands = [restored.get(i, x) for i, x in enumerate(operands)]
        return self._advance(gather(starts, top), goal, operands, [top, starts, *states])

    def _advance(
        self, start: Value, goal: Value, operands: Sequence[Value], stack: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        count = len(operands)

        def leg(start: Value, goal: Value, *rest: Value) -> list[Value]:
            operands, (top, *rows) = rest[:count], rest[count:]
            new_top = top + (gather(rows[0], top) < start).cast(int64)
            rows = _stored(rows, [start, *(operands[i] for i in self.kept)], top + 1, new_top + 1)
            stop = start + _stride(goal + 1 - start, self.iterations.checkpoints - new_top)
            return [stop, goal, *self._iterated(operands, start, stop), new_top, *rows]

        ends = _while(lambda start, goal, *_: start < goal, leg, start, goal, *operands, *stack)[2:]
        return ends[:count], ends[count:]

    def _iterated(self, operands: Sequence[Value], start: Value, stop: Value) -> list[Value]:
        times, reverse = self.iterations.times, self.iterations.reverse
        finals = [self.body.updates.get(node, node) for node in self.body.inputs]

        def iteration(index: Size, *operands: Value) -> list[Value]:
            graph = Graph(self.body.inputs, self.body.nodes, finals)
            return inline(specialize(graph, dict.fromkeys(symbols([self.iterations.index]), index)), operands)

        ends = (times - stop, times - start) if reverse else (start, stop)
        return _for(*ends, times, iteration, operands, reverse)


def _stride(length: Value, slots: Value) -> Value:
    """How far on the next checkpoint lies, for `length` iterations and slots that include this one's."""

    def grow(repeats: Value, reach: Value, length: Value, slots: Value) -> list[Value]:
        return [repeats + 1, reach * (slots + repeats + 1) / (repeats + 1), length, slots]

    first = full(0, int64), full(1, int64), length, slots
    repeats, reach, *_ = _while(lambda _, reach, length, __: reach < length, grow, *first)
    shorter = reach * repeats / (slots + repeats)  # what one repeat fewer reaches
    return minimum(shorter, length - shorter * slots / (slots + repeats - 1))


def _stored(rows: Sequence[Value], values: Sequence[Value], start: Value, stop: Value) -> list[Value]:
    """The rows, with the values written to their slots from `start` to `stop`."""

    def store(slot: Size, *operands: Value) -> list[Value]:
        pairs = zip(operands[: len(rows)], operands[len(rows) :])
        written = [apply("update", x, value, layout=x.layout.select(0, slot)) for x, value in pairs]
        return [*written, *operands[len(rows) :]]

    return _for(start, stop, rows[0].shape[0], store, [*rows, *values])[: len(rows)]


Body = Callable[..., Sequence[Value]]


def _for(
    start: Value, stop: Value, times: Size, body: Body, operands: Sequence[Value], reverse: bool = False
) -> list[Value]:
    index, ends = loop_index(times), where(eq(iota(size=2), 0), start, stop)
    attrs = {"times": times, "index": index} | ({"reverse": True} if reverse else {})
    return _limited(lambda ends, *values: [ends, *body(index, *values)], [ends, *operands], attrs)


def _while(holds: Callable[..., Value], body: Body, *operands: Value) -> list[Value]:
    def with_limit(values: Sequence[Value]) -> list[Value]:
        return [holds(*values).cast(int64) * UNBOUNDED, *values]

    return _limited(lambda _, *values: with_limit(body(*values)), with_limit(operands), {"times": UNBOUNDED})


def _limited(body: Body, operands: Sequence[Value], attrs: dict[str, Any]) -> list[Value]:
    """A loop whose body maps all operands to their next values. Returns the last, but for the limit."""
    graph = Graph()
    with setting(graph=graph, recording=False):
        finals = [x.data for x in body(*[input_like(graph, x) for x in operands])]
    graph.updates = {start: final for start, final in zip(graph.inputs, finals) if final is not start}
    return iterate([x.with_step(None) for x in operands], {"body": graph, **attrs, "limited": True})[1:]
