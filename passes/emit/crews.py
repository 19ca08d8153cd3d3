"""Sweeps on a GPU. A *crew* of threads shares each row of a reduction, so a softmax or a norm is one kernel.

Neighbouring threads take neighbouring elements, whether those lie along a row or across rows.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate
from compiled_grad.ir.types import DType, int32

from .elementwise import cast
from .loops import Carried, Loop, accumulate, for_each_task, share, thread
from .point import Frame, Index
from .sweeps import LONGEST_SUM, Reducer, combine, sweep
from .workgroups import WARP, Span, allocate_shared, barrier, least_stride

_ROW = -1  # all serial axes, as one
_SECTOR = 8  # floats that memory moves together: half a warp's would straddle one more, unless aligned
_RADIX = 16  # partial results that a thread combines between two barriers
_ENOUGH_ROWS = 1 << 15  # to fill a GPU with a thread for each


class Crews:
    """A kernel's rows, each with a crew of `width` threads. Without a reduction, a row is a point."""

    def __init__(self, frame: Frame) -> None:
        nest, limits = frame.nest, frame.writer.target.limits
        views = [write.args[0] for write in nest.writes] + frame.regions()
        main = max(views, key=nest.points_of)
        self.frame = frame
        self.rows, self.row = Span(nest, nest.parallel, main), Span(nest, nest.serial, main)
        self.is_along = least_stride(nest, main, nest.serial) <= least_stride(nest, main, nest.parallel)
        length, rows = estimate(self.row.size), max(estimate(self.rows.size), 1)
        if not nest.reductions or 8 * limits.threads * len(nest.reductions) > limits.workgroup_bytes:
            width = 1
        elif self.is_along:
            width = max(length // 4, min(length, WARP)) if isinstance(self.row.size, int) else limits.threads
        else:
            across = min(rows, WARP if rows % _SECTOR else WARP // 2)
            width = min(length // 4, limits.threads // across) if rows < _ENOUGH_ROWS else 1
        self.width = 1 << min(max(width, 1), limits.threads).bit_length() - 1
        self.height = limits.threads // self.width  # the rows of a workgroup
        self.shared = {
            node: allocate_shared(frame.writer, limits.threads, _shared_as(node.type.dtype))
            for node in (nest.reductions if self.width > 1 else ())
        }

    def run(self) -> int:
        """Returns the workgroups."""
        writer = self.frame.writer
        if self.width == 1:
            return share(writer, self.rows.loops, 0, partial(sweep, self.frame, {}))
        return for_each_task(writer, writer.ceil_div(self.rows.size, self.height), self._task)

    def _task(self, number: Size) -> None:
        frame, writer = self.frame, self.frame.writer
        inner = self.width if self.is_along else self.height
        slow, fast = writer.quotient_and_rest(thread(writer), inner)
        row, member = (slow, fast) if self.is_along else (fast, slow)
        position = number * self.height + row
        # A crew without a row must reach the barriers too. It starts past the end, and so reads nothing.
        beyond = writer.index_op("maxsi", position + 1 - self.rows.size, 0)
        start = member + writer.index_op("minsi", beyond, 1) * (self.row.size + 1)
        reducer = Reducer(partial(self._totals, row, member, start), partial(self._as_leader, start))
        sweep(frame, {}, self.rows.clamped(writer, position), reducer)

    def _totals(
        self,
        row: Size,
        member: Size,
        first: Size,
        reductions: list[Node],
        index: Index,
        start: Carried,
        visit: Callable[[Index, Carried], Carried],
    ) -> Carried:
        """Each thread of a crew combines the same numbers in the same order, so that all agree."""
        frame, writer, join = self.frame, self.frame.writer, partial(combine, reductions)

        def step(at: Index, totals: Carried) -> Carried:
            return visit(index | self.row.at(writer, at[_ROW]), totals)

        def with_partial(base: Size, slot: Size, totals: Carried) -> Carried:
            loaded = (frame.load(self.shared[x], base + slot, _shared_as(x.type.dtype)) for x in reductions)
            return join(totals, [cast(x, dtype=total.dtype) for x, total in zip(loaded, totals)])

        loops = [Loop(_ROW, self.row.size, self.width)]
        totals, done = accumulate(frame, {_ROW: first}, start, step, join, LONGEST_SUM, loops), 1
        while reductions and done < self.width:
            barrier(writer)
            for node, total in zip(reductions, totals):
                widened = cast(total, dtype=_shared_as(total.dtype))
                frame.store(self.shared[node], row * self.width + member, widened)
            barrier(writer)
            reach = min(done * _RADIX, self.width)
            base = row * self.width + writer.index_op("divui", member, reach) * reach
            totals, done = writer.loop(0, reach, done, start, partial(with_partial, base)), reach
        return totals

    @contextlib.contextmanager
    def _as_leader(self, first: Size) -> Iterator[None]:
        """A row's own results may replace what its crew has read."""
        writer = self.frame.writer
        barrier(writer)
        with writer.when(writer.is_below(first, 1)):
            yield


def _shared_as(dtype: DType) -> DType:
    return int32 if dtype.itemsize < 4 else dtype
