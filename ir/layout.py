"""A view is a layout: the position in its base of each of its elements."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from .errors import ProgramError
from .sizes import Shape, Size, at_most, divide, estimate, product, substitute

_cached = lru_cache(maxsize=1 << 14)


class Layout(NamedTuple):
    """Element `i` lies at `offset + sum(i * strides)`, counting the base's elements in row-major order."""

    shape: Shape
    strides: Shape
    offset: Size = 0

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def axes(self) -> list[tuple[Size, Size]]:
        """Size and stride of each axis that has more than one element."""
        return [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]

    @property
    def bounds(self) -> tuple[Size, Size]:
        """The lowest and the highest position."""
        below, above = _reach(self.shape, self.strides)
        return self.offset + below, self.offset + above

    @property
    def is_contiguous(self) -> bool:
        return _is_contiguous(self.shape, self.strides)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory. Those that do not move keep their places."""
        return _order(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        """Whether some order of the axes is contiguous."""
        return self.is_contiguous or self.permute(self.order).is_contiguous

    def covers(self, size: Size) -> bool:
        """Whether this reaches each element of a base of `size` exactly once."""
        return self.size == size and self.offset == 0 and self.is_dense

    def is_identity(self, base: Shape) -> bool:
        """Whether the view is just a base of that shape, with each element in its place."""
        return self.shape == base and self.offset == 0 and self.is_contiguous

    def canonical(self) -> Layout:
        """The same view, spelled so that equal views compare equal."""
        return (
            Layout(self.shape, _canonical(self.shape, self.strides), self.offset) if 1 in self.shape else self
        )

    def shift(self, by: Size) -> Layout:
        return self if by == 0 else Layout(self.shape, self.strides, self.offset + by)

    def permute(self, order: Iterable[int]) -> Layout:
        """Keep the axes in `order`. One that is left out stays at its first element."""
        return Layout(*_permuted(self.shape, self.strides, tuple(order)), self.offset)

    def slice(self, axis: int, start: Size, length: Size, step: int = 1) -> Layout:
        stride = self.strides[axis]
        return self.splice(axis, 1, (length,), (stride * step,)).shift(start * stride)

    def select(self, axis: int, index: Size) -> Layout:
        return self.splice(axis, 1, (), ()).shift(index * self.strides[axis])

    def splice(self, axis: int, count: int, shape: Shape, strides: Shape) -> Layout:
        """Replace `count` axes, from `axis` on, by others."""
        return Layout(
            self.shape[:axis] + shape + self.shape[axis + count :],
            self.strides[:axis] + strides + self.strides[axis + count :],
            self.offset,
        )

    def expand(self, shape: Shape) -> Layout:
        if shape == self.shape:
            return self
        return Layout(shape, _expanded(self.shape, self.strides, shape), self.offset)

    def unexpand(self) -> Layout:
        """Shrink each broadcast axis to one element."""
        return Layout(_unexpanded(self.shape, self.strides), self.strides, self.offset)

    def reshape(self, shape: Shape) -> Layout | None:
        """The same elements in the same order, or None where strides cannot express that."""
        return _reshape(self, shape)

    def substitute(self, values: Mapping[str, Size]) -> Layout:
        shape, strides = (tuple(substitute(s, values) for s in sizes) for sizes in self[:2])
        return Layout(shape, strides, substitute(self.offset, values))


@_cached
def contiguous(shape: Shape) -> Layout:
    strides: list[Size] = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * (size or 1))
    return Layout(shape, tuple(strides[-2::-1]))


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def dense(shape: Shape, order: Sequence[int]) -> Layout:
    """The layout without gaps whose axes lie in `order`, outermost first."""
    return _dense(shape, tuple(order))


def merged_axes(layout: Layout) -> list[tuple[Size, Size]]:
    """The layout's axes, with neighbours that step as one joined."""
    result: list[tuple[Size, Size]] = []
    for size, stride in layout.axes:
        outer = result.pop()[0] if result and result[-1][1] == size * stride else 1
        result.append((outer * size, stride))
    return result


@_cached
def _reach(shape: Shape, strides: Shape) -> tuple[Size, Size]:
    low: Size = 0
    high: Size = 0
    for size, stride in Layout(shape, strides).axes:
        reach = (size - 1) * stride
        falls = estimate(reach if isinstance(size, int) else stride) < 0
        low, high = (low + reach, high) if falls else (low, high + reach)
    return low, high


@_cached
def _canonical(shape: Shape, strides: Shape) -> Shape:
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides))


@_cached
def _expanded(shape: Shape, strides: Shape, wider: Shape) -> Shape:
    extra = len(wider) - len(shape)
    if extra < 0 or any(old not in (1, new) for old, new in zip(shape, wider[extra:])):
        raise ProgramError(f"shape {tuple(shape)} does not broadcast to {tuple(wider)}")
    kept = (stride if old == new else 0 for old, new, stride in zip(shape, wider[extra:], strides))
    return (0,) * extra + tuple(kept)


@_cached
def _unexpanded(shape: Shape, strides: Shape) -> Shape:
    return tuple(1 if stride == 0 != size else size for size, stride in zip(shape, strides))


@_cached
def _dense(shape: Shape, order: tuple[int, ...]) -> Layout:
    return contiguous(tuple(shape[a] for a in order)).permute(inverse_order(order))


@_cached
def _permuted(shape: Shape, strides: Shape, order: tuple[int, ...]) -> tuple[Shape, Shape]:
    return tuple(shape[a] for a in order), tuple(strides[a] for a in order)


@_cached
def _order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    moving = [a for a, size in enumerate(shape) if size != 1 and strides[a] != 0]
    ranked = iter(sorted(moving, key=lambda a: -abs(estimate(strides[a]))))
    return tuple(next(ranked) if a in moving else a for a in range(len(shape)))


@_cached
def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or [stride for _, stride in merged_axes(Layout(shape, strides))] in ([], [1])


@_cached
def _reshape(layout: Layout, shape: Shape) -> Layout | None:
    if shape == layout.shape:
        return layout
    if layout.is_contiguous:
        return contiguous(shape).shift(layout.offset)
    runs = merged_axes(layout)
    (run, stride), taken = runs.pop(), product(())
    strides = []
    for size in reversed(shape):
        if taken == run and size != 1 and runs:
            (run, stride), taken = runs.pop(), 1
        strides.append(stride * taken)
        taken *= size
    return None if runs or taken != run else Layout(shape, tuple(reversed(strides)), layout.offset)


def _digits(position: Size, shape: Sequence[Size]) -> list[Size]:
    if estimate(position) < 0:
        return [-digit for digit in _digits(-position, shape)]
    digits = []
    for size in reversed(shape[1:]):
        position, digit = divide(position, size)
        digits.append(digit)
    return [position, *reversed(digits)] if shape else []


def coordinates(layout: Layout, base: Sequence[Size]) -> list[Layout] | None:
    """For each axis of `base`, the index on it of each element of the view. None if that is not linear."""
    steps = [_digits(stride, base) for stride in layout.canonical().strides]
    result = []
    for axis, (size, start) in enumerate(zip(base, _digits(layout.offset, base))):
        result.append(Layout(layout.shape, tuple(step[axis] for step in steps), start))
        low, high = result[-1].bounds
        if not (at_most(0, low) and at_most(high, size - 1)):
            return None
    return result


@_cached
def compose(outer: Layout, inner: Layout) -> Layout | None:
    """The view `outer` of the view `inner`, as one layout over the base. None if there is no such layout."""
    if inner.is_contiguous:
        return outer.shift(inner.offset)
    if outer.size == 0:
        return contiguous(outer.shape)
    if outer == contiguous(inner.shape):  # with symbols, the search below can miss even this
        return inner
    sizes, steps = zip(*merged_axes(inner))
    indices = coordinates(outer, sizes)
    if indices is None:
        return None
    strides = (sum(i.strides[a] * step for i, step in zip(indices, steps)) for a in range(len(outer.shape)))
    offset = inner.offset + sum(i.offset * step for i, step in zip(indices, steps))
    return Layout(outer.shape, tuple(strides), offset)


def invert(layout: Layout) -> Layout:
    """For a layout that covers its base: the base's elements in order, as a view of the view."""
    return contiguous(layout.shape).permute(layout.order)
