"""Contractions on the CPU whose operands both have the last axis, as a depthwise convolution's do.

A tile's rows share one operand's vectors: the filter's, or in the filter's gradient the cotangent's.
"""

from dataclasses import replace

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import estimate

from ..target import Target
from .loops import Carried, Loop, accumulate
from .point import Frame, Index
from .tiles import Rows, finish

_MOST_ROWS, _LONGEST_SUM = 7, 256


class Depthwise:
    """A tile of sums, with its rows along `across`, an axis that only one operand has."""

    def __init__(self, frame: Frame, node: Node, across: int, target: Target) -> None:
        nest, lanes = frame.nest, target.lanes(node.type.dtype)
        self.node, self.across, self.axis = node, across, len(nest.shape) - 1
        self.windows, self.shared = sorted(node.args, key=lambda arg: nest.strides[arg][across] == 0)
        height, self.width = nest.shape[across], int(nest.shape[-1])
        self.rows = _tile_rows(height) if isinstance(height, int) else 4
        is_wide = self.width >= 2 * lanes and 2 * self.rows + 2 <= target.vector_registers
        self.frame = replace(frame, axis=self.axis, lanes=lanes * (1 + is_wide))
        self.sums = frame.allocate((self.rows + 1) * self.frame.lanes, node.type.dtype)

    def loops(self) -> list[Loop]:
        """In the order in which the windows lie in memory."""
        nest, steps = self.frame.nest, {self.across: self.rows, self.axis: self.frame.lanes}
        axes = sorted(nest.parallel, key=lambda a: -abs(estimate(nest.strides[self.windows][a])))
        return [Loop(a, nest.shape[a], steps.get(a, 1)) for a in axes]

    def run(self, task: Index) -> None:
        frame, dtype, lanes = self.frame, self.node.type.dtype, self.frame.lanes
        rows, corner = Rows.starting_at(frame, [self.across], self.rows, task[self.across]), dict(task)
        if self.width % lanes:  # the last tile overlaps the one before it, and finishes only its own columns
            corner[self.axis] = frame.writer.index_op("minsi", task[self.axis], self.width - lanes)
        starts = [rows.at(corner, number) for number in range(self.rows)]

        def step(depth: Index, totals: Carried) -> Carried:
            shared = frame.read(self.shared, corner | depth, dtype)
            return [
                frame.read(self.windows, start | depth, dtype).multiply_add(shared, total)
                for start, total in zip(starts, totals)
            ]

        zeros = [frame.writer.constant(0, dtype, lanes)] * self.rows
        totals = accumulate(frame, {}, zeros, step, lambda a, b: [x + y for x, y in zip(a, b)], _LONGEST_SUM)
        for number, total in enumerate(totals):
            frame.store(self.sums, number * lanes, total)
        finish(
            frame, corner, rows, {self.node: self.sums}, 0, lanes, task[self.axis] - corner[self.axis], lanes
        )


def _tile_rows(height: int) -> int:
    """Each step of a tile loads one vector more than it has rows."""
    return min(range(1, min(height, _MOST_ROWS) + 1), key=lambda rows: -(-height // rows) * (rows + 1))


def choose_depthwise(frame: Frame, node: Node, target: Target) -> Depthwise | None:
    nest, (left, right) = frame.nest, (frame.nest.strides[arg] for arg in node.args)
    if not nest.serial or len(nest.shape) - 1 in nest.serial or not left[-1] == right[-1] == 1:
        return None
    if not isinstance(width := nest.shape[-1], int) or width < target.lanes(node.type.dtype):
        return None
    axes = [a for a in nest.parallel if (left[a] == 0) != (right[a] == 0)]
    # Not the innermost of them, if there is a choice: each row then reads memory in order from tile to tile.
    nearest = sorted(axes, key=lambda a: abs(estimate(left[a] + right[a])))[:2]
    return Depthwise(frame, node, nearest[-1], target) if nearest else None
