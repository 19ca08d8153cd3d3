"""Intel's matrix units (AMX): eight registers, each of which holds a tile. `squares.py` says what that is."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import int8

from .mlir import Register, Writer
from .squares import SQUARE, TILE, WORDS, Hint, Pass, Traits, Unit
from .vectors import Memory

# The palette, the bytes in a row of each register, and the rows of each.
_SHAPES = [1, *[0] * 15, *[4 * WORDS, 0] * 8, *[0] * 16, *[WORDS] * 8, *[0] * 8]
_SUMS, _LEFT, _RIGHT = range(4), (4, 5), (6, 7)  # registers


class MatrixUnit(Unit):
    """It is so fast that packing counts. So its blocks are large, yet well within the second-level cache."""

    traits: ClassVar = Traits(
        slab=16,
        only_slab=32,
        row_bands=range(4, 33),
        column_bands=range(4, 9),
        stack_bytes=620 << 10,
        packing=2,
        setup=12,
        in_float32=12,
    )

    def __init__(self, writer: Writer, strip: int, panel: int, rows: int, columns: int) -> None:
        super().__init__(writer, strip, panel, rows, columns)
        self._shapes = self.words.allocate(len(_SHAPES), int8)

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        """Other libraries set other shapes, and a thread that has released its tiles need not save them."""
        shapes = Register(self.writer, "", int8, len(_SHAPES))
        shapes = shapes.named(self.writer.pure(f"arith.constant dense<{_SHAPES}> : {shapes.type}"))
        self.words.store(self._shapes, 0, shapes)
        self.call("ldtilecfg", self.pointer(self._shapes, 0))
        with super().configured():
            yield
        self.call("tilerelease")

    def in_pairs(self, work: Pass, hint: Hint) -> None:
        def clear() -> None:
            for tile in _SUMS:
                self.call("tilezero", tile)

        def move_sums(name: str) -> None:
            for tile in _SUMS:
                self._move(name, tile, self.sums, work.place + WORDS * (tile // 2 * self.pitch + tile % 2))

        def step(number: Size) -> None:
            """A load waits until its register is free, so each comes as late as it can."""
            for tile in _SUMS:
                row, column = divmod(tile, 2)
                if column == 0:
                    self._move("tileloadd64", _LEFT[row], self.strip, number * SQUARE + row * TILE)
                if row == 0:  # this load leaves the strip in the first-level cache
                    at = (work.first + number) * SQUARE + column * TILE
                    self._move("tileloaddt164", _RIGHT[column], self.panel, at)
                self.call("tdpbf16ps", tile, _LEFT[row], _RIGHT[column])
            hint(number)

        self.writer.branch(work.is_first, clear, partial(move_sums, "tileloadd64"))
        self.writer.repeat(0, work.depth, 1, step)
        move_sums("tilestored64")

    def _move(self, name: str, tile: int, memory: Memory, address: Size) -> None:
        stride = self.writer.integer(4 * (self.pitch if memory is self.sums else WORDS))
        self.call(name, tile, self.pointer(memory, address), (stride.name, stride.type))
