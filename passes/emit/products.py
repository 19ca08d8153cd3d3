"""Contractions on the CPU: a tile of sums, each row a scalar of one operand times vectors of the other.

`choose_layouts` has made the last axis contiguous in the vectors' operand, and absent from the scalars'.
A tile's scalars stay in the first-level cache while it moves across a block of columns, and that block's
vectors stay in the second while the rows move down.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate

from ..target import Target
from .loops import Carried, Loop, accumulate
from .mlir import Register
from .nest import Nest
from .point import Frame, Index, Memory, Point
from .tiles import Rows, Tiling

_LONGEST_PRODUCT = 512
_MOST_PACKED_BYTES = 24 << 10
_FEWEST_TASKS = 16  # for the cores to share
_WORTH_CODE = 500_000  # multiplications
_LINE_BYTES = 64


class Product(Tiling):
    def __init__(
        self, frame: Frame, row_axis: int | None, rows: int, columns: int, product: Node, target: Target
    ) -> None:
        super().__init__(frame, row_axis, rows, columns, [product])
        self._native = replace(frame, lanes=target.lanes(product.type.dtype))
        nest, self._dtype = frame.nest, product.type.dtype
        self._scalars, self._vectors = product.args
        scalars, vectors = (nest.strides[arg] for arg in product.args)
        # Axes that both operands have come first, then those of the vectors, then those of the scalars.
        self._axes = sorted(nest.parallel, key=lambda a: (scalars[a] == 0) + 2 * (vectors[a] == 0))
        self._across = next((a for a in reversed(self._axes) if scalars[a] == 0 and self._trips(a) > 1), None)
        depth = math.prod(estimate(nest.shape[a]) for a in nest.serial)
        self._block = 1
        if self._across is not None:
            others = math.prod(self._trips(a) for a in self._axes if a != self._across)
            fitting = max(target.cached_bytes // (depth * columns * self._dtype.itemsize), 1)
            blocks = max(math.ceil(self._trips(self._across) / fitting), _FEWEST_TASKS // others)
            self._block = math.ceil(self._trips(self._across) / blocks)
        self._packed: Memory | None = None
        # Scalars that lie a whole row apart would fight over a few cache sets.
        strided = row_axis is not None and scalars[row_axis] == 1 and len(nest.serial) == 1
        known = all(isinstance(size, int) for size in nest.shape)
        if (
            strided
            and known
            and self._block >= 4
            and 32 < depth * rows <= _MOST_PACKED_BYTES // self._dtype.itemsize
        ):
            self._packed = frame.allocate(depth * rows, self._dtype)
        self._depth = depth
        if row_axis is not None and isinstance(height := nest.shape[row_axis], int):
            self.spared = -height % rows if (-height % rows) * nest.points / height > _WORTH_CODE else 0

    def _trips(self, axis: int) -> int:
        return math.ceil(estimate(self.frame.nest.shape[axis]) / self.step(axis))

    def loops(self) -> list[Loop]:
        return [(a, self.step(a) * (self._block if a == self._across else 1)) for a in self._axes]

    def run(self, index: Index) -> None:
        frame, rows, across = self.frame, self.place(index), self._across
        if self._packed:
            self._pack(rows.at(index, 0), self._packed)
        if across is None:
            return self.tile(index, rows)

        def column(position: Size, _: Carried) -> Carried:
            self.tile(index | {across: position}, rows)
            return ()

        stop = frame.writer.index_op(
            "minsi", index[across] + self._block * self.step(across), frame.nest.shape[across]
        )
        frame.writer.loop(index[across], stop, self.step(across), (), column)

    def _pack(self, first: Index, packed: Memory) -> None:
        narrow, (axis,) = replace(self.frame, lanes=self.rows), self.frame.nest.serial

        def copy(depth: Size, _: Carried) -> Carried:
            address = narrow.address(self._scalars, first | {axis: depth})
            narrow.store(
                packed,
                depth * self.rows,
                narrow.load(narrow.memories[self._scalars.args[0]], address, self._dtype),
            )
            return ()

        narrow.writer.loop(0, self._depth, 1, (), copy)

    def tile(self, index: Index, rows: Rows) -> None:
        if self._depth >= 32 and rows.limit is None:
            self._prefetch([rows.at(index, number) for number in range(rows.count)])
        super().tile(index, rows)

    def _prefetch(self, rows: Sequence[Index]) -> None:
        """What the epilogue will read and write arrives while the product is computed."""
        frame = self.frame
        views = {
            (view.args[0], tuple(strides), frame.offsets[view]): view
            for view, strides in frame.nest.strides.items()
        }
        for (base, strides, _), view in views.items():
            spans_rows = self.row_axis is not None and strides[self.row_axis] != 0
            if (
                view not in (self._scalars, self._vectors)
                and base in frame.memories
                and strides[-1] == 1
                and spans_rows
            ):
                for row in rows:
                    for lane in range(0, self.columns, _LINE_BYTES // view.type.dtype.itemsize):
                        frame.prefetch(frame.memories[base], frame.address(view, row) + lane)

    def fill(self, node: Node, rows: dict[int, Index]) -> Iterable[tuple[int, Size, Register]]:
        frame, corner = self._native, rows[min(rows)]
        first = corner[self.axis]
        size, memory = frame.nest.shape[self.axis], frame.memories[self._vectors.args[0]]
        starts = [first + lane for lane in range(0, self.columns, frame.lanes)]
        is_long = isinstance(size, int) and size >= frame.lanes
        if is_long and int(size) % self.columns:  # a mask would take registers that the tile needs
            starts = [frame.writer.index_op("minsi", start, size - frame.lanes) for start in starts]
        masks = [None if is_long else Point(frame, {self.axis: start}).mask for start in starts]

        def step(depth: Index, totals: Carried) -> Carried:
            addresses = (
                frame.address(self._vectors, corner | depth | {self.axis: start}) for start in starts
            )
            vectors = [
                frame.load(memory, address, self._dtype, mask=mask) for address, mask in zip(addresses, masks)
            ]
            old = iter(totals)
            scalars = (self._scalar(number, row | depth) for number, row in rows.items())
            return [scalar.multiply_add(vector, next(old)) for scalar in scalars for vector in vectors]

        zeros = [frame.writer.constant(0, self._dtype, frame.lanes)] * (len(rows) * len(starts))
        totals = accumulate(
            frame, {}, zeros, step, lambda a, b: [x + y for x, y in zip(a, b)], _LONGEST_PRODUCT
        )
        places = itertools.product(rows, starts)
        return [(number, start - first, total) for (number, start), total in zip(places, totals)]

    def _scalar(self, row: int, index: Index) -> Register:
        frame = self._native
        if self._packed:
            return frame.load(
                self._packed, index[frame.nest.serial[0]] * self.rows + row, self._dtype, stride=0
            )
        return frame.load(
            frame.memories[self._scalars.args[0]], frame.address(self._scalars, index), self._dtype, stride=0
        )


def choose_product(frame: Frame, product: Node, target: Target) -> Tiling | None:
    nest = frame.nest
    axis, native = len(nest.shape) - 1, target.lanes(product.type.dtype)
    if axis not in nest.parallel or [nest.strides[arg][axis] for arg in product.args] != [0, 1]:
        return None
    row_axis, rows, width = _best_tile(nest, product, target)
    frame.axis, frame.lanes = axis, native * math.gcd(width, 2)
    return Product(frame, row_axis, rows, width * native, product, target)


def _best_tile(nest: Nest, product: Node, target: Target) -> tuple[int | None, int, int]:
    """The axis of the rows, their number, and the vectors in each."""
    columns, native = estimate(nest.shape[-1]), target.lanes(product.type.dtype)

    def speed(choice: tuple[int | None, int, int]) -> float:
        row_axis, rows, width = choice
        height = 1 if row_axis is None else estimate(nest.shape[row_axis])
        used = columns / _round_up(columns, width * native) * height / _round_up(height, rows)
        # Ten chains keep both multipliers busy; each load costs a little, and a vector's more.
        return (
            used
            * min(1, (rows * width + 10) / 20, rows * width / 8)
            / (1 + (rows + 3 * width) / (rows * width) / 4)
        )

    choices: list[tuple[int | None, int, int]] = [(None, 1, width) for width in (1, 2, 4, 8)]
    for row_axis in (a for a in reversed(nest.parallel[:-1]) if nest.strides[product.args[1]][a] == 0):
        for width in (1, 2, 3, 4):
            most = min((target.vector_registers - 1 - width) // width, 12, estimate(nest.shape[row_axis]))
            choices += [(row_axis, rows, width) for rows in range(most, 1, -1)]
    return max(choices, key=speed)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
