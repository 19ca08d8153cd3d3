"""Batches of small matrices on the CPU. Each lane of a vector belongs to another matrix.

So a factorization is the textbook's loops, with a vector for each element. Only swaps go lane by lane.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from compiled_grad.ir.graph import Node
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.sizes import Size, estimate, product
from compiled_grad.ir.types import int32, int64

from ..target import CustomKernel, Target
from .blocks import STACK_BYTES
from .custom import Strided
from .elementwise import cast
from .loops import Carried, Loop, share, unravel
from .math import square_root
from .mlir import Register, Writer, select
from .tiles import turned
from .vectors import Vectors


def _flipped(x: Layout, axis: int) -> Layout:
    return x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)


def _runs(matrix: Layout, block: Layout) -> tuple[Layout, Layout]:
    """Both, rearranged alike so that the matrix's rows are as long and as contiguous as they can be."""
    for axis in (0, 1):
        if estimate(matrix.strides[axis]) < 0:
            matrix, block = _flipped(matrix, axis), _flipped(block, axis)
    if matrix.shape[1] == 1 or (matrix.strides[0] == 1 and matrix.shape[0] != 1):
        matrix, block = matrix.permute((1, 0)), block.permute((1, 0))
    one, other = (x.reshape((1, x.size)) for x in (matrix, block))
    return (one, other) if one and other else (matrix, block)


def find_pivot(writer: Writer, top: Size, rows: Size, candidate: Callable[[Size], Carried]) -> Register:
    """The row of the first NaN, or else of the first largest. `candidate` gives a magnitude and its row."""

    def compare(row: Size, best: Carried) -> Carried:
        rival = candidate(row)
        stays = (rival[0] <= best[0]) | best[0].differs(best[0])
        return [select(stays, old, new) for old, new in zip(best, rival)]

    return writer.loop(top + 1, rows, 1, candidate(top), compare)[1]


class _Group:
    """Writes the code for as many matrices as a vector has lanes. A *block* holds them on the stack."""

    def __init__(self, scalars: Vectors, first: Strided) -> None:
        self.scalars, self.writer, self.dtype = scalars, scalars.writer, first.dtype
        self.vectors = Vectors(self.writer, self.writer.target.lanes(self.dtype), 0)
        self._batch = first.layout.shape[:-2]

    def allocate(self, rows: Size, columns: Size) -> Strided:
        lanes = self.vectors.lanes
        memory = self.vectors.allocate(int(rows * columns * lanes), self.dtype)
        return Strided(memory, Layout((rows, columns), (columns * lanes, lanes)), self.dtype)

    def get(self, block: Strided, row: Size, column: Size) -> Register:
        return self.vectors.load(block.memory, block.address(row, column), self.dtype)

    def put(self, block: Strided, row: Size, column: Size, value: Register) -> None:
        self.vectors.store(block.memory, block.address(row, column), value)

    def number(self, size: Size) -> Register:
        return self.vectors.repeated(size, self.dtype)

    def each(self, start: Size, stop: Size, body: Callable[[Size], None]) -> None:
        self.writer.repeat(start, stop, 1, body)

    def subtract(self, block: Strided, row: Size, column: Size, x: Register, y: Register) -> None:
        self.put(block, row, column, (-x).multiply_add(y, self.get(block, row, column)))

    def run(
        self,
        operands: Sequence[tuple[Strided, Strided]],
        compute: Callable[[], None],
        results: Sequence[tuple[Strided | None, Strided]],
    ) -> tuple[int, int]:
        """Each tensor comes with its block. The lanes beyond the batch repeat its last matrix."""
        writer, lanes, count = self.writer, self.vectors.lanes, product(self._batch)
        axes = [Loop(axis, size, 1) for axis, size in enumerate(self._batch)]

        def group(first: Size) -> None:
            numbers = (writer.index_op("minsi", first + lane, count - 1) for lane in range(lanes))
            indices = [unravel(writer, number, axes, self._batch) for number in numbers]
            matrices = [[index[axis] for axis in sorted(index)] for index in indices]
            for x, block in operands:
                self._exchange(x, matrices, block, inward=True)
            compute()
            for result, block in results:
                if result:
                    self._exchange(result, matrices, block, inward=False)

        elements = sum(int(block.layout.size) for _, block in operands)
        rows = int(operands[0][1].layout.shape[0])
        cycles = math.ceil(estimate(count) / lanes) * elements * (8 + rows // 2)
        return share(writer, [Loop(0, count, lanes)], cycles, lambda index: group(index[0])), cycles

    def _exchange(self, x: Strided, matrices: list[list[Size]], block: Strided, inward: bool) -> None:
        """Transpose between the two, in squares: some elements of a row, of each lane's matrix."""
        own, placed = _runs(Layout(x.layout.shape[-2:], x.layout.strides[-2:]), block.layout)
        vectors, lanes, (rows, length) = self.vectors, self.vectors.lanes, map(int, own.shape)
        starts, stride = [x.address(*matrix, 0, 0) for matrix in matrices], own.strides[1]

        def square(row: Size, count: int, column: Size) -> None:
            mask = vectors.lane_numbers(int32, 1) < count if count < lanes else None
            outside = [start + x._replace(layout=own).address(row, column) for start in starts]
            inside = [block._replace(layout=placed).address(row, column + i) for i in range(count)]
            if inward:
                loaded = [vectors.load(x.memory, place, x.dtype, stride, mask) for place in outside]
                for place, vector in zip(inside, turned(loaded)):
                    vectors.store(block.memory, place, vector)
            else:
                loaded = [vectors.load(block.memory, place, self.dtype) for place in inside]
                for place, vector in zip(outside, turned(loaded + loaded[:1] * (lanes - count))):
                    vectors.store(x.memory, place, cast(vector, dtype=x.dtype), stride or 1, mask)

        def squares(row: Size) -> None:
            self.writer.repeat(0, length - length % lanes, lanes, partial(square, row, lanes))
            if length % lanes:
                square(row, length % lanes, length - length % lanes)

        self.each(0, rows, squares)

    def eliminate(self, a: Strided, pivots: Strided, other: Strided) -> None:
        """LU with partial pivoting. The other block's rows are swapped too."""
        rows, columns = a.layout.shape

        def step(k: Size) -> None:
            self.put(pivots, k, 0, self._pivot(a, k))
            self.each(0, self.vectors.lanes, partial(self._swap, pivots, k, [a, other]))
            pivot = self.get(a, k, k)

            def reduce(row: Size) -> None:
                self.put(a, row, k, factor := self.get(a, row, k) / select(pivot.equals(0), 1, pivot))
                self.each(k + 1, columns, lambda j: self.subtract(a, row, j, factor, self.get(a, k, j)))

            self.each(k + 1, rows, reduce)

        self.each(0, pivots.layout.shape[0], step)

    def _pivot(self, a: Strided, k: Size) -> Register:
        def candidate(row: Size) -> Carried:
            return abs(self.get(a, row, k)), self.number(row)

        return find_pivot(self.writer, k, a.layout.shape[0], candidate)

    def _swap(self, pivots: Strided, k: Size, blocks: Sequence[Strided], lane: Size) -> None:
        writer, scalars = self.writer, self.scalars
        pivot = scalars.load(pivots.memory, pivots.address(k, 0) + lane, self.dtype)
        row = writer.position(cast(pivot, dtype=int64))

        def swap(block: Strided, column: Size) -> None:
            places = [block.address(i, column) + lane for i in (k, row)]
            elements = [scalars.load(block.memory, place, self.dtype) for place in places]
            for place, element in zip(reversed(places), elements):
                scalars.store(block.memory, place, element)

        with writer.when(writer.is_below(k, row)):
            for block in blocks:
                self.each(0, block.layout.shape[1], partial(swap, block))

    def substitute(self, lower: Strided, b: Strided, is_unit: bool = False) -> None:
        rows, columns = b.layout.shape

        def step(k: Size, column: Size) -> None:
            known = self.get(b, k, column)
            if not is_unit:
                self.put(b, k, column, known := known / self.get(lower, k, k))
            self.each(k + 1, rows, lambda row: self.subtract(b, row, column, self.get(lower, row, k), known))

        self.each(0, rows, lambda k: self.each(0, columns, partial(step, k)))

    def factor(self, a: Strided) -> None:
        """Cholesky's, of the lower triangle."""

        def step(k: Size) -> None:
            self.put(a, k, k, root := square_root(self.get(a, k, k)))

            def reduce(row: Size) -> None:
                self.put(a, row, k, factor := self.get(a, row, k) / root)
                self.put(a, k, row, root.like(0))
                self.each(k + 1, row + 1, lambda j: self.subtract(a, row, j, factor, self.get(a, j, k)))

            self.each(k + 1, a.layout.shape[0], reduce)

        self.each(0, a.layout.shape[0], step)


Results = Sequence[Strided | None]


def _start(scalars: Vectors, operands: Sequence[Strided]) -> tuple[_Group, list[tuple[Strided, Strided]]]:
    group = _Group(scalars, operands[0])
    return group, [(x, group.allocate(*x.layout.shape[-2:])) for x in operands]


def _lu(
    scalars: Vectors, operands: Sequence[Strided], results: Results, attrs: Mapping[str, Any]
) -> tuple[int, int]:
    group, loaded = _start(scalars, operands)
    rows, columns = map(int, (a := loaded[0][1]).layout.shape)
    pivots, order = group.allocate(min(rows, columns), 1), group.allocate(rows, 1)

    def compute() -> None:
        group.each(0, rows, lambda row: group.put(order, row, 0, group.number(row)))
        group.eliminate(a, pivots, order)

    return group.run(loaded, compute, list(zip(results, (a, pivots, order))))


def _solve(
    scalars: Vectors, operands: Sequence[Strided], results: Results, attrs: Mapping[str, Any]
) -> tuple[int, int]:
    group, loaded = _start(scalars, operands)
    (_, a), (_, b) = loaded
    column = group.allocate(size := a.layout.shape[0], 1)  # the pivots' rows, and then whether each is 0

    def note_zero(k: Size) -> None:
        group.put(column, k, 0, cast(group.get(a, k, k).equals(0), dtype=a.dtype))

    def compute() -> None:
        group.eliminate(a, column, b)
        group.substitute(a, b, is_unit=True)
        turned_over = a._replace(layout=_flipped(_flipped(a.layout, 0), 1))  # so that U is a lower triangle
        group.substitute(turned_over, b._replace(layout=_flipped(b.layout, 0)))
        group.each(0, size, note_zero)

    return group.run(loaded, compute, list(zip(results, (b, column))))


def _solve_lower(
    scalars: Vectors, operands: Sequence[Strided], results: Results, attrs: Mapping[str, Any]
) -> tuple[int, int]:
    group, loaded = _start(scalars, operands)
    (_, lower), (_, b) = loaded
    return group.run(loaded, partial(group.substitute, lower, b), [(results[0], b)])


def _cholesky(
    scalars: Vectors, operands: Sequence[Strided], results: Results, attrs: Mapping[str, Any]
) -> tuple[int, int]:
    group, loaded = _start(scalars, operands)
    return group.run(loaded, partial(group.factor, loaded[0][1]), [(results[0], loaded[0][1])])


def _accepts(target: Target, call: Node) -> bool:
    shapes, dtype = [arg.type.shape for arg in call.args], call.args[0].type.dtype
    sizes, lanes = [size for shape in shapes for size in shape[-2:]], target.lanes(dtype)
    if len({shape[:-2] for shape in shapes}) > 1 or not all(isinstance(size, int) for size in sizes):
        return False
    elements = sum(int(product(shape[-2:])) for shape in shapes) + 2 * int(sizes[0])
    return estimate(product(shapes[0][:-2])) >= lanes and elements * lanes * dtype.itemsize <= STACK_BYTES


def small_matrix_kernels(target: Target) -> list[CustomKernel]:
    emitters = {"lu": _lu, "solve": _solve, "solve_lower": _solve_lower, "cholesky": _cholesky}
    return [CustomKernel(name, partial(_accepts, target), emit) for name, emit in emitters.items()]
