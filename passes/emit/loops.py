"""The two kinds of loop nest: parallel ones, shared among workgroups, and serial ones, which accumulate."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from compiled_grad.ir.sizes import Size, estimate, product, symbol

from .mlir import Register, Writer
from .point import Frame, Index

_GRAIN = 6_000  # cycles of work that are worth handing to another core
_DYNAMIC_GRID = 512  # workgroups, which fill a GPU
Carried = Sequence[Register]


class Loop(NamedTuple):
    """A loop over one axis."""

    axis: int
    size: Size
    step: int

    @property
    def trips(self) -> int:
        return math.ceil(estimate(self.size) / self.step)


def share(writer: Writer, loops: Sequence[Loop], cycles: int, body: Callable[[Index], None]) -> int:
    """Run the body at each point of parallel loops, which take about `cycles`. Returns the workgroups."""
    if writer.target.is_gpu:
        return _share_on_gpu(writer, loops, body)
    wanted = min(writer.target.limits.workgroups, 1 << max(0, (cycles // _GRAIN).bit_length() - 1))
    return _share_on_cpu(writer, loops, wanted, body)


def _share_on_cpu(writer: Writer, loops: Sequence[Loop], wanted: int, body: Callable[[Index], None]) -> int:
    """Give each workgroup a stretch of the outer loops."""
    shared = 0
    while wanted > 1 and shared < len(loops) and math.prod(x.trips for x in loops[:shared]) < 4 * wanted:
        shared += 1
    groups = min(wanted, math.prod(loop.trips for loop in loops[:shared]))
    counts = [writer.ceil_div(size, step) for _, size, step in loops[:shared]]

    def inner(index: Index, rest: Sequence[Loop]) -> Carried:
        if not rest:
            body(index)
            return ()
        axis, size, step = rest[0]
        return writer.loop(0, size, step, (), lambda i, _: inner(index | {axis: i}, rest[1:]))

    if groups == 1:
        inner({}, loops)
    else:
        group = _workgroup(writer)
        start, stop = (writer.index_op("divui", product(counts) * g, groups) for g in (group, group + 1))
        writer.loop(
            start, stop, 1, (), lambda i, _: inner(unravel(writer, i, loops[:shared], counts), loops[shared:])
        )
    return groups


def _share_on_gpu(writer: Writer, loops: Sequence[Loop], body: Callable[[Index], None]) -> int:
    """A thread to a point."""
    counts, threads = [loop.size for loop in loops], writer.target.limits.threads

    def task(number: Size) -> None:
        point = number * threads + thread(writer)
        with writer.when(writer.is_below(point, product(counts))):
            body(unravel(writer, point, loops, counts))

    return for_each_task(writer, writer.ceil_div(product(counts), threads), task)


def thread(writer: Writer) -> Size:
    """Its number in a GPU's workgroup."""
    return symbol(writer.pure("gpu.thread_id x"))


def for_each_task(writer: Writer, count: Size, body: Callable[[Size], None]) -> int:
    """Each of a GPU's workgroups takes a task, or several if the grid is too small. Returns their number."""
    groups = min(count if isinstance(count, int) else _DYNAMIC_GRID, writer.target.limits.workgroups)
    group = _workgroup(writer)
    if count == groups:
        body(group)
    else:
        writer.repeat(group, count, groups, body)
    return groups


def side_by_side(writer: Writer, parts: Sequence[Callable[[], tuple[int, int]]]) -> tuple[int, int]:
    """Give each part the workgroups that follow those of the one before. Returns all, and their cycles."""
    if len(parts) == 1:
        return parts[0]()
    cycles = 0
    for part in parts:
        count, place = writer.effect("arith.constant"), len(writer.lines) - 1  # known only once it is written
        with writer.when(writer.is_below(_workgroup(writer), symbol(count))):
            groups, more = part()
        writer.lines[place] += f" {groups} : index"
        writer.first_workgroup, cycles = writer.first_workgroup + groups, cycles + more
    return writer.first_workgroup, cycles


def _workgroup(writer: Writer) -> Size:
    return symbol(writer.pure("stream.dispatch.workgroup.id[0] : index")) - writer.first_workgroup


def unravel(writer: Writer, number: Size, loops: Sequence[Loop], counts: Sequence[Size]) -> Index:
    """Where nested loops of `counts` trips are after `number` trips of the innermost."""
    index = {}
    for position in reversed(range(len(loops))):
        axis, _, step = loops[position]
        index[axis] = step * (writer.index_op("remui", number, counts[position]) if position else number)
        number = writer.index_op("divui", number, counts[position]) if position else 0
    return index


class _Level(NamedTuple):
    """One serial loop of a reduction."""

    axis: int
    step: int
    span: int | None  # None for the whole axis
    restarts: bool  # whether each trip begins a partial result of its own


def in_tiles(writer: Writer, start: Size, stop: Size, height: int, tile: Callable[[int, Size], None]) -> None:
    """Whole tiles of rows, and then the rest one by one. Each gets its height and its first row."""
    whole = stop - writer.index_op("remui", stop - start, height)
    writer.repeat(start, whole, height, partial(tile, height))
    writer.repeat(whole, stop, 1, partial(tile, 1))


def added(xs: Carried, ys: Carried) -> Carried:
    return [x + y for x, y in zip(xs, ys)]


def accumulate(
    frame: Frame,
    index: Index,
    start: Carried,
    body: Callable[[Index, Carried], Carried],
    combine: Callable[[Carried, Carried], Carried],
    longest_run: int,
    loops: Sequence[Loop] = (),
) -> Carried:
    """Run over the serial axes, in partial results of about `longest_run` terms: long sums stay accurate.

    `loops` may stand in for those axes. Each starts where `index` says, or at 0.
    """
    loops = loops or [
        Loop(a, frame.nest.shape[a], frame.lanes if a == frame.axis else 1) for a in frame.nest.serial
    ]
    sizes = {axis: size for axis, size, _ in loops}
    levels: list[_Level] = []
    run = 1
    for axis, size, step in reversed(loops):
        left = math.ceil(size / step) if isinstance(size, int) else longest_run**3
        while True:
            blocked = bool(start) and left > 2 * longest_run
            count = longest_run if blocked else left
            restarts = run > 1 and run * count > 2 * longest_run
            levels.insert(0, _Level(axis, step, step * count if blocked else None, restarts))
            run = count if restarts else run * count
            if not blocked:
                break
            left, step = math.ceil(left / count), step * count

    def descend(depth: int, index: Index, carried: Carried) -> Carried:
        if depth == len(levels):
            return body(index, carried)
        axis, step, span, restarts = levels[depth]
        size, low = sizes[axis], index.get(axis, 0)
        high = frame.writer.index_op("minsi", low + span, size) if span else size

        def trip(i: Size, carried: Carried) -> Carried:
            if restarts and start:
                return combine(carried, descend(depth + 1, index | {axis: i}, start))
            return descend(depth + 1, index | {axis: i}, carried)

        return frame.writer.loop(low, high, step, carried, trip)

    return descend(0, index, start)
