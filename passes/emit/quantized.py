"""Products with a quantized matrix on the CPU. Its weights are decoded in registers, or a block at a time."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate
from compiled_grad.ir.types import float32, int32

from ..quantized import GROUP, HALF, is_packed
from ..target import CustomKernel
from .blocks import Blocks, columns_of, corner_of, rows_of
from .custom import Strided
from .elementwise import cast
from .loops import Carried, Loop, share
from .mlir import Register
from .point import Index
from .prefetch import prefetch_line
from .vectors import Vectors

_FEW = 6  # rows of x, which are not worth storing a decoded block for
_TOGETHER = 4  # rows of weights, whose dot products share the loads of x
_AHEAD = 2  # tiles of that many rows, that are fetched early
_HEIGHT, _WIDTH, _DEPTH = 132, 64, 64  # of a block


class _Product:
    """A task computes a block of the result."""

    def __init__(
        self, scalars: Vectors, operands: Sequence[Strided], result: Strided, transposed: bool
    ) -> None:
        (self.x, self.codes, self.scales), self.result, self.transposed = operands, result, transposed
        self.writer = writer = scalars.writer
        self.halves, self.blocks = (
            Vectors(writer, HALF, 0),
            Blocks(writer, float32, 2 * writer.target.lanes(float32)),
        )
        self.is_packed = is_packed(self.codes.layout.shape, self.scales.layout.shape)
        count = result.layout.shape[0]
        self.is_few = isinstance(count, int) and count <= _FEW
        # For few rows, small tasks keep the cores even, and long stretches of each row keep the memory busy.
        self.width, self.depth = (_WIDTH, _DEPTH) if not self.is_few else (16, 0) if transposed else (128, 32)
        self.height = min(count + -count % 12, _HEIGHT) if isinstance(count, int) else _HEIGHT
        if self.depth:
            self.inputs, self.sums = (self.blocks.allocate(self.height, n) for n in (self.depth, self.width))
            self.panel, self.decoded = (self.blocks.allocate(self.depth, self.width) for _ in range(2))

    def run(self) -> tuple[int, int]:
        count, columns = self.result.layout.shape
        weights = math.prod(map(estimate, self.scales.layout.shape)) * GROUP
        cycles = weights * (estimate(count) + 3) // self.blocks.width
        loops = [Loop(0, count, self.height), Loop(1, columns, self.width)]
        return share(self.writer, loops, cycles, self._task), cycles

    def _task(self, corner: Index) -> None:
        writer, (count, columns) = self.writer, self.result.layout.shape
        height = count if self.is_few else writer.index_op("minsi", count - corner[0], self.height)
        width = writer.index_op("minsi", columns - corner[1], self.width)
        x, result = rows_of(self.x, corner[0], height), rows_of(self.result, corner[0], height)
        dots, blocks = (partial(way, x, result, corner[1], width) for way in (self._dots, self._blocks))
        if self.transposed and not isinstance(count, int):
            writer.branch(writer.is_below(_FEW, height), blocks, dots)
        else:
            (blocks if self.depth else dots)()

    def _group(self, row: Size, group: Size) -> tuple[list[Register], Register]:
        """The codes of each half, and the scale, as floats."""
        codes, scales, size = self.codes, self.scales, HALF if self.is_packed else GROUP
        places = (codes.address(row, group * size + at) for at in range(0, size, HALF))
        loaded = (self.halves.load(codes.memory, at, codes.dtype, codes.layout.strides[1]) for at in places)
        halves = [cast(x, dtype=int32) for x in loaded]
        if self.is_packed:
            halves = [halves[0] << 28 >> 28, halves[0] >> 4]
        scale = Vectors(self.writer, 1, 0).load(scales.memory, scales.address(row, group), scales.dtype)
        return [cast(x, dtype=float32) for x in halves], cast(scale, dtype=float32).broadcast(HALF)

    def _dots(self, x: Strided, result: Strided, first: Size, width: Size) -> None:
        writer, groups = self.writer, self.scales.layout.shape[1]
        bytes_in_a_step = _TOGETHER * (HALF if self.is_packed else GROUP)

        def tile(start: Size, number: Size) -> None:
            rows = [writer.index_op("minsi", start + n, first + width - 1) for n in range(_TOGETHER)]

            def step(group: Size, totals: Carried) -> Carried:
                later = start + _AHEAD * _TOGETHER  # its rows are fetched in the order in which they lie
                for line in range(0, bytes_in_a_step, 64):
                    place = self.codes.address(later, 0) + group * bytes_in_a_step + line
                    prefetch_line(writer, self.codes.memory, place, level=1)
                prefetch_line(
                    writer, self.scales.memory, self.scales.address(later, 0) + group * _TOGETHER, level=1
                )
                places = (x.address(number, group * GROUP + at) for at in (0, HALF))
                low, high = (self.halves.load(x.memory, at, float32, x.layout.strides[1]) for at in places)
                decoded = (self._group(row, group) for row in rows)
                return [
                    codes[1].multiply_add(high, codes[0] * low).multiply_add(scale, total)
                    for (codes, scale), total in zip(decoded, totals)
                ]

            zeros = [writer.constant(0, float32, HALF)] * _TOGETHER
            for row, total in zip(rows, writer.loop(0, groups, 1, zeros, step)):
                self.halves.store(result.memory, result.address(number, row), _across_lanes(total), stride=0)

        def tiles(start: Size) -> None:
            writer.repeat(0, x.layout.shape[0], 1, partial(tile, start))

        writer.repeat(first, first + width, _TOGETHER, tiles)

    def _blocks(self, x: Strided, result: Strided, first: Size, width: Size) -> None:
        blocks, (height, depth) = self.blocks, x.layout.shape

        def slab(start: Size) -> None:
            length = self.writer.index_op("minsi", depth - start, self.depth)
            if self.transposed:
                decoded = self._decode(corner_of(self.decoded, width, length), first, start)
                panel = blocks.load_transposed(self.panel, decoded)
            else:
                panel = self._decode(corner_of(self.panel, length, width), start, first)
            blocks.multiply(
                self.sums, blocks.load(self.inputs, columns_of(x, start, length)), panel, adds=True
            )

        blocks.fill(corner_of(self.sums, height, self.width), 0)
        self.writer.repeat(0, depth, self.depth, slab)
        blocks.store(columns_of(result, first, width), self.sums)

    def _decode(self, block: Strided, top: Size, left: Size) -> Strided:
        """Fill the block with the weights from that corner on, and fetch those of the next slab."""
        writer, (rows, columns) = self.writer, block.layout.shape

        def group(row: Size, column: Size) -> None:
            number = writer.index_op("divui", left + column, GROUP)
            down, along = (0, self.depth // GROUP) if self.transposed else (self.depth, 0)
            for x, size in ((self.codes, HALF if self.is_packed else GROUP), (self.scales, 1)):
                prefetch_line(writer, x.memory, x.address(top + row + down, (number + along) * size))
            halves, scale = self._group(top + row, number)
            for at, codes in zip((0, HALF), halves):
                self.halves.store(block.memory, block.address(row, column + at), codes * scale)

        writer.repeat(0, rows, 1, lambda row: writer.repeat(0, columns, GROUP, partial(group, row)))
        return block


def _across_lanes(x: Register) -> Register:
    """Their sum, in the first."""
    while x.lanes > 2:
        x = x.shuffle(x, list(range(x.lanes // 2))) + x.shuffle(x, list(range(x.lanes // 2, x.lanes)))
    return x + x.shuffle(x, [1, 0])


def _accepts(call: Node) -> bool:
    return call.args[0].type.dtype is float32


def _emit(
    scalars: Vectors, operands: Sequence[Strided], results: Sequence[Strided], attrs: Mapping[str, Any]
) -> tuple[int, int]:
    return _Product(scalars, operands, results[0], attrs["transposed"]).run()


QUANTIZED_PRODUCT = CustomKernel("quantized_product", _accepts, _emit)
