"""Kernels that visit each point once for each round of reductions: elementwise, softmax, gather."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

from compiled_grad.ir.graph import COSTLY, Node
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.sizes import Size, estimate
from compiled_grad.ir.types import Scalar

from .elementwise import ELEMENTWISE, cast
from .loops import Carried, accumulate
from .mlir import Register, select
from .nest import Nest
from .point import Frame, Index, Point
from .prefetch import LINE_BYTES, prefetch, prefetch_pages
from .vectors import Memory

LONGEST_SUM = 64
_LONGEST_KEPT = 1024
_UNCACHED_BYTES = 1 << 20


class Reducer(NamedTuple):
    """How several threads share a row."""

    totals: Callable[[list[Node], Index, Carried, Callable[[Index, Carried], Carried]], Carried]
    as_leader: Callable[[], AbstractContextManager[None]]  # only one of them runs what is written inside


def choose_vectors(nest: Nest, lanes: int) -> tuple[int | None, int]:
    """The axis along which vectors cost the least, if they beat scalars, and their length."""

    def cost(axis: int) -> float:
        size = max(estimate(nest.shape[axis]), 1)  # a remainder may seem empty
        strided = sum(
            row[axis] not in (0, 1) for view, row in nest.strides.items() if view.args[0].op != "iota"
        )
        strided += sum(nest.strides[write.args[0]][axis] not in (0, 1) for write in nest.writes)
        return (nest.ops + strided * lanes) * math.ceil(size / lanes) / size

    # An index has one value for the whole vector.
    varied = {a for view in nest.indices for a, stride in enumerate(nest.strides[view]) if stride == 0}
    axis = min((a for a in reversed(range(len(nest.shape))) if a not in varied), key=cost, default=None)
    if axis is None or lanes == 1 or cost(axis) >= nest.ops:
        return None, 1
    size = estimate(nest.shape[axis])

    def fills(k: int) -> bool:
        if axis in nest.serial:  # its lanes are added up at the end
            return size >= 8 * k * lanes
        if nest.serial and nest.indices:  # each vector of a scatter's row is a pass over its indices
            return 2 * size > k * lanes
        return size > 2 * k * lanes or -size % (k * lanes) < lanes

    if nest.serial:  # several accumulators hide the latency of each addition
        return axis, lanes * next((k for k in (4, 2) if fills(k) and nest.ops * k <= 128), 1)
    is_plain = all(row[axis] in (0, 1) for row in nest.strides.values())
    is_long = any(map(_is_costly, nest.body.nodes)) and nest.ops <= 256  # and two long chains overlap
    return axis, lanes * (2 if is_plain and is_long and fills(2) else 1)


def _is_costly(node: Node) -> bool:
    return node.primitive.cost >= COSTLY


def _identity(reduction: Node) -> Scalar:
    return reduction.monoid.identity(reduction.type.dtype)


def _rounds(nest: Nest) -> dict[Node, int]:
    """How many sweeps must end before each node is known."""
    rounds: dict[Node, int] = {}
    for node in nest.body.nodes:
        rounds[node] = max((rounds.get(arg, 0) for arg in node.args), default=0) + node.is_reduction
    return rounds


def kept_rows(frame: Frame, rows: int = 1) -> dict[Node, Memory]:
    """Room on the stack for costly values that one sweep along a short row computes for a later one."""
    nest, rounds = frame.nest, _rounds(frame.nest)
    if (
        nest.serial != [frame.axis]
        or not isinstance(size := nest.shape[nest.serial[0]], int)
        or size > _LONGEST_KEPT
    ):
        return {}
    used_later = {
        arg
        for node in nest.body.nodes
        for arg in node.args
        if not node.is_reduction and rounds[node] > rounds.get(arg, 0)
    }
    summed = [
        node.args[0] for node in nest.reductions if node.args[0] in used_later and _is_costly(node.args[0])
    ]
    return {node: frame.allocate(rows * _kept_pitch(frame), node.type.dtype) for node in summed[:2]}


def _kept_pitch(frame: Frame) -> int:
    return math.ceil(int(frame.nest.shape[frame.nest.serial[0]]) / frame.lanes) * frame.lanes


def sweep(frame: Frame, kept: dict[Node, Memory], index: Index, reducer: Reducer | None = None) -> None:
    """The code for one point of the parallel axes."""
    frame.peeled(index, lambda frame: _sweep(frame, kept, index, reducer))


def _sweep(frame: Frame, kept: dict[Node, Memory], index: Index, reducer: Reducer | None) -> None:
    sweeps, known = Sweeps(frame.nest, kept, reducer), dict[Node, Register]()
    for round in range(1, sweeps.last + 1):
        for node, total in sweeps.run(frame, round, index, known).items():
            join = ELEMENTWISE[node.monoid.op]
            known[node] = total.across_lanes(join) if frame.axis in frame.nest.serial else total
    with reducer.as_leader() if reducer else nullcontext():
        Point(frame, index, known).write(sweeps.after)


class Sweeps:
    """The passes over the serial axes. Stores wait for the `last`, so each reads what the first did."""

    def __init__(self, nest: Nest, kept: dict[Node, Memory], reducer: Reducer | None = None) -> None:
        self.kept, self.reducer, self.rounds = kept, reducer, _rounds(nest)
        self.spanning = [write for write in nest.writes if nest.spans_serial_axes(write)]
        self.after = [write for write in nest.writes if write not in self.spanning]
        ends = [self.rounds[node] for node in nest.reductions] + [self.rounds[x] + 1 for x in self.spanning]
        self.last = max(ends, default=0)

    def run(
        self, frame: Frame, round: int, index: Index, known: dict[Node, Register], row: Size = 0
    ) -> dict[Node, Register]:
        """The totals of that round, with their lanes still apart. It uses that `row` of those kept."""
        reductions = [node for node in frame.nest.reductions if self.rounds[node] == round]
        start = [frame.writer.constant(_identity(n), n.type.dtype, frame.lanes) for n in reductions]
        visit = partial(self._visit, frame, round, known, reductions, row)
        if self.reducer:
            totals = self.reducer.totals(reductions, index, start, visit)
        else:
            totals = accumulate(frame, index, start, visit, partial(combine, reductions), LONGEST_SUM)
        return dict(zip(reductions, totals))

    def _visit(
        self,
        frame: Frame,
        round: int,
        known: dict[Node, Register],
        reductions: list[Node],
        row: Size,
        index: Index,
        totals: Carried,
    ) -> Carried:
        place = row * _kept_pitch(frame) + index[frame.nest.serial[0]] if self.kept else 0
        filled = (node for node in self.kept if self.rounds[node] + 1 < round)
        known = known | {node: frame.load(self.kept[node], place, node.type.dtype) for node in filled}
        if stream := _lone_stream(frame):
            prefetch_pages(frame, stream, index)
        _prefetch_next_part(frame, index)

        def visit(frame: Frame) -> Carried:
            point = Point(frame, index, known)
            for node in (node for node in self.kept if self.rounds[node] + 1 == round):
                frame.store(self.kept[node], place, point[node])
            updated = [_with_term(point, node, total) for node, total in zip(reductions, totals)]
            point.write(self.spanning if round == self.last else [])
            return updated

        return frame.peeled(index, visit, totals)


def combine(reductions: list[Node], totals: Carried, values: Carried) -> Carried:
    return [
        ELEMENTWISE[node.monoid.op](value, total) for node, total, value in zip(reductions, totals, values)
    ]


def _with_term(point: Point, node: Node, total: Register) -> Register:
    operands = [cast(point[arg], dtype=node.type.dtype) for arg in node.args]
    if point.mask and point.frame.axis in point.frame.nest.serial:
        operands = [select(point.mask, x, _identity(node)) for x in operands]
    if node.op == "contract":
        return operands[0].multiply_add(operands[1], total)
    return ELEMENTWISE[node.monoid.op](operands[0], total)


def _lone_stream(frame: Frame) -> Node | None:
    """The one large view of a plain sum along rows, if it is read in order: a matrix times a vector, say."""
    nest = frame.nest
    if nest.serial != [frame.axis] or len(nest.reductions) != 1 or nest.indices:
        return None
    moving = {
        view: Layout(tuple(nest.shape), tuple(nest.strides[view])).unexpand() for view in frame.regions()
    }
    large = [
        view for view, x in moving.items() if estimate(x.size) * view.type.dtype.itemsize >= _UNCACHED_BYTES
    ]
    return large[0] if len(large) == 1 and moving[large[0]].is_contiguous else None


def _prefetch_next_part(frame: Frame, index: Index) -> None:
    """Sums down columns go through each part of a large view in strides, which a core is slow to follow."""
    nest = frame.nest
    if frame.axis not in nest.parallel or len(nest.parallel) < 2 or not nest.serial or nest.indices:
        return
    part = max(a for a in nest.parallel if a != frame.axis)
    for view in frame.regions():
        strides, itemsize = nest.strides[view], view.type.dtype.itemsize
        is_large = nest.points_of(view) * itemsize >= _UNCACHED_BYTES
        if (
            is_large
            and strides[frame.axis] == 1
            and estimate(strides[part]) > estimate(strides[nest.serial[0]])
        ):
            for lane in range(0, frame.lanes, LINE_BYTES // itemsize):
                prefetch(frame, view, index, strides[part] + lane)
