"""Intel's matrix units (AMX): eight registers, each a tile of 16 rows of 16 words.

A word is a float32 sum, or two bfloat16 that follow each other along the depth. A *square* is two tiles in
memory: 32 rows or columns of an operand, by 32 steps of the depth. In the left operand's tiles a row holds
one row's words. In the right operand's it holds one word of each column.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import float32, int8, int32

from .loops import Carried
from .mlir import Register, Writer
from .vectors import Memory, Vectors

WORDS = 16  # in a tile's row. It has as many rows.
SIDE, TILE, SQUARE = 2 * WORDS, WORDS**2, 2 * WORDS**2  # the last two in words
# The palette, the bytes in a row of each register, and the rows of each.
_SHAPES = [1, *[0] * 15, *[4 * WORDS, 0] * 8, *[0] * 16, *[WORDS] * 8, *[0] * 8]
_SUMS, _LEFT, _RIGHT = range(4), (4, 5), (6, 7)  # registers
_FLUSHES = 0x8000  # in the MXCSR register
_VECTOR_ROWS = 4


class MatrixUnit:
    """Multiplies squares. It owns the memory for a strip of the left ones, a panel of the right, and sums."""

    def __init__(self, writer: Writer, strip: int, panel: int, rows: int, columns: int) -> None:
        """`strip` and `panel` count squares."""
        self.writer, self.words = writer, Vectors(writer, WORDS, 0)
        self.strip, self.panel = (self.words.allocate(count * SQUARE, int32) for count in (strip, panel))
        self.pitch = columns + WORDS  # so that a tile's rows do not crowd into a few sets of the cache
        self.sums = self.words.allocate(rows * self.pitch, float32)
        self._shapes, self._control = self.words.allocate(len(_SHAPES), int8), self.words.allocate(1, int32)

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        """Other libraries set other shapes, and a thread that has released its tiles need not save them."""
        shapes = Register(self.writer, "", int8, len(_SHAPES))
        shapes = shapes.named(self.writer.pure(f"arith.constant dense<{_SHAPES}> : {shapes.type}"))
        self.words.store(self._shapes, 0, shapes)
        self._call("ldtilecfg", self._pointer(self._shapes, 0))
        self._call("sse.stmxcsr", self._pointer(self._control, 0))
        self._flushes = (Vectors(self.writer, 1, 0).load(self._control, 0, int32) & _FLUSHES).differs(0)
        yield
        self._call("tilerelease")

    def multiply(
        self, first: Size, count: Size, place: Size, is_first: Register, hint: Callable[[Size], None]
    ) -> None:
        """Add the strip times `count` of the panel's squares from the `first` on, to 32 x 32 sums.

        The units always flush denormals, so a thread that keeps them multiplies in vectors.
        """
        in_vectors = partial(self._in_vectors, first, count, place, is_first)
        self.writer.branch(
            self._flushes,
            partial(self._in_tiles, first, count, place, is_first, hint),
            partial(self.writer.repeat, 0, SIDE, _VECTOR_ROWS, in_vectors),
        )

    def _in_tiles(
        self, first: Size, count: Size, place: Size, is_first: Register, hint: Callable[[Size], None]
    ) -> None:
        def clear() -> None:
            for tile in _SUMS:
                self._call("tilezero", tile)

        def move_sums(name: str) -> None:
            for tile in _SUMS:
                self._move(name, tile, self.sums, place + WORDS * (tile // 2 * self.pitch + tile % 2))

        def step(number: Size) -> None:
            """A load waits until its register is free, so each comes as late as it can."""
            for tile in _SUMS:
                row, column = divmod(tile, 2)
                if column == 0:
                    self._move("tileloadd64", _LEFT[row], self.strip, number * SQUARE + row * TILE)
                if row == 0:  # this load leaves the strip in the first-level cache
                    at = (first + number) * SQUARE + column * TILE
                    self._move("tileloaddt164", _RIGHT[column], self.panel, at)
                self._call("tdpbf16ps", tile, _LEFT[row], _RIGHT[column])
            hint(number)

        self.writer.branch(is_first, clear, partial(move_sums, "tileloadd64"))
        self.writer.repeat(0, count, 1, step)
        move_sums("tilestored64")

    def _in_vectors(self, first: Size, count: Size, place: Size, is_first: Register, top: Size) -> None:
        writer, words, rows = self.writer, self.words, [top + n for n in range(_VECTOR_ROWS)]
        places = [place + row * self.pitch + column for row in rows for column in (0, WORDS)]

        def halves(memory: Memory, address: Size, stride: int) -> list[Register]:
            x = words.load(memory, address, int32, stride)
            return [half.convert("bitcast", float32) for half in (x << 16, x & -1 << 16)]

        def step(position: Size, totals: Carried) -> Carried:
            number, word = writer.quotient_and_rest(position, WORDS)
            left = [halves(self.strip, number * SQUARE + row * WORDS + word, 0) for row in rows]
            right = [halves(self.panel, (first + number) * SQUARE + word * WORDS + x, 1) for x in (0, TILE)]
            old = iter(totals)
            return [b.multiply_add(y, a.multiply_add(x, next(old))) for a, b in left for x, y in right]

        zeros = [writer.constant(0, float32, WORDS)] * len(places)
        totals = writer.loop(0, count * WORDS, 1, zeros, step)

        def added() -> Carried:
            return [total + words.load(self.sums, at, float32) for at, total in zip(places, totals)]

        for at, total in zip(places, writer.branch(is_first, lambda: totals, added, zeros)):
            words.store(self.sums, at, total)

    def _move(self, name: str, tile: int, memory: Memory, address: Size) -> None:
        stride = self.writer.integer(4 * (self.pitch if memory is self.sums else WORDS))
        self._call(name, tile, self._pointer(memory, address), (stride.name, stride.type))

    def _pointer(self, memory: Memory, words: Size) -> tuple[str, str]:
        pure, type = self.writer.pure, "!llvm.ptr"
        index = pure(f"memref.extract_aligned_pointer_as_index {memory.name} : {memory.type} -> index")
        base = pure(f"llvm.inttoptr {pure(f'arith.index_castui {index} : index to i64')} : i64 to {type}")
        offset = self.writer.integer(words).name
        return pure(f"llvm.getelementptr {base}[{offset}] : ({type}, i64) -> {type}, i32"), type

    def _call(self, name: str, *operands: int | tuple[str, str]) -> None:
        """IREE has no dialect for AMX. An operand is a register's number, or a name with its type."""
        typed = [(self.writer.constant(x, int8, 1).name, "i8") if isinstance(x, int) else x for x in operands]
        names, types = (", ".join(x[part] for x in typed) for part in (0, 1))
        self.writer.line(f'llvm.call_intrinsic "llvm.x86.{name}"({names}) : ({types}) -> ()')
