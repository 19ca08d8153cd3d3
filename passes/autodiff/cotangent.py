"""A sum of cotangents, some of which cover only a slice. Slices are added in place, never padded."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from compiled_grad.ir.alias import overlaps_itself
from compiled_grad.ir.context import context
from compiled_grad.ir.eager.value import Value, full
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.layout import Layout, compose, contiguous, invert
from compiled_grad.ir.primitives.memory import copy, iota
from compiled_grad.ir.sizes import estimate
from compiled_grad.ir.types import Type

_PENDING_RATIO = 8  # slices wait until they hold this many times the elements of the whole
SMALL_WINDOW = 16


class Piece(NamedTuple):
    """The cotangent of a view, or of some indexed elements of it."""

    value: Value
    layout: Layout
    indices: Sequence[Value] = ()


class Cotangent:
    """Slices wait as `pieces`, so that a view can hand them on to its base without a buffer of its own."""

    __slots__ = ("_dense", "_pending", "_pieces", "_variable", "type")

    def __init__(self, type: Type) -> None:
        self.type = type
        self._dense: Value | None = None
        self._variable: Variable | None = None
        self._pieces: list[Piece] = []
        self._pending = 0

    def add(self, value: Value) -> None:
        if self._variable:
            _add_into(self._variable, Piece(value, self._variable.whole))
        else:
            self._dense = value if self._dense is None else self._dense + value

    def add_piece(self, piece: Piece) -> None:
        if not piece.indices:
            core, inverse = _core_and_inverse(piece.layout, self.type)
            value = piece.value.sum_to(core.shape)
            if inverse:
                return self.add(value.view(inverse).reshape(self.type.shape))
            piece = Piece(value, core)
        self._pieces.append(piece)
        self._pending += estimate(piece.value.layout.size)
        if self._variable or self._pending > _PENDING_RATIO * estimate(self.type.size):
            self.variable()

    def pour_into(self, base: Cotangent, layout: Layout) -> None:
        """Add this, the cotangent of the view `layout`, to its base's."""
        if self._dense is not None and not self._pieces:
            return base.add_piece(Piece(self._dense, layout))
        composed = [compose(piece.layout, layout) for piece in self._pieces]
        if self._variable or not all(composed):
            return base.add_piece(Piece(self.total(), layout))
        if self._dense is not None:
            base.add_piece(Piece(self._dense, layout))
        for piece, region in zip(self._pieces, filter(None, composed)):
            base.add_piece(piece._replace(layout=region))

    def variable(self) -> Variable:
        if self._variable is None:
            start = full(0, self.type.dtype, self.type.shape) if self._dense is None else copy(self._dense)
            self._variable, self._dense = Variable.holding(start), None
            del start  # or the first write would keep a copy for it
        for piece in self._pieces:
            _add_into(self._variable, piece)
        self._pieces, self._pending = [], 0
        return self._variable

    def total(self) -> Value:
        if self._dense is not None and not self._pieces:
            return self._dense
        return self.variable().read(contiguous(self.type.shape))

    def finish(self) -> None:
        """Nothing more will be done with it, so a `.grad` may take its memory."""
        if self._variable and context.graph is None:
            self._variable.finish()


@lru_cache(maxsize=1 << 12)
def _core_and_inverse(view: Layout, base: Type) -> tuple[Layout, Layout | None]:
    """The view without its broadcasts and, if that covers the base, the base's elements as a view of it."""
    core = view.unexpand()
    if not core.covers(base.size):
        return core, None
    return core, invert(core).reshape(base.shape) or invert(core)


def _add_into(total: Variable, piece: Piece) -> None:
    value, layout, indices = piece
    if not overlaps_itself(layout):
        return total.write(layout, value, indices, accumulate=True) if indices else total.add(layout, value)
    if indices:
        spread = Variable.holding(full(0, value.dtype, layout.shape))
        spread.write(spread.whole, value, indices, accumulate=True)
        return _add_into(total, Piece(spread.read(spread.whole), layout))
    # Windows overlap. Short ones are added an offset at a time; the rest by index, which is serial.
    axes = range(len(layout.shape))
    sliding = {a for pair in combinations(axes, 2) if overlaps_itself(layout.permute(pair)) for a in pair}
    sizes = ((layout.shape[axis], axis) for axis in sliding or axes)
    if short := [(n, axis) for n, axis in sizes if isinstance(n, int) and 1 < n <= SMALL_WINDOW]:
        size, axis = min(short)
        for start in range(size):
            _add_into(total, Piece(value.slice(axis, start, 1), layout.slice(axis, start, 1)))
    else:
        count = total.storage.type.size
        total.write(contiguous((count,)), value, [iota(size=count).view(layout)], accumulate=True)
