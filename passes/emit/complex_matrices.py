"""The LU and Schur factorizations of complex matrices on the CPU.

A row holds the two parts of each number side by side, and so does a vector. One number has two lanes.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import float64

from ..target import CustomKernel
from .blocks import STACK_BYTES
from .custom import Strided
from .elementwise import cast
from .loops import Carried
from .math import maximum, square_root
from .mlir import Register, select
from .reflections import Mask, Results, Rows, is_worth_a_kernel
from .small_matrices import find_pivot
from .spectra import NEGLIGIBLE, deflate
from .vectors import Vectors


def _real(z: Register) -> Register:
    """In both lanes of each number."""
    return z.shuffle(z, [lane & ~1 for lane in range(z.lanes)])


def _swapped(z: Register) -> Register:
    return z.shuffle(z, [lane ^ 1 for lane in range(z.lanes)])


def _conj(z: Register) -> Register:
    return z.shuffle(-z, [lane + lane % 2 * z.lanes for lane in range(z.lanes)])


def _times(factor: Register, z: Register, addend: Register | None = None) -> Register:
    """Without an addend nothing is fused, so that a number times its conjugate is real."""
    real, imag = _real(factor), -_conj(_real(_swapped(factor)))
    if addend is None:
        return real * z + imag * _swapped(z)
    return real.multiply_add(z, imag.multiply_add(_swapped(z), addend))


def _dot(x: Register, y: Register) -> Register:
    return x * y + _swapped(x * y)


def _size(z: Register) -> Register:
    return abs(z) + _swapped(abs(z))


def _shift(a: Register, b: Register, c: Register, d: Register) -> Register:
    """Wilkinson's: the eigenvalue of `[[a, b], [c, d]]` that is nearer to `d`."""
    square = _times(half := (a - d) * 0.5, half, _times(b, c))
    large = square_root((square_root(_dot(square, square)) + abs(_real(square))) * 0.5)
    root = large.shuffle(select(large > 0, square / (large + large), 0), [0, 3])
    root = select(_real(square) < 0, _swapped(root), root)
    return d + (half - select(_dot(half, root) < 0, -root, root))


class _Numbers(Rows):
    """Writes the code for complex matrices. Columns count numbers here."""

    def number(self, x: Strided, row: Size, column: Size) -> Register:
        return Vectors(self.writer, 2, 0).load(x.memory, x.address(row, 2 * column), x.dtype)

    def set(self, x: Strided, row: Size, column: Size, z: Register) -> None:
        Vectors(self.writer, 2, 0).store(x.memory, x.address(row, 2 * column), z)

    def repeated(self, z: Register) -> Register:
        return z.shuffle(z, [lane % 2 for lane in range(self.zero.lanes)])

    def eliminate(self, x: Strided, k: Size, other: Size, known: Strided) -> None:
        """Below row `k`, with which the other is swapped first. `known` is room for a row."""

        def swap(column: Size, mask: Mask) -> None:
            old, new = (self.get(x, row, column, mask) for row in (k, other))
            self.put(x, other, column, old, mask)
            self.put(x, k, column, new, mask)
            self.put(known, 0, column, select(self.offsets(column, 2 * k + 2) < 0, 0, new))

        def reduce(rows: list[Size]) -> None:
            def vector(column: Size, mask: Mask) -> None:
                y = -self.get(known, 0, column)
                for row, factor in zip(rows, map(self.repeated, factors)):
                    self.put(x, row, column, _times(factor, y, self.get(x, row, column, mask)), mask)

            factors = [
                _times(_conj(pivot), self.number(x, row, k) / unit) / _dot(pivot, pivot) for row in rows
            ]
            self.along(2 * k, vector)
            for row, factor in zip(rows, factors):
                self.set(x, row, k, factor)

        self.along(0, swap)
        unit = maximum(abs(pivot := self.number(x, k, k)), _swapped(abs(pivot)))
        pivot /= unit
        with self.writer.when(unit.first(1).differs(0)):
            self.tiles(x, k + 1, reduce)

    def rotate(self, t: Strided, basis: Strided, k: Size, pair: Carried, left: Size, height: Size) -> None:
        """Rows and columns `k` and `k + 1`, by the rotation that clears the second of the pair.

        Those rows have only zeros before column `left`, and those columns from row `height` on.
        """

        def turned(c: Register, s: Register, p: Register, q: Register) -> Carried:
            return _times(c, p, _times(s, q)), _times(_conj(c), q, _times(-_conj(s), p))

        def turn_rows(x: Strided, c: Register, s: Register, column: Size, mask: Mask) -> None:
            olds = [self.get(x, k + i, column, mask) for i in (0, 1)]
            for i, new in enumerate(turned(self.repeated(c), self.repeated(s), *olds)):
                self.put(x, k + i, column, new, mask)

        def turn_columns(row: Size) -> None:
            for i, new in enumerate(turned(c, s, self.number(t, row, k), self.number(t, row, k + 1))):
                self.set(t, row, k + i, new)

        x, y = (cast(z, dtype=float64) for z in pair)
        length = square_root(_dot(x, x) + _dot(y, y))
        c, s = (cast(z / length, dtype=t.dtype) for z in (x, y))
        with self.writer.when((_size(y) > 1e-150).first(1)):  # or its square has lost digits
            self.along(2 * left, partial(turn_rows, t, _conj(c), _conj(s)))
            self.writer.repeat(0, height, 1, turn_columns)
            self.along(0, partial(turn_rows, basis, c, s))


def _lu(
    scalars: Vectors, operands: Sequence[Strided], results: Results, attrs: Mapping[str, Any]
) -> tuple[int, int]:
    numbers, height = _Numbers(scalars, operands[0]), int(operands[0].layout.shape[-2])
    writer, known = numbers.writer, numbers.blocks.allocate(1, numbers.length)

    def factor(a: Strided, x: Strided, pivots: Strided, order: Strided) -> None:
        def step(k: Size) -> None:
            def candidate(row: Size) -> Carried:
                return _size(numbers.number(x, row, k)).first(1), writer.integer(row)

            numbers.assign(pivots, k, 0, found := find_pivot(writer, k, height, candidate))
            other = writer.position(found)
            for row, place in zip((k, other), [numbers.element(order, row, 0) for row in (other, k)]):
                numbers.assign(order, row, 0, place)
            numbers.eliminate(x, k, other, known)

        numbers.copy(x, a)
        writer.repeat(0, height, 1, lambda row: numbers.assign(order, row, 0, writer.integer(row)))
        writer.repeat(0, pivots.layout.shape[0], 1, step)

    return numbers.each_matrix([*operands, *results], height * numbers.length * (10 + height // 8), factor)


def _schur(
    scalars: Vectors, operands: Sequence[Strided], results: Results, attrs: Mapping[str, Any]
) -> tuple[int, int]:
    """The steps of `ops/complexes/schur.py`, on only the rows and columns that they change."""
    numbers, dtype = _Numbers(scalars, operands[0]), operands[0].dtype
    writer, size, limits = numbers.writer, numbers.length // 2, np.finfo(dtype.name)
    zero = writer.constant(0, dtype, 2)

    def factor(a: Strided, t: Strided, basis: Strided, failed: Strided) -> None:
        at = partial(numbers.number, t)

        def clear(column: Size, height: Size, k: Size) -> None:
            numbers.rotate(t, basis, k, (at(k, column), at(k + 1, column)), column, height)
            numbers.set(t, k + 1, column, zero)

        def clear_column(column: Size) -> None:
            writer.repeat(0, size - 2 - column, 1, lambda number: clear(column, size, size - 2 - number))

        def is_linked(k: Size) -> Register:
            least = (_size(at(k, k)) + _size(at(k - 1, k - 1))) * float(limits.eps)
            return (_size(at(k, k - 1)) > maximum(least, max(math.sqrt(limits.tiny), NEGLIGIBLE))).first(1)

        def sweep(first: Size, last: Size, number: Size) -> None:
            def height(k: Size) -> Size:
                return writer.index_op("minsi", k + 2, last) + 1

            corner = [cast(at(last - i, last - j), dtype=float64) for i in (1, 0) for j in (1, 0)]
            # The usual shift leaves some matrices as they are, such as a cyclic permutation.
            is_stuck = writer.is_below(8, writer.index_op("remui", number, 10)).broadcast(2)
            shift = select(is_stuck, corner[3] + _size(corner[2]) * 0.6, _shift(*corner))
            with writer.when(writer.is_below(0, first)):
                numbers.set(t, first, first - 1, zero)
            pair = cast(at(first, first), dtype=float64) - shift, at(first + 1, first)
            numbers.rotate(t, basis, first, pair, first, height(first))
            writer.repeat(first + 1, last, 1, lambda k: clear(k - 1, height(k), k))

        numbers.copy(t, a)
        numbers.blocks.fill(basis, 0)
        writer.repeat(0, size, 1, lambda k: numbers.assign(basis, k, 2 * k, writer.constant(1, dtype, 1)))
        writer.repeat(0, size - 2, 1, clear_column)
        numbers.assign(failed, 0, 0, deflate(writer, size, is_linked, sweep))

    return numbers.each_matrix([*operands, *results], size**2 * (200 + 8 * size), factor)


def _has_room(call: Node) -> bool:
    shape, dtype = call.args[0].type
    return is_worth_a_kernel(call) and int(shape[-1]) * dtype.itemsize < STACK_BYTES


COMPLEX_LU = CustomKernel("complex_lu", _has_room, _lu, works_in=(0, 1, 2))
SCHUR = CustomKernel("schur", is_worth_a_kernel, _schur, works_in=(0, 1, 2))
