"""CPU kernels that work on a tile of rows by lanes, and the transposes among them.

The tile is computed in registers and put on the stack. A loop over its rows then runs the rest of the
kernel, so that code is emitted once, however large the tile.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, divide

from .loops import Carried, Loop
from .mlir import Register
from .point import Frame, Index, Point


@dataclass
class Rows:
    """One tile's place. The last tile overlaps the one before it, and finishes only its own rows."""

    axis: int | None
    count: int
    first: Size = 0
    skipped: Size = 0
    limit: Size | None = None  # the axis's size, if it may be less than a tile's

    def at(self, index: Index, number: Size) -> Index:
        return index if self.axis is None else index | {self.axis: self.first + number}


class Tiling:
    """A subclass fills the tile with the values of `nodes`. It is `columns` wide, a multiple of the lanes."""

    def __init__(
        self, frame: Frame, row_axis: int | None, rows: int, columns: int, nodes: Sequence[Node]
    ) -> None:
        assert frame.axis is not None
        self.frame, self.axis, self.row_axis, self.rows, self.columns = (
            frame,
            frame.axis,
            row_axis,
            rows,
            columns,
        )
        self.spared = 0  # the rows that the last tile leaves out, if that is worth code of its own
        # Each row has room on its left for a last vector that is moved back to end with the axis.
        self._tiles = {node: frame.allocate(2 * rows * columns, node.type.dtype) for node in nodes}

    def loops(self) -> list[Loop]:
        axes = sorted(self.frame.nest.parallel, key=lambda axis: axis == self.axis)
        return [(axis, self.step(axis)) for axis in axes]

    def step(self, axis: int) -> int:
        return self.columns if axis == self.axis else self.rows if axis == self.row_axis else 1

    def fill(self, node: Node, rows: dict[int, Index]) -> Iterable[tuple[int, Size, Register]]:
        """Vectors, each with its row and its first column in the tile. `rows` has each row's first point."""
        raise NotImplementedError

    def run(self, index: Index) -> None:
        self.tile(index, self.place(index))

    def place(self, index: Index) -> Rows:
        if self.row_axis is None:
            return Rows(None, 1)
        size, wanted = self.frame.nest.shape[self.row_axis], index[self.row_axis]
        if not isinstance(size, int):
            return Rows(self.row_axis, self.rows, wanted, 0, size)
        first = self.frame.writer.index_op("minsi", wanted, size - self.rows) if size % self.rows else wanted
        return Rows(self.row_axis, self.rows, first, wanted - first)

    def tile(self, index: Index, rows: Rows) -> None:
        frame, writer = self.frame, self.frame.writer
        count = (
            rows.count
            if rows.limit is None
            else writer.index_op("minsi", rows.limit - rows.first, rows.count)
        )

        def fill(numbers: range) -> None:
            kept = {n: n if rows.limit is None else writer.index_op("minsi", n, count - 1) for n in numbers}
            for node, tile in self._tiles.items():
                for number, column, x in self.fill(node, {n: rows.at(index, row) for n, row in kept.items()}):
                    frame.store(tile, self._address(number, column), x)

        if self.spared:
            is_last = frame.integer(rows.skipped).differs(0)
            writer.branch(
                is_last, lambda: fill(range(self.spared, rows.count)), lambda: fill(range(rows.count))
            )
        else:
            fill(range(rows.count))
        first, size = index[self.axis], frame.nest.shape[self.axis]
        whole = divide(size, self.columns)[1] == 0 or self.columns == frame.lanes
        width = self.columns if whole else writer.index_op("minsi", size - first, self.columns)

        def finish(number: Size, column: Size) -> Carried:
            address = self._address(number, column)
            known = {node: frame.load(tile, address, node.type.dtype) for node, tile in self._tiles.items()}
            Point(frame, rows.at(index, number) | {self.axis: first + column}, known).write(frame.nest.writes)
            return ()

        def finish_row(number: Size, _: Carried) -> Carried:
            return writer.loop(0, width, frame.lanes, (), lambda column, _: finish(number, column))

        writer.loop(rows.skipped, count, 1, (), finish_row)

    def _address(self, row: Size, column: Size) -> Size:
        return (2 * row + 1) * self.columns + column


class Transpose(Tiling):
    def fill(self, node: Node, rows: dict[int, Index]) -> Iterable[tuple[int, Size, Register]]:
        """Load the tile by columns, and turn it with one perfect shuffle for each bit of its size."""
        frame = self.frame
        size, count = frame.nest.shape[self.axis], frame.lanes
        vectors: list[Register] = []
        for lane in range(count):
            column = rows[0][self.axis] + lane
            if not isinstance(size, int) or size % count:
                column = frame.writer.index_op("minsi", column, size - 1)
            address = frame.address(node, rows[0] | {self.axis: column})
            vectors.append(frame.load(frame.memories[node.args[0]], address, node.type.dtype))
        half = count // 2
        picks = [[start + lane // 2 + lane % 2 * count for lane in range(count)] for start in (0, half)]
        for _ in range(count.bit_length() - 1):
            vectors = [vectors[i].shuffle(vectors[i + half], pick) for i in range(half) for pick in picks]
        return [(number, 0, x) for number, x in enumerate(vectors)]


def choose_transpose(frame: Frame) -> Tiling | None:
    nest, axis = frame.nest, frame.axis
    if axis is None or nest.serial or nest.indices:
        return None
    targets = [write.args[0] for write in nest.writes]
    strided = [v for v, row in nest.strides.items() if row[axis] not in (0, 1) and v.args[0].op != "iota"]
    for across in nest.parallel:
        loads = [view for view in strided if nest.strides[view][across] == 1 and view not in targets]
        if loads and isinstance(size := nest.shape[across], int) and size >= frame.lanes:
            return Transpose(frame, across, frame.lanes, frame.lanes, loads)
    return None
