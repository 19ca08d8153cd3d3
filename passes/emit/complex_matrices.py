"""The LU and Schur factorizations of complex matrices on the CPU.

A row holds the two parts of each number side by side, and so does a vector. One number has two lanes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import DType, float64

from ..target import CustomKernel, Target
from .blocks import STACK_BYTES
from .custom import Strided
from .elementwise import cast
from .loops import Carried
from .math import maximum, square_root
from .mlir import Register, Writer, select
from .reflections import Mask, Results, Rows, is_worth_a_kernel
from .small_matrices import find_pivot
from .spectra import NEGLIGIBLE, deflate
from .triangles import Panel, lu_by_panels, panel_width
from .vectors import Vectors

_TILE = 8  # rows whose columns are rotated together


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


def _number(writer: Writer, x: Strided, row: Size, column: Size) -> Register:
    return Vectors(writer, 2, 0).load(x.memory, x.address(row, 2 * column), x.dtype)


def _repeated(z: Register, like: Register) -> Register:
    return z.shuffle(z, [lane % 2 for lane in range(like.lanes)])


def _joined(numbers: Carried) -> Register:
    """So many as a power of two, in one vector."""
    if len(numbers) == 1:
        return numbers[0]
    low, high = _joined(numbers[: len(numbers) // 2]), _joined(numbers[len(numbers) // 2 :])
    return low.shuffle(high, list(range(2 * low.lanes)))


def _rotation(pair: Carried, dtype: DType) -> Carried:
    """The cosine and the sine that clear the second number."""
    x, y = (cast(z, dtype=float64) for z in pair)
    length, turns = square_root(_dot(x, x) + _dot(y, y)), _size(y) > 1e-150  # or its square has lost digits
    one = x.like(1).shuffle(x.like(0), [0, 2])
    return [cast(select(turns, z / length, still), dtype=dtype) for z, still in ((x, one), (y, x.like(0)))]


def _turned(c: Register, s: Register, p: Register, q: Register) -> Carried:
    c, s = _repeated(c, p), _repeated(s, p)
    return _times(c, p, _times(s, q)), _times(_conj(c), q, _times(-_conj(s), p))


def _divider(pivot: Register) -> Callable[[Register], Register]:
    """It scales both numbers, so that no square overflows."""
    unit = maximum(abs(pivot), _swapped(abs(pivot)))
    scaled = pivot / unit
    return lambda z: _times(_conj(scaled), z / unit) / _dot(scaled, scaled)


class _ComplexPanel(Panel):
    """Of complex numbers, each of which takes two columns."""

    span = 2

    def add_product(self, x: Strided, row: Size, column: Size, vector: Register, total: Register) -> Register:
        real, imag = (self.element(x, row, 2 * column + part) for part in (0, 1))
        return real.multiply_add(vector, imag.multiply_add(_swapped(_conj(vector)), total))

    def magnitude(self, row: Size, column: Size) -> Register:
        return _size(_number(self.writer, self.block, row, column)).first(1)

    def eliminate(self, top: Size, column: Size) -> None:
        divide = _divider(_number(self.writer, self.block, top, column))
        known, offsets = self.blocks.get(self.block, top, 0), self.offsets_from(2 * column)

        def reduce(row: Size) -> None:
            old = self.blocks.get(self.block, row, 0)
            factor = _repeated(divide(_number(self.writer, self.block, row, column)), old)
            new = select(offsets > 1, _times(factor, -known, old), select(offsets < 0, old, factor))
            self.blocks.put(self.block, row, 0, new)

        with self.writer.when(self.magnitude(top, column).differs(0)):
            self.writer.repeat(top + 1, self.rows, 1, reduce)


class _Numbers(Rows):
    """Writes the code for complex matrices. Columns count numbers here."""

    def number(self, x: Strided, row: Size, column: Size) -> Register:
        return _number(self.writer, x, row, column)

    def set(self, x: Strided, row: Size, column: Size, z: Register) -> None:
        Vectors(self.writer, 2, 0).store(x.memory, x.address(row, 2 * column), z)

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
                for row, factor in zip(rows, factors):
                    old = self.get(x, row, column, mask)
                    self.put(x, row, column, _times(_repeated(factor, y), y, old), mask)

            factors = [divide(self.number(x, row, k)) for row in rows]
            self.along(2 * k, vector)
            for row, factor in zip(rows, factors):
                self.set(x, row, k, factor)

        self.along(0, swap)
        divide = _divider(pivot := self.number(x, k, k))
        with self.writer.when(_size(pivot).first(1).differs(0)):
            self.tiles(x, k + 1, reduce)

    def rotate_rows(self, x: Strided, k: Size, c: Register, s: Register, left: Size = 0) -> None:
        """Rows `k` and `k + 1`, which have only zeros before column `left`."""

        def vector(column: Size, mask: Mask) -> None:
            olds = [self.get(x, k + i, column, mask) for i in (0, 1)]
            for i, new in enumerate(_turned(c, s, *olds)):
                self.put(x, k + i, column, new, mask)

        self.along(2 * left, vector)

    def rotate_columns(self, t: Strided, first: Size, count: Size, step: int, rows: list[Size]) -> None:
        """A tile's, from one column up or down, by the rotations in the spare columns."""

        def get(column: Size) -> Register:
            return _joined([self.number(t, row, column) for row in rows])

        def put(column: Size, z: Register) -> None:
            for i, row in enumerate(rows):
                self.set(t, row, column, z.shuffle(z, [2 * i, 2 * i + 1]))

        def rotate(number: Size, carried: Carried) -> Carried:
            column = first + step * number
            c, s = (self.number(t, column + min(step, 0), self.length // 2 + i) for i in (0, 1))
            done, rest = _turned(c, s, *(*carried, get(column + step))[::step])[::step]
            put(column, done)
            return [rest]

        put(first + step * count, *self.writer.loop(0, count, 1, [get(first)], rotate))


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

        def rotate(k: Size, pair: Carried, left: Size) -> None:
            """The rows. Most of the columns wait until a whole run of rotations is known."""
            c, s = _rotation(pair, dtype)
            numbers.rotate_rows(t, k, _conj(c), _conj(s), left)
            numbers.rotate_rows(basis, k, c, s)
            numbers.set(t, k, size, c)
            numbers.set(t, k, size + 1, s)

        def clear(column: Size, k: Size) -> None:
            rotate(k, (at(k, column), at(k + 1, column)), column)
            numbers.set(t, k + 1, column, zero)

        def clear_column(column: Size) -> None:
            writer.repeat(0, count := size - 2 - column, 1, lambda number: clear(column, size - 2 - number))
            numbers.tiles(t, 0, partial(numbers.rotate_columns, t, size - 1, count, -1), _TILE)

        def is_linked(k: Size) -> Register:
            least = (_size(at(k, k)) + _size(at(k - 1, k - 1))) * float(limits.eps)
            return (_size(at(k, k - 1)) > maximum(least, max(math.sqrt(limits.tiny), NEGLIGIBLE))).first(1)

        def sweep(first: Size, last: Size, number: Size) -> None:
            def rotate_near(k: Size) -> None:
                """The next rotation depends on the rows near the diagonal."""
                top, stop = k - writer.index_op("remui", k, _TILE), writer.index_op("minsi", k + 2, last) + 1
                writer.repeat(top, stop, 1, lambda row: numbers.rotate_columns(t, k, 1, 1, [row]))

            def chase(k: Size) -> None:
                clear(k - 1, k)
                rotate_near(k)

            def rotate_far(top: Size) -> None:
                k = writer.index_op("maxsi", first, top + _TILE)
                numbers.rotate_columns(t, k, last - k, 1, [top + i for i in range(_TILE)])

            corner = [cast(at(last - i, last - j), dtype=float64) for i in (1, 0) for j in (1, 0)]
            # The usual shift leaves some matrices as they are, such as a cyclic permutation.
            is_stuck = writer.is_below(8, writer.index_op("remui", number, 10)).broadcast(2)
            shift = select(is_stuck, corner[3] + _size(corner[2]) * 0.6, _shift(*corner))
            with writer.when(writer.is_below(0, first)):
                numbers.set(t, first, first - 1, zero)
            pair = cast(at(first, first), dtype=float64) - shift, at(first + 1, first)
            rotate(first, pair, first)
            rotate_near(first)
            writer.repeat(first + 1, last, 1, chase)
            writer.repeat(0, last - _TILE, _TILE, rotate_far)

        numbers.copy(t, a)
        numbers.blocks.fill(basis, 0)
        writer.repeat(0, size, 1, lambda k: numbers.assign(basis, k, 2 * k, writer.constant(1, dtype, 1)))
        writer.repeat(0, size - 2, 1, clear_column)
        numbers.assign(failed, 0, 0, deflate(writer, size, is_linked, sweep))

    return numbers.each_matrix([*operands, *results], size**2 * (200 + 8 * size), factor)


def _has_room(call: Node) -> bool:
    shape, dtype = call.args[0].type
    return is_worth_a_kernel(call) and int(shape[-1]) * dtype.itemsize < STACK_BYTES


def _has_panels(target: Target, call: Node) -> bool:
    (*_, rows, columns), dtype = call.args[0].type
    return columns == 2 * rows and bool(panel_width(target, rows, columns, dtype))


def complex_kernels(target: Target) -> list[CustomKernel]:
    by_panels = partial(lu_by_panels, _ComplexPanel)
    return [
        CustomKernel("complex_lu", partial(_has_panels, target), by_panels, works_in=(0, 1, 2)),
        CustomKernel("complex_lu", _has_room, _lu, works_in=(0, 1, 2)),
        CustomKernel("schur", is_worth_a_kernel, _schur, works_in=(0, 1, 2)),
    ]
