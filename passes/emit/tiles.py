"""CPU kernels that work on a tile of rows by lanes, and the transposes among them.

The tile is computed in registers and put on the stack. A loop over its rows then runs the rest of the
kernel, so that code is emitted once, however large the tile.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, divide, estimate, product
from compiled_grad.ir.types import DType

from .loops import Loop, unravel
from .mlir import Register
from .point import Frame, Index, Point
from .prefetch import prefetch
from .vectors import Memory

_WORTH_CODE, _CACHED = 1 << 14, 1 << 17  # points
_FEWEST_ROWS = 4  # of a square, which then still beats gathers
ROWS = -1  # the axis of a loop over rows


@dataclass
class Rows:
    """One tile's rows. They are numbered through several axes as if those were one."""

    frame: Frame
    axes: Sequence[int]
    count: int
    first: Size
    skipped: Size  # the last tile overlaps the one before it, and finishes only its own rows
    stop: Size  # less than `count` only if a dynamic size ends in the tile

    @classmethod
    def starting_at(cls, frame: Frame, axes: Sequence[int], count: int, wanted: Size) -> "Rows":
        height, index_op = product(frame.nest.shape[a] for a in axes), frame.writer.index_op
        if not isinstance(height, int):
            return cls(frame, axes, count, wanted, 0, index_op("minsi", height - wanted, count))
        first = index_op("minsi", wanted, height - count) if height % count else wanted
        return cls(frame, axes, count, first, wanted - first, count)

    def at(self, index: Index, number: Size) -> Index:
        writer, sizes = self.frame.writer, [self.frame.nest.shape[a] for a in self.axes]
        loops = [Loop(axis, size, 1) for axis, size in zip(self.axes, sizes)]
        if sizes and divide(sizes[-1], self.count)[1] == 0:
            first = unravel(writer, self.first, loops, sizes)
            return index | first | {self.axes[-1]: first[self.axes[-1]] + number}
        if self.stop != self.count:
            number = writer.index_op("minsi", number, self.stop - 1)
        return index | unravel(writer, self.first + number, loops, sizes)


def finish(
    frame: Frame,
    corner: Index,
    rows: Rows,
    tiles: Mapping[Node, Memory],
    place: Size,
    pitch: int,
    first: Size,
    stop: Size,
) -> None:
    """Run the rest of the kernel on the columns from `first` to `stop` of tiles that begin at `place`."""
    axis = frame.axis
    assert axis is not None

    def vector(number: Size, row: Index, column: Size) -> None:
        address, index = place + number * pitch + column, row | {axis: corner[axis] + column}

        def write(frame: Frame) -> None:
            known = {node: frame.load(tile, address, node.type.dtype) for node, tile in tiles.items()}
            Point(frame, index, known).write(frame.nest.writes)

        frame.peeled(index, write)

    def row(number: Size) -> None:
        frame.writer.repeat(first, stop, frame.lanes, partial(vector, number, rows.at(corner, number)))

    frame.writer.repeat(rows.skipped, rows.stop, 1, row)


def transposed(
    frame: Frame, view: Node, corner: Index, sticks_out: bool, dtype: DType, mask: Register | None = None
) -> list[Register]:
    """A square, loaded by columns. The mask says which of its rows exist."""
    axis, count = frame.axis, frame.lanes
    assert axis is not None
    vectors = []
    for lane in range(count):
        column = corner[axis] + lane
        if sticks_out:
            column = frame.writer.index_op("minsi", column, frame.nest.shape[axis] - 1)
        vectors.append(frame.read(view, corner | {axis: column}, dtype, mask=mask))
    return turned(vectors)


def turned(vectors: list[Register]) -> list[Register]:
    """The transpose of a square. Shuffles are cheap within a group of 16 bytes, so groups move whole."""
    count, vectors = len(vectors), list(vectors)
    group, lanes = min(count, 16 // vectors[0].dtype.itemsize), range(count)
    for bit in (count >> shift for shift in range(1, (count // group).bit_length())):
        picks = [[lane + (count - bit) * bool(lane & bit) + up for lane in lanes] for up in (0, bit)]
        for i in (i for i in lanes if not i & bit):
            vectors[i], vectors[i + bit] = [vectors[i].shuffle(vectors[i + bit], pick) for pick in picks]
    half = group // 2
    picks = [[n - n % group + n % group // 2 + n % 2 * count + up for n in lanes] for up in (0, half)]
    for _ in range(group.bit_length() - 1):  # a perfect shuffle for each bit
        vectors = [vectors[i].shuffle(vectors[i + half], x) for i in lanes if not i & half for x in picks]
    return vectors


def lane_totals(vectors: Sequence[Register], join: Callable[[Register, Register], Register]) -> Register:
    """Of a square: each lane combines the lanes of one vector."""
    evens, odds = (list(range(first, 2 * len(vectors), 2)) for first in (0, 1))
    while len(vectors) > 1:
        vectors = [join(x.shuffle(y, evens), x.shuffle(y, odds)) for x, y in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


class Transpose:
    """A kernel some of whose loads are contiguous along `across`, and not along its vectors."""

    def __init__(self, frame: Frame, axis: int, across: int, loads: Sequence[Node]) -> None:
        self.frame, self.axis, self.across = frame, axis, across
        self.rows = min(frame.lanes, int(frame.nest.shape[across]))
        self.tiles = {view: frame.allocate(frame.lanes**2, view.type.dtype) for view in loads}

    def loops(self) -> list[Loop]:
        nest, lanes = self.frame.nest, self.frame.lanes
        axes = sorted(nest.parallel, key=lambda axis: axis == self.axis)
        return [Loop(a, nest.shape[a], lanes if a in (self.axis, self.across) else 1) for a in axes]

    def run(self, index: Index) -> None:
        frame, lanes = self.frame, self.frame.lanes
        rows = Rows.starting_at(frame, [self.across], self.rows, index[self.across])
        mask = frame.first_lanes(self.rows) if self.rows < lanes else None
        sticks_out = divide(frame.nest.shape[self.axis], lanes)[1] != 0
        for view, tile in self.tiles.items():
            way = int(frame.nest.strides[view][self.across])
            corner = rows.at(index, 0 if way == 1 else self.rows - 1)
            square = transposed(frame, view, corner, sticks_out, view.type.dtype, mask)
            for number, x in enumerate(square[: self.rows][::way]):
                frame.store(tile, number * lanes, x)
        if frame.nest.points > _CACHED:
            frame.writer.repeat(0, lanes, 1, partial(self._prefetch, rows.at(index, 0)))
        finish(frame, index, rows, self.tiles, 0, lanes, 0, lanes)

    def _prefetch(self, corner: Index, number: Size) -> None:
        """A tile goes along more lines at once than a core follows by itself."""
        frame = self.frame
        later = corner | {self.axis: corner[self.axis] + 2 * frame.lanes}
        for view in frame.regions():
            axis = self.axis if view in self.tiles else self.across
            if frame.nest.strides[view][axis] != 0:
                prefetch(frame, view, later | {axis: later[axis] + number})


def choose_transpose(frame: Frame) -> Transpose | None:
    nest, axis = frame.nest, frame.axis
    if axis is None or nest.serial or nest.indices:
        return None
    targets = [write.args[0] for write in nest.writes]
    strided = [v for v, row in nest.strides.items() if row[axis] not in (0, 1) and v.args[0].op != "iota"]
    for across in sorted({*nest.parallel} - {axis}, key=lambda a: (estimate(nest.shape[a]) < frame.lanes, a)):
        loads = [view for view in strided if nest.strides[view][across] in (1, -1) and view not in targets]
        fewest = min(frame.lanes, _FEWEST_ROWS) if nest.points > _WORTH_CODE else frame.lanes
        if loads and isinstance(size := nest.shape[across], int) and size >= fewest:
            return Transpose(frame, axis, across, loads)
    return None
