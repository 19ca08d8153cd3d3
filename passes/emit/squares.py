"""Units that multiply pairs of bfloat16, and the one that is made of AVX-512's dot products.

A *word* is a float32 sum, or two bfloat16 that follow each other along the depth. A *tile* is 16 rows of 16
words. A *square* is two tiles: 32 rows or columns of an operand, by 32 steps of the depth. In the left
operand's tiles a row holds one row's words. In the right operand's it holds one word of each column.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, NamedTuple

from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import float32, int8, int32

from .loops import Carried
from .mlir import Register, Writer
from .vectors import Memory, Vectors

WORDS = 16  # in a tile's row. It has as many rows.
SIDE, TILE, SQUARE = 2 * WORDS, WORDS**2, 2 * WORDS**2  # the last two in words
_FLUSHES = 0x8000  # in the MXCSR register
Hint = Callable[[Size], None]


class Traits(NamedTuple):
    """What a unit's products are cut up by. Times are estimates, where multiplying two squares takes 1."""

    slab: int  # squares
    only_slab: int  # a depth that is one slab needs no memory for a whole block's sums
    row_bands: range  # of a block
    column_bands: range
    stack_bytes: int
    packing: float  # the time for a square
    setup: float
    in_float32: float  # the time for two squares


class Pass(NamedTuple):
    """The strip times `depth` of the panel's squares from the `first` on, added to 32 x 32 sums."""

    first: Size
    depth: Size
    place: Size  # of the sums
    is_first: Register  # whether they hold nothing yet


class Unit:
    """Multiplies squares. It owns the memory for a strip of the left ones, a panel of the right, and sums."""

    traits: ClassVar = Traits(
        slab=10,
        only_slab=12,
        row_bands=range(2, 33),
        column_bands=range(2, 5),
        stack_bytes=100 << 10,  # IREE's threads have 128 KiB
        packing=0.1,
        setup=0.5,
        in_float32=1.8,
    )

    def __init__(self, writer: Writer, strip: int, panel: int, rows: int, columns: int) -> None:
        """`strip` and `panel` count squares."""
        self.writer, self.words = writer, Vectors(writer, WORDS, 0)
        self.strip, self.panel = (self.words.allocate(count * SQUARE, int32) for count in (strip, panel))
        self.pitch = columns + WORDS  # so that a tile's rows do not crowd into a few sets of the cache
        self.sums = self.words.allocate(rows * self.pitch, float32)
        self._control = self.words.allocate(1, int32)

    @contextlib.contextmanager
    def configured(self) -> Iterator[None]:
        self.call("sse.stmxcsr", self.pointer(self._control, 0))
        self._flushes = (Vectors(self.writer, 1, 0).load(self._control, 0, int32) & _FLUSHES).differs(0)
        yield

    def multiply(self, work: Pass, hint: Hint) -> None:
        """The instructions for pairs always flush denormals, so a thread that keeps them widens instead."""
        widened = partial(self._in_vectors, work, 4, _add_halves, lambda _: None)
        self.writer.branch(self._flushes, partial(self.in_pairs, work, hint), widened)

    def in_pairs(self, work: Pass, hint: Hint) -> None:
        """Calls `hint` with the number of each square."""
        self._in_vectors(work, 8, _add_pairs, hint)

    def _in_vectors(
        self, work: Pass, height: int, add: Callable[[Register, Register, Register], Register], hint: Hint
    ) -> None:
        writer, words = self.writer, self.words

        def run(top: Size) -> None:
            rows = [top + n for n in range(height)]
            places = [work.place + row * self.pitch + column for row in rows for column in (0, WORDS)]

            def step(number: Size, word: Size, totals: Carried) -> Carried:
                at, old = (work.first + number) * SQUARE + word * WORDS, iter(totals)
                right = [words.load(self.panel, at + tile, int32) for tile in (0, TILE)]
                left = (words.load(self.strip, number * SQUARE + x * WORDS + word, int32, 0) for x in rows)
                return [add(next(old), x, y) for x in left for y in right]

            def square(number: Size, totals: Carried) -> Carried:
                with writer.when(writer.integer(top).equals(0)):
                    hint(number)
                return writer.loop(0, WORDS, 1, totals, partial(step, number))

            zeros = [writer.constant(0, float32, WORDS)] * len(places)
            totals = writer.loop(0, work.depth, 1, zeros, square)

            def added() -> Carried:
                return [total + words.load(self.sums, at, float32) for at, total in zip(places, totals)]

            for at, total in zip(places, writer.branch(work.is_first, lambda: totals, added, zeros)):
                words.store(self.sums, at, total)

        writer.repeat(0, SIDE, height, run)

    def pointer(self, memory: Memory, words: Size) -> tuple[str, str]:
        pure, type = self.writer.pure, "!llvm.ptr"
        index = pure(f"memref.extract_aligned_pointer_as_index {memory.name} : {memory.type} -> index")
        base = pure(f"llvm.inttoptr {pure(f'arith.index_castui {index} : index to i64')} : i64 to {type}")
        offset = self.writer.integer(words).name
        return pure(f"llvm.getelementptr {base}[{offset}] : ({type}, i64) -> {type}, i32"), type

    def call(self, name: str, *operands: int | tuple[str, str]) -> None:
        """IREE has no dialect for these. An operand is a register's number, or a name with its type."""
        typed = [(self.writer.constant(x, int8, 1).name, "i8") if isinstance(x, int) else x for x in operands]
        names, types = (", ".join(x[part] for x in typed) for part in (0, 1))
        self.writer.line(f'llvm.call_intrinsic "llvm.x86.{name}"({names}) : ({types}) -> ()')


def _add_pairs(total: Register, x: Register, y: Register) -> Register:
    pure, pairs = total.writer.pure, f"vector<{SIDE}xbf16>"
    a, b = (pure(f"llvm.bitcast {words.name} : {words.type} to {pairs}") for words in (x, y))
    call = f'llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"({total.name}, {a}, {b})'
    return total.named(pure(f"{call} : ({total.type}, {pairs}, {pairs}) -> {total.type}"))


def _add_halves(total: Register, x: Register, y: Register) -> Register:
    for a, b in ((x << 16, y << 16), (x & -1 << 16, y & -1 << 16)):
        total = a.convert("bitcast", float32).multiply_add(b.convert("bitcast", float32), total)
    return total
