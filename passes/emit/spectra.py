"""Eigenvalues of symmetric matrices and singular values on the CPU, by shifted QR steps.

Golub and Van Loan, "Matrix computations", sections 8.3 and 8.6. Reflections leave two diagonals, and plane
rotations chase the second away. The operand's largest element is about 1, and the vectors are rows.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import bool_, int64

from ..target import CustomKernel
from .bands import Band
from .blocks import STACK_BYTES, transpose_of
from .custom import Strided
from .elementwise import cast
from .loops import Carried
from .math import square_root
from .mlir import Register, Writer, select
from .reflections import Mask, Results, is_worth_a_kernel
from .small_matrices import find_pivot
from .vectors import Vectors

_SWEEPS = 30  # times the size, for one row. Two or three in all are usual, unless the matrix is graded.
NEGLIGIBLE = 1e-60  # beside 1. No product of four larger numbers underflows in float64.


def deflate(
    writer: Writer,
    size: int,
    is_linked: Callable[[Size], Register],
    sweep: Callable[[Size, Size, Size], None],
) -> Register:
    """Sweep until no row is linked to the one above it. Returns whether that failed.

    A sweep gets the first and the last row of a block of linked ones, and its own number.
    """

    def isolate(number: Size, failed: Carried) -> Carried:
        last = size - 1 - number

        def note_break(row: Size, first: Carried) -> Carried:
            return [select(is_linked(row), first[0], writer.integer(row))]

        def step(count: Size) -> None:
            (first,) = writer.loop(1, last, 1, [writer.integer(0)], note_break)
            sweep(writer.position(first), last, count)

        most = cast(~failed[0], dtype=int64) * (_SWEEPS * size)
        writer.loop_while(lambda: writer.position(select(is_linked(last), most, 0)), step)
        return [failed[0] | is_linked(last)]

    return writer.loop(0, size - 1, 1, [writer.constant(False, bool_, 1)], isolate)[0]


def _rotation(x: Register, y: Register) -> tuple[Register, Register, Register]:
    """The cosine and the sine that take `(x, y)` to `(length, 0)`, and that length."""
    length = square_root(x * x + y * y)
    is_zero = length < 1e-150  # its square has lost digits
    return select(is_zero, 1, x / length), select(is_zero, 0, y / length), select(is_zero, x, length)


def _shift(first: Register, between: Register, second: Register) -> Register:
    """Wilkinson's: of a symmetric 2 by 2 matrix, the eigenvalue that is nearer to its second element."""
    half = (first - second) * 0.5
    root = square_root(half * half + between * between)
    return second - between * between / (half + select(half < 0, -root, root))


class _Spectrum(Band):
    """Makes a band diagonal, by sweeps of rotations.

    Those are bound by their arithmetic, so it gains nothing to apply several sweeps together.
    """

    @property
    def _eps(self) -> float:
        """A shift is rounded too, and cannot tell apart values that are any nearer."""
        return max(float(np.finfo(self.zero.dtype.name).eps) / 2, 4 * float(np.finfo(float).eps))

    def is_linked(self, k: Size) -> Register:
        link = self.e(k)
        return link * link > abs(self.d(k - 1) * self.d(k)) * self._eps**2 + NEGLIGIBLE**2

    def rotate(self, x: Strided | None, first: Size, second: Size, cosine: Register, sine: Register) -> None:
        def vector(column: Size, mask: Mask) -> None:
            assert x
            p, q = self.get(x, first, column, mask), self.get(x, second, column, mask)
            self.put(x, first, column, c.multiply_add(p, s * q), mask)
            self.put(x, second, column, c.multiply_add(q, -(s * p)), mask)

        if x:
            c, s = self.spread(cosine), self.spread(sine)
            self.along(0, vector)

    def _chase(self, first: Size, last: Size, pair: Carried, step: Callable[..., Carried]) -> None:
        """A step gets the rotation that clears the second of the pair, and returns the next pair."""

        def turn(k: Size, pair: Carried) -> Carried:
            cosine, sine, length = _rotation(*pair)
            self.set_e(k, length)
            return step(k, cosine, sine)

        self.set_e(last, self.writer.loop(first, last, 1, pair, turn)[0])
        self.set_e(first, self.none)

    def _bulge(self, k: Size, cosine: Register, sine: Register) -> Register:
        self.set_e(k, cosine * (link := self.e(k)))
        return sine * link

    def sweep_tridiagonal(self, vectors: Strided | None, first: Size, last: Size, _: Size) -> None:
        def step(k: Size, cosine: Register, sine: Register) -> Carried:
            upper, link, lower = self.d(k), self.e(k + 1), self.d(k + 1)
            change = sine * (lower - upper) + cosine * (link + link)
            self.set_d(k, upper + sine * change)
            self.set_d(k + 1, lower - sine * change)
            self.rotate(vectors, k, k + 1, cosine, sine)
            return cosine * change - link, self._bulge(k + 2, cosine, sine)

        shift = _shift(self.d(last - 1), self.e(last), self.d(last))
        self._chase(first, last, (self.d(first) - shift, self.e(first + 1)), step)

    def sweep_bidiagonal(self, sides: Results, first: Size, last: Size, _: Size) -> None:
        """No shift gets past a 0 on the diagonal, but a sweep without one breaks the block there."""

        def step(k: Size, cosine: Register, sine: Register) -> Carried:
            upper, link, lower = self.d(k), self.e(k + 1), self.d(k + 1)
            self.rotate(sides[1], k, k + 1, cosine, sine)
            pair = cosine * upper + sine * link, sine * lower
            link, lower = cosine * link - sine * upper, cosine * lower
            cosine, sine, upper = _rotation(*pair)
            self.set_d(k, upper)
            self.set_d(k + 1, cosine * lower - sine * link)
            self.rotate(sides[0], k, k + 1, cosine, sine)
            return cosine * link + sine * lower, self._bulge(k + 2, cosine, sine)

        def note_zero(k: Size, found: Carried) -> Carried:
            return [found[0] | (abs(self.d(k)) <= (abs(self.e(k)) + abs(self.e(k + 1))) * self._eps)]

        self.set_e(first, self.none)
        (has_zero,) = self.writer.loop(first, last + 1, 1, [self.writer.constant(False, bool_, 1)], note_zero)
        above, upper, link, lower = self.e(last - 1), self.d(last - 1), self.e(last), self.d(last)
        shift = _shift(above * above + upper * upper, upper * link, link * link + lower * lower)
        start = self.d(first)
        self._chase(first, last, (select(has_zero, start, start - shift / start), self.e(first + 1)), step)

    def sort(self, values: Strided, key: Callable[[Register], Register], sides: Results) -> None:
        """By falling keys. A quarter turn swaps two rows, but for a sign."""
        writer = self.writer

        def place(k: Size) -> None:
            best = find_pivot(writer, k, self.length, lambda row: (key(self.d(row)), writer.integer(row)))
            self.assign(values, k, 0, self.d(other := writer.position(best)))
            self.set_d(other, self.d(k))
            with writer.when(writer.is_below(k, other)):
                for vectors in sides:
                    self.rotate(vectors, k, other, self.none, self.none + 1)

        writer.repeat(0, self.length, 1, place)

    @property
    def cycles(self) -> int:
        return self.length**2 * (100 + self.length)


def _eigh(
    scalars: Vectors, operands: Sequence[Strided], results: Results, attrs: Mapping[str, Any]
) -> tuple[int, int]:
    band = _Spectrum(scalars, operands[0])

    def solve(a: Strided, values: Strided, failed: Strided, room: Strided, vectors: Strided | None) -> None:
        normals = band.tridiagonalize(a, room)
        if vectors:
            band.multiply_out(vectors, normals, 1)
        sweep = partial(band.sweep_tridiagonal, vectors)
        band.assign(failed, 0, 0, deflate(band.writer, band.length, band.is_linked, sweep))
        band.sort(values, Register.__neg__, [vectors])

    return band.each_matrix([*operands, *results], band.cycles, solve)


def _svd(
    scalars: Vectors, operands: Sequence[Strided], results: Results, attrs: Mapping[str, Any]
) -> tuple[int, int]:
    band = _Spectrum(scalars, operands[0])

    def solve(a: Strided, values: Strided, failed: Strided, room: Strided, *sides: Strided | None) -> None:
        normals = band.bidiagonalize(transpose_of(a), room)
        for offset, vectors in enumerate(sides):
            if vectors:
                band.multiply_out(vectors, normals[offset], offset)
        sweep = partial(band.sweep_bidiagonal, sides)
        band.assign(failed, 0, 0, deflate(band.writer, band.length, band.is_linked, sweep))
        band.sort(values, abs, sides)

    return band.each_matrix([*operands, *results], 2 * band.cycles, solve)


def _accepts(call: Node) -> bool:
    *_, rows, columns = call.args[0].type.shape
    return is_worth_a_kernel(call) and rows == columns and 3 * 8 * int(rows) < STACK_BYTES


EIGH = CustomKernel("eigh", _accepts, _eigh, works_in=(0, 1, 2))
SVD = CustomKernel("svd", _accepts, _svd, works_in=(0, 1, 2))
