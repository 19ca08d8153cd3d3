"""Small matrices on a CPU's stack, of which the kernels for large ops are made.

A *block* has room for whole tiles and vectors, so that only loading and storing it must mind the edges.
"""

from collections.abc import Callable
from functools import partial

from compiled_grad.ir.layout import Layout
from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import DType

from ..target import Target
from .custom import Strided
from .elementwise import cast
from .loops import Carried
from .mlir import Register, Writer
from .tiles import turned
from .vectors import Vectors

STACK_BYTES = 108 << 10  # IREE's threads have 128 KiB


def tile_rows(target: Target) -> int:
    """With two vectors in each, they leave a few registers for the operands."""
    return 12 if target.vector_registers >= 32 else 6


def rounded_up(size: int, step: int) -> int:
    return size + -size % step


def matrix_at(x: Strided, *batch: Size) -> Strided:
    return x._replace(layout=Layout(x.layout.shape[-2:], x.layout.strides[-2:], x.address(*batch, 0, 0)))


def rows_of(x: Strided, start: Size, count: Size) -> Strided:
    return x._replace(layout=x.layout.slice(0, start, count))


def columns_of(x: Strided, start: Size, count: Size) -> Strided:
    return x._replace(layout=x.layout.slice(1, start, count))


def corner_of(x: Strided, rows: Size, columns: Size) -> Strided:
    return x._replace(layout=x.layout._replace(shape=(rows, columns)))


def transpose_of(x: Strided) -> Strided:
    return x._replace(layout=x.layout.permute((1, 0)))


class Blocks:
    """Writes code for blocks of one dtype, `width` columns at a time."""

    def __init__(self, writer: Writer, dtype: DType, width: int) -> None:
        self.writer, self.dtype, self.width = writer, dtype, width
        self.wide, self.native = (Vectors(writer, n, 0) for n in (width, writer.target.lanes(dtype)))

    def allocate(self, rows: int, columns: int, dtype: DType | None = None) -> Strided:
        pitch, dtype = rounded_up(columns, self.width), dtype or self.dtype
        return Strided(self.wide.allocate(rows * pitch, dtype), Layout((rows, columns), (pitch, 1)), dtype)

    def constant(self, value: float) -> Register:
        return self.writer.constant(value, self.dtype, self.width)

    def get(self, x: Strided, row: Size, column: Size, mask: Register | None = None) -> Register:
        return self.wide.load(x.memory, x.address(row, column), x.dtype, x.layout.strides[1], mask)

    def put(self, x: Strided, row: Size, column: Size, value: Register, mask: Register | None = None) -> None:
        self.wide.store(
            x.memory, x.address(row, column), cast(value, dtype=x.dtype), x.layout.strides[1], mask
        )

    def update(self, block: Strided, new: Callable[[Size, Size, Register], Register]) -> None:
        """Replace each vector by a function of its row, its column and itself."""

        def vector(column: Size, row: Size) -> None:
            self.put(block, row, column, new(row, column, self.get(block, row, column)))

        rows, columns = block.layout.shape
        self.writer.repeat(
            0, columns, self.width, lambda at: self.writer.repeat(0, rows, 1, partial(vector, at))
        )

    def along(
        self, columns: Size, body: Callable[[Size, Register | None], None], vectors: Vectors | None = None
    ) -> None:
        """Visit the vectors of a row. Only one that sticks out gets a mask."""
        writer, vectors = self.writer, vectors or self.wide
        rest = writer.index_op("remui", columns, vectors.lanes)
        if columns != rest:
            writer.repeat(0, columns - rest, vectors.lanes, lambda column: body(column, None))
        if rest != 0:
            with writer.when(writer.is_below(0, rest)):
                body(columns - rest, vectors.first_lanes(rest))

    def each(self, x: Strided, body: Callable[[Size, Size, Register | None], None]) -> None:
        rows, columns = x.layout.shape
        self.writer.repeat(0, rows, 1, lambda row: self.along(columns, partial(body, row)))

    def fill(self, x: Strided, value: float) -> None:
        self.each(x, lambda row, column, mask: self.put(x, row, column, self.constant(value), mask))

    def load(self, block: Strided, x: Strided) -> Strided:
        """Returns the part of the block that now holds x."""
        self.each(x, lambda row, column, mask: self.put(block, row, column, self.get(x, row, column, mask)))
        return corner_of(block, *x.layout.shape)

    def store(self, x: Strided, block: Strided, adds: bool = False) -> None:
        def vector(row: Size, column: Size, mask: Register | None) -> None:
            value = self.get(block, row, column)
            self.put(x, row, column, value + self.get(x, row, column, mask) if adds else value, mask)

        self.each(x, vector)

    def load_transposed(self, block: Strided, x: Strided) -> Strided:
        """The block needs rows for whole vectors."""
        native, (rows, columns) = self.native, x.layout.shape

        def square(top: Size, column: Size, mask: Register | None) -> None:
            places = (x.address(row, column) for row in self._square_rows(top, rows))
            loaded = (native.load(x.memory, at, x.dtype, x.layout.strides[1], mask) for at in places)
            for number, vector in enumerate(turned([cast(y, dtype=self.dtype) for y in loaded])):
                native.store(block.memory, block.address(column + number, top), vector)

        self.writer.repeat(
            0, rows, native.lanes, lambda top: self.along(columns, partial(square, top), native)
        )
        return corner_of(block, columns, rows)

    def store_transposed(self, x: Strided, block: Strided) -> None:
        native, (rows, columns) = self.native, x.layout.shape

        def square(top: Size, column: Size, mask: Register | None) -> None:
            places = (block.address(column + number, top) for number in range(native.lanes))
            vectors = turned([native.load(block.memory, at, self.dtype) for at in places])
            # Backwards, so that the last row overwrites those that lie beyond it.
            for row, vector in reversed(list(zip(self._square_rows(top, rows), vectors))):
                value = cast(vector, dtype=x.dtype)
                native.store(x.memory, x.address(row, column), value, x.layout.strides[1], mask)

        self.writer.repeat(
            0, rows, native.lanes, lambda top: self.along(columns, partial(square, top), native)
        )

    def _square_rows(self, top: Size, rows: Size) -> list[Size]:
        return [self.writer.index_op("minsi", top + number, rows - 1) for number in range(self.native.lanes)]

    def multiply(self, block: Strided, scalars: Strided, vectors: Strided, adds: bool = False) -> Strided:
        """Of blocks, the first perhaps transposed. A dynamic number of rows is rounded up to tiles."""
        writer, (rows, depth), columns = self.writer, scalars.layout.shape, vectors.layout.shape[1]
        height = tile_rows(writer.target)
        rest = rows % height if isinstance(rows, int) else 0

        def tile(count: int, column: Size, top: Size) -> None:
            def step(at: Size, totals: Carried) -> Carried:
                vector = self.get(vectors, at, column)
                places = (scalars.address(top + number, at) for number in range(count))
                factors = (self.wide.load(scalars.memory, place, self.dtype, stride=0) for place in places)
                return [factor.multiply_add(vector, total) for factor, total in zip(factors, totals)]

            for number, total in enumerate(writer.loop(0, depth, 1, [self.constant(0)] * count, step)):
                row = top + number
                self.put(block, row, column, total + self.get(block, row, column) if adds else total)

        def tiles(column: Size) -> None:
            writer.repeat(0, rows - rest, height, partial(tile, height, column))
            if rest:
                tile(rest, column, rows - rest)

        writer.repeat(0, columns, self.width, tiles)
        return corner_of(block, rows, columns)
