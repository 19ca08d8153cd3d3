"""Householder's reflections on the CPU, and the QR factorization.

They act on rows, which lie in the kernel's results. A *normal* is a row of length √2, or of zeros.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate, product
from compiled_grad.ir.types import int32

from ..target import CustomKernel
from .blocks import Blocks, matrix_at, rows_of, transpose_of
from .custom import Strided
from .elementwise import cast
from .loops import Carried, Loop, in_tiles, share
from .math import maximum, square_root
from .mlir import Register, select
from .vectors import Vectors

_TILE = 4  # rows that share the loads of another
_PANEL = 8  # normals that a tile meets while it is in the cache
_LONGEST_RUN = 128  # vectors in one partial sum

Mask = Register | None
Results = Sequence[Strided | None]


class Rows:
    """Writes the code for matrices whose rows are as long as those of `like`."""

    def __init__(self, scalars: Vectors, like: Strided) -> None:
        self.scalars, self.writer, self.length = scalars, scalars.writer, int(like.layout.shape[-1])
        self.blocks = Blocks(self.writer, like.dtype, self.writer.target.lanes(like.dtype))
        self.get, self.put, self.zero = self.blocks.get, self.blocks.put, self.blocks.constant(0)

    def each_matrix(self, tensors: Results, cycles: int, body: Callable[..., None]) -> tuple[int, int]:
        """The body gets a matrix of each tensor. Returns what a kernel does."""
        batch = next(filter(None, tensors)).layout.shape[:-2]
        loops, cycles = (
            [Loop(axis, size, 1) for axis, size in enumerate(batch)],
            cycles * estimate(product(batch)),
        )

        def task(index: Mapping[int, Size]) -> None:
            body(*(x and matrix_at(x, *(index[loop.axis] for loop in loops)) for x in tensors))

        return share(self.writer, loops, cycles, task), cycles

    def element(self, x: Strided, row: Size, column: Size) -> Register:
        return self.scalars.load(x.memory, x.address(row, column), x.dtype)

    def assign(self, x: Strided, row: Size, column: Size, value: Register) -> None:
        self.scalars.store(x.memory, x.address(row, column), cast(value, dtype=x.dtype))

    def spread(self, x: Register) -> Register:
        return cast(x, dtype=self.zero.dtype).broadcast(self.zero.lanes)

    def offsets(self, column: Size, start: Size) -> Register:
        """Of the lanes of the vector at `column`."""
        return self.blocks.wide.lane_numbers(int32, 1) + self.blocks.wide.repeated(column - start)

    def _aligned(self, column: Size) -> Size:
        return column - self.writer.index_op("remui", column, self.zero.lanes)

    def along(self, start: Size, body: Callable[[Size, Mask], None]) -> None:
        """Visit the vectors of a row, from the one that has column `start`."""
        whole = self._aligned(self.length)
        self.writer.repeat(self._aligned(start), whole, self.zero.lanes, lambda column: body(column, None))
        if whole != self.length:
            body(whole, self.blocks.wide.first_lanes(self.length - whole))

    def _totals(
        self,
        start: Size,
        count: int,
        visit: Callable[[Size, Mask, Carried], Carried],
        combine: Callable[[Register, Register], Register] = Register.__add__,
    ) -> Carried:
        """The same, for so many reductions. Each ends up in every lane."""
        writer, lanes, whole = self.writer, self.zero.lanes, self._aligned(self.length)
        first, zeros, span = self._aligned(start), [self.zero] * count, _LONGEST_RUN * lanes

        def run(first: Size, stop: Size) -> Carried:
            return writer.loop(first, stop, lanes, zeros, lambda column, totals: visit(column, None, totals))

        def add_run(first: Size, totals: Carried) -> Carried:
            return list(map(combine, totals, run(first, writer.index_op("minsi", first + span, whole))))

        totals = writer.loop(first, whole, span, zeros, add_run) if self.length > span else run(first, whole)
        if whole != self.length:
            totals = visit(whole, self.blocks.wide.first_lanes(self.length - whole), totals)
        return [total.across_lanes(combine) for total in totals]

    def tiles(self, x: Strided, top: Size, body: Callable[[list[Size]], None], height: int = _TILE) -> None:
        """Visit the rows from `top` on, a few at a time."""
        stop = x.layout.shape[0]
        in_tiles(self.writer, top, stop, height, lambda count, first: body([first + i for i in range(count)]))

    def make_normal(self, normal: Strided, row: Strided, start: Size) -> Register:
        """The one that clears a row beyond `start`, with LAPACK's sign. Returns what is left at `start`."""

        def copy(column: Size, mask: Mask, largest: Carried) -> Carried:
            x = select(self.offsets(column, start) > 0, self.get(row, 0, column, mask), 0)
            self.put(normal, 0, column, x, mask)
            return [maximum(abs(x), largest[0])]

        def add_square(column: Size, mask: Mask, total: Carried) -> Carried:
            x = self.get(normal, 0, column, mask) / unit
            return [x.multiply_add(x, total[0])]

        def finish(column: Size, mask: Mask) -> None:
            x = select(self.offsets(column, start).equals(0), head, self.get(normal, 0, column, mask) / unit)
            self.put(normal, 0, column, select(largest.equals(0), 0, x / divisor), mask)

        first = self.spread(self.element(row, 0, start))
        (largest,) = self._totals(0, 1, copy, maximum)
        unit = maximum(largest, abs(first))
        length = square_root((first / unit) * (first / unit) + self._totals(start, 1, add_square)[0])
        length = select(first < 0, -length, length)
        divisor = square_root(length * (head := first / unit + length))
        self.along(start, finish)
        return select(largest.equals(0), first, -length * unit).first(1)

    def products(self, x: Strided, normal: Strided, start: Size, rows: list[Size]) -> Carried:
        """Of each row with a normal that has zeros before `start`."""

        def add(column: Size, mask: Mask, totals: Carried) -> Carried:
            y = self.get(normal, 0, column, mask)
            return [self.get(x, row, column, mask).multiply_add(y, total) for row, total in zip(rows, totals)]

        return self._totals(start, len(rows), add)

    def reflect(self, x: Strided, normal: Strided, start: Size, rows: list[Size]) -> None:
        def subtract(column: Size, mask: Mask) -> None:
            y = -self.get(normal, 0, column, mask)
            olds = [self.get(x, row, column, mask) for row in rows]
            for row, factor, old in zip(rows, factors, olds):
                self.put(x, row, column, factor.multiply_add(y, old), mask)

        factors = self.products(x, normal, start, rows)
        self.along(start, subtract)

    def copy(self, x: Strided, source: Strided) -> None:
        """Unlike a block, x has no room beyond its rows."""
        self.blocks.each(
            source, lambda row, at, mask: self.put(x, row, at, self.get(source, row, at, mask), mask)
        )

    def fill_identity(self, x: Strided) -> None:
        def vector(row: Size, column: Size, mask: Mask) -> None:
            self.put(x, row, column, self.spread(self.offsets(column, row).equals(0)), mask)

        self.blocks.each(x, vector)

    def multiply_out(self, x: Strided, normals: Strided, offset: int) -> None:
        """The first rows of the product of reflections, last first. Normal `k` starts at `k + offset`."""

        def tile(rows: list[Size]) -> None:
            def step(number: Size) -> None:
                k = count - 1 - number
                self.reflect(x, rows_of(normals, k, 1), k + offset, rows)

            count = self.writer.index_op("minsi", rows[-1] + 1 - offset, normals.layout.shape[0])
            self.writer.repeat(0, count, 1, step)

        self.fill_identity(x)
        self.tiles(x, 0, tile)


def _qr(
    scalars: Vectors, operands: Sequence[Strided], results: Results, attrs: Mapping[str, Any]
) -> tuple[int, int]:
    """It works on the transpose. The normals of a panel are all made before they meet the later rows."""
    assert results[1] and results[2]
    rows, count = Rows(scalars, results[1]), results[2].layout.shape[-2]
    writer = rows.writer

    def factor(a: Strided, q: Strided | None, x: Strided, normals: Strided) -> None:
        def reflect(first: Size, stop: Size, tile: list[Size]) -> None:
            writer.repeat(first, stop, 1, lambda k: rows.reflect(x, rows_of(normals, k, 1), k, tile))

        def panel(first: Size) -> None:
            def reduce(k: Size) -> None:
                reflect(first, k, [k])
                rows.assign(x, k, k, rows.make_normal(rows_of(normals, k, 1), rows_of(x, k, 1), k))

            stop = writer.index_op("minsi", first + _PANEL, count)
            writer.repeat(first, stop, 1, reduce)
            rows.tiles(x, stop, partial(reflect, first, stop))

        rows.copy(x, transpose_of(a))
        writer.repeat(0, count, _PANEL, panel)
        if q:
            rows.multiply_out(q, normals, 0)

    return rows.each_matrix([*operands, *results], int(count) * (200 + rows.length * int(count) // 4), factor)


def is_worth_a_kernel(call: Node, fused_rows: int = 1) -> bool:
    """Ordinary kernels are faster for one tiny matrix, since they fuse with their neighbours."""
    *batch, rows, columns = call.args[0].type.shape
    if not (isinstance(rows, int) and isinstance(columns, int)):
        return False
    return rows > fused_rows and estimate(product(batch)) * rows * columns > 16


QR = CustomKernel("qr", partial(is_worth_a_kernel, fused_rows=8), _qr, works_in=(1, 2))
