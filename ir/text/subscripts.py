"""Python's basic indexing, such as `[:, 1]`, to and from a layout."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

from ..errors import ArgumentError, ProgramError, RangeError
from ..layout import Layout, contiguous, coordinates
from ..sizes import Shape, Size, at_most, estimate, floor_divide


class Slice(NamedTuple):
    """A slice whose bounds may be symbolic."""

    start: Size | None = None
    stop: Size | None = None
    step: int = 1

    def __str__(self) -> str:
        start, stop = ("" if bound is None else bound for bound in (self.start, self.stop))
        return f"{start}:{stop}" + f":{self.step}" * (self.step != 1)


Entry: TypeAlias = Size | Slice | EllipsisType | None


def to_layout(subscript: Sequence[Entry], base: Shape) -> Layout:
    count = sum(entry is not None and entry is not ... for entry in subscript)
    if count > len(base):
        raise RangeError(f"too many indices: {count} for a tensor of {len(base)} dimensions")
    if subscript.count(...) > 1:
        raise RangeError("an index can have only one `...`")
    layout, axis = contiguous(base), 0
    for entry in subscript:
        if entry is None:
            layout, axis = layout.splice(axis, 0, (1,), (0,)), axis + 1
        elif isinstance(entry, EllipsisType):
            axis += len(base) - count
        elif isinstance(entry, Slice):
            layout, axis = layout.slice(axis, *_extent(entry, layout.shape[axis])), axis + 1
        else:
            layout = layout.select(axis, _position(entry, layout.shape[axis]))
    return layout.canonical()


def to_subscript(layout: Layout, base: Shape) -> list[Entry] | None:
    """The integers and ascending slices that give `layout`, if there are any."""
    indices = coordinates(layout, base) if base and layout.size != 0 else None
    if indices is None:
        return None
    subscript: list[Entry] = []
    axis = 0  # of the view
    for position, (size, index) in enumerate(zip(base, indices)):
        start = index.offset
        step = estimate(index.strides[axis]) if axis < len(layout.shape) else 0
        # An axis of one element could come from any axis of the base.
        last_chance = len(layout.shape) - axis == len(base) - position
        if step > 0 or (axis < len(layout.shape) and layout.shape[axis] == 1 and (size == 1 or last_chance)):
            stop = start + (layout.shape[axis] - 1) * step + 1
            subscript.append(Slice(start or None, None if stop == size else stop, step or 1))
            axis += 1
        else:
            subscript.append(start)
    try:
        return subscript if to_layout(subscript, base) == layout.canonical() else None
    except (ProgramError, RangeError):
        return None


def _position(index: Size, size: Size) -> Size:
    position = index if _at_most(0, index) else index + size
    if not (_at_most(0, position) and _at_most(position, size - 1)):
        raise RangeError(f"index {index} is out of range for a dimension of size {size}")
    return position


def _extent(entry: Slice, size: Size) -> tuple[Size, Size, int]:
    """The start, length and step of a slice, as `slice.indices` finds them."""
    if entry.step == 0:
        raise ArgumentError("a slice's step cannot be zero")
    low, high = (0, size) if entry.step > 0 else (-1, size - 1)

    def clamp(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        bound = bound if _at_most(0, bound) else bound + size
        return low if not _at_most(low, bound) else bound if _at_most(bound, high) else high

    first, last = (low, high) if entry.step > 0 else (high, low)
    start, stop = clamp(entry.start, first), clamp(entry.stop, last)
    distance = stop - start if entry.step > 0 else start - stop
    if not _at_most(0, distance):
        return 0, 0, 1
    length = floor_divide(distance + abs(entry.step) - 1, abs(entry.step))
    return start, length, 1 if length in (0, 1) else entry.step


def _at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large`, which must be the same for all values of the symbols."""
    if at_most(small, large):
        return True
    if at_most(large + 1, small):
        return False
    raise _undecidable(f"whether {small} <= {large}")


def _undecidable(question: str) -> ProgramError:
    return ProgramError(
        f"this index depends on {question}, which is known only at run time",
        help="give the input a fixed size, or write the view as `layout=layout(shape, strides, offset)`",
    )
