"""Contractions on a GPU: a workgroup sums a tile of the result, from slabs of both operands that it shares.

The *rows* are the axes that only one operand has, the *columns* those of the other, and the *depth* is what
is summed. Each may be several axes with any strides, so a convolution is the same kernel.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, divide, estimate, product

from .elementwise import cast
from .loops import Carried, Loop, accumulate, for_each_task, thread, unravel
from .mlir import Register, select
from .point import Frame, Index, Point
from .workgroups import Span, allocate_shared, barrier, least_stride

_DEPTH = -1  # all serial axes, as one
_SLAB = 16  # of the depth
_LONGEST_RUN = 32  # slabs: longer sums lose accuracy
_ACROSS = 16  # threads side by side in a tile
_LARGEST_TILE, _SMALL_TILE = 64, 32  # along each side
_ENOUGH_TILES = 128  # to fill a GPU
_PADDING = 4  # spreads a slab's column over the banks, and keeps its rows aligned
_NARROWEST = 4  # with fewer rows or columns, too little is read twice


class _Side(NamedTuple):
    """An operand, with the axes that it alone has."""

    view: Node
    span: Span
    tile: int
    threads: int  # among which a tile's length is divided
    start: int  # of its slab in the shared memory


class SharedProduct:
    """A contraction on a GPU. The shared memory holds the slabs, and at the end the tile."""

    def __init__(self, frame: Frame, node: Node) -> None:
        nest, limits, result = frame.nest, frame.writer.target.limits, frame.nest.writes[0].args[0]
        self.frame, self.node, self.threads = frame, node, limits.threads
        own = {view: _own_axes(frame, node, view) for view in node.args}
        left, right = sorted(own, key=lambda view: -least_stride(nest, result, own[view]))
        rows, columns = Span(nest, own[left], left), Span(nest, own[right], result)
        self.batch = Span(nest, [a for a in nest.parallel if a not in own[left] + own[right]], result)
        self.depth = Span(nest, nest.serial, min(node.args, key=lambda x: least_stride(nest, x, nest.serial)))
        down, room = self.threads // _ACROSS, limits.workgroup_bytes // node.type.dtype.itemsize
        for most in (_LARGEST_TILE, _SMALL_TILE):
            height, width = _tile(rows.size, down, most), _tile(columns.size, _ACROSS, most)
            counts = (math.ceil(estimate(x.size) / n) for x, n in ((rows, height), (columns, width)))
            if math.prod(counts) * estimate(self.batch.size) >= _ENOUGH_TILES and height * width <= room:
                break
        second = _SLAB * (height + _PADDING)
        self.sides = _Side(left, rows, height, down, 0), _Side(right, columns, width, _ACROSS, second)
        count = max(second + _SLAB * (width + _PADDING), height * width)
        self.shared = allocate_shared(frame.writer, count, node.type.dtype)

    def run(self) -> int:
        """Returns the workgroups."""
        writer = self.frame.writer
        loops = [Loop(0, self.batch.size, 1)]
        loops += [Loop(number, side.span.size, side.tile) for number, side in enumerate(self.sides, 1)]
        counts = [writer.ceil_div(size, step) for _, size, step in loops]

        def task(number: Size) -> None:
            at = unravel(writer, number, loops, counts)
            self._tile(self.batch.at(writer, at[0]), [at[1], at[2]])

        return for_each_task(writer, product(counts), task)

    def _tile(self, batch: Index, corner: Sequence[Size]) -> None:
        frame, writer, dtype = self.frame, self.frame.writer, self.node.type.dtype
        places = (writer.index_op(op, thread(writer), _ACROSS) for op in ("divui", "remui"))
        # The rows and the columns whose sums this thread keeps.
        mine = [
            [place * (side.tile // side.threads) + i for i in range(side.tile // side.threads)]
            for place, side in zip(places, self.sides)
        ]

        def step(depth: Size, totals: Carried) -> Carried:
            factors = (
                [frame.load(self.shared, _slot(side, depth, i), dtype) for i in positions]
                for side, positions in zip(self.sides, mine)
            )
            return [x.multiply_add(y, total) for (x, y), total in zip(itertools.product(*factors), totals)]

        def slab(at: Index, totals: Carried) -> Carried:
            fetched = [x for both in zip(self.sides, corner) for x in self._fetch(batch, at[_DEPTH], *both)]
            barrier(writer)
            for slot, value in fetched:
                frame.store(self.shared, slot, value)
            barrier(writer)
            return writer.loop(0, _SLAB, 1, totals, step)

        zeros = [writer.constant(0, dtype, 1)] * math.prod(map(len, mine))
        totals = accumulate(
            frame, {}, zeros, slab, _added, _LONGEST_RUN, [Loop(_DEPTH, self.depth.size, _SLAB)]
        )
        barrier(writer)
        for (row, column), total in zip(itertools.product(*mine), totals):
            frame.store(self.shared, row * self.sides[1].tile + column, total)
        barrier(writer)
        self._finish(batch, corner)

    def _fetch(self, batch: Index, depth: Size, side: _Side, first: Size) -> list[tuple[Size, Register]]:
        """This thread's share of a slab, and where it goes. Past the depth's end it is zero."""
        frame, writer, nest = self.frame, self.frame.writer, self.frame.nest
        is_along = least_stride(nest, side.view, nest.serial) < least_stride(nest, side.view, side.span.axes)
        inner = _SLAB if is_along else side.tile
        slow, fast = (writer.index_op(op, thread(writer), inner) for op in ("divui", "remui"))
        fetched = []
        for skipped in range(0, side.tile * _SLAB // inner, self.threads // inner):
            position, step = (slow + skipped, fast) if is_along else (fast, slow + skipped)
            index = (
                batch | side.span.clamped(writer, first + position) | self.depth.clamped(writer, depth + step)
            )
            value = cast(Point(frame, index)[side.view], dtype=self.node.type.dtype)
            if divide(self.depth.size, _SLAB)[1] != 0:
                value = select(writer.is_below(depth + step, self.depth.size), value, 0)
            fetched.append((_slot(side, step, position), value))
        return fetched

    def _finish(self, batch: Index, corner: Sequence[Size]) -> None:
        """The epilogue, with neighbouring threads on neighbouring results."""
        frame, writer, (rows, columns) = self.frame, self.frame.writer, self.sides

        def point(slot: Size) -> None:
            row, column = (
                x + writer.index_op(op, slot, columns.tile) for x, op in zip(corner, ("divui", "remui"))
            )
            inside = writer.is_below(row, rows.span.size) & writer.is_below(column, columns.span.size)
            with writer.block(f"scf.if {inside.name}"):
                index = batch | rows.span.at(writer, row) | columns.span.at(writer, column)
                total = frame.load(self.shared, slot, self.node.type.dtype)
                Point(frame, index, {self.node: total}).write(frame.nest.writes)

        writer.repeat(thread(writer), rows.tile * columns.tile, self.threads, point)


def choose_shared_product(frame: Frame) -> SharedProduct | None:
    nest = frame.nest
    if [node.op for node in nest.reductions] != ["contract"] or not nest.serial:
        return None
    (node,) = nest.reductions
    sizes = (math.prod(estimate(nest.shape[a]) for a in _own_axes(frame, node, view)) for view in node.args)
    return (
        SharedProduct(frame, node) if node.type.dtype.is_floating_point and min(sizes) >= _NARROWEST else None
    )


def _own_axes(frame: Frame, node: Node, view: Node) -> list[int]:
    other = node.args[view is node.args[0]]
    strides = frame.nest.strides
    return [a for a in frame.nest.parallel if strides[view][a] != 0 and strides[other][a] == 0]


def _tile(size: Size, least: int, most: int) -> int:
    return min(max(1 << (estimate(size) - 1).bit_length(), least), most)


def _slot(side: _Side, step: Size, position: Size) -> Size:
    return side.start + step * (side.tile + _PADDING) + position


def _added(xs: Carried, ys: Carried) -> Carried:
    return [x + y for x, y in zip(xs, ys)]
