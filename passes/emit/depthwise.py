"""Contractions on the CPU whose operands both have the last axis, as a depthwise convolution's do.

A tile's rows share one operand's vectors: the filter's, or in the filter's gradient the cotangent's.
It takes several steps at once, since windows that slide read each of the other's vectors several times.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, divide, estimate

from ..target import Target
from .loops import Carried, Loop, accumulate, added
from .nest import Nest
from .point import Frame, Index
from .tiles import Rows, finish

_MOST_ROWS, _MOST_STEPS, _LONGEST_SUM, _FEWEST_LANES = 7, 7, 256, 8


class Depthwise:
    """A tile of sums. Its rows go `across` an axis that only one operand has, and its steps `along`."""

    def __init__(self, frame: Frame, node: Node, across: int, along: int, target: Target) -> None:
        nest, self.node, self.across, self.along = frame.nest, node, across, along
        self.windows, self.shared = sorted(node.args, key=lambda arg: nest.strides[arg][across] == 0)
        self.axis, self.width = len(nest.shape) - 1, int(nest.shape[-1])
        self.rows, self.steps = _tile_rows(nest.shape[across]), _tile_steps(nest.shape[along])
        lanes = min(target.lanes(node.type.dtype), 1 << self.width.bit_length() - 1)
        is_wide = self.width >= 2 * lanes and 2 * (self.rows + self.steps + 1) <= target.vector_registers
        is_wide &= self.rows < 4 or -self.width % (2 * lanes) < lanes  # few rows wait for their own sums
        self.frame = replace(frame, axis=self.axis, lanes=lanes * (1 + is_wide))
        self.sums = frame.allocate((self.rows + 1) * self.frame.lanes, node.type.dtype)

    def loops(self) -> list[Loop]:
        """In the order in which the windows lie in memory."""
        nest, steps = self.frame.nest, {self.across: self.rows, self.axis: self.frame.lanes}
        axes = sorted(nest.parallel, key=lambda a: -abs(estimate(nest.strides[self.windows][a])))
        return [Loop(a, nest.shape[a], steps.get(a, 1)) for a in axes]

    def run(self, task: Index) -> None:
        frame, lanes = self.frame, self.frame.lanes
        rows, corner = Rows.starting_at(frame, [self.across], self.rows, task[self.across]), dict(task)
        if self.width % lanes:  # the last tile overlaps the one before it, and finishes only its own columns
            corner[self.axis] = frame.writer.index_op("minsi", task[self.axis], self.width - lanes)
        starts = [rows.at(corner, number) for number in range(self.rows)]
        trips, rest = divide(frame.nest.shape[self.along], self.steps)
        totals = self._sum(starts, 0, trips, self.steps)
        if rest:
            totals = added(totals, self._sum(starts, trips * self.steps, 1, int(rest)))
        for number, total in enumerate(totals):
            frame.store(self.sums, number * lanes, total)
        finish(
            frame, corner, rows, {self.node: self.sums}, 0, lanes, task[self.axis] - corner[self.axis], lanes
        )

    def _sum(self, rows: Sequence[Index], first: Size, trips: Size, steps: int) -> Carried:
        """Over `trips` times `steps` places from `first` on, and the whole of the other serial axes."""
        frame, nest, dtype = self.frame, self.frame.nest, self.node.type.dtype

        def trip(depth: Index, totals: Carried) -> Carried:
            points = [depth | {self.along: first + depth[self.along] * steps + n} for n in range(steps)]
            shared = [frame.read(self.shared, rows[0] | point, dtype) for point in points]
            uses, totals = defaultdict(list), list(totals)
            for row, step in itertools.product(range(len(rows)), range(steps)):
                uses[frame.address(self.windows, rows[row] | points[step])].append((row, step))
            for pairs in uses.values():
                window = frame.read(self.windows, rows[pairs[0][0]] | points[pairs[0][1]], dtype)
                for row, step in pairs:
                    totals[row] = window.multiply_add(shared[step], totals[row])
            return totals

        loops = [Loop(a, trips if a == self.along else nest.shape[a], 1) for a in nest.serial]
        zeros = [frame.writer.constant(0, dtype, frame.lanes)] * self.rows
        return accumulate(frame, {}, zeros, trip, added, _LONGEST_SUM // steps, loops)


def _tile_rows(height: Size) -> int:
    """Each step of a tile loads up to one vector more than it has rows."""
    if not isinstance(height, int):
        return 4
    return min(range(1, min(height, _MOST_ROWS) + 1), key=lambda rows: -(-height // rows) * (rows + 1))


def _tile_steps(depth: Size) -> int:
    return min(depth, _MOST_STEPS) if isinstance(depth, int) else 1


def _loads(nest: Nest, node: Node, across: int, along: int) -> float:
    """For each of a tile's multiplications."""
    rows, steps = range(_tile_rows(nest.shape[across])), range(_tile_steps(nest.shape[along]))
    operands = (nest.strides[arg] for arg in node.args)
    places = ({row * x[across] + step * x[along] for row in rows for step in steps} for x in operands)
    return sum(map(len, places)) / (len(rows) * len(steps))


def choose_depthwise(frame: Frame, node: Node, target: Target) -> Depthwise | None:
    nest, (left, right) = frame.nest, (frame.nest.strides[arg] for arg in node.args)
    if not nest.serial or len(nest.shape) - 1 in nest.serial or not left[-1] == right[-1] == 1:
        return None
    fewest = min(target.lanes(node.type.dtype), _FEWEST_LANES)
    if not isinstance(width := nest.shape[-1], int) or width < fewest:
        return None
    axes = [a for a in nest.parallel if (left[a] == 0) != (right[a] == 0)]
    nearest = sorted(axes, key=lambda a: abs(estimate(left[a] + right[a])))[:2]

    def cost(pair: tuple[int, int]) -> float:
        """Rather not the innermost axis: then each row reads memory in order from tile to tile."""
        return _loads(nest, node, *pair) * (1.5 if pair[0] == nearest[0] else 1)

    best = min(itertools.product(nearest, nest.serial), key=cost, default=None)
    return Depthwise(frame, node, *best, target) if best else None
