"""Contractions on a CPU that multiplies pairs of bfloat16. `squares.py` says what a square is.

A *band* is 32 rows or columns. A core takes a block of the result, and goes down the depth in slabs. For each
it packs the squares of all its columns into a panel, which stays in the second-level cache. Then it packs one
band of rows at a time into a strip, which stays in the first while it passes over the panel.
"""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from compiled_grad.ir.alias import overlaps_itself
from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, divide, estimate, product
from compiled_grad.ir.types import bfloat16, float32, int8, int32, uint8

from ..target import Target
from .amx import MatrixUnit
from .loops import Loop, unravel
from .mlir import Register
from .point import Frame, Index
from .prefetch import prefetch_box
from .squares import SIDE, SQUARE, TILE, WORDS, Pass, Traits, Unit
from .tiles import ROWS, Rows, finish, turned
from .vectors import Memory

_CORES = 2, 8, 32  # that a product is cut up for
_DYNAMIC_SIZE = 1024  # is taken for any that is not known


class _Operand(NamedTuple):
    """A side of the product. Its *lines*, which are rows or columns, are numbered through `axes`."""

    view: Node
    axes: list[int]
    contiguous: int  # an axis: the last of the depth's, or of `axes`


class _Slab(NamedTuple):
    """Where a task is."""

    corner: Index  # without the rows
    first: Size  # of its squares
    depth: Size  # in squares
    is_first: Register
    is_last: Register


class SquareProduct:
    """A contraction on the CPU, whose operands are packed into squares."""

    def __init__(self, frame: Frame, node: Node, left: _Operand, right: _Operand, unit: type[Unit]) -> None:
        nest, self.node, self.left, self.right = frame.nest, node, left, right
        self.axis, self.down = right.axes[0], nest.serial[-1]
        self.frame = replace(frame, axis=self.axis, lanes=SIDE)
        self.height, self.width = product(nest.shape[a] for a in left.axes), nest.shape[-1]
        self.batch_axes = [a for a in nest.parallel[:-1] if a not in left.axes]
        self.depth = [Loop(a, nest.shape[a], SIDE if a == self.down else 1) for a in nest.serial]
        squares = math.prod(math.ceil(_guess(size) / step) for _, size, step in self.depth)
        is_deep = squares > unit.traits.only_slab or not all(
            isinstance(loop.size, int) for loop in self.depth
        )
        self.slab = math.ceil(squares / math.ceil(squares / unit.traits.slab)) if is_deep else squares
        batches = math.prod(estimate(nest.shape[a]) for a in self.batch_axes)
        height, width = _guess(self.height), _guess(self.width)
        rows, columns = _best_block(unit.traits, height, width, batches, self.slab, is_deep)
        self.block_rows, self.block_columns = rows * SIDE, columns * SIDE
        self.kept_rows = self.block_rows if is_deep else SIDE
        self.unit = unit(frame.writer, self.slab, columns * self.slab, self.kept_rows, columns * SIDE)

    def loops(self) -> list[Loop]:
        batches = (Loop(a, self.frame.nest.shape[a], 1) for a in self.batch_axes)
        rows, columns = (
            Loop(ROWS, self.height, self.block_rows),
            Loop(self.axis, self.width, self.block_columns),
        )
        return [*batches, rows, columns]

    def run(self, task: Index) -> None:
        frame, writer = self.frame, self.frame.writer
        corner = {axis: at for axis, at in task.items() if axis != ROWS}
        squares = product(self._counts())
        rows = self._left_of(self.height, task[ROWS], self.block_rows)

        def run_slab(first: Size) -> None:
            count = self._left_of(squares, first, self.slab)
            is_first, is_last = frame.integer(first).equals(0), frame.integer(squares - first) <= self.slab
            slab = _Slab(corner, first, count, is_first, is_last)
            self._pack(slab, self.right, corner[self.axis], self._bands(slab), self.unit.panel)
            writer.repeat(0, rows, SIDE, partial(self._run_rows, slab, task[ROWS]))

        with self.unit.configured():  # An empty depth has one slab too, which leaves zeros.
            writer.repeat(0, writer.index_op("maxsi", squares, 1), self.slab, run_slab)

    def _run_rows(self, slab: _Slab, top: Size, offset: Size) -> None:
        """The band that lies `offset` rows below the block's top."""
        frame, unit, rows = self.frame, self.unit, self._lines(self.left, top + offset)
        place = offset * unit.pitch if self.kept_rows > SIDE else 0

        def multiply(band: Size) -> None:
            hint = partial(self._prefetch, slab, rows, band)
            unit.multiply(Pass(band * self.slab, slab.depth, place + band * SIDE, slab.is_first), hint)

        self._pack(slab, self.left, rows.first, 1, unit.strip)
        frame.writer.repeat(0, self._bands(slab), 1, multiply)
        with frame.writer.when(slab.is_last):
            stop = self._left_of(self.width, slab.corner[self.axis], self.block_columns)
            finish(frame, slab.corner, rows, {self.node: unit.sums}, place, unit.pitch, 0, stop)

    def _pack(self, slab: _Slab, operand: _Operand, first: Size, bands: Size, memory: Memory) -> None:
        """Fill it with the slab's squares of the lines from `first` on, in the order in which those lie."""
        writer, words, is_along = self.frame.writer, self.unit.words, operand.contiguous == self.down

        def turn(place: Size) -> None:
            places = [place + row * WORDS for row in range(WORDS)]
            for at, x in zip(places, turned([words.load(memory, at, int32) for at in places])):
                words.store(memory, at, x)

        def square(band: Size, number: Size) -> None:
            lines, start = self._lines(operand, first + band * SIDE), self._start(slab, number)
            place, steps = (band * self.slab + number) * SQUARE, self._steps(start)
            copy = partial(self._copy_lines if is_along else self._copy_steps, operand, lines, start)
            least = steps if is_along else writer.index_op("minsi", steps, lines.stop)
            whole, cut = (partial(copy, memory, place, is_cut) for is_cut in (False, True))
            if least == SIDE:
                whole()
            else:
                writer.branch(self.frame.integer(least).equals(SIDE), whole, cut)
            if is_along == (operand is self.right):
                writer.repeat(place, place + SQUARE, TILE, turn)

        if is_along:
            writer.repeat(0, bands, 1, lambda band: writer.repeat(0, slab.depth, 1, partial(square, band)))
        else:
            writer.repeat(0, slab.depth, 1, lambda n: writer.repeat(0, bands, 1, lambda x: square(x, n)))

    def _copy_lines(
        self, operand: _Operand, lines: Rows, start: Index, memory: Memory, place: Size, is_cut: bool
    ) -> None:
        """A row for each line. Zeros follow the depth's end in both operands, so none meets an infinity."""
        mask = self.frame.first_lanes(self._steps(start)) if is_cut else None

        def copy(line: Size) -> None:
            x = self._read(operand, lines.at(start, line), mask)
            self.frame.store(memory, place + line * WORDS, _as_words(x))

        self.frame.writer.repeat(0, SIDE, 1, copy)

    def _copy_steps(
        self, operand: _Operand, lines: Rows, start: Index, memory: Memory, place: Size, is_cut: bool
    ) -> None:
        """A row for every two steps, with zeros in the same way."""
        frame, writer, steps = self.frame, self.frame.writer, self._steps(start)

        def read(step: Size) -> Register:
            mask = None
            if is_cut:
                mask = frame.first_lanes(writer.index_op("minsi", lines.stop, (steps - step) * SIDE))
                step = writer.index_op("minsi", step, steps - 1)
            return self._read(operand, lines.at(start, 0) | {self.down: start[self.down] + step}, mask)

        def copy(row: Size) -> None:
            even, odd = read(2 * row), read(2 * row + 1)
            for half in (0, 1):
                x = even.shuffle(odd, [half * WORDS + lane // 2 + lane % 2 * SIDE for lane in range(SIDE)])
                frame.store(memory, place + half * TILE + row * WORDS, _as_words(x))

        writer.repeat(0, WORDS, 1, copy)

    def _read(self, operand: _Operand, index: Index, mask: Register | None) -> Register:
        return self.frame.read(operand.view, index, bfloat16, mask=mask)

    def _prefetch(self, slab: _Slab, rows: Rows, band: Size, number: Size) -> None:
        """One step's share of the next strip, and of the epilogue's data."""
        frame, writer, start = self.frame, self.frame.writer, self._start(slab, number)
        below = replace(rows, first=rows.first + SIDE, stop=SIDE)
        share = math.ceil(SIDE * SIDE / self.block_columns)

        def of_strip(run: Size) -> None:
            is_along = self.left.contiguous == self.down
            at = (
                below.at(start, run) if is_along else below.at(start, 0) | {self.down: start[self.down] + run}
            )
            prefetch_box(frame, self.left.view, at, {self.left.contiguous: SIDE})

        def of_epilogue(row: Size) -> None:
            at = rows.at(slab.corner, row) | {self.axis: slab.corner[self.axis] + band * SIDE}
            for view in frame.regions():
                if view not in self.node.args and any(frame.nest.strides[view][a] != 0 for a in rows.axes):
                    prefetch_box(frame, view, at, {self.axis: SIDE})

        writer.repeat(band * share, (band + 1) * share, 1, of_strip)
        with writer.when(slab.is_last):
            each = math.ceil(SIDE / self.slab)
            writer.repeat(number * each, (number + 1) * each, 1, of_epilogue)

    def _counts(self) -> list[Size]:
        return [self.frame.writer.ceil_div(size, step) for _, size, step in self.depth]

    def _start(self, slab: _Slab, number: Size) -> Index:
        """Of one of the slab's squares."""
        return slab.corner | unravel(self.frame.writer, slab.first + number, self.depth, self._counts())

    def _steps(self, start: Index) -> Size:
        return self._left_of(self.depth[-1].size, start[self.down], SIDE)

    def _bands(self, slab: _Slab) -> Size:
        columns = self._left_of(self.width, slab.corner[self.axis], self.block_columns)
        return self.frame.writer.ceil_div(columns, SIDE)

    def _lines(self, operand: _Operand, first: Size) -> Rows:
        count = product(self.frame.nest.shape[a] for a in operand.axes)
        return Rows(self.frame, operand.axes, SIDE, first, 0, self._left_of(count, first, SIDE))

    def _left_of(self, size: Size, start: Size, most: int) -> Size:
        """The length of a piece, if a size is cut into pieces of `most`."""
        is_whole = isinstance(size, int) and size % most == 0
        return most if is_whole else self.frame.writer.index_op("minsi", size - start, most)


def _as_words(x: Register) -> Register:
    words = Register(x.writer, "", int32, WORDS)
    return words.named(x.writer.pure(f"vector.bitcast {x.name} : {x.type} to {words.type}"))


def _guess(size: Size) -> int:
    return size if isinstance(size, int) else _DYNAMIC_SIZE


def _time(traits: Traits, rows: int, columns: int) -> float:
    """Of so many bands, for one square of the depth."""
    return rows * columns + traits.packing * (rows + columns)


def _best_block(
    traits: Traits, height: int, width: int, batches: int, slab: int, is_deep: bool
) -> tuple[int, int]:
    """In bands. A larger block packs less, and leaves fewer tasks to share."""
    sizes = math.ceil(height / SIDE), math.ceil(width / SIDE)

    def time(block: tuple[int, ...]) -> float:
        rows, columns = block
        sums = SIDE * (rows if is_deep else 1) * (SIDE * columns + WORDS)
        if 4 * (SQUARE * slab * (1 + columns) + sums) > traits.stack_bytes:
            return math.inf
        tasks = batches * math.ceil(sizes[0] / rows) * math.ceil(sizes[1] / columns)
        return _time(traits, rows, columns) * sum(math.ceil(tasks / n) for n in _CORES)

    ranges = traits.row_bands, traits.column_bands
    choices = ([min(n, size) for n in bands] for size, bands in zip(sizes, ranges))
    rows, columns = min(itertools.product(*choices), key=time)
    return rows, columns


def _takes(node: Node, target: Target) -> bool:
    """Whether the operands are bfloat16 exactly, or may be rounded to it. A convolution's never may."""
    dtypes = {view.type.dtype for view in node.args} - {int8, uint8}
    if float32 in dtypes and any(overlaps_itself(view.attrs["layout"].unexpand()) for view in node.args):
        return False
    return node.type.dtype is float32 and bool(dtypes) and dtypes <= set(target.tensor_cores)


def _pays(traits: Traits, height: int, width: int, depth: list[int]) -> bool:
    """Whether the squares, padded and packed, take less time than float32 would."""
    squares, steps = math.prod(depth[:-1]) * math.ceil(depth[-1] / SIDE), math.prod(depth)
    in_squares = traits.setup + squares * _time(traits, math.ceil(height / SIDE), math.ceil(width / SIDE))
    return in_squares < traits.in_float32 * height * width * steps / SIDE**3


def choose_square_product(frame: Frame, node: Node, target: Target) -> SquareProduct | None:
    nest, axis = frame.nest, len(frame.nest.shape) - 1
    scalars, vectors = (nest.strides[arg] for arg in node.args)
    rows = [a for a in nest.parallel[:-1] if vectors[a] == 0]
    if not (_takes(node, target) and rows and nest.serial and axis in nest.parallel and scalars[axis] == 0):
        return None
    rows.sort(key=lambda a: -abs(estimate(scalars[a])))
    down, sizes = nest.serial[-1], list(map(_guess, nest.shape))
    if 1 not in (scalars[down], scalars[rows[-1]]) or 1 not in (vectors[down], vectors[axis]):
        return None
    if scalars[down] != 1 and divide(nest.shape[rows[-1]], SIDE)[1] != 0:  # a band is loaded as one vector
        rows = rows[-1:]
    left = _Operand(node.args[0], rows, down if scalars[down] == 1 else rows[-1])
    right = _Operand(node.args[1], [axis], axis if vectors[axis] == 1 else down)
    unit = MatrixUnit if target.has_amx else Unit
    pays = _pays(unit.traits, math.prod(sizes[a] for a in rows), sizes[axis], [sizes[a] for a in nest.serial])
    return SquareProduct(frame, node, left, right, unit) if pays else None
