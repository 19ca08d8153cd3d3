"""Triangular solves, and the LU and Cholesky factorizations, of larger matrices on the CPU.

All work on a *panel*: a block of all the rows and a few columns. A tile of its rows is summed in registers
as in a product, over the rows above it only, and is finished there too.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate, product
from compiled_grad.ir.types import DType, int32, int64

from ..target import CustomKernel, Target
from .blocks import (
    STACK_BYTES,
    Blocks,
    columns_of,
    corner_of,
    matrix_at,
    rounded_up,
    rows_of,
    tile_rows,
    transpose_of,
)
from .custom import Strided
from .loops import Carried, Loop, in_tiles, share
from .math import square_root
from .mlir import Register, select
from .point import Index
from .small_matrices import find_pivot
from .vectors import Vectors

_FUSED = 8  # up to this size, a few matrices are better left to ordinary kernels, which fuse


def panel_width(target: Target, rows: Size, columns: Size, dtype: DType) -> int | None:
    """Of the widest panel that is of use, and fits on the stack."""
    lanes = target.lanes(dtype)
    if not isinstance(rows, int) or rows <= _FUSED:
        return None
    widths = (2 * lanes, lanes) if estimate(columns) > lanes else (lanes,)
    return next((x for x in widths if rounded_up(rows, x) * x * dtype.itemsize <= STACK_BYTES), None)


class Panel:
    """Writes the code for one panel, which lies on the stack."""

    span = 1  # the elements of one number

    def __init__(self, scalars: Vectors, x: Strided) -> None:
        self.writer, (*self.batch, self.rows, columns) = scalars.writer, x.layout.shape
        width = panel_width(self.writer.target, self.rows, columns, x.dtype)
        assert width
        self.scalars, self.height = scalars, tile_rows(self.writer.target) * 2 // (1 + self.span)
        self.width, self.blocks = width, Blocks(self.writer, x.dtype, width)
        self.block = self.blocks.allocate(rounded_up(int(self.rows), width), width)

    def element(self, x: Strided, row: Size, column: Size) -> Register:
        return self.blocks.wide.load(x.memory, x.address(row, column), x.dtype, stride=0)

    def add_product(self, x: Strided, row: Size, column: Size, vector: Register, total: Register) -> Register:
        return self.element(x, row, column).multiply_add(vector, total)

    def remainders(self, factors: Strided, top: Size, count: int, depth: Size) -> list[Register]:
        """Some rows from `top` on, less their factors times the first rows."""

        def step(k: Size, totals: Carried) -> Carried:
            known = self.blocks.get(self.block, k, 0)
            return [self.add_product(factors, i, k, known, total) for i, total in enumerate(totals)]

        totals = self.writer.loop(0, depth, 1, [self.blocks.constant(0)] * count, step)
        return [self.blocks.get(self.block, top + i, 0) - total for i, total in enumerate(totals)]

    def substitute(self, lower: Strided, rows: Size, is_unit: bool = False) -> None:
        """Solve for the first rows."""

        def tile(count: int, top: Size) -> None:
            strip, known = rows_of(lower, top, count), list[Register]()
            for i, rest in enumerate(self.remainders(strip, top, count, top)):
                for k, earlier in enumerate(known):
                    rest = self.add_product(strip, i, top + k, -earlier, rest)
                known.append(rest if is_unit else rest / self.element(strip, i, top + i))
                self.blocks.put(self.block, top + i, 0, known[-1])

        in_tiles(self.writer, 0, rows, self.height, tile)

    def update(self, lower: Strided, solved: Size) -> None:
        """Take the rows that are solved for out of all the others."""

        def tile(count: int, top: Size) -> None:
            for i, rest in enumerate(self.remainders(rows_of(lower, top, count), top, count, solved)):
                self.blocks.put(self.block, top + i, 0, rest)

        in_tiles(self.writer, solved, self.rows, self.height, tile)

    def magnitude(self, row: Size, column: Size) -> Register:
        return abs(self.scalars.load(self.block.memory, self.block.address(row, column), self.block.dtype))

    def largest(self, top: Size, column: Size) -> Register:
        """The row of the first NaN or largest number, from `top` down."""
        writer = self.writer
        return find_pivot(writer, top, self.rows, lambda k: (self.magnitude(k, column), writer.integer(k)))

    def swap(self, x: Strided, first: Size, second: Size) -> None:
        """Two rows of whole vectors."""

        def vector(column: Size) -> None:
            values = [self.blocks.get(x, row, column) for row in (second, first)]
            for row, value in zip((first, second), values):
                self.blocks.put(x, row, column, value)

        self.writer.repeat(0, x.layout.shape[1], self.width, vector)

    def eliminate(self, top: Size, column: Size) -> None:
        """Below one pivot."""
        pivot, known = self.element(self.block, top, column), self.blocks.get(self.block, top, 0)
        divisor, offsets = select(pivot.equals(0), 1, pivot), self.offsets_from(column)

        def reduce(row: Size) -> None:
            factor, old = self.element(self.block, row, column) / divisor, self.blocks.get(self.block, row, 0)
            new = select(offsets > 0, (-factor).multiply_add(known, old), select(offsets < 0, old, factor))
            self.blocks.put(self.block, row, 0, new)

        self.writer.repeat(top + 1, self.rows, 1, reduce)

    def offsets_from(self, column: Size) -> Register:
        return self.blocks.wide.lane_numbers(int32, 1) - self.blocks.wide.repeated(column)

    def finish_diagonal(self, left: Size, column: Size) -> None:
        """One row of the square at the foot of a panel of Cholesky's upper factor."""
        row, offsets = left + column, self.offsets_from(column)
        (rest,) = self.remainders(rows_of(transpose_of(self.block), column, 1), row, 1, row)
        self.blocks.put(self.block, row, 0, rest)
        root = square_root(self.element(self.block, row, column))
        self.blocks.put(self.block, row, 0, select(offsets > 0, rest / root, select(offsets < 0, 0, root)))

    def loops(self) -> list[Loop]:
        return [Loop(axis, size, 1) for axis, size in enumerate(self.batch)]

    def matrices(self, index: Index, *tensors: Strided) -> list[Strided]:
        return [matrix_at(x, *(index[axis] for axis in range(len(self.batch)))) for x in tensors]

    def cycles(self, columns: Size) -> int:
        work = estimate(product(self.batch)) * int(self.rows) ** 2 * rounded_up(estimate(columns), self.width)
        return math.ceil(work / 4 / self.blocks.native.lanes)


def _solve_lower(
    scalars: Vectors, operands: Sequence[Strided], results: Sequence[Strided], attrs: Mapping[str, Any]
) -> tuple[int, int]:
    panel, columns = Panel(scalars, operands[1]), operands[1].layout.shape[-1]

    def task(index: Index) -> None:
        lower, b, x = panel.matrices(index, *operands, *results)
        count = panel.writer.index_op("minsi", columns - index[-1], panel.width)
        if b.layout.strides[0] == 1 and b.layout.strides[1] != 1:
            panel.blocks.load_transposed(panel.block, transpose_of(columns_of(b, index[-1], count)))
        else:
            panel.blocks.load(panel.block, columns_of(b, index[-1], count))
        panel.substitute(lower, panel.rows)
        panel.blocks.store(columns_of(x, index[-1], count), panel.block)

    cycles = panel.cycles(columns)
    return share(panel.writer, [*panel.loops(), Loop(-1, columns, panel.width)], cycles, task), cycles


def _cholesky(
    scalars: Vectors, operands: Sequence[Strided], results: Sequence[Strided], attrs: Mapping[str, Any]
) -> tuple[int, int]:
    """Each few rows of the factor, transposed, solve a system with the rows before them."""
    panel = Panel(scalars, operands[0])
    writer, blocks, size = panel.writer, panel.blocks, panel.rows

    def strip(matrices: Sequence[Strided], top: Size) -> None:
        a, lower = matrices
        count = writer.index_op("minsi", size - top, panel.width)
        blocks.load_transposed(panel.block, corner_of(rows_of(a, top, count), count, top + count))
        panel.substitute(lower, top)
        writer.repeat(0, count, 1, partial(panel.finish_diagonal, top))
        blocks.store_transposed(corner_of(rows_of(lower, top, count), count, top + count), panel.block)
        blocks.fill(columns_of(rows_of(lower, top, count), top + count, size - top - count), 0)

    def task(index: Index) -> None:
        writer.repeat(0, size, panel.width, partial(strip, panel.matrices(index, *operands, *results)))

    cycles = panel.cycles(int(size) // 3)
    return share(writer, panel.loops(), cycles, task), cycles


def lu_by_panels(
    kind: type[Panel],
    scalars: Vectors,
    operands: Sequence[Strided],
    results: Sequence[Strided],
    attrs: Mapping[str, Any],
) -> tuple[int, int]:
    """Each panel is taken from the operand in the rows' order so far, and brought up to date all at once."""
    panel = kind(scalars, operands[0])
    writer, blocks, size, span = panel.writer, panel.blocks, panel.rows, panel.span

    def get(x: Strided, row: Size) -> Register:
        return scalars.load(x.memory, x.address(row, 0), int64)

    def put(x: Strided, row: Size, value: Register) -> None:
        scalars.store(x.memory, x.address(row, 0), value)

    def strip(matrices: Sequence[Strided], left: Size) -> None:
        a, factors, pivots, order = matrices
        count = writer.index_op("minsi", size - left, panel.width // span)

        def load(row: Size) -> None:
            source = rows_of(columns_of(a, span * left, span * count), writer.position(get(order, row)), 1)
            blocks.load(rows_of(panel.block, row, 1), source)

        def column(number: Size) -> None:
            row = left + number
            put(pivots, row, found := panel.largest(row, number))
            other, place = writer.position(found), get(order, row)
            put(order, row, get(order, other))
            put(order, other, place)
            for x in (panel.block, columns_of(factors, 0, span * left)):
                panel.swap(x, row, other)
            panel.eliminate(row, number)

        writer.repeat(0, size, 1, load)
        panel.substitute(factors, left, is_unit=True)
        panel.update(factors, left)
        writer.repeat(0, count, 1, column)
        blocks.store(columns_of(factors, span * left, span * count), panel.block)

    def task(index: Index) -> None:
        matrices = panel.matrices(index, *operands, *results)
        writer.repeat(0, size, 1, lambda row: put(matrices[-1], row, writer.integer(row)))
        writer.repeat(0, size, panel.width // span, partial(strip, matrices))

    cycles = panel.cycles(size * span**2)
    return share(writer, panel.loops(), cycles, task), cycles


def _accepts(target: Target, call: Node) -> bool:
    (*batch, rows, columns), dtype = call.args[-1].type
    return (*batch, rows, rows) == call.args[0].type.shape and bool(panel_width(target, rows, columns, dtype))


def triangle_kernels(target: Target) -> list[CustomKernel]:
    accepts = partial(_accepts, target)
    return [
        CustomKernel("solve_lower", accepts, _solve_lower),
        CustomKernel("cholesky", accepts, _cholesky),
        CustomKernel("lu", accepts, partial(lu_by_panels, Panel), works_in=(0, 1, 2)),
    ]
