"""Scatters on a GPU, without atomics. Each destination has an *owner* among the threads.

Every owner goes through all the indices in order, and writes only what is its own. So repeated indices give
what one thread would, and the slow part, reading and writing the destinations, is shared.
"""

import math

from compiled_grad.ir.sizes import Size, estimate

from .loops import Carried, Loop, accumulate, share
from .point import Frame, Index, Point
from .workgroups import Span

_OWNER = -1  # as an axis
_ENOUGH_THREADS = 1 << 16  # to fill a GPU
_FEWEST_WRITES = 4  # that an owner should expect


class Scatter:
    """A kernel that is one write through indices."""

    def __init__(self, frame: Frame) -> None:
        nest, (write,) = frame.nest, frame.nest.writes
        self.frame, self.view = frame, write.args[0]
        self.sizes = self.view.type.shape[: len(nest.indices[self.view])]
        self.points = Span(nest, nest.parallel, self.view)
        points = max(estimate(self.points.size), 1)
        writes = math.prod(estimate(nest.shape[axis]) for axis in nest.serial)
        destinations = estimate(self.view.type.size) // points
        self.owners = min(_ENOUGH_THREADS // points, writes // _FEWEST_WRITES, destinations)

    def run(self) -> int:
        """Returns the workgroups."""
        return share(self.frame.writer, [Loop(_OWNER, self.owners, 1), *self.points.loops], 0, self._own)

    def _own(self, start: Index) -> None:
        writer, owner = self.frame.writer, start.pop(_OWNER)

        def visit(index: Index, _: Carried) -> Carried:
            point, number = Point(self.frame, index), 0 * owner
            for position, size in zip(point.positions(self.view), self.sizes):
                number = number * size + position
            stranger: Size = writer.index_op("remui", number, self.owners) - owner
            with writer.when(writer.is_below(stranger, 1)):
                point.write(self.frame.nest.writes)
            return ()

        accumulate(self.frame, start, (), visit, lambda *_: (), 1)


def choose_scatter(frame: Frame) -> Scatter | None:
    if [len(write.args) > 2 for write in frame.nest.writes] != [True]:
        return None
    scatter = Scatter(frame)
    return scatter if scatter.owners > 1 else None
