"""Turn the long stretches that repeat back into loops, so that the other passes see each op only once."""

from __future__ import annotations

import numpy as np

from compiled_grad.ir.builder import Builder
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import contiguous
from compiled_grad.ir.sizes import Size, loop_index
from compiled_grad.ir.types import Type

from ..declare import FUNCTIONAL, graph_pass
from ..rewrite import bodies_first
from .repeats import LITERAL, Repeats, Stretch, is_literal


@graph_pass("roll-loops", needs=[FUNCTIONAL], leaves=[FUNCTIONAL])
@bodies_first
def roll_loops(graph: Graph) -> Graph:
    repeats = Repeats(graph)
    if slices := repeats.late_slices():
        repeats = Repeats(graph := _taken_early(graph, slices))
    return _Roller(graph, repeats).run() if repeats.stretches else graph


def _taken_early(graph: Graph, views: dict[Node, list[Node]]) -> Graph:
    """Each view right after its base, so that a loop keeps rows of the view alone."""
    nodes = (x for node in graph.nodes for x in (node, *views.get(node, ())))
    return Graph(graph.inputs, list(dict.fromkeys(nodes)), graph.outputs, graph.updates)


class _Roller:
    """Rebuilds a graph with a loop for each stretch."""

    def __init__(self, source: Graph, repeats: Repeats) -> None:
        self.source, self.repeats, self.graph = source, repeats, Graph(list(source.inputs))
        self.new = {node: node for node in source.inputs}
        self.tapes: dict[tuple[Stretch, int], Node] = {}  # a row for each iteration of a body's node

    def run(self) -> Graph:
        position = len(self.source.inputs)
        for stretch in [*self.repeats.stretches, None]:
            for node in self.repeats.nodes[position : stretch and stretch.start]:
                self.new[node] = self.graph.add(node.op, map(self.find, node.args), node.attrs, node.location)
            if stretch:
                _Loop(self, stretch).add()
                position = stretch.stop
        return self.graph.finish(self.source, {node: self.find(node) for node in self.source.live_out})

    def find(self, node: Node) -> Node:
        if node not in self.new and is_literal(node):
            self.new[node] = self.graph.add(node.op, (), node.attrs, node.location)
        elif node not in self.new:
            tape, iteration = self.row_of(self.repeats.position[node])
            self.new[node] = self.graph.view(
                tape, contiguous(tape.type.shape).select(0, iteration), node.location
            )
        return self.new[node]

    def row_of(self, position: int) -> tuple[Node, int]:
        stretch = self.repeats.stretch_at(position)
        assert stretch
        iteration, place = divmod(position - stretch.start, stretch.period)
        return self.tapes[stretch, place], iteration


class _Loop:
    """The loop that replaces one stretch."""

    def __init__(self, roller: _Roller, stretch: Stretch) -> None:
        self.roller, self.repeats, self.stretch = roller, roller.repeats, stretch
        self.index, self.body = loop_index(stretch.iterations), Builder()
        self.outer = Builder(roller.graph, self._node(0, 0).location)
        self.operands: list[Node] = []
        self.made: list[Node] = []  # the body's node for each place
        self.given: dict[Node, Node] = {}  # the inputs that do not change, by their operands
        # The inputs that hold a place's node, so many iterations ago.
        self.delayed: dict[tuple[int, int], Node] = {}

    def _node(self, iteration: int, place: int) -> Node:
        return self.repeats.nodes[self.stretch.start + iteration * self.stretch.period + place]

    def add(self) -> None:
        stretch, body = self.stretch, self.body.graph
        for place in range(stretch.period):
            self.made.append(self._rolled(place))
        tapes = {}
        for place, node in enumerate(self.made):
            # A value that is read after the loop needs a tape, unless it is the last or is carried anyway.
            ages = [stretch.iterations - iteration for iteration in self.repeats.read_later(stretch, place)]
            if any(ago > 1 and (place, ago) not in self.delayed for ago in ages):
                rows = Type((stretch.iterations, *node.type.shape), node.type.dtype)
                tape = tapes[place] = self._fresh(rows)
                row = contiguous(rows.shape).select(0, self.index)
                body.updates[tape] = body.add("update", [tape, node], {"layout": row}, node.location)
            elif ages and (place, 1) not in self.delayed:
                self.delayed[place, 1] = self._fresh(node.type)
        for (place, ago), input in self.delayed.items():
            body.updates[input] = self.made[place] if ago == 1 else self.delayed[place, ago - 1]
        loop = self.outer.add(
            "iterate", *self.operands, body=roll_loops.run(body), times=stretch.iterations, index=self.index
        )
        last = {x: self.outer.result(loop, i) for i, x in enumerate(body.inputs) if x in body.updates}
        self.roller.tapes |= {(stretch, place): last[tape] for place, tape in tapes.items()}
        for (place, ago), input in self.delayed.items():
            self.roller.new[self._node(stretch.iterations - ago, place)] = last[input]

    def _rolled(self, place: int) -> Node:
        first, second = self._node(0, place), self._node(1, place)
        self.body.location, attrs = first.location, first.attrs
        if "layout" in attrs:
            move = second.attrs["layout"].offset - attrs["layout"].offset
            attrs = attrs | {"layout": attrs["layout"].shift(move * self.index)}
        return self.body.add(first.op, *(self._operand(place, i) for i in range(len(first.args))), **attrs)

    def _operand(self, place: int, operand: int) -> Node:
        stretch, (first, move) = self.stretch, self.repeats.sources(self.stretch, place, operand)
        if first == LITERAL:
            return self._literal(
                [self._node(iteration, place).args[operand] for iteration in range(stretch.iterations)]
            )
        if not move:
            return self._invariant(self.roller.find(self.repeats.nodes[first]))
        if first + move * (stretch.iterations - 1) < stretch.start and (
            earlier := self.repeats.stretch_at(first)
        ):
            tape, iteration = self.roller.row_of(first)
            return self._row(tape, iteration + move // earlier.period * self.index)
        iteration, source = divmod(first - stretch.start, stretch.period)
        for ago in range(1, 1 - iteration):
            if (source, ago) not in self.delayed:
                self.delayed[source, ago] = self._input(self.roller.find(self._node(-ago, source)))
        return self.delayed[source, -iteration] if iteration else self.made[source]

    def _literal(self, nodes: list[Node]) -> Node:
        """The same in each iteration, or else a row of a table."""
        type, is_scalar = nodes[0].type, all(node.op == "full" for node in nodes)
        values = [np.asarray(node.attrs["value"], type.dtype.numpy) for node in nodes]
        table = np.stack(
            values if is_scalar else [np.broadcast_to(x, list(map(int, type.shape))) for x in values]
        )
        if table.tobytes() == table[0].tobytes() * len(nodes):
            return self.body.add(nodes[0].op, **nodes[0].attrs)
        return self.body.expand(self._row(self.outer.add("constant", value=table), self.index), type.shape)

    def _row(self, table: Node, iteration: Size) -> Node:
        return self.body.view(self._invariant(table), contiguous(table.type.shape).select(0, iteration))

    def _invariant(self, operand: Node) -> Node:
        """A view is taken inside, or it would have to be copied to be an operand."""
        if operand not in self.given:
            is_view = operand.op == "view"
            self.given[operand] = (
                self.body.view(self._invariant(operand.args[0]), operand.attrs["layout"])
                if is_view
                else self._input(operand)
            )
        return self.given[operand]

    def _fresh(self, type: Type) -> Node:
        return self._input(self.outer.add("empty", type=type))

    def _input(self, operand: Node) -> Node:
        self.operands.append(operand)
        return self.body.graph.input(operand.type, operand.location)
