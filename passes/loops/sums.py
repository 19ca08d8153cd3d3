"""Add up after a loop what it only accumulates, such as a weight's gradient.

One deep product over all iterations is faster than a shallow one in each, which goes through the whole total.
Its operands are rows that the loop reads or fills anyway, or new rows that take no more memory than those.
"""

from collections import Counter
from functools import partial

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout, contiguous
from compiled_grad.ir.sizes import Size, estimate, slope, substitute, symbols
from compiled_grad.ir.types import Type

from ..declare import FUNCTIONAL, graph_pass
from ..rewrite import Rewriter, bodies_first
from .invariants import mentioned


@graph_pass("defer-sums", needs=[FUNCTIONAL], leaves=[FUNCTIONAL])
@bodies_first
def defer_sums(graph: Graph) -> Graph:
    if not graph.has_loops:
        return graph
    rewriter, totals = Rewriter(), dict[tuple[Node, int], Node]()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op == "result":
            return totals.get((args[0], node.attrs["position"]))
        if node.op != "iterate" or node.attrs.get("limited") or not node.attrs.get("index"):
            return None
        if not isinstance(node.attrs["times"], int) or node.attrs["times"] < 2:
            return None
        loop, sums = _Loop(rewriter, node, args).add()
        totals.update(((loop, position), total) for position, total in sums.items())
        return loop

    return rewriter.run(graph, replace)


class _Loop:
    """One loop, while its sums are moved behind it."""

    def __init__(self, outer: Rewriter, loop: Node, operands: list[Node]) -> None:
        old: Graph = loop.attrs["body"]
        self.outer, self.attrs, self.operands = outer, loop.attrs, dict(zip(old.inputs, operands))
        self.times, self.index = loop.attrs["times"], loop.attrs["index"]
        (self.name,) = symbols([self.index])
        self.body = Graph(list(old.inputs), list(old.nodes), [], dict(old.updates))
        self.uses = Counter([*(arg for node in old.nodes for arg in node.args), *old.updates.values()])
        rows = (node.attrs["layout"] for node in old.nodes if "layout" in node.attrs and self._moves(node))
        # The memory that new rows may take, in elements for each iteration.
        self.room = sum(estimate(row.unexpand().size) for row in rows)
        # For a value, the input that ends up with a row of it for each iteration.
        self.tapes: dict[Node, Node] = {}
        self.fills: dict[Node, Node] = {}  # for an addition to a row that is still as it was filled, the fill

    def add(self) -> tuple[Node, dict[int, Node]]:
        """The new loop, and by position the totals that it no longer carries."""
        body, outer = self.body, self.outer
        for start, end in body.updates.items():
            self._note_rows(start, end)
        terms = {start: term for start, end in body.updates.items() if (term := self._term(start, end))}
        # Products first, since a plain sum is worth no rows of its own.
        starts = sorted(terms, key=lambda start: terms[start].as_view()[0].op != "contract")
        deferred = [start for start in starts if self._keep_operands(terms[start].as_view()[0])]
        for start in deferred:
            del body.updates[start]
        inner = Rewriter()
        body = inner.run(body, partial(self._with_fill, inner))
        loop = outer.add("iterate", *self.operands.values(), **self.attrs | {"body": body})
        sums = {}
        for start in deferred:
            part, layout = terms[start].as_view()
            outer.location, axes = part.location, (0, *(a + 1 for a in part.attrs["axes"]))
            stacked = (self._stacked(loop, arg) for arg in part.args)
            total = outer.add(part.op, *stacked, **part.attrs | {"axes": axes})
            sums[body.inputs.index(start)] = outer.add("add", self.operands[start], outer.view(total, layout))
        return loop, sums

    def _moves(self, node: Node) -> bool:
        return self.name in mentioned(node)

    def _row(self, type: Type) -> Layout:
        return contiguous((self.times, *type.shape)).select(0, self.index).canonical()

    def _note_rows(self, start: Node, end: Node) -> None:
        """Each iteration may write its own row of a buffer. A fill that it only adds to is not stored."""
        if end.op != "update" or len(end.args) > 2 or end.args[0] is not start:
            return
        value, row = end.args[1], end.attrs["layout"]
        if row != self._row(value.type) or start.type.size != self.times * row.size:
            return
        self.tapes[value], fill = start, self.operands[start]
        if value.op == "add" and fill.op == "full" and self.uses[start] == 2 and self.uses[end] == 1:
            old, part = value.args
            if old.as_view() == (start, row) and self.uses[old] == 1:
                self.fills[value], self.operands[start] = fill, self.outer.add("empty", type=start.type)
                if fill.attrs["value"] == 0:
                    self.tapes[part] = start

    def _with_fill(self, inner: Rewriter, node: Node, args: list[Node]) -> Node | None:
        fill = self.fills.get(node)
        return fill and inner.add("add", inner.full(fill.attrs["value"], node.type), args[1])

    def _term(self, start: Node, end: Node) -> Node | None:
        """The product or the sum that an iteration adds to a total, if it does nothing else with either."""
        if end.op != "add" or start not in end.args:
            return None
        term = end.args[end.args[0] is start]
        part = term.as_view()[0]
        is_private = all(self.uses[node] == 1 for node in (start, end, term, part))
        is_sum = part.is_reduction and part.monoid.op == "add"
        return term if is_private and is_sum and not self._moves(term) else None

    def _pitch(self, operand: Node) -> Size | None:
        """How far the operand moves in each iteration, if it is a view of an input that stays the same."""
        base, layout = operand.as_view()
        return (
            slope(layout.offset, self.name)
            if base.op == "input" and base not in self.attrs["body"].updates
            else None
        )

    def _keep_operands(self, part: Node) -> bool:
        """Keep each iteration's operands of `part` until after the loop, or return False if too costly."""
        made = [arg for arg in part.args if self._pitch(arg) is None]
        bases = [base for base in dict.fromkeys(arg.as_view()[0] for arg in made) if base not in self.tapes]
        cost = sum(estimate(base.type.size) for base in bases)
        has_moving_view = any(x.op == "view" and self._moves(x) for x in made)
        if has_moving_view or cost > min(self.room, estimate(part.type.size)):
            return False
        self.room -= cost
        for base in bases:
            type = Type((self.times, *base.type.shape), base.type.dtype)
            tape = self.tapes[base] = self.body.input(type, base.location)
            self.operands[tape] = self.outer.add("empty", type=type)
            row = {"layout": self._row(base.type)}
            self.body.updates[tape] = self.body.add("update", [tape, base], row, base.location)
        return True

    def _stacked(self, loop: Node, operand: Node) -> Node:
        """What the operand was in each iteration, along a new first axis."""
        base, layout = operand.as_view()
        if (pitch := self._pitch(operand)) is not None:
            whole = self.operands[base]
        else:
            tape, pitch = self.tapes[base], base.type.size
            whole = self.outer.result(loop, self.body.inputs.index(tape))
        first = substitute(layout.offset, {self.name: 0})
        return self.outer.view(whole, Layout((self.times, *layout.shape), (pitch, *layout.strides), first))
