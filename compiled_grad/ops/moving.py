"""`x[t - 1]` and `x[t : t + 3]` in a compiled loop: plain views, if they always lie inside `x`."""

from typing import Any, NamedTuple

from ..core.state import Region, State
from ..core.tensor import Tensor, current_trace, read, state_of, tensor_of, wrap
from ..ir.eager.checks import checked
from ..ir.errors import ProgramError
from ..ir.layout import Layout, inverse_order
from ..ir.primitives.elementwise import where
from ..ir.primitives.memory import gather, iota
from ..ir.sizes import Size, Symbolic, at_most, divide, loop_indices
from .selected import keep_in_step


class Moving(NamedTuple):
    """A subscript whose start depends on a loop's index."""

    start: Size
    length: Size | None  # None for an integer, which drops its axis
    step: int = 1

    def of(self, layout: Layout, axis: int) -> Layout:
        return layout.select(axis, self.start) if self.length is None else layout.slice(axis, *self)  # type: ignore[arg-type]


def moving(item: slice | Tensor, size: Size) -> Moving | None:
    if isinstance(item, Tensor):
        start = _position(item, size, size - 1)
        return Moving(start, None) if start is not None and loop_indices([start]) else None
    step = 1 if item.step is None else item.step
    if not isinstance(item.start, Tensor) or not isinstance(step, int) or step < 1:
        return None
    start, stop = (_position(end, size, size) for end in (item.start, item.stop))
    if start is None or stop is None or loop_indices([stop - start]) or not at_most(start + 1, stop):
        return None
    length, rest = divide(stop - start + step - 1, step)
    return Moving(start, length, step) if isinstance(rest, int) else None


def window(x: State, axis: int, start: Tensor, length: Any) -> Tensor:
    """`narrow`, from a start that has no value while tracing."""
    shape = x.layout.shape
    if at_most((size := shape[axis]) + 1, length) or length < 0:  # a dynamic size is checked at run time
        raise ProgramError(f"length {length} does not fit dimension {axis} of shape {shape}")
    if (known := _position(start, size, size - length)) is not None:
        return tensor_of(x.view(lambda layout: layout.slice(axis, known, length)))
    first = read(start)
    what = f"the start of {length} elements in dimension {axis} with size {size}"
    indices = [checked(where(first < 0, first + size, first), size - length + 1, what) + iota(size=length)]
    order = [axis, *(other for other in range(len(shape)) if other != axis)]
    base = x.view(lambda layout: layout.permute(order))
    rows = state_of(wrap(gather(base.read(), *indices)))
    keep_in_step(rows, base, Region(base.layout, indices))
    return tensor_of(rows.view(lambda layout: layout.permute(inverse_order(order))))


def _position(end: Any, size: Size, last: Size) -> Size | None:
    known = current_trace().position(read(end)) if isinstance(end, Tensor) and not end.ndim else end
    if not isinstance(known, int | Symbolic):
        return None
    known = known + size if at_most(known, -1) else known
    return known if at_most(0, known) and at_most(known, last) else None
