"""Products with a quantized matrix on the CPU. Its weights are decoded in registers, or a block at a time."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from operator import add
from typing import Any

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate
from compiled_grad.ir.types import float32, int32

from ..quantized import GROUP, HALF, is_packed
from ..target import CustomKernel
from .blocks import Blocks, columns_of, corner_of, rounded_up, rows_of
from .custom import Strided
from .elementwise import cast
from .loops import Carried, Loop, share
from .mlir import Register
from .point import Index
from .prefetch import LINE_BYTES, prefetch_line
from .vectors import Vectors

_FEW = 6  # rows of x, which are not worth storing a decoded block for
_TOGETHER = 4  # rows of weights, whose dot products share the loads of x
_AHEAD = 2  # tiles of that many rows, that are fetched early
_STREAMS = 32  # rows of weights that are added up at a time
_HEIGHT, _WIDTH, _DEPTH = 132, 64, 64  # of a block


class _Product:
    """A task computes a block of the result."""

    def __init__(
        self, scalars: Vectors, operands: Sequence[Strided], result: Strided, transposed: bool
    ) -> None:
        (self.x, self.codes, self.scales), self.result, self.transposed = operands, result, transposed
        self.scalars, self.writer = scalars, scalars.writer
        self.blocks = Blocks(self.writer, float32, 2 * self.writer.target.lanes(float32))
        self.group_bytes = HALF if is_packed(self.codes.layout.shape, self.scales.layout.shape) else GROUP
        count = result.layout.shape[0]
        self.is_few = isinstance(count, int) and count <= _FEW
        # For few rows, small tasks keep the cores even, but each must read long stretches of memory.
        self.width = _WIDTH if not self.is_few else 16 if transposed else 256
        self.height = min(rounded_up(count, 12), _HEIGHT) if isinstance(count, int) else _HEIGHT
        self.sums = self.blocks.allocate(self.height, self.width)
        if not self.is_few:
            self.inputs = self.blocks.allocate(self.height, _DEPTH)
            self.panel, self.decoded = (self.blocks.allocate(_DEPTH, _WIDTH) for _ in range(2))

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
        ways = self._dots if self.transposed else self._rows, self._blocks
        few, many = (partial(way, x, result, corner[1], width) for way in ways)
        if isinstance(count, int):
            (few if self.is_few else many)()
        else:
            writer.branch(writer.is_below(_FEW, height), many, few)

    def _group(self, row: Size, group: Size) -> tuple[list[Register], Register]:
        """Its codes, in vectors, and its scale. All are floats."""
        codes, scales, size, vectors = self.codes, self.scales, self.group_bytes, self.blocks.native
        places = (codes.address(row, group * size + at) for at in range(0, size, vectors.lanes))
        loaded = (vectors.load(codes.memory, at, codes.dtype, codes.layout.strides[1]) for at in places)
        numbers = [cast(x, dtype=int32) for x in loaded]
        if size < GROUP:
            numbers = [_low_half(x) for x in numbers] + [x >> 4 for x in numbers]
        scale = self.scalars.load(scales.memory, scales.address(row, group), scales.dtype)
        return [cast(x, dtype=float32) for x in numbers], cast(scale, dtype=float32).broadcast(vectors.lanes)

    def _dots(self, x: Strided, result: Strided, first: Size, width: Size) -> None:
        writer, vectors, groups = self.writer, self.blocks.native, self.scales.layout.shape[1]

        def tile(start: Size, number: Size) -> None:
            rows = [writer.index_op("minsi", start + n, first + width - 1) for n in range(_TOGETHER)]

            def step(group: Size, totals: Carried) -> Carried:
                for matrix, size in ((self.codes, self.group_bytes), (self.scales, 1)):
                    # A later tile's rows are fetched in the order in which they lie.
                    later = matrix.address(start + _AHEAD * _TOGETHER, group * _TOGETHER * size)
                    for line in range(0, _TOGETHER * size, LINE_BYTES):
                        prefetch_line(writer, matrix.memory, later + line, level=1)
                places = (x.address(number, group * GROUP + at) for at in range(0, GROUP, vectors.lanes))
                inputs = [vectors.load(x.memory, at, float32, x.layout.strides[1]) for at in places]
                decoded = (self._group(row, group) for row in rows)
                return [
                    _dot(codes, inputs).multiply_add(scale, y) for (codes, scale), y in zip(decoded, totals)
                ]

            zeros = [writer.constant(0, float32, vectors.lanes)] * _TOGETHER
            for row, total in zip(rows, writer.loop(0, groups, 1, zeros, step)):
                vectors.store(result.memory, result.address(number, row), total.across_lanes(add), stride=0)

        def tiles(start: Size) -> None:
            writer.repeat(0, x.layout.shape[0], 1, partial(tile, start))

        writer.repeat(first, first + width, _TOGETHER, tiles)

    def _rows(self, x: Strided, result: Strided, first: Size, width: Size) -> None:
        """Add up multiples of the rows of weights, a few rows side by side."""
        writer, vectors, (height, depth) = self.writer, self.blocks.native, x.layout.shape

        def group(start: Size, column: Size, number: Size) -> None:
            def step(row: Size, totals: Carried) -> Carried:
                position = writer.index_op("divui", first + column, GROUP)
                self._prefetch(row + _STREAMS, position)
                codes, scale = self._group(row, position)
                factor = scale * vectors.load(x.memory, x.address(number, row), float32, stride=0)
                return [code.multiply_add(factor, total) for code, total in zip(codes, totals)]

            places = [self.sums.address(number, column + at) for at in range(0, GROUP, vectors.lanes)]
            zeros = [writer.constant(0, float32, vectors.lanes)] * len(places)
            stop = writer.index_op("minsi", start + _STREAMS, depth)
            for at, total in zip(places, writer.loop(start, stop, 1, zeros, step)):
                vectors.store(self.sums.memory, at, total + vectors.load(self.sums.memory, at, float32))

        def slab(start: Size) -> None:
            writer.repeat(0, width, GROUP, lambda at: writer.repeat(0, height, 1, partial(group, start, at)))

        self.blocks.fill(corner_of(self.sums, height, self.width), 0)
        writer.repeat(0, depth, _STREAMS, slab)
        self.blocks.store(columns_of(result, first, width), self.sums)

    def _prefetch(self, row: Size, group: Size) -> None:
        for matrix, size in ((self.codes, self.group_bytes), (self.scales, 1)):
            prefetch_line(self.writer, matrix.memory, matrix.address(row, group * size))

    def _blocks(self, x: Strided, result: Strided, first: Size, width: Size) -> None:
        blocks, (height, depth) = self.blocks, x.layout.shape

        def slab(start: Size) -> None:
            length = self.writer.index_op("minsi", depth - start, _DEPTH)
            if self.transposed:
                decoded = self._decode(corner_of(self.decoded, width, length), first, start)
                panel = blocks.load_transposed(self.panel, decoded)
            else:
                panel = self._decode(corner_of(self.panel, length, width), start, first)
            blocks.multiply(
                self.sums, blocks.load(self.inputs, columns_of(x, start, length)), panel, adds=True
            )

        blocks.fill(corner_of(self.sums, height, self.width), 0)
        self.writer.repeat(0, depth, _DEPTH, slab)
        blocks.store(columns_of(result, first, width), self.sums)

    def _decode(self, block: Strided, top: Size, left: Size) -> Strided:
        """Fill the block with the weights from that corner on, and fetch those of the next slab."""
        writer, (rows, columns) = self.writer, block.layout.shape

        def group(row: Size, column: Size) -> None:
            number = writer.index_op("divui", left + column, GROUP)
            down, along = (0, _DEPTH // GROUP) if self.transposed else (_DEPTH, 0)
            self._prefetch(top + row + down, number + along)
            vectors, scale = self._group(top + row, number)
            for at, codes in zip(range(0, GROUP, scale.lanes), vectors):
                self.blocks.native.store(block.memory, block.address(row, column + at), codes * scale)

        writer.repeat(0, rows, 1, lambda row: writer.repeat(0, columns, GROUP, partial(group, row)))
        return block


def _low_half(x: Register) -> Register:
    """From 2**23 on, a float's last digit counts ones. Shifts would be slower: few ports can do them."""
    return (x & 15 ^ 0x4B000008).convert("bitcast", float32) - (2.0**23 + 8)


def _dot(xs: Sequence[Register], ys: Sequence[Register]) -> Register:
    """Lane by lane."""
    total = xs[0] * ys[0]
    for x, y in zip(xs[1:], ys[1:]):
        total = x.multiply_add(y, total)
    return total


def _accepts(call: Node) -> bool:
    return call.args[0].type.dtype is float32


def _emit(
    scalars: Vectors, operands: Sequence[Strided], results: Sequence[Strided], attrs: Mapping[str, Any]
) -> tuple[int, int]:
    return _Product(scalars, operands, results[0], attrs["transposed"]).run()


QUANTIZED_PRODUCT = CustomKernel("quantized_product", _accepts, _emit)
