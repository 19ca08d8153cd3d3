"""Contractions on the CPU: a tile of sums, each row a scalar of one operand times vectors of the other.

`choose_layouts` has made the last axis absent from the scalars' operand, and `blocking` names the pieces.
For each slab of a block, the panel is packed and then every tile passes over it.
A narrow operand is widened as it is packed.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate, product

from ..target import Target
from .blocking import choose_blocking, is_one_run, strip_rows
from .loops import Carried, Loop, unravel
from .mlir import Register
from .point import Frame, Index
from .prefetch import LINE_BYTES, prefetch, prefetch_box
from .tiles import ROWS, Rows, finish, transposed
from .vectors import Memory

_WORTH_CODE = 250_000  # multiplications
_STEPS_AHEAD, _BYTES_AHEAD, _ROWS_AHEAD = 6, 3 << 10, 32  # of the hints for transposed scalars
Step = Callable[[Index, Carried], Carried]
Pieces = Sequence[tuple[int, Frame]]  # of a tile's row: each vector's first column, and a frame of its length


class _Slab(NamedTuple):
    """Where a task is."""

    top: Size  # the block's first row
    skipped: Size  # columns: the last block overlaps the one before it, and finishes only its own
    start: Index
    following: Index  # the next slab's start; after the last comes the first of the next columns
    panel_start: Index
    is_first: Register
    is_last: Register
    in_strip: Size = 0  # the rows that lie there before the tile's


class Product:
    """A contraction on the CPU, summed in tiles of registers."""

    def __init__(self, frame: Frame, node: Node, target: Target) -> None:
        nest, self.node, self.dtype = frame.nest, node, node.type.dtype
        self.scalars, self.vectors = node.args
        self.axis, lanes = len(nest.shape) - 1, target.lanes(self.dtype)
        self.plan = plan = choose_blocking(nest, node, target)
        self.frame = replace(frame, axis=self.axis, lanes=lanes)
        self.epilogue = replace(self.frame, lanes=math.gcd(plan.tile_columns, 2 * lanes))
        self.height, self.width = product(nest.shape[a] for a in plan.row_axes), nest.shape[-1]
        self.sticks_out = not isinstance(self.width, int) or self.width < plan.block_columns
        self.panel = frame.allocate(plan.slab_depth * plan.block_columns, self.dtype) if plan.packs else None
        # In the strip, a step's scalars lie side by side if they do so in memory. Or else each row's do.
        self.strip_by_steps = plan.is_transposed and is_one_run(nest, plan.row_axes)
        self.strip_rows = strip_rows(plan, int(self.height), lanes) if self.strip_by_steps else plan.tile_rows
        strip = (plan.slab_depth + lanes) * self.strip_rows
        self.strip = frame.allocate(strip, self.dtype) if plan.packs_scalars else None
        kept_rows = plan.block_rows if plan.is_deep else plan.tile_rows
        self.sums = frame.allocate(kept_rows * plan.block_columns + self.epilogue.lanes, self.dtype)

    def loops(self) -> list[Loop]:
        """Tasks that follow each other read the same scalars."""
        nest, plan = self.frame.nest, self.plan
        axes = (a for a in nest.parallel if a not in plan.row_axes)
        loops = [Loop(ROWS, self.height, plan.block_rows)]
        loops += [Loop(a, nest.shape[a], plan.block_columns if a == self.axis else 1) for a in axes]
        return sorted(loops, key=lambda loop: loop.axis == ROWS or nest.strides[self.scalars][loop.axis] == 0)

    def run(self, task: Index) -> None:
        frame, writer, plan = self.frame, self.frame.writer, self.plan
        corner, top = {axis: at for axis, at in task.items() if axis != ROWS}, task[ROWS]
        if not self.sticks_out and int(self.width) % plan.block_columns:
            corner[self.axis] = writer.index_op("minsi", task[self.axis], self.width - plan.block_columns)
        skipped = task[self.axis] - corner[self.axis]
        # An empty depth has one slab too, which leaves zeros.
        counts = [writer.index_op("maxsi", writer.ceil_div(size, step), 1) for _, size, step in plan.slab]

        def run_slab(number: Size) -> None:
            start = corner | unravel(writer, number, plan.slab, counts)
            onward = [Loop(self.axis, self.width, plan.block_columns), *plan.slab]
            following = corner | unravel(writer, number + 1, onward, [self.width, *counts])
            following[self.axis] += corner[self.axis]
            slab = _Slab(
                top,
                skipped,
                start,
                following,
                self._pack(start, skipped, self.panel) if self.panel else start,
                frame.integer(number).equals(0),
                frame.integer(product(counts) - number).equals(1),
            )
            rows = writer.index_op("minsi", self.height - top, plan.block_rows)
            writer.repeat(0, rows, plan.tile_rows, partial(self._run_rows, slab))

        writer.repeat(0, product(counts), 1, run_slab)

    def _run_rows(self, slab: _Slab, offset: Size) -> None:
        """The tiles that lie side by side, `offset` rows below the block's top."""
        frame, writer, plan = self.frame, self.frame.writer, self.plan
        rows = self._rows(slab.top + offset)
        place = offset * plan.block_columns if plan.is_deep else 0

        if self.strip and self.strip_by_steps:
            within = writer.index_op("remui", offset, self.strip_rows)
            top = self._rows(slab.top + offset - within).first
            top = writer.index_op("minsi", top, self.height - self.strip_rows)
            with writer.when(frame.integer(within).equals(0)):
                self._pack_steps(slab.start, top, self.strip)
            slab = slab._replace(in_strip=rows.first - top)
        elif self.strip:
            writer.repeat(0, plan.tile_rows, 1, partial(self._pack_row, slab.start, rows, self.strip))

        def tile(numbers: range, pieces: Pieces, column: Size) -> None:
            hints = partial(self._prefetch, slab, offset, column)
            totals = self._multiply(slab, [rows.at(slab.start, n) for n in numbers], column, pieces, hints)

            def keep(adds: bool) -> None:
                for (n, (lane, piece)), total in zip(itertools.product(numbers, pieces), totals):
                    at = place + n * plan.block_columns + column + lane
                    piece.store(
                        self.sums, at, total + piece.load(self.sums, at, self.dtype) if adds else total
                    )

            if plan.is_deep:
                writer.branch(slab.is_first, partial(keep, False), partial(keep, True))
            else:
                keep(False)

        first = self._first_tile(slab.skipped)
        if plan.rest_columns < plan.tile_columns and not self.sticks_out:
            is_last = frame.integer(slab.skipped).differs(0)
            pieces = self._pieces(plan.tile_columns - plan.rest_columns, plan.tile_columns)
            with writer.when(is_last):
                tile(range(plan.tile_rows), pieces, self._first_tile(-int(self.width) % plan.block_columns))
            first += writer.index_op("minsi", slab.skipped, 1) * plan.tile_columns

        def tiles(first_row: int) -> None:
            pieces = self._pieces(0, plan.rest_columns if self.sticks_out else plan.tile_columns)
            numbers = range(first_row, plan.tile_rows)
            writer.repeat(first, plan.block_columns, plan.tile_columns, partial(tile, numbers, pieces))

        if spared := self._spared_rows():
            writer.branch(frame.integer(rows.skipped).differs(0), partial(tiles, spared), partial(tiles, 0))
        else:
            tiles(0)
        with writer.when(slab.is_last):
            stop: Size = plan.block_columns
            if self.sticks_out:
                stop = writer.index_op("minsi", self.width - slab.start[self.axis], stop)
            corner = {axis: at for axis, at in slab.start.items() if axis not in frame.nest.serial}
            sums = {self.node: self.sums}
            finish(self.epilogue, corner, rows, sums, place, plan.block_columns, slab.skipped, stop)

    def _first_tile(self, skipped: Size) -> Size:
        """The column of the block at which it starts."""
        columns, is_wide = self.plan.tile_columns, self.plan.block_columns > self.plan.tile_columns
        return self.frame.writer.index_op("divui", skipped, columns) * columns * is_wide

    def _pieces(self, start: int, stop: int) -> Pieces:
        lanes = self.frame.lanes
        edges = sorted({start, stop, *range(start + -start % lanes, stop, lanes)})
        return [(low, replace(self.frame, lanes=high - low)) for low, high in itertools.pairwise(edges)]

    def _spared_rows(self) -> int:
        """Those that each of the last tiles leaves out, if that is worth code of its own.

        They share what the height lacks, since one tile of few rows would wait for its own sums.
        """
        if not isinstance(self.height, int):
            return 0
        lacking, others = -self.height % self.plan.tile_rows, self.height // self.plan.tile_rows
        waste = lacking / self.height
        if waste <= 0.02 or waste * self.frame.nest.points <= _WORTH_CODE:
            return 0
        return next(n for n in range(1, lacking + 1) if lacking % n == 0 and lacking <= n * others)

    def _rows(self, wanted: Size) -> Rows:
        """A tile that leaves rows out overlaps the one before it, and so moves those after it up."""
        frame, axes, count = self.frame, self.plan.row_axes, self.plan.tile_rows
        if not (spared := self._spared_rows()):
            return Rows.starting_at(frame, axes, count, wanted)
        lacking, index_op = -int(self.height) % count, frame.writer.index_op
        later = int(self.height) // count - index_op("divui", wanted, count)  # tiles
        moved = index_op("maxsi", lacking - later * spared, 0)
        return Rows(frame, axes, count, wanted - moved, index_op("minsi", moved, spared), count)

    def _multiply(
        self, slab: _Slab, rows: Sequence[Index], column: Size, pieces: Pieces, hints: Callable[[Size], None]
    ) -> Carried:
        writer, plan = self.frame.writer, self.plan

        def step(depth: Index, totals: Carried) -> Carried:
            vectors = [
                piece.load(self.panel, self._in_panel(depth, slab.panel_start, column, lane), self.dtype)
                if self.panel
                else self._read(piece, slab.start | depth, column + lane)
                for lane, piece in pieces
            ]
            old, scalars = iter(totals), self._scalars(slab, rows, depth)
            return [x.first(y.lanes).multiply_add(y, next(old)) for x in scalars for y in vectors]

        zeros = [writer.constant(0, self.dtype, piece.lanes) for _, piece in pieces] * len(rows)
        return self._descend(slab.start, zeros, step, hints if plan.is_hinted and not plan.streams else None)

    def _scalars(self, slab: _Slab, rows: Sequence[Index], depth: Index) -> Iterator[Register]:
        """For one step of a tile's last rows. Each is loaded just before its use, to spare registers."""
        frame, plan = self.frame, self.plan
        if self.strip:
            numbers = range(plan.tile_rows)[-len(rows) :]
            places = (self._in_strip(slab.in_strip + n, depth, slab.start) for n in numbers)
            return (frame.load(self.strip, place, self.dtype, stride=0) for place in places)
        pitch = frame.nest.strides[self.scalars][plan.slab[-1].axis]
        is_far = estimate(pitch) * self.dtype.itemsize > 2 * LINE_BYTES
        if plan.is_transposed and is_far and plan.is_hinted:
            # Each step takes a new line, and a core does not look far enough ahead by itself.
            steps = max(_STEPS_AHEAD, _BYTES_AHEAD // (estimate(pitch) * self.dtype.itemsize))
            prefetch(frame, self.scalars, rows[-1] | depth, steps * pitch, level=1)
            prefetch(frame, self.scalars, rows[0] | depth, _ROWS_AHEAD)
        return (frame.read(self.scalars, row | depth, self.dtype, stride=0) for row in rows)

    def _descend(
        self,
        start: Index,
        carried: Carried,
        step: Step,
        hints: Callable[[Size], None] | None = None,
        stride: int = 1,
    ) -> Carried:
        """Loop over a slab, by `stride` along its last axis, and give the hints for each of a tile's rows."""
        writer, slab, rows = self.frame.writer, self.plan.slab, self.plan.tile_rows
        depth = product(loop.size for loop in slab)
        outermost = next((loop for loop in slab if loop.step > 1), None)

        def descend(loops: Sequence[Loop], index: Index, carried: Carried) -> Carried:
            if not loops:
                return step(index, carried)
            axis, size, extent = loops[0]
            low, high = start[axis], start[axis] + extent
            if not isinstance(depth, int):  # another axis may be empty
                high = writer.index_op("minsi", high, writer.index_op("minsi", size, depth))
            elif int(size) % extent:
                high = writer.index_op("minsi", high, size)

            def inner(position: Size, carried: Carried) -> Carried:
                return descend(loops[1:], index | {axis: position}, carried)

            if hints is None or loops[0] is not outermost:
                return writer.loop(low, high, 1 if loops[1:] else stride, carried, inner)
            each = math.ceil(rows / extent)
            stretches = math.ceil(rows / each)
            is_even = not loops[1:] and isinstance(size, int) and size % 2 == extent % 2 == 0
            length = math.ceil(extent / stretches / (1 + is_even)) * (1 + is_even)

            def pair(position: Size, carried: Carried) -> Carried:
                return inner(position + 1, inner(position, carried))

            def stretch(number: Size, carried: Carried) -> Carried:
                writer.repeat(number * each, (number + 1) * each, 1, hints)
                first = low + number * length
                stop = writer.index_op("minsi", first + length, high)
                return writer.loop(first, stop, 1 + is_even, carried, pair if is_even else inner)

            return writer.loop(0, stretches, 1, carried, stretch)

        return descend(slab, {}, carried)

    def _prefetch(self, slab: _Slab, offset: Size, column: Size, number: Size) -> None:
        """A row's share of the next panel, of the scalars of the tile below, and of the epilogue's data."""
        frame, writer, plan = self.frame, self.frame.writer, self.plan
        depths = {loop.axis: loop.step for loop in plan.slab}
        axes = [Loop(a, frame.nest.shape[a], 1) for a in plan.row_axes]
        row, below = (
            slab.start | unravel(writer, slab.top + offset + number + down, axes, [x.size for x in axes])
            for down in (0, plan.tile_rows)
        )
        with writer.when(frame.integer(column - self._first_tile(slab.skipped)).equals(0)):
            if plan.fetches_vectors:
                panel = {self._run_axis(): plan.slab_depth} if plan.turns else depths
                panel = panel | {self.axis: plan.block_columns}
                prefetch_box(frame, self.vectors, slab.following, panel, offset + number, plan.block_rows)
            if plan.fetches_scalars:
                prefetch_box(frame, self.scalars, below, depths)
        with writer.when(slab.is_last):
            corner = row | {self.axis: row[self.axis] + column}
            for view in frame.regions():
                if view not in self.node.args and any(
                    frame.nest.strides[view][a] != 0 for a in plan.row_axes
                ):
                    prefetch_box(frame, view, corner, {self.axis: plan.tile_columns})

    def _pack(self, start: Index, skipped: Size, panel: Memory) -> Index:
        """Fill the panel, and return the point at which it starts."""
        frame, plan = self.frame, self.plan
        if plan.turns:
            start = start | {
                a: frame.writer.index_op("minsi", start[a], n - step) for a, n, step in plan.slab
            }
            self._pack_transposed(start, self._first_tile(skipped), panel)
            return start

        def copy(depth: Index, _: Carried) -> Carried:
            for column in range(0, plan.block_columns, frame.lanes):
                lane = column % plan.tile_columns
                place = self._in_panel(depth, start, column - lane, lane)
                frame.store(panel, place, self._read(frame, start | depth, column))
            return ()

        self._descend(start, (), copy)
        return start

    def _pack_transposed(self, start: Index, first: Size, panel: Memory) -> None:
        frame, writer, columns = self.frame, self.frame.writer, self.plan.block_columns
        axis, extent = self._run_axis(), self.plan.slab_depth

        def square(column: Size, depth: Size) -> None:
            depth = writer.index_op("minsi", depth, extent - frame.lanes)
            corner = start | {axis: start[axis] + depth, self.axis: start[self.axis] + column}
            lane = writer.index_op("remui", column, self.plan.tile_columns)
            place = self._in_panel(corner, start, column - lane, lane)
            for number, x in enumerate(transposed(frame, self.vectors, corner, self.sticks_out, self.dtype)):
                frame.store(panel, place + number * self.plan.tile_columns, x)

        writer.repeat(
            first, columns, frame.lanes, lambda at: writer.repeat(0, extent, frame.lanes, partial(square, at))
        )

    def _run_axis(self) -> int:
        """Going on along it, beyond its end, leads through the whole slab of a panel that is turned."""
        return next(a for a in self.frame.nest.serial if self.frame.nest.strides[self.vectors][a] == 1)

    def _pack_steps(self, start: Index, top: Size, strip: Memory) -> None:
        count, (axis,) = self.strip_rows, self.plan.row_axes
        frame = replace(self.frame, lanes=count)

        def copy(depth: Index, _: Carried) -> Carried:
            index = start | depth | {axis: top}
            for ahead in range(0, count, LINE_BYTES // self.scalars.type.dtype.itemsize):
                prefetch(frame, self.scalars, index, max(count, _ROWS_AHEAD) + ahead)
            frame.store(strip, self._in_strip(0, depth, start), frame.read(self.scalars, index, self.dtype))
            return ()

        self._descend(start, (), copy)

    def _pack_row(self, start: Index, rows: Rows, strip: Memory, number: Size) -> None:
        """The last vector overlaps the one before it, or the margin in front of the row."""
        frame, (axis, size, extent), row = self.frame, self.plan.slab[-1], rows.at(start, number)
        if frame.nest.strides[self.scalars][axis] != 1 or not isinstance(size, int) or extent < frame.lanes:
            frame = replace(frame, lanes=1)

        def copy(depth: Index, _: Carried) -> Carried:
            if frame.lanes > 1 and (extent % frame.lanes or int(size) % extent):
                last = frame.writer.index_op("minsi", start[axis] + extent, size) - frame.lanes
                depth = depth | {axis: frame.writer.index_op("minsi", depth[axis], last)}
            x = frame.read(self.scalars, row | depth, self.dtype)
            frame.store(strip, self._in_strip(number, depth, start), x)
            return ()

        self._descend(start, (), copy, stride=frame.lanes)

    def _in_strip(self, row: Size, depth: Index, start: Index) -> Size:
        position, margin = self._in_slab(depth, start), self.frame.lanes
        if self.strip_by_steps:
            return position * self.strip_rows + row
        return row * (margin + self.plan.slab_depth) + margin + position

    def _in_panel(self, depth: Index, start: Index, column: Size, lane: Size) -> Size:
        """Each tile's vectors lie together, so that it reads them in order. `column` is a tile's first."""
        plan, strides = self.plan, self.frame.nest.strides[self.vectors]
        in_memory = sum((depth[a] - start[a]) * strides[a] for a, _, _ in plan.slab)
        position = in_memory if plan.turns else self._in_slab(depth, start)
        return column * plan.slab_depth + position * plan.tile_columns + lane

    def _in_slab(self, depth: Index, start: Index) -> Size:
        position: Size = 0
        for axis, _, extent in self.plan.slab:
            position = position * extent + depth[axis] - start[axis]
        return position

    def _read(self, frame: Frame, index: Index, column: Size) -> Register:
        """From the vectors' operand itself, `column` columns after a point."""
        index = index | {self.axis: index[self.axis] + column}
        mask = frame.inside(index[self.axis]) if self.sticks_out else None
        return frame.read(self.vectors, index, self.dtype, frame.nest.strides[self.vectors][-1], mask)


def choose_product(frame: Frame, node: Node, target: Target) -> Product | None:
    nest = frame.nest
    scalars, vectors = (nest.strides[arg] for arg in node.args)
    fits = nest.serial and len(nest.shape) - 1 in nest.parallel and scalars[-1] == 0 != vectors[-1]
    return Product(frame, node, target) if fits else None
