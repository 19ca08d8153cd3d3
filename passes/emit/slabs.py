"""A GPU's workgroup sums a tile of products. It brings both operands into its memory a *slab* at a time.

A slab is a few *steps* of the depth. Each thread keeps the sums of some *cells* of the tile in registers.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiled_grad.ir.sizes import Size, divide, estimate
from compiled_grad.ir.types import DType, bfloat16, float16, float32, int32

from .elementwise import cast
from .loops import Carried, thread
from .mlir import Register, select
from .vectors import Memory, Vectors
from .workgroups import WARP, barrier

ROOMY_BYTES = 32 << 10  # of shared memory, with which slabs and tiles may be twice as large
_FEWEST_STEPS = 16
_ACROSS = 16  # threads side by side in a tile
_INSTRUCTIONS = {float16: ("k16", "f16"), bfloat16: ("k16", "bf16"), float32: ("k8", "tf32")}


class Source(NamedTuple):
    """An operand."""

    read: Callable[[Size, Size], Register]  # at one of the tile's rows or columns, and at a depth
    is_along: bool  # whether neighbours in memory differ in their depth


class Slabs:
    """Sums by plain multiplications. Whoever makes one gives it `words` of shared memory."""

    least = 8, _ACROSS  # rows and columns
    padding = 4  # spreads a slab's column over the banks, and keeps its rows aligned
    packs = False  # whether a word holds two halves

    def __init__(
        self, scalars: Vectors, sizes: Sequence[int], operand: DType, total: DType, run: Size = 0
    ) -> None:
        """`run` is the depth, if some operand's rows lie along it. A warp should then read a single row."""
        self.scalars, self.writer, self.sizes = scalars, scalars.writer, sizes
        self.operand, self.total, limits = operand, total, scalars.writer.target.limits
        packed = total.itemsize // operand.itemsize if self.packs else 1  # elements in a word
        is_deep = estimate(run) > _FEWEST_STEPS * packed and limits.workgroup_bytes >= ROOMY_BYTES
        self.steps = WARP if is_deep and total is float32 else _FEWEST_STEPS
        self.threads, self.depth = limits.threads, self.steps * packed
        self.words = self.steps * sum(size + self.padding for size in sizes)

    def zeros(self) -> list[Register]:
        return [self.writer.constant(0, self.total, 1)] * (self.sizes[0] * self.sizes[1] // self.threads)

    def cells(self) -> list[tuple[Size, Size]]:
        """The row and the column of each of this thread's sums."""
        rows, columns = self._mine()
        return list(itertools.product(rows, columns))

    def add(
        self, shared: Memory, sources: Sequence[Source], start: Size, end: Size, totals: Carried
    ) -> Carried:
        """The sums with one more slab, from a multiple of `depth`. Nothing at or past `end` counts."""
        fetched = [x for side, source in enumerate(sources) for x in self._fetch(side, source, start, end)]
        barrier(self.writer)
        for slot, word in fetched:
            self.scalars.store(shared, slot, word)
        barrier(self.writer)

        def load(side: int, step: Size, position: Size) -> Register:
            return self.scalars.load(shared, self._slot(side, step, position), self.total)

        return self._multiply(load, totals)

    def _mine(self) -> list[list[Size]]:
        counts = self.sizes[0] * _ACROSS // self.threads, self.sizes[1] // _ACROSS
        places = self.writer.quotient_and_rest(thread(self.writer), _ACROSS)
        return [[place * count + i for i in range(count)] for place, count in zip(places, counts)]

    def _multiply(self, load: Callable[[int, Size, Size], Register], totals: Carried) -> Carried:
        def run(step: Size, totals: Carried) -> Carried:
            factors = ([load(side, step, x) for x in mine] for side, mine in enumerate(self._mine()))
            return [x.multiply_add(y, total) for (x, y), total in zip(itertools.product(*factors), totals)]

        return self.writer.loop(0, self.steps, 1, totals, run)

    def _word(self, elements: Sequence[Register]) -> Register:
        return cast(elements[0], dtype=self.total)

    def _slot(self, side: int, step: Size, position: Size) -> Size:
        start = side * self.steps * (self.sizes[0] + self.padding)
        return start + step * (self.sizes[side] + self.padding) + position

    def _fetch(self, side: int, source: Source, start: Size, end: Size) -> list[tuple[Size, Register]]:
        """This thread's share of a slab, and where it goes. Neighbouring threads read neighbours."""
        writer, size = self.writer, self.sizes[side]

        def element(position: Size, depth: Size) -> Register:
            if divide(end, self.depth)[1] == 0:
                return source.read(position, depth)
            value = source.read(position, writer.index_op("minsi", depth, end - 1))
            return select(writer.is_below(depth, end), value, 0)

        inner = self.steps if source.is_along else size
        slow, fast = writer.quotient_and_rest(thread(writer), inner)
        fetched = []
        for skipped in range(0, size * self.steps // inner, self.threads // inner):
            position, step = (slow + skipped, fast) if source.is_along else (fast, slow + skipped)
            # Both operands pair the same depths in a word, which is all that a sum needs.
            elements = [element(position, start + step + later) for later in range(0, self.depth, self.steps)]
            fetched.append((self._slot(side, step, position), self._word(elements)))
        return fetched


class TensorCoreSlabs(Slabs):
    """Sums by NVIDIA's `mma.sync`, with a warp to each quarter of the tile.

    One instruction adds 8 steps to 16 x 8 sums. A word is two halves, or a float32 that is rounded to TF32.
    Thread `4 * group + member` of a warp holds words of the steps `member` and `member + 4`.
    """

    least = 32, 16
    padding = 8
    packs = True

    def cells(self) -> list[tuple[Size, Size]]:
        tops, lefts, group, member = self._places()
        corners = itertools.product(tops, lefts, (0, 8), (0, 1))
        return [(top + group + down, left + 2 * member + over) for top, left, down, over in corners]

    def _places(self) -> tuple[list[Size], list[Size], Size, Size]:
        warp, lane = self.writer.quotient_and_rest(thread(self.writer), WARP)
        tops, lefts = (
            [half * (size // 2) + start for start in range(0, size // 2, step)]
            for half, size, step in zip(self.writer.quotient_and_rest(warp, 2), self.sizes, (16, 8))
        )
        return tops, lefts, *self.writer.quotient_and_rest(lane, 4)

    def _multiply(self, load: Callable[[int, Size, Size], Register], totals: Carried) -> Carried:
        tops, lefts, group, member = self._places()
        for first in range(0, self.steps, 8):
            steps, old = (first + member, first + member + 4), iter(totals)
            rows = [[load(0, step, top + group + down) for step in steps for down in (0, 8)] for top in tops]
            columns = [[load(1, step, left + group) for step in steps] for left in lefts]
            pairs = itertools.product(rows, columns)
            totals = [x for a, b in pairs for x in self._instruction(a + b, list(itertools.islice(old, 4)))]
        return totals

    def _instruction(self, words: Sequence[Register], sums: Sequence[Register]) -> list[Register]:
        (depth, type), writer = _INSTRUCTIONS[self.operand], self.writer
        code = f"mma.sync.aligned.m16n8{depth}.row.col.f32.{type}.{type}.f32"
        code += " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        operands = [*(word.convert("bitcast", int32) for word in words), *sums]
        names, types = ", ".join(x.name for x in operands), ", ".join(x.type for x in operands)
        four, registers = "!llvm.struct<(f32, f32, f32, f32)>", "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
        all = writer.effect(
            f'llvm.inline_asm has_side_effects "{code}", "{registers}" {names} : ({types}) -> {four}'
        )
        return [x.named(writer.pure(f"llvm.extractvalue {all}[{i}] : {four}")) for i, x in enumerate(sums)]

    def _word(self, elements: Sequence[Register]) -> Register:
        if self.operand is float32:  # the instruction would just drop the last 13 bits
            (x,) = (cast(element, dtype=float32) for element in elements)
            bits = select(x.differs(x), 0x7FC00000, x.convert("bitcast", int32) + 0x1000 & -0x2000)
        else:
            low, high = (cast(x, dtype=self.operand).convert("extui", int32) for x in elements)
            bits = low | high << 16
        return bits.convert("bitcast", float32)


def slabs_for(scalars: Vectors, operand: DType) -> type[Slabs]:
    return TensorCoreSlabs if operand in scalars.writer.target.tensor_cores else Slabs


def tile_size(size: Size, least: int, most: int) -> int:
    return min(max(1 << (estimate(size) - 1).bit_length(), least), most)
