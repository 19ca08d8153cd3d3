"""A proxy under a transform. It has its own memory, and strides like those of the tensor outside."""

from dataclasses import dataclass
from typing import Any

from ..core.state import State
from ..core.trace import Capture
from ..ir.eager.value import Value, apply
from ..ir.eager.variable import Variable
from ..ir.graph import Node
from ..ir.layout import Layout, compose, contiguous
from ..ir.sizes import Size, divide, estimate
from ..ir.types import Type


@dataclass(eq=False)
class Operand:
    """A tensor from outside, or the examples along one of its axes."""

    outer: State
    axis: int | None
    capture: Capture
    contents: Node  # the proxy's at first

    @property
    def has_new_history(self) -> bool:
        return self.capture.variable.head is not self.capture.head

    def final(self) -> Value:
        """What to write back."""
        step = self.capture.proxy.uncut_history() if self.has_new_history else None
        return Value(self.capture.variable.storage, self.capture.layout, step)

    def outer_view(self, view: State) -> State | None:
        """The same view of the outer tensor, the examples first, if strides can express it."""
        own = self.capture.layout
        is_plain = not view.cut and own.unexpand() == own
        region = _within(view.layout, own) if is_plain else None
        if region is None:
            return None

        def relayout(layout: Layout) -> Any:
            if self.axis is None:
                return compose(region, layout)
            batch = region.splice(0, 0, (layout.shape[self.axis],), (own.size,))
            return compose(batch, layout.permute(axis_first(self.axis, len(layout.shape))))

        layout = self.outer.layout
        return self.outer.view(relayout) if relayout(layout) and relayout(contiguous(layout.shape)) else None


def axis_first(axis: int, rank: int) -> tuple[int, ...]:
    return (axis, *(other for other in range(rank) if other != axis))


def _within(view: Layout, base: Layout) -> Layout | None:
    """`view`, counted in the elements of `base` instead of their storage's."""

    def counted(position: Size) -> Size:
        if estimate(position) < 0:
            return -counted(-position)
        total: Size = 0
        for axis in base.order:
            if base.shape[axis] != 1:
                index, position = divide(position, base.strides[axis])
                total += index * contiguous(base.shape).strides[axis]
        return total

    region = Layout(view.shape, tuple(map(counted, view.strides)), counted(view.offset))
    composed = compose(region, base)
    return region if composed and composed.canonical() == view.canonical() else None


def state_like(value: Value, layout: Layout) -> State:
    """A tensor holding `value`, whose `reshape` and `contiguous` alias it just when they would `layout`."""
    if layout.is_dense:
        return State.holding(value, layout.order)
    layout = _with_small_gaps(layout)
    core = layout.unexpand()
    memory = Variable.holding(apply("empty", type=Type((core.bounds[1] + 1,), value.dtype)))
    memory.store(core, value.view(contiguous(value.shape)._replace(shape=core.shape)))
    return State.over(memory.storage, layout, value.step, value.trail)


def _with_small_gaps(layout: Layout) -> Layout:
    """Keeps the order of the axes, which of them are broadcast, which step as one, and even strides."""
    strides: list[Size] = [0] * len(layout.shape)
    reach: Size = 1
    new_reach: Size = 1
    for axis in reversed(layout.order):
        size, stride = layout.shape[axis], layout.strides[axis]
        if size != 1 and stride != 0:
            strides[axis] = new_reach + (stride != reach) * (1 if new_reach == 1 else 2)
            reach, new_reach = size * stride, size * strides[axis]
    return Layout(layout.shape, tuple(strides))
