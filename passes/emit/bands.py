"""Reflect a square matrix until only two or three diagonals are left, a panel of reflections at a time.

Dongarra, Hammarling and Sorensen, "Block reduction of matrices to condensed forms for eigenvalue
computations" (1989). Within a panel the matrix is only read. Its changes wait as outer products, and are
then made together.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import float64

from .blocks import columns_of, rows_of, transpose_of
from .custom import Strided
from .loops import Carried
from .reflections import Mask, Rows
from .vectors import Vectors

_MOST_WAITING = 32  # outer products
_TILE = 8  # rows that share the loads of those


def _row(x: Strided, row: Size) -> Strided:
    return rows_of(x, row, 1)


class _Lagging(NamedTuple):
    """Stands for `x - left.T @ right`, of which only the rows and columns from `start` on still count."""

    rows: Rows
    x: Strided
    left: Strided
    right: Strided
    start: Size

    def subtract(self, out: Strided, factors: Strided, other: Strided, tile: list[Size]) -> None:
        """From some rows of `out`, those of `factors.T @ other`."""
        rows = self.rows

        def vector(column: Size, mask: Mask) -> None:
            def step(k: Size, totals: Carried) -> Carried:
                y, weights = rows.get(other, k, column, mask), [rows.element(factors, k, i) for i in tile]
                return [rows.spread(x).multiply_add(y, total) for x, total in zip(weights, totals)]

            totals = rows.writer.loop(0, other.layout.shape[0], 1, [rows.zero] * len(tile), step)
            for row, total in zip(tile, totals):
                rows.put(out, row, column, rows.get(out, row, column, mask) - total, mask)

        rows.along(self.start, vector)

    def catch_up(self, tile: list[Size]) -> None:
        self.subtract(self.x, self.left, self.right, tile)

    def multiply_rows(self, out: Strided, normal: Strided, top: Size, weights: Strided) -> None:
        """Each from `top` on, with the normal. The weights are room for a column."""
        self.rows.blocks.fill(out, 0)
        self._products(transpose_of(out), self.x, normal, top)
        self._products(weights, self.right, normal, 0)
        self.subtract(out, weights, self.left, [0])

    def multiply_columns(self, out: Strided, normal: Strided, weights: Strided) -> None:
        rows = self.rows

        def add(tile: list[Size]) -> None:
            def vector(column: Size, mask: Mask) -> None:
                total = rows.get(out, 0, column, mask)
                for row, factor in zip(tile, factors):
                    total = factor.multiply_add(rows.get(self.x, row, column, mask), total)
                rows.put(out, 0, column, total, mask)

            factors = [rows.spread(rows.element(normal, 0, row)) for row in tile]
            rows.along(self.start, vector)

        rows.blocks.fill(out, 0)
        rows.tiles(self.x, self.start, add)
        self._products(weights, self.left, normal, 0)
        self.subtract(out, weights, self.right, [0])

    def _products(self, column: Strided, x: Strided, normal: Strided, top: Size) -> None:
        def visit(tile: list[Size]) -> None:
            for row, total in zip(tile, self.rows.products(x, normal, self.start, tile)):
                self.rows.assign(column, row, 0, total.first(1))

        self.rows.tiles(x, top, visit)


class Band(Rows):
    """A diagonal `d`, and in `e[k]` what links `d[k]` to the one before. Both are float64, on the stack.

    A `room` holds a square matrix for each set of normals, and then the left and the right factors that wait.
    """

    def __init__(self, scalars: Vectors, like: Strided) -> None:
        super().__init__(scalars, like)
        band = self.blocks.allocate(2, self.length + 1, float64)
        self.d, self.e = (partial(self.element, band, row) for row in (0, 1))
        self.set_d, self.set_e = (partial(self.assign, band, row) for row in (0, 1))
        self.none = self.writer.constant(0, float64, 1)
        self._weights = transpose_of(self.blocks.allocate(1, _MOST_WAITING))

    def _split(self, room: Strided, squares: int) -> list[Strided]:
        depth = min(_MOST_WAITING, (int(room.layout.shape[0]) - squares * self.length) // 2)
        heights, room = [self.length] * squares + [depth] * 2, columns_of(room, 0, self.length)
        return [rows_of(room, sum(heights[:i]), height) for i, height in enumerate(heights)]

    def _reduce(self, x: Strided, left: Strided, right: Strided, step: Callable[..., None]) -> None:
        """A step gets its row, the number of outer products that wait, and `lagging`. It adds two of them."""

        def lagging(count: Size, start: Size) -> _Lagging:
            return _Lagging(self, x, rows_of(left, 0, count), rows_of(right, 0, count), start)

        def panel(end: Size) -> None:
            def reduce(k: Size) -> None:
                lagging(count := 2 * (k - first), k).catch_up([k])
                step(k, count, lagging)

            first, stop = writer.index_op("maxsi", end - steps, 0), writer.index_op("minsi", end, last)
            writer.repeat(first, stop, 1, reduce)
            self.tiles(x, stop, lagging(2 * (stop - first), stop).catch_up, _TILE)

        writer, last, steps = self.writer, self.length - 1, int(left.layout.shape[0]) // 2
        # The first panel is short. It takes out a mean, whose rounding errors would add up over the steps.
        writer.repeat(2, last + steps, steps, panel)
        self.set_d(last, self.element(x, last, last))
        self.set_e(last + 1, self.none)

    def tridiagonalize(self, a: Strided, room: Strided) -> Strided:
        """Of a symmetric matrix. Returns the normals."""
        x, left, right = self._split(room, 1)

        def step(k: Size, count: Size, lagging: Callable[[Size, Size], _Lagging]) -> None:
            def keep(column: Size, mask: Mask) -> None:
                v = self.get(normal, 0, column, mask)
                w = self.get(product, 0, column, mask) - half * v
                for row, (first, second) in enumerate([(w, v), (v, w)]):
                    self.put(left, count + row, column, first, mask)
                    self.put(right, count + row, column, second, mask)

            self.set_d(k, self.element(x, k, k))
            self.set_e(k + 1, self.make_normal(normal := _row(x, k), normal, k + 1))
            lagging(count, k + 1).multiply_rows(product := _row(left, count), normal, k + 1, self._weights)
            half = self.products(product, normal, k + 1, [0])[0] * 0.5
            self.along(k + 1, keep)

        self.copy(x, a)
        self._reduce(x, left, right, step)
        return rows_of(x, 0, self.length - 1)

    def bidiagonalize(self, a: Strided, room: Strided) -> list[Strided]:
        """Returns the normals that cleared the rows, and those that cleared the columns."""
        x, column_normals, left, right = self._split(room, 2)

        def step(k: Size, count: Size, lagging: Callable[[Size, Size], _Lagging]) -> None:
            self.set_d(k, self.make_normal(normal := _row(x, k), normal, k))
            lagging(count, k).multiply_rows(_row(left, count), normal, k + 1, self._weights)
            self.copy(_row(right, count), normal)

            rest = lagging(count + 1, k + 1)
            self.copy(normal := _row(column_normals, k), transpose_of(columns_of(x, k, 1)))
            rest.subtract(normal, columns_of(rest.right, k, 1), rest.left, [0])
            self.set_e(k + 1, self.make_normal(normal, normal, k + 1))
            rest.multiply_columns(_row(right, count + 1), normal, self._weights)
            self.copy(_row(left, count + 1), normal)

        self.copy(x, a)
        self._reduce(x, left, right, step)
        return [rows_of(normals, 0, self.length - 1) for normals in (x, column_normals)]
