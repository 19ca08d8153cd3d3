"""Attention on the CPU, block by block, so that the scores are never stored.

A task takes one head, and a *stripe* of its blocks of queries. The queries lie along the vectors, so a block
of scores has a row for each key, and a softmax needs no sum across lanes.

A block of keys that is wholly masked is skipped, but only if that cannot show: 0 times infinity is NaN.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Shape, Size, estimate, product
from compiled_grad.ir.types import DType, bool_, int32, int64

from ..attention import DRAWS, SAVED, Operands, draw, operands_of
from ..target import CustomKernel, Target
from .blocks import (
    STACK_BYTES,
    Blocks,
    columns_of,
    corner_of,
    matrix_at,
    rounded_up,
    rows_of,
    transpose_of,
)
from .custom import Strided
from .elementwise import cast
from .loops import Carried, Loop, share
from .math import exp_of_negative
from .mlir import Register, select
from .point import Index
from .prefetch import prefetch_line
from .vectors import Vectors

_FEWEST_QUERIES = 5  # with fewer, most lanes would idle, and the scores take little memory
_MOST_QUERIES, _KEYS = 128, (48, 24, 12)  # in a block
_TASKS, _BACKWARD_TASKS = 32, 8  # each stripe of a backward has its own sums for the keys and the values
_WORTH_STRIPES = 1 << 18  # scores of one head
_SHORT, _CACHED = 256, 1 << 21  # keys; scores in all
_TAME = 2.0**32  # a product of three such numbers is finite


class _Plan(NamedTuple):
    """The sizes of the blocks."""

    width: int
    queries: int
    keys: int


def _plan(q: Shape, v: Shape, dtype: DType, target: Target, is_backward: bool) -> _Plan | None:
    """The blocks that fit on the stack, and take the least copying."""
    count, depth, size, lanes = q[-2], q[-1], v[-1], target.lanes(dtype)
    if not isinstance(depth, int) or not isinstance(size, int):
        return None
    most = min(count, _MOST_QUERIES) if isinstance(count, int) else _MOST_QUERIES

    def fits(plan: _Plan) -> bool:
        of_q, of_v = (rounded_up(n, plan.width) for n in (depth, size))
        features = 3 * of_q + 2 * of_v if is_backward else of_q + of_v
        for_query = features + 2 * rounded_up(plan.keys, lanes) + 4  # with its scores and statistics
        return (plan.queries * for_query + plan.keys * 2 * max(of_q, of_v)) * dtype.itemsize <= STACK_BYTES

    plans = (
        _Plan(width, queries, keys)
        for width in (2 * lanes, lanes)
        for queries, keys in itertools.product(range(width, most + width, width), _KEYS)
    )
    return min(filter(fits, plans), key=lambda x: (-x.width, 2 / x.queries + 1 / x.keys), default=None)


def _stripes(q: Shape, plan: _Plan, tasks: int) -> int:
    """A power of two, which cores divide evenly."""
    heads, count = math.prod(size for size in q[:-2] if isinstance(size, int)), q[-2]
    wanted = 1 << (math.ceil(tasks / heads) - 1).bit_length()
    return min(wanted, math.ceil(count / plan.queries)) if isinstance(count, int) else wanted


class _Spot(NamedTuple):
    """A block of scores."""

    top: Size  # its first query
    queries: Size
    start: Size  # its first key
    keys: Size
    skipped: Size  # the queries of the task's block that come before `top`


class _Attention:
    """What both directions do: they find the blocks of scores that count, and compute them."""

    def __init__(
        self, scalars: Vectors, operands: Sequence[Strided], is_causal: bool, is_backward: bool
    ) -> None:
        self.all = x = operands_of(operands)
        self.writer, self.is_causal, self.dtype = scalars.writer, is_causal, x.scale.dtype
        plan = _plan(x.q.layout.shape, x.v.layout.shape, self.dtype, self.writer.target, is_backward)
        assert plan
        self.plan, self.blocks = plan, Blocks(self.writer, self.dtype, plan.width)
        self.depth, self.size = int(x.q.layout.shape[-1]), int(x.v.layout.shape[-1])
        self.queries, self.scores, self.spare = map(self.for_queries, (self.depth, plan.keys, plan.keys))
        self.keys, self.values = (self.blocks.allocate(plan.keys, max(self.depth, self.size)) for _ in "kv")
        self.seeds, self.total_size = self.blocks.allocate(1, plan.queries, int32), self.blocks.allocate(1, 1)
        self.scale = self._number(x.scale)

    def for_queries(self, rows: int) -> Strided:
        """A block with a column for each."""
        block = self.blocks.allocate(rounded_up(rows, self.blocks.native.lanes), self.plan.queries)
        return rows_of(block, 0, rows)

    def _number(self, x: Strided) -> Register:
        return self.blocks.wide.load(x.memory, x.layout.offset, x.dtype, stride=0)

    def share(self, stripes: int, products: int, task: Callable[[list[Size], Size], None]) -> tuple[int, int]:
        """A task gets its head's index and its stripe."""
        *batch, count, _ = self.all.q.layout.shape
        loops = [Loop(axis, size, 1) for axis, size in enumerate([*batch, stripes])]
        scores = math.prod(map(estimate, [*batch, count, self.all.k.layout.shape[-2]]))
        cycles = scores * (products * self.depth + 32) // self.plan.width

        def run(index: Index) -> None:
            task([index[axis] for axis in range(len(batch))], index[len(batch)])

        return share(self.writer, loops, cycles, run), cycles

    def head(self, batch: Sequence[Size]) -> Operands[Strided]:
        return operands_of([matrix_at(x, *batch) if len(x.layout.shape) > 1 else x for x in self.all if x])

    def may_skip(self, matrices: Sequence[Strided]) -> Register:
        """Whether they are so far from infinity that a masked pair adds just 0."""
        blocks = self.blocks

        def add(x: Strided, column: Size, mask: Register | None) -> None:
            def row(at: Size, totals: Carried) -> Carried:
                return [totals[0] + abs(cast(blocks.get(x, at, column, mask), dtype=self.dtype))]

            totals = self.writer.loop(0, x.layout.shape[0], 1, [blocks.get(self.total_size, 0, 0)], row)
            blocks.put(self.total_size, 0, 0, totals[0])

        blocks.put(self.total_size, 0, 0, abs(self.scale))
        for x in matrices if self.is_causal or self.all.mask else ():
            blocks.along(x.layout.shape[1], partial(add, x))
        return (blocks.get(self.total_size, 0, 0) < _TAME).reduced("and")

    def for_each_queries(
        self, x: Operands[Strided], stripe: Size, stripes: int, body: Callable[[Size, Size], None]
    ) -> None:
        """The body gets a block's first and their number. It finds them scaled, and their seeds loaded."""
        total, step, blocks = x.q.layout.shape[0], self.plan.queries, self.blocks

        def block(top: Size) -> None:
            count = self.writer.index_op("minsi", total - top, step)
            blocks.update(blocks.load_transposed(self.queries, rows_of(x.q, top, count)), self.scaled)
            if x.seeds:
                blocks.load(self.seeds, transpose_of(rows_of(x.seeds, top, count)))
            body(top, count)

        self.writer.repeat(stripe * step, total, stripes * step, block)

    def scaled(self, row: Size, column: Size, x: Register) -> Register:
        return x * self.scale

    def for_each_keys(
        self, x: Operands[Strided], top: Size, count: Size, may_skip: Register, body: Callable[[_Spot], None]
    ) -> None:
        """The body finds the keys loaded, and the masked scores computed."""
        writer, total, width = self.writer, x.k.layout.shape[0], self.plan.width
        skips = writer.position(cast(may_skip, dtype=int64)) if self.is_causal else 0

        def block(start: Size) -> None:
            too_early = writer.index_op("maxsi", start - top, 0)  # queries, to see any of these keys
            skipped = writer.index_op("divui", too_early, width) * width * skips
            keys = writer.index_op("minsi", total - start, self.plan.keys)
            spot = _Spot(top + skipped, count - skipped, start, keys, skipped)
            mask = x.mask and columns_of(rows_of(x.mask, spot.top, spot.queries), start, keys)
            is_hidden, is_open = self._survey(mask)
            with writer.when(~(is_hidden & may_skip)):
                loaded = self.blocks.load(self.keys, rows_of(x.k, start, keys))
                scores = self.blocks.multiply(self.scores, loaded, self.part(self.queries, spot))
                if self.is_causal:
                    with writer.when(writer.is_below(spot.top + 1, start + keys)):
                        self.blocks.update(scores, partial(self._if_past, spot))
                if mask:
                    with writer.when(~is_open):
                        self._apply(mask, scores)
                body(spot)

        too_late = writer.index_op("maxsi", total - top - count, 0)  # keys, for any of these queries
        writer.repeat(0, total - skips * too_late, self.plan.keys, block)

    def part(self, block: Strided, spot: _Spot) -> Strided:
        """Of a block with a column for each query."""
        return columns_of(block, spot.skipped, spot.queries)

    def _if_past(self, spot: _Spot, row: Size, column: Size, score: Register) -> Register:
        is_too_early = self.blocks.wide.first_lanes(spot.start + row - spot.top - column)
        return select(is_too_early, -math.inf, score)

    def _survey(self, mask: Strided | None) -> tuple[Register, Register]:
        """Whether it is sure to hide every key, and whether to leave every score as it is."""
        writer, row = self.writer, Vectors(self.writer, self.plan.keys, 0)
        if mask is None:
            return writer.constant(False, bool_, 1), writer.constant(True, bool_, 1)
        (queries, keys), (pitch, stride) = mask.layout[:2]

        def step(query: Size, known: Carried) -> Carried:
            x = row.load(mask.memory, mask.address(query, 0), mask.dtype, stride)
            is_hidden, is_open = (~x, x) if x.dtype is bool_ else (x.equals(-math.inf), x.equals(0))
            return [known[0] & is_hidden, known[1] & is_open]

        is_whole = writer.index_op("divui", keys, row.lanes)  # the last few keys are not worth a look
        known = writer.loop(0, is_whole, 1, [writer.is_below(0, is_whole).broadcast(row.lanes)] * 2, step)
        if pitch != 0:  # the first row of a bias shows that the others need no look
            may_be_plain = known[0].reduced("and") | known[1].reduced("and")
            known = writer.loop(1, queries * writer.position(cast(may_be_plain, dtype=int64)), 1, known, step)
        return known[0].reduced("and"), known[1].reduced("and")

    def _apply(self, mask: Strided, scores: Strided) -> None:
        def masked(row: Size, column: Size, score: Register) -> Register:
            x = self.blocks.get(self.spare, row, column)
            return select(x.equals(0), -math.inf, score) if mask.dtype is bool_ else score + x

        self.blocks.load_transposed(self.spare, mask)
        self.blocks.update(scores, masked)

    def prefetch(self, mask: Strided | None, spot: _Spot, row: Size, column: Size) -> None:
        """A vector's share of a bias's next block, whose rows lie too far apart for a core to follow."""
        if mask and mask.dtype is not bool_ and mask.layout.strides[0] != 0:
            key, query = self.writer.quotient_and_rest(row, width := self.plan.width)
            place = mask.address(spot.top + column + query, spot.start + self.plan.keys + key * width)
            prefetch_line(self.writer, mask.memory, place)

    def dropout(self, spot: _Spot, column: Size) -> Callable[[Size, Register], Register]:
        """For a vector of queries: a function of a key's row, and of what to drop or to scale up."""
        if not self.all.rate:
            return lambda row, x: x
        rate, seeds = self._number(self.all.rate), self.blocks.get(self.part(self.seeds, spot), 0, column)
        cutoff, gain = rate * DRAWS, 1 / (1 - rate)

        def dropped(row: Size, x: Register) -> Register:
            drawn = cast(draw(seeds, self.blocks.wide.repeated(spot.start + row)), dtype=self.dtype)
            return x * select(drawn < cutoff, 0, gain)

        return dropped


def _forward(
    scalars: Vectors, operands: Sequence[Strided], results: Sequence[Strided | None], attrs: Mapping[str, Any]
) -> tuple[int, int]:
    """The sums so far are scaled down whenever a block raises a query's peak."""
    common = _Attention(scalars, operands, attrs["is_causal"], is_backward=False)
    blocks, writer, plan = common.blocks, common.writer, common.plan
    sums = common.for_queries(common.size)
    peaks, totals = (blocks.allocate(1, plan.queries) for _ in range(2))
    stripes = _stripes(common.all.q.layout.shape, plan, _TASKS)

    def exponentiate(mask: Strided | None, spot: _Spot, column: Size) -> None:
        at, dropped = spot.skipped + column, common.dropout(spot, column)

        def highest(row: Size, peak: Carried) -> Carried:
            score = blocks.get(common.scores, row, column)
            return [select(score > peak[0], score, peak[0])]  # a NaN shows in the total

        def grow(row: Size, total: Carried) -> Carried:
            common.prefetch(mask, spot, row, column)
            grown = exp_of_negative(blocks.get(common.scores, row, column) - peak)
            blocks.put(common.scores, row, column, dropped(row, grown))
            return [total[0] + grown]

        old = blocks.get(peaks, 0, at)
        (peak,) = writer.loop(0, spot.keys, 1, [old], highest)
        (total,) = writer.loop(0, spot.keys, 1, [blocks.constant(0)], grow)
        fading = exp_of_negative(old - peak)
        blocks.put(peaks, 0, at, peak)
        blocks.put(totals, 0, at, blocks.get(totals, 0, at).multiply_add(fading, total))
        with writer.when((peak > old).reduced("or")):
            blocks.update(columns_of(sums, at, plan.width), lambda row, column, x: x * fading)

    def task(batch: list[Size], stripe: Size) -> None:
        x = common.head(batch)
        may_skip = common.may_skip([x.v] if not x.mask or x.mask.dtype is bool_ else [x.q, x.k, x.v])

        def mix(spot: _Spot) -> None:
            writer.repeat(0, spot.queries, plan.width, partial(exponentiate, x.mask, spot))
            values = blocks.load(common.values, rows_of(x.v, spot.start, spot.keys))
            weights = corner_of(common.scores, spot.keys, spot.queries)
            blocks.multiply(common.part(sums, spot), transpose_of(values), weights, adds=True)

        def queries(top: Size, count: Size) -> None:
            for block, value in ((sums, 0), (totals, 0), (peaks, float(np.finfo(common.dtype.name).min))):
                blocks.fill(block, value)
            common.for_each_keys(x, top, count, may_skip, mix)
            blocks.update(totals, lambda row, column, total: select(total.equals(0), 0, 1 / total))
            blocks.update(
                columns_of(sums, 0, count), lambda row, column, y: y * blocks.get(totals, 0, column)
            )
            y, *statistics = (result and rows_of(matrix_at(result, *batch), top, count) for result in results)
            if y:
                blocks.store_transposed(y, sums)
            for result, block in zip(statistics, (peaks, totals)):
                if result:
                    blocks.store(transpose_of(result), block)

        common.for_each_queries(x, stripe, stripes, queries)

    return common.share(stripes, 2, task)


def _backward(
    scalars: Vectors, operands: Sequence[Strided], results: Sequence[Strided | None], attrs: Mapping[str, Any]
) -> tuple[int, int]:
    """The queries' cotangents are summed on the stack, and the keys' and the values' in the results."""
    common = _Attention(scalars, operands[SAVED:], attrs["is_causal"], is_backward=True)
    blocks, writer, plan, (dq, dk, dv) = common.blocks, common.writer, common.plan, results
    sums, cotangents = common.for_queries(common.depth), common.for_queries(common.size)
    q_rows, g_rows = (blocks.allocate(plan.queries, size) for size in (common.depth, common.size))
    statistics = [blocks.allocate(1, plan.queries) for _ in range(SAVED - 1)]
    stripes = _backward_stripes(common.all.q.layout.shape, common.all.k.layout.shape, plan)

    def differentiate(mask: Strided | None, spot: _Spot, column: Size) -> None:
        """Scores become weights, and the weights' cotangents the scores'."""
        delta, peak, factor = (blocks.get(block, 0, spot.skipped + column) for block in statistics)
        dropped = common.dropout(spot, column)

        def vector(row: Size) -> None:
            common.prefetch(mask, spot, row, column)
            weight = exp_of_negative(blocks.get(common.scores, row, column) - peak) * factor
            excess = dropped(row, blocks.get(common.spare, row, column)) - delta
            blocks.put(common.scores, row, column, dropped(row, weight))
            blocks.put(common.spare, row, column, select(weight.differs(0), weight * excess, 0))

        writer.repeat(0, spot.keys, 1, vector)

    def task(batch: list[Size], stripe: Size) -> None:
        x, (g, *saved) = common.head(batch), (matrix_at(operand, *batch) for operand in operands[:SAVED])
        of_k, of_v = (result and matrix_at(result, *[stripe] * (stripes > 1), *batch) for result in (dk, dv))
        may_skip = common.may_skip([x.q, x.k, g, transpose_of(saved[0])])
        for total in filter(None, (of_k, of_v)):
            blocks.fill(total, 0)

        def add_up(spot: _Spot) -> None:
            values = blocks.load(common.values, rows_of(x.v, spot.start, spot.keys))
            of_scores = blocks.multiply(common.spare, values, common.part(cotangents, spot))
            writer.repeat(0, spot.queries, plan.width, partial(differentiate, x.mask, spot))
            weights = corner_of(common.scores, spot.keys, spot.queries)
            for total, left, right in ((of_v, weights, g_rows), (of_k, of_scores, q_rows)):
                if total:
                    term = blocks.multiply(common.values, left, rows_of(right, spot.skipped, spot.queries))
                    blocks.store(rows_of(total, spot.start, spot.keys), term, adds=True)
            if dq:
                keys = corner_of(common.keys, spot.keys, common.depth)
                blocks.multiply(common.part(sums, spot), transpose_of(keys), of_scores, adds=True)

        def queries(top: Size, count: Size) -> None:
            blocks.fill(sums, 0)
            blocks.update(blocks.load(q_rows, rows_of(x.q, top, count)), common.scaled)
            blocks.load(g_rows, rows_of(g, top, count))
            blocks.load_transposed(cotangents, rows_of(g, top, count))
            for block, operand in zip(statistics, saved):
                blocks.load(block, transpose_of(rows_of(operand, top, count)))
            common.for_each_keys(x, top, count, may_skip, add_up)
            if dq:
                blocks.update(sums, common.scaled)
                blocks.store_transposed(rows_of(matrix_at(dq, *batch), top, count), sums)

        common.for_each_queries(x, stripe, stripes, queries)

    return common.share(stripes, 5, task)


def _backward_stripes(q: Shape, k: Shape, plan: _Plan) -> int:
    scores = q[-2] * k[-2]
    return 1 if isinstance(scores, int) and scores < _WORTH_STRIPES else _stripes(q, plan, _BACKWARD_TASKS)


def _plan_for(target: Target, call: Node) -> _Plan | None:
    is_backward = "of_scores" in call.attrs
    x = operands_of([arg.type for arg in call.args[SAVED * is_backward :]])
    if call.attrs.get("of_scores") or (isinstance(count := x.q.shape[-2], int) and count < _FEWEST_QUERIES):
        return None
    return _plan(x.q.shape, x.v.shape, x.scale.dtype, target, is_backward)


def _accepts(target: Target, call: Node) -> bool:
    return _plan_for(target, call) is not None


def _parts(target: Target, call: Node) -> tuple[int, ...]:
    q, k, plan = call.args[SAVED].type.shape, call.args[SAVED + 1].type.shape, _plan_for(target, call)
    assert plan
    return 1, *[_backward_stripes(q, k, plan)] * 2


def _is_marginal(call: Node) -> bool:
    """Few scores, of which few are skipped, are faster to keep than to compute twice."""
    x = operands_of([arg.type for arg in call.args[SAVED:]])
    keys, most = x.k.shape[-2], _SHORT // (2 if call.attrs["is_causal"] or x.mask else 1)
    scores = product((*x.q.shape[:-1], keys))
    return isinstance(scores, int) and scores <= _CACHED and int(keys) <= most and not x.rate


def attention_kernels(target: Target) -> tuple[CustomKernel, ...]:
    accepts = partial(_accepts, target)
    return (
        CustomKernel("attention", accepts, _forward),
        CustomKernel("attention_backward", accepts, _backward, partial(_parts, target), _is_marginal),
    )
