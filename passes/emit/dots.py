"""Contractions on the CPU with too few columns to fill vectors: a tile of dot products, along the depth."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate, product

from ..target import Target
from .loops import Carried, Loop, accumulate, added
from .mlir import Register
from .point import Frame, Index
from .tiles import ROWS, Rows, finish, lane_totals

_TILE_ROWS, _BLOCK_ROWS = 4, 64
_LONGEST_SUM = 256


class Dots:
    """A tile has a sum for each lane, so that adding up their lanes leaves one full vector."""

    def __init__(self, frame: Frame, node: Node, lanes: int) -> None:
        nest, self.node = frame.nest, node
        self.axis, self.width = len(nest.shape) - 1, int(nest.shape[-1])
        self.frame = replace(frame, axis=nest.serial[-1], lanes=lanes)
        self.row_axes = [a for a in nest.parallel if nest.strides[node.args[1]][a] == 0]
        self.height = product(nest.shape[a] for a in self.row_axes)
        self.pitch = math.ceil(self.width / lanes) * lanes
        self.sums = frame.allocate(_BLOCK_ROWS * self.pitch, node.type.dtype)

    def loops(self) -> list[Loop]:
        nest = self.frame.nest
        batches = [Loop(a, nest.shape[a], 1) for a in nest.parallel[:-1] if a not in self.row_axes]
        return [*batches, Loop(ROWS, self.height, _BLOCK_ROWS)]

    def run(self, task: Index) -> None:
        """A few columns stay in the first-level cache while the block's rows pass over them."""
        frame, writer, columns = self.frame, self.frame.writer, self.frame.lanes // _TILE_ROWS
        corner = {axis: at for axis, at in task.items() if axis != ROWS} | {self.axis: 0}
        height = writer.index_op("minsi", self.height - task[ROWS], _BLOCK_ROWS)

        def rows_at(offset: Size) -> Rows:
            return Rows.starting_at(frame, self.row_axes, _TILE_ROWS, task[ROWS] + offset)

        def tile(column: Size, offset: Size) -> None:
            places = (writer.index_op("minsi", column + n, self.width - 1) for n in range(columns))
            totals = self._multiply(
                [rows_at(offset).at(corner, n) for n in range(_TILE_ROWS)],
                [corner | {self.axis: place} for place in places],
            )
            for n in range(_TILE_ROWS):
                row = totals.shuffle(totals, list(range(n * columns, (n + 1) * columns)))
                frame.store(self.sums, (offset + n) * self.pitch + column, row)

        def finish_rows(offset: Size) -> None:
            across, sums = replace(frame, axis=self.axis), {self.node: self.sums}
            finish(across, corner, rows_at(offset), sums, offset * self.pitch, self.pitch, 0, self.width)

        writer.repeat(
            0, self.width, columns, lambda column: writer.repeat(0, height, _TILE_ROWS, partial(tile, column))
        )
        writer.repeat(0, height, _TILE_ROWS, finish_rows)

    def _multiply(self, rows: Sequence[Index], columns: Sequence[Index]) -> Register:
        frame, dtype = self.frame, self.node.type.dtype

        def step(depth: Index, totals: Carried) -> Carried:
            sides = (
                [frame.read(view, at | depth, dtype) for at in side]
                for view, side in zip(self.node.args, (rows, columns))
            )
            return [x.multiply_add(y, total) for (x, y), total in zip(itertools.product(*sides), totals)]

        zeros = [frame.writer.constant(0, dtype, frame.lanes)] * frame.lanes
        totals = accumulate(frame, {}, zeros, step, added, _LONGEST_SUM)
        return lane_totals(totals, operator.add)


def choose_dots(frame: Frame, node: Node, target: Target) -> Dots | None:
    nest, lanes = frame.nest, target.lanes(node.type.dtype)
    left, right = (nest.strides[arg] for arg in node.args)
    if not nest.serial or len(nest.shape) - 1 in nest.serial or left[-1] != 0 or right[-1] == 0:
        return None
    height = math.prod(estimate(nest.shape[a]) for a in nest.parallel if right[a] == 0)
    depths, along = [nest.shape[a] for a in nest.serial], nest.serial[-1]
    fits = left[along] == right[along] == 1 and suits_dots(height, depths, nest.shape[-1], lanes)
    return Dots(frame, node, lanes) if fits else None


def suits_dots(height: int, depths: Sequence[Size], width: Size, lanes: int) -> bool:
    """Adding up lanes pays only after a long sum. The last of `depths` is contiguous."""
    is_narrow = isinstance(width, int) and 2 * width <= 3 * lanes and lanes > _TILE_ROWS
    is_whole = isinstance(depths[-1], int) and depths[-1] % lanes == 0
    return is_narrow and is_whole and height >= _TILE_ROWS and estimate(product(depths)) >= 16 * lanes
