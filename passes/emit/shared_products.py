"""Contractions on a GPU: a workgroup sums a tile of the result, from slabs of both operands that it shares.

The *rows* are the axes that only one operand has, the *columns* those of the other, and the *depth* is what
is summed. Each may be several axes with any strides, so a convolution is the same kernel.
"""

import math
from collections.abc import Sequence
from functools import partial

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate, product

from .loops import Carried, Loop, accumulate, added, for_each_task, thread, unravel
from .mlir import Register
from .point import Frame, Index, Point
from .slabs import Source, slabs_for, tile_size
from .workgroups import Span, allocate_shared, barrier, least_stride

_DEPTH = -1  # all serial axes, as one
_LONGEST_RUN = 32  # slabs: longer sums lose accuracy
_LARGEST_TILE, _SMALL_TILE = 64, 32  # along each side
_ENOUGH_TILES = 128  # to fill a GPU
_NARROWEST = 4  # with fewer rows or columns, too little is read twice


class SharedProduct:
    """A contraction on a GPU. The shared memory holds the slabs, and at the end the tile."""

    def __init__(self, frame: Frame, node: Node) -> None:
        nest, limits, result = frame.nest, frame.writer.target.limits, frame.nest.writes[0].args[0]
        self.frame, self.node, dtype = frame, node, node.type.dtype
        own = {view: _own_axes(frame, node, view) for view in node.args}
        self.views = left, right = sorted(own, key=lambda view: -least_stride(nest, result, own[view]))
        self.batch = Span(nest, [a for a in nest.parallel if a not in own[left] + own[right]], result)
        self.depth = Span(nest, nest.serial, min(node.args, key=lambda x: least_stride(nest, x, nest.serial)))
        is_deep = estimate(self.depth.size) > _SMALL_TILE  # so that loads count for more than stores
        self.spans = Span(nest, own[left], left), Span(nest, own[right], right if is_deep else result)
        self.are_along = [
            least_stride(nest, x, nest.serial) < least_stride(nest, x, own[x]) for x in self.views
        ]
        operand = left.type.dtype if left.type.dtype is right.type.dtype else dtype
        kind, room = slabs_for(frame, operand), limits.workgroup_bytes // dtype.itemsize
        for most in (_LARGEST_TILE, _SMALL_TILE):
            sizes = [tile_size(span.size, least, most) for span, least in zip(self.spans, kind.least)]
            counts = (math.ceil(estimate(span.size) / size) for span, size in zip(self.spans, sizes))
            if math.prod(counts) * estimate(self.batch.size) >= _ENOUGH_TILES and math.prod(sizes) <= room:
                break
        self.slabs = kind(frame, sizes, operand, dtype, self.depth.size * any(self.are_along))
        self.shared = allocate_shared(frame.writer, max(self.slabs.words, math.prod(sizes)), dtype)

    def run(self) -> int:
        """Returns the workgroups."""
        writer = self.frame.writer
        loops = [Loop(0, self.batch.size, 1)]
        loops += [Loop(1 + side, self.spans[side].size, self.slabs.sizes[side]) for side in (0, 1)]
        counts = [writer.ceil_div(size, step) for _, size, step in loops]

        def task(number: Size) -> None:
            at = unravel(writer, number, loops, counts)
            self._tile(self.batch.at(writer, at[0]), [at[1], at[2]])

        return for_each_task(writer, product(counts), task)

    def _tile(self, batch: Index, corner: Sequence[Size]) -> None:
        frame, writer, slabs = self.frame, self.frame.writer, self.slabs
        sources = [
            Source(partial(self._read, batch, side, corner[side]), self.are_along[side]) for side in (0, 1)
        ]

        def slab(at: Index, totals: Carried) -> Carried:
            return slabs.add(self.shared, sources, at[_DEPTH], self.depth.size, totals)

        loops = [Loop(_DEPTH, self.depth.size, slabs.depth)]
        totals = accumulate(frame, {}, slabs.zeros(), slab, added, _LONGEST_RUN, loops)
        barrier(writer)
        for (row, column), total in zip(slabs.cells(), totals):
            frame.store(self.shared, row * slabs.sizes[1] + column, total)
        barrier(writer)
        self._finish(batch, corner)

    def _read(self, batch: Index, side: int, first: Size, position: Size, depth: Size) -> Register:
        writer = self.frame.writer
        index = batch | self.spans[side].clamped(writer, first + position) | self.depth.at(writer, depth)
        return Point(self.frame, index)[self.views[side]]

    def _finish(self, batch: Index, corner: Sequence[Size]) -> None:
        """The epilogue, with neighbouring threads on neighbouring results."""
        frame, writer, (rows, columns) = self.frame, self.frame.writer, self.spans
        height, width = self.slabs.sizes

        def point(slot: Size) -> None:
            row, column = (x + y for x, y in zip(corner, writer.quotient_and_rest(slot, width)))
            inside = writer.is_below(row, rows.size) & writer.is_below(column, columns.size)
            with writer.when(inside):
                index = batch | rows.at(writer, row) | columns.at(writer, column)
                total = frame.load(self.shared, slot, self.node.type.dtype)
                Point(frame, index, {self.node: total}).write(frame.nest.writes)

        writer.repeat(thread(writer), height * width, self.slabs.threads, point)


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
