"""`x[t - 1]` and `x[t : t + 3]` in a compiled loop: plain views, if they are inside `x` in every turn."""

from typing import Any, NamedTuple

from ..ir.context import context
from ..ir.layout import Layout
from ..ir.sizes import Size, Symbolic, at_most, loop_indices
from ..tensors import Tensor


class Moving(NamedTuple):
    start: Size
    length: Size | None  # None for an integer, which drops its axis

    def of(self, layout: Layout, axis: int) -> Layout:
        return layout.select(axis, self.start) if self.length is None else layout.slice(axis, *self)  # type: ignore[arg-type]


def moving(item: slice | Tensor, size: Size) -> Moving | None:
    if isinstance(item, Tensor):
        start = _position(item, size, size - 1)
        return Moving(start, None) if start is not None and loop_indices([start]) else None
    if item.step is not None or not isinstance(item.start, Tensor):
        return None
    start, stop = (_position(end, size, size) for end in (item.start, item.stop))
    if start is None or stop is None or loop_indices([stop - start]) or not at_most(start + 1, stop):
        return None
    return Moving(start, stop - start)


def _position(end: Any, size: Size, last: Size) -> Size | None:
    known = context.tracer.position(end) if isinstance(end, Tensor) and not end.ndim else end
    if not isinstance(known, int | Symbolic):
        return None
    known = known + size if at_most(known, -1) else known
    return known if at_most(0, known) and at_most(known, last) else None
