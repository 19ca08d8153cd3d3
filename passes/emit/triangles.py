"""Triangular solves and Cholesky's factorization of larger matrices on the CPU.

Both work on a *panel*: a block of all the rows and a few columns. A tile of its rows is summed in registers
as in a product, over the rows above it only, and is finished there too.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate, product
from compiled_grad.ir.types import DType, int32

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
from .elementwise import cast
from .loops import Carried, Loop, share
from .math import square_root
from .mlir import Register, select
from .point import Index
from .small_matrices import FUSED
from .vectors import Vectors


def _width(target: Target, rows: Size, columns: Size, dtype: DType) -> int | None:
    """Of the widest panel that is of use, and fits on the stack."""
    lanes = target.lanes(dtype)
    if not isinstance(rows, int) or rows <= FUSED:
        return None
    widths = (2 * lanes, lanes) if estimate(columns) > lanes else (lanes,)
    return next((x for x in widths if rounded_up(rows, x) * x * dtype.itemsize <= STACK_BYTES), None)


class _Panel:
    """Writes the code for one."""

    def __init__(self, scalars: Vectors, x: Strided) -> None:
        self.writer, (*self.batch, self.rows, columns) = scalars.writer, x.layout.shape
        width = _width(self.writer.target, self.rows, columns, x.dtype)
        assert width
        self.width, self.blocks = width, Blocks(self.writer, x.dtype, width)
        self.block = self.blocks.allocate(rounded_up(int(self.rows), width), width)

    def element(self, x: Strided, row: Size, column: Size) -> Register:
        return self.blocks.wide.load(x.memory, x.address(row, column), x.dtype, stride=0)

    def remainders(self, lower: Strided, top: Size, count: int) -> list[Register]:
        """Some rows from `top` on, less what the rows above contribute. `lower` has just their factors."""

        def step(k: Size, totals: Carried) -> Carried:
            known = self.blocks.get(self.block, k, 0)
            return [self.element(lower, i, k).multiply_add(known, total) for i, total in enumerate(totals)]

        totals = self.writer.loop(0, top, 1, [self.blocks.constant(0)] * count, step)
        return [self.blocks.get(self.block, top + i, 0) - total for i, total in enumerate(totals)]

    def substitute(self, lower: Strided, rows: Size) -> None:
        def tile(count: int, top: Size) -> None:
            strip, known = rows_of(lower, top, count), list[Register]()
            for i, rest in enumerate(self.remainders(strip, top, count)):
                for k, earlier in enumerate(known):
                    rest = (-self.element(strip, i, top + k)).multiply_add(earlier, rest)
                known.append(rest / self.element(strip, i, top + i))
                self.blocks.put(self.block, top + i, 0, known[-1])

        height = tile_rows(self.writer.target)
        whole = rows - self.writer.index_op("remui", rows, height)
        self.writer.repeat(0, whole, height, partial(tile, height))
        self.writer.repeat(whole, rows, 1, partial(tile, 1))

    def finish_diagonal(self, left: Size, number: Size) -> None:
        """One row of the square at the foot of a panel of Cholesky's upper factor."""
        (rest,) = self.remainders(rows_of(transpose_of(self.block), number, 1), left + number, 1)
        self.blocks.put(self.block, left + number, 0, rest)
        root = square_root(self.element(self.block, left + number, number))
        own = cast(self.writer.integer(number), dtype=int32).broadcast(self.width)
        lanes = self.blocks.wide.lane_numbers(int32, 1)
        self.blocks.put(
            self.block, left + number, 0, select(lanes > own, rest / root, select(lanes < own, 0, root))
        )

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
    panel, columns = _Panel(scalars, operands[1]), operands[1].layout.shape[-1]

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
    panel = _Panel(scalars, operands[0])
    writer, blocks, size = panel.writer, panel.blocks, panel.rows

    def strip(a: Strided, lower: Strided, top: Size) -> None:
        count = writer.index_op("minsi", size - top, panel.width)
        blocks.load_transposed(panel.block, corner_of(rows_of(a, top, count), count, top + count))
        panel.substitute(lower, top)
        writer.repeat(0, count, 1, partial(panel.finish_diagonal, top))
        blocks.store_transposed(corner_of(rows_of(lower, top, count), count, top + count), panel.block)
        blocks.fill(columns_of(rows_of(lower, top, count), top + count, size - top - count), 0)

    def task(index: Index) -> None:
        writer.repeat(0, size, panel.width, partial(strip, *panel.matrices(index, *operands, *results)))

    cycles = panel.cycles(int(size) // 3)
    return share(writer, panel.loops(), cycles, task), cycles


def _accepts(target: Target, call: Node) -> bool:
    (*batch, rows, columns), dtype = call.args[-1].type
    return tuple(batch) == call.args[0].type.shape[:-2] and bool(_width(target, rows, columns, dtype))


def triangle_kernels(target: Target) -> tuple[CustomKernel, ...]:
    accepts = partial(_accepts, target)
    return CustomKernel("solve_lower", accepts, _solve_lower), CustomKernel("cholesky", accepts, _cholesky)
