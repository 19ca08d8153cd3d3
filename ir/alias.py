"""Alias analysis: whether views of one storage share an element."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .layout import Layout
from .sizes import Shape, Size, at_most, divide, estimate, given_an_iteration, symbols
from .types import Array

T = TypeVar("T")
_SOLVER_BUDGET = 100_000  # the problem is NP-hard, though only contrived strides show it


class Alias(enum.Enum):
    """What is known of whether two views share an element."""

    DISJOINT = "disjoint"
    OVERLAPPING = "overlapping"
    MAYBE = "maybe"


def alias(a: Layout, b: Layout) -> Alias:
    answer = _alias(a[:2], b[:2], b.offset - a.offset)
    # With symbols, what can be shown depends on where positions are counted from.
    return _alias(b[:2], a[:2], a.offset - b.offset) if answer is Alias.MAYBE else answer


def may_overlap(a: Layout, b: Layout) -> bool:
    return alias(a, b) is not Alias.DISJOINT


@lru_cache(maxsize=1 << 14)
def _alias(first: tuple[Shape, Shape], second: tuple[Shape, Shape], gap: Size) -> Alias:
    a, b = Layout(*first), Layout(*second, gap)
    if a.size == 0 or b.size == 0:
        return Alias.DISJOINT
    if apart(a.bounds, b.bounds):
        return Alias.DISJOINT
    if symbols([*a.shape, *a.strides, *b.shape, *b.strides, b.offset]):
        periods = {stride for _, stride in a.axes + b.axes if estimate(stride) > 1}
        windows = ((_window(a, period), _window(b, period)) for period in periods)
        return Alias.DISJOINT if any(x and y and apart(x, y) for x, y in windows) else Alias.MAYBE
    try:
        shared = np.shares_memory(_phantom(a), _phantom(b), max_work=_SOLVER_BUDGET)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return Alias.MAYBE
    return Alias.OVERLAPPING if shared else Alias.DISJOINT


def apart(a: tuple[Size, Size], b: tuple[Size, Size]) -> bool:
    """Whether one pair of bounds is known to lie wholly below the other."""
    return at_most(a[1] + 1, b[0]) or at_most(b[1] + 1, a[0])


def _window(layout: Layout, period: Size) -> tuple[Size, Size] | None:
    """Bounds on the layout's positions modulo `period`, unless they wrap around."""
    low, high = layout.permute(_axes_within(layout.strides, period)).bounds
    start = divide(low, period)[0] * period
    return (low - start, high - start) if at_most(start, low) and at_most(high + 1, start + period) else None


@lru_cache(maxsize=1 << 10)
def _axes_within(strides: Shape, period: Size) -> tuple[int, ...]:
    return tuple(a for a, stride in enumerate(strides) if divide(stride, period)[1] != 0)


_ORIGIN = np.zeros(1, np.uint8)


def _phantom(layout: Layout) -> Array:
    """An array with the layout's addresses, for NumPy's solver. Its elements must never be touched."""
    shape, strides = (list(map(int, sizes)) for sizes in layout[:2])
    return as_strided(_ORIGIN, (2, *shape), (int(layout.offset), *strides))[1:]


@lru_cache(maxsize=1 << 12)
def overlaps_itself(layout: Layout) -> bool:
    """Whether two elements of one view may share a position."""
    if layout.size == 0:
        return False
    layout = layout.substitute(given_an_iteration(layout.offset))
    # Two elements first differ on some axis; the axes before it cancel.
    axes = layout.permute(a for a in layout.order if layout.shape[a] != 1)
    for size in axes.shape:
        first = axes.select(0, 0)
        if may_overlap(first, axes.slice(0, 1, size - 1)):
            return True
        axes = first
    return False


class RegionIndex(Generic[T]):
    """Finds the few regions of a storage that a write may touch, so that T writes do not cost T squared.

    A region is filed by the window that it occupies modulo one of its strides, or modulo the storage's size.
    """

    def __init__(self, size: Size) -> None:
        self._size = size
        self._grids: dict[tuple[int, int], dict[int, list[T]]] = defaultdict(lambda: defaultdict(list))
        self._unfiled: list[T] = []

    def add(self, region: Layout, item: T) -> None:
        if filing := _filing(region, self._size):
            grid, cell = filing
            self._grids[grid][cell].append(item)
        else:
            self._unfiled.append(item)

    def near(self, region: Layout) -> Iterator[list[T]]:
        """Buckets that hold every item whose region may overlap. The caller may remove items from them."""
        yield self._unfiled
        for (period, cell), grid in self._grids.items():
            window = _known_window(region, period) or range(period)
            cells = range(window.start // cell - 1, window[-1] // cell + 1)
            for key in [c for c in (cells if len(cells) < len(grid) else grid) if c in cells and c in grid]:
                yield grid[key]
                if not grid[key]:
                    del grid[key]


@lru_cache(maxsize=1 << 12)
def _filing(region: Layout, size: Size) -> tuple[tuple[int, int], int] | None:
    """The period and the cell size of the grid that suits the region best, and its cell there."""
    filings = []
    for period in {size, *(stride for _, stride in region.axes)}:
        if isinstance(period, int) and period > 0 and (window := _known_window(region, period)):
            filings.append((len(window) / period, period, window))
    if not filings:
        return None
    _, period, window = min(filings, key=lambda filing: filing[:2])
    cell = 1 << (len(window) - 1).bit_length()
    return (period, cell), window.start // cell


@lru_cache(maxsize=1 << 14)
def _known_window(region: Layout, period: int) -> range | None:
    match _window(region, period):
        case int(low), int(high):
            return range(low, high + 1)
    return None
