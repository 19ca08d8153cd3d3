"""A softmax, a norm or a sum over short rows, on the CPU: as many rows at a time as a vector has lanes.

One short row would mostly wait for its own totals. Here each sweep goes over all of the rows, and what
follows from the totals, such as a logarithm or a square root, is computed with a row in each lane.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate, product

from .elementwise import ELEMENTWISE
from .loops import Loop
from .mlir import Register
from .point import Frame, Index, Point
from .sweeps import Sweeps, kept_rows
from .tiles import ROWS, Rows, lane_totals

_LONG = 8  # vectors: such a row is better off alone, since its loads then overlap its arithmetic
_WORTH_CODE = 1 << 14  # points


class ShortRows:
    """The rows are numbered through the parallel `axes`."""

    def __init__(self, frame: Frame, axes: Sequence[int]) -> None:
        self.frame, self.axes, nest, lanes = frame, axes, frame.nest, frame.lanes
        self.sweeps = Sweeps(nest, kept_rows(frame, lanes))
        self.partial = {node: frame.allocate(lanes**2, node.type.dtype) for node in nest.reductions}
        self.of_rows = {node: frame.allocate(lanes, node.type.dtype) for node in self._row_values()}

    def _row_values(self) -> list[Node]:
        """Those that follow from totals and constants alone, and that something else reads."""
        nest, alike = self.frame.nest, set[Node]()
        for node in nest.body.nodes:
            is_constant = node.op == "full" or (node.op == "view" and not any(nest.strides[node]))
            if is_constant or node.is_reduction or (node.is_elementwise and alike.issuperset(node.args)):
                alike.add(node)
        read = {x for node in nest.body.nodes if node.is_reduction or node not in alike for x in node.args}
        return [node for node in nest.body.nodes if node in read & alike and self.sweeps.rounds[node]]

    def loops(self) -> list[Loop]:
        return [Loop(ROWS, product(self.frame.nest.shape[a] for a in self.axes), self.frame.lanes)]

    def run(self, task: Index) -> None:
        frame, sweeps, lanes = self.frame, self.sweeps, self.frame.lanes
        rows = Rows.starting_at(frame, self.axes, lanes, task[ROWS])

        def known(number: Size, round: int) -> dict[Node, Register]:
            ready = (node for node in self.of_rows if sweeps.rounds[node] < round)
            return {node: frame.load(self.of_rows[node], number, node.type.dtype, stride=0) for node in ready}

        def sweep(round: int, number: Size) -> None:
            totals = sweeps.run(frame, round, rows.at({}, number), known(number, round), number)
            for node, total in totals.items():
                frame.store(self.partial[node], number * lanes, total)

        def write(number: Size) -> None:
            Point(frame, rows.at({}, number), known(number, sweeps.last + 1)).write(sweeps.after)

        across = Point(frame, {})
        for round in range(1, sweeps.last + 1):
            frame.writer.repeat(rows.skipped, rows.stop, 1, partial(sweep, round))
            for node in (node for node in self.partial if sweeps.rounds[node] == round):
                vectors = [frame.load(self.partial[node], n * lanes, node.type.dtype) for n in range(lanes)]
                across.values[node] = lane_totals(vectors, ELEMENTWISE[node.monoid.op])
            for node in (node for node in self.of_rows if sweeps.rounds[node] == round):
                frame.store(self.of_rows[node], 0, across[node])
        if sweeps.after:
            frame.writer.repeat(rows.skipped, rows.stop, 1, write)


def choose_short_rows(frame: Frame, lanes: int) -> ShortRows | None:
    nest = frame.nest
    if len(nest.serial) != 1 or nest.indices or not nest.reductions or nest.points < _WORTH_CODE:
        return None
    (axis,), axes = nest.serial, sorted(nest.parallel, key=lambda a: -nest.footprint(a))
    length, height = nest.shape[axis], product(nest.shape[a] for a in axes)
    if not isinstance(length, int) or length >= _LONG * lanes or estimate(height) < lanes:
        return None
    # Half a vector along each row beats gathers across the rows.
    is_plain = 2 * length >= lanes and all(strides[axis] in (0, 1) for strides in nest.strides.values())
    return ShortRows(replace(frame, axis=axis, lanes=lanes), axes) if is_plain or frame.axis == axis else None
