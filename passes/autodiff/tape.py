"""Keep a value of a loop's body from every iteration. It is copied only if nothing else will hold it."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from compiled_grad.ir.alias import Alias, alias
from compiled_grad.ir.context import setting
from compiled_grad.ir.eager.storage import Storage
from compiled_grad.ir.eager.value import Value, apply
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.effects import Write, rows, sweep, writes
from compiled_grad.ir.graph import Graph, Node, ancestors
from compiled_grad.ir.layout import Layout, contiguous, dense
from compiled_grad.ir.primitives.memory import copy
from compiled_grad.ir.sizes import at_most, estimate, loop_indices
from compiled_grad.ir.types import Type

from ..functionalize import Functionalizer
from ..inline import inline
from ..loops.invariants import varying
from .scope import LoopScope


class Tape:
    """The rows that a traced loop keeps. The values that it returns hold once the loop has run."""

    def __init__(self, scope: LoopScope) -> None:
        self._scope, self._index = scope, scope.iterations.index
        self._outer = {inner: outer for outer, inner in scope.storages.items()}
        self._functionalizer = Functionalizer(scope.graph)
        self._copies: dict[tuple[Storage, Layout], tuple[Storage, Layout]] = {}
        self.writes: dict[Node, list[Write]] = defaultdict(list)
        for write in (write for node in scope.graph.nodes for write in writes(node)):
            self.writes[write.storage].append(write)

    def stack(self, value: Value, for_user: bool = False) -> Value:
        """A value outside, without history, whose first axis is the iterations."""
        if not for_user and (viewed := self.viewed(value)):
            return viewed
        storage, layout = value.storage, value.layout
        core = layout.unexpand()
        is_whole = estimate(core.size) >= estimate(storage.type.size)
        if is_whole and not for_user and not loop_indices([core.offset]):
            region = contiguous(storage.type.shape)  # which all views of it then share
        else:
            order = range(len(core.shape)) if for_user else core.order
            region, layout = core.permute(order), dense(core.shape, order).expand(layout.shape)
        if (storage, region) not in self._copies:
            self._copies[storage, region] = self._copy(Value(storage, region))
        memory, placing = self._copies[storage, region]
        return Value(memory, layout.splice(0, 0, placing.shape[:1], placing.strides[:1]))

    def viewed(self, value: Value) -> Value | None:
        """As `stack`, without a copy, if an operand of the loop will still hold every iteration's value."""
        swept = sweep(value.layout, self._index)
        is_held = value.storage in self._outer and swept and not self.overwrites(value)
        return Value(self._outer[value.storage], swept) if is_held and swept else None

    def overwrites(self, value: Value) -> list[tuple[Write, Alias]]:
        """The writes that may reach the value's elements in a later iteration."""
        if self._scope.iterations.times == 1:
            return []
        found = (
            (write, self._alias(value.layout, write.layout)) for write in self.writes[value.storage.data]
        )
        return [(write, answer) for write, answer in found if answer is not Alias.DISJOINT]

    def _alias(self, read: Layout, written: Layout) -> Alias:
        reads, later = sweep(read, self._index), sweep(written, self._index)
        if not reads or not later:
            return Alias.MAYBE
        if reads.strides[0] != later.strides[0]:
            return Alias.DISJOINT if alias(reads, later) is Alias.DISJOINT else Alias.MAYBE
        # Both move alike, so the first iteration to run stands for all.
        last, reverse = reads.shape[0] - 1, self._scope.iterations.reverse
        return alias(reads.select(0, last * reverse), later.slice(0, int(not reverse), last))

    def _copy(self, value: Value) -> tuple[Storage, Layout]:
        """New memory, with rows that are each contiguous, and where they lie."""
        scope, shape = self._scope, (rows(self._scope.iterations.times), *value.shape)
        with scope.inside():
            node = self._functionalizer.current(value.data)
        with setting(recording=False):
            if self._is_invariant(node):
                once = Variable.holding(self._computed_outside(node)).finish()
                return once.storage, contiguous(value.shape).expand(shape)
            memory = Variable.holding(apply("empty", type=Type(shape, value.dtype)))
            memory.storage.device = value.storage.device
            with scope.inside():
                scope.variable(memory).store(memory.whole.select(0, self._index), value)
            memory.storage.owned = False
            return memory.storage, memory.whole

    @cached_property
    def _varying(self) -> set[Node]:
        graph = self._functionalizer.result
        written = [new for old, new in zip(self._scope.graph.inputs, graph.inputs) if self.writes[old]]
        return varying(graph, written, self._index)

    def _is_invariant(self, node: Node) -> bool:
        base, layout = node.as_view()
        is_worth_it = not at_most(self._scope.iterations.times, 1)
        return is_worth_it and base not in self._varying and not loop_indices([layout.offset])

    def _computed_outside(self, node: Node) -> Value:
        whole, live = self._functionalizer.result, ancestors([node])
        given = [copy(Value.over(outer)) for outer in self._scope.storages]
        return inline(Graph(whole.inputs, [x for x in whole.nodes if x in live], [node]), given)[0]
