"""CPU kernels that work on a tile of rows by lanes: contractions and transposes.

Both compute the tile in registers and put it on the stack. A loop over its rows then runs the rest of
the kernel, so that code is emitted once, however large the tile.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate

from ..target import Target
from .loops import Carried, Loop, accumulate
from .mlir import Register, element_type
from .nest import Nest
from .point import Frame, Index, Memory, Point

_LONGEST_PRODUCT = 512
_CACHED_BYTES = 512 << 10  # what surely stays in a core's second-level cache


@dataclass
class Tiling:
    axis: int  # of the lanes
    lanes: int
    row_axis: int | None
    rows: int
    nodes: list[Node]  # whose values the tile holds
    fill: Callable[[Frame, Node, Sequence[Index]], Carried]  # given the first point of each row
    columns_first: bool = False

    def loops(self, nest: Nest) -> list[Loop]:
        outer = [(a, self.rows if a == self.row_axis else 1) for a in nest.parallel if a != self.axis]
        if not self.columns_first:
            return [*outer, (self.axis, self.lanes)]
        shared = sum(nest.strides[self.nodes[0].args[1]][a] != 0 for a, _ in outer)
        return [*outer[:shared], (self.axis, self.lanes), *outer[shared:]]

    def allocate(self, frame: Frame) -> dict[Node, Memory]:
        types = {
            n: f"memref<{self.rows * self.lanes}x{element_type(n.type.dtype, True)}>" for n in self.nodes
        }
        return {
            n: Memory(frame.writer.effect(f"memref.alloca() alignment = 64 : {t}"), t)
            for n, t in types.items()
        }

    def run(self, frame: Frame, tiles: Mapping[Node, Memory], index: Index) -> None:
        writer, row_axis = frame.writer, self.row_axis
        first: Size = 0
        skipped: Size = 0
        if row_axis is not None:
            size = frame.nest.shape[row_axis]
            first = index[row_axis]
            if isinstance(size, int) and size % self.rows:  # the last tile overlaps the one before it
                first = writer.index_op("minsi", first, size - self.rows)
                skipped = index[row_axis] - first

        def row(number: Size) -> Index:
            return index if row_axis is None else index | {row_axis: first + number}

        rows = [row(number) for number in range(self.rows)]
        if row_axis is not None and not isinstance(size, int):  # there may be fewer rows than a tile has
            rows = [at | {row_axis: writer.index_op("minsi", at[row_axis], size - 1)} for at in rows]
        for node, tile in tiles.items():
            for number, x in enumerate(self.fill(frame, node, rows)):
                frame.store(tile, number * self.lanes, x)

        def finish(number: Size, _: Carried) -> Carried:
            known = {
                node: frame.load(tile, number * self.lanes, node.type.dtype) for node, tile in tiles.items()
            }
            Point(frame, row(number), known).write(frame.nest.writes)
            return ()

        known_rows = row_axis is None or isinstance(size, int)
        writer.loop(
            skipped,
            self.rows if known_rows else writer.index_op("minsi", size - first, self.rows),
            1,
            (),
            finish,
        )


def choose_tiling(nest: Nest, target: Target, axis: int | None, lanes: int) -> Tiling | None:
    if products := [node for node in nest.reductions if node.op == "contract"]:
        return _product_tiling(nest, target, products[0])
    if axis is None or nest.serial or nest.indices:
        return None
    targets = [write.args[0] for write in nest.writes]
    strided = [v for v, row in nest.strides.items() if row[axis] not in (0, 1) and v.args[0].op != "iota"]
    for across in nest.parallel:
        loads = [view for view in strided if nest.strides[view][across] == 1 and view not in targets]
        if loads and isinstance(size := nest.shape[across], int) and size >= lanes:
            return Tiling(axis, lanes, across, lanes, loads, _transposed)
    return None


def _product_tiling(nest: Nest, target: Target, product: Node) -> Tiling | None:
    """`choose_layouts` has made the last axis contiguous in the second operand, and absent from the first."""
    scalars, vectors = (nest.strides[arg] for arg in product.args)
    axis, native = len(nest.shape) - 1, target.lanes(product.type.dtype)
    if axis not in nest.parallel or scalars[axis] != 0:
        return None
    columns = estimate(nest.shape[axis])

    def speed(choice: tuple[int | None, int, int]) -> float:
        row_axis, rows, width = choice
        height = 1 if row_axis is None else estimate(nest.shape[row_axis])
        used = columns / _round_up(columns, width * native) * height / _round_up(height, rows)
        # Eight chains keep both multipliers busy; each load costs a little, and a vector's more.
        return used * min(1, rows * width / 8) / (1 + (rows + 3 * width) / (rows * width) / 4)

    choices: list[tuple[int | None, int, int]] = [(None, 1, width) for width in (1, 2, 4, 8)]
    for row_axis in (a for a in reversed(nest.parallel[:-1]) if vectors[a] == 0):
        for width in (1, 2, 4):
            most = min((target.vector_registers - 2 - width) // width, 12, estimate(nest.shape[row_axis]))
            choices += [(row_axis, rows, width) for rows in range(most, 1, -1)]
    row_axis_, rows, width = max(choices, key=speed)
    depth = math.prod(estimate(nest.shape[a]) for a in nest.serial)
    large = depth * columns * product.type.dtype.itemsize > _CACHED_BYTES
    return Tiling(axis, width * native, row_axis_, rows, [product], _product, large)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _product(frame: Frame, product: Node, rows: Sequence[Index]) -> Carried:
    scalars, vectors = product.args

    def step(depth: Index, totals: Carried) -> Carried:
        shared = Point(frame, rows[0] | depth)[vectors]
        return [
            Point(frame, row | depth)[scalars].multiply_add(shared, total) for row, total in zip(rows, totals)
        ]

    start = [frame.writer.constant(0, product.type.dtype, frame.lanes)] * len(rows)
    return accumulate(frame, {}, start, step, lambda a, b: [x + y for x, y in zip(a, b)], _LONGEST_PRODUCT)


def _transposed(frame: Frame, view: Node, rows: Sequence[Index]) -> Carried:
    """Load the tile by columns, and turn it with one perfect shuffle for each bit of its size."""
    assert frame.axis is not None
    size, count = frame.nest.shape[frame.axis], frame.lanes
    vectors: list[Register] = []
    for lane in range(count):
        column = rows[0][frame.axis] + lane
        if not isinstance(size, int) or size % count:
            column = frame.writer.index_op("minsi", column, size - 1)
        address = frame.address(view, rows[0] | {frame.axis: column})
        vectors.append(frame.load(frame.memories[view.args[0]], address, view.type.dtype))
    half = count // 2
    picks = [[start + lane // 2 + lane % 2 * count for lane in range(count)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        vectors = [vectors[i].shuffle(vectors[i + half], pick) for i in range(half) for pick in picks]
    return vectors
