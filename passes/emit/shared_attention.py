"""Attention on a GPU, in one launch each way. The scores pass through a workgroup's memory, a tile at a time.

A task makes a block of rows of a result: its *own* positions. It goes through the *other* positions in
blocks. The own ones are queries and the others keys, except for the cotangents of keys and values.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from compiled_grad.ir.graph import Node
from compiled_grad.ir.sizes import Size, estimate, product
from compiled_grad.ir.types import bool_, float32, int32

from ..attention import DRAWS, SAVED, draw, operands_of
from ..target import CustomKernel
from .custom import Strided
from .elementwise import ELEMENTWISE, cast
from .loops import Carried, Loop, for_each_task, thread, unravel
from .math import divide, exp, maximum
from .mlir import Register, select
from .slabs import ROOMY_BYTES, Slabs, Source, slabs_for, tile_size
from .vectors import Memory, Vectors
from .workgroups import allocate_shared, barrier

_OWN = 32  # positions in a task
_FEWEST_QUERIES = 4  # with fewer, the scores are small, and plain sums use more threads
_LOWEST = float(np.finfo(np.float32).min)
_scaled = ELEMENTWISE["scale"]


class _Task(NamedTuple):
    """Where a workgroup is."""

    batch: list[Size]
    top: Size  # its first own position
    left: Size  # its first column of the results
    owns_keys: bool


class _Attention:
    """What the forward and the backward share."""

    def __init__(
        self, scalars: Vectors, operands: Sequence[Strided], is_causal: bool, results: Sequence[Strided]
    ) -> None:
        self.scalars, self.writer, self.is_causal = scalars, scalars.writer, is_causal
        self.x = x = operands_of(operands)
        *self.batch, self.queries, _ = x.q.layout.shape
        self.keys = x.k.layout.shape[-2]
        kind = slabs_for(scalars, x.q.dtype) if x.q.dtype.is_half else Slabs
        most = 64 if self.writer.target.limits.workgroup_bytes >= ROOMY_BYTES else 32
        self.others = max(tile_size(count, _OWN, most) for count in (self.queries, self.keys))
        self.width = max(tile_size(y.layout.shape[-1], kind.least[1], 2 * most) for y in results)
        self.scoring, self.mixing = (
            kind(scalars, (_OWN, size), x.q.dtype, float32) for size in (self.others, self.width)
        )
        self.slabs = allocate_shared(self.writer, max(self.scoring.words, self.mixing.words), float32)

    def new_tile(self) -> Memory:
        return allocate_shared(self.writer, _OWN * (self.others + 1), float32)

    def slot(self, own: Size, other: Size) -> Size:
        """The odd pitch spreads a column over the banks."""
        return own * (self.others + 1) + other

    def count_tasks(self, result: Strided) -> list[Size]:
        *batch, rows, columns = result.layout.shape
        return [*batch, self.writer.ceil_div(rows, _OWN), self.writer.ceil_div(columns, self.width)]

    def task(self, number: Size, counts: Sequence[Size], owns_keys: bool = False) -> _Task:
        at = unravel(self.writer, number, [Loop(a, n, 1) for a, n in enumerate(counts)], counts)
        *batch, row, column = (at[a] for a in range(len(counts)))
        return _Task(batch, row * _OWN, column * self.width, owns_keys)

    def element(self, task: _Task, x: Strided, row: Size, column: Size = 0) -> Register:
        """Past the end of either axis, the last one."""
        ends = zip((row, column), x.layout.shape[-2:])
        index = (self.writer.index_op("minsi", position, size - 1) for position, size in ends)
        return self.scalars.load(x.memory, x.address(*task.batch, *index), x.dtype)

    def number(self, x: Strided) -> Register:
        return self.scalars.load(x.memory, x.layout.offset, x.dtype)

    def for_each_block(
        self, task: _Task, totals: Carried, run: Callable[[Size, Carried], Carried]
    ) -> Carried:
        """`run` gets the first of the other positions. Blocks that causality hides are left out."""
        if task.owns_keys:
            return self.writer.loop(task.top * self.is_causal, self.queries, self.others, totals, run)
        end = self.writer.index_op("minsi", task.top + _OWN, self.keys) if self.is_causal else self.keys
        return self.writer.loop(0, end, self.others, totals, run)

    def score(self, task: _Task, first: Size, of_queries: Strided, of_keys: Strided, tile: Memory) -> None:
        """Fill a tile with the dot products of the rows of two tensors."""

        def rows(x: Strided, start: Size) -> Source:
            return Source(lambda row, depth: self.element(task, x, start + row, depth), _has_dense_rows(x))

        own, other = (of_keys, of_queries) if task.owns_keys else (of_queries, of_keys)
        sources = rows(own, task.top), rows(other, first)
        totals = self._sum(self.scoring, sources, own.layout.shape[-1], self.scoring.zeros())
        for cell, total in zip(self.scoring.cells(), totals):
            self.scalars.store(tile, self.slot(*cell), total)

    def for_each_score(self, task: _Task, first: Size, run: Callable[[Size, Size, Size], None]) -> None:
        """`run` gets a slot of the tiles, its query and its key. Neighbouring threads differ in the key."""

        def point(number: Size) -> None:
            slow, fast = self.writer.quotient_and_rest(number, _OWN if task.owns_keys else self.others)
            if task.owns_keys:
                run(self.slot(fast, slow), first + slow, task.top + fast)
            else:
                run(self.slot(slow, fast), task.top + slow, first + fast)

        barrier(self.writer)
        self.writer.repeat(thread(self.writer), _OWN * self.others, self.scoring.threads, point)
        barrier(self.writer)

    def masked(self, task: _Task, dot: Register, query: Size, key: Size) -> Register:
        score, seen = dot * self.number(self.x.scale), self.writer.is_below(key, self.keys)
        if self.is_causal:
            seen &= self.writer.is_below(key, query + 1)
        if self.x.mask and self.x.mask.dtype is bool_:
            seen &= self.element(task, self.x.mask, query, key)
        elif self.x.mask:
            score += self.element(task, self.x.mask, query, key)
        return select(seen, score, -math.inf)

    def dropped(self, task: _Task, x: Register, query: Size, key: Size) -> Register:
        if self.x.seeds is None or self.x.rate is None:
            return x
        drawn = draw(self.element(task, self.x.seeds, query), cast(self.scalars.integer(key), dtype=int32))
        rate = self.number(self.x.rate)
        return x * select(cast(drawn, dtype=float32) < rate * DRAWS, 0, divide(rate.like(1), 1 - rate))

    def mix(
        self, task: _Task, first: Size, weight: Callable[[Size, Size], Register], x: Strided, totals: Carried
    ) -> Carried:
        """Add a block of the rows of `x`, each times its weight for each own position."""
        columns = Source(
            lambda column, other: self.element(task, x, first + other, task.left + column),
            not _has_dense_rows(x),
        )
        count = self.writer.index_op("minsi", x.layout.shape[-2] - first, self.others)
        return self._sum(self.mixing, (Source(weight, True), columns), count, totals)

    def store(self, task: _Task, x: Strided, totals: Carried) -> None:
        """Through the shared memory, half the rows at a time, so that neighbours store neighbours."""
        writer, (rows, columns), height = self.writer, x.layout.shape[-2:], _OWN // 2

        def point(start: Size, slot: Size) -> None:
            row, column = writer.quotient_and_rest(slot, self.width)
            index = task.top + start + row, task.left + column
            with writer.when(writer.is_below(index[0], rows) & writer.is_below(index[1], columns)):
                value = cast(self.scalars.load(self.slabs, slot, float32), dtype=x.dtype)
                self.scalars.store(x.memory, x.address(*task.batch, *index), value)

        def half(start: Size) -> None:
            barrier(writer)
            for (row, column), total in zip(self.mixing.cells(), totals):
                with writer.when(writer.is_below(row - start, height)):
                    self.scalars.store(self.slabs, (row - start) * self.width + column, total)
            barrier(writer)
            writer.repeat(thread(writer), height * self.width, self.mixing.threads, partial(point, start))

        writer.repeat(0, _OWN, height, half)

    def _sum(self, slabs: Slabs, sources: Sequence[Source], depth: Size, totals: Carried) -> Carried:
        def add(start: Size, totals: Carried) -> Carried:
            return slabs.add(self.slabs, sources, start, depth, totals)

        return self.writer.loop(0, depth, slabs.depth, totals, add)


def _has_dense_rows(x: Strided) -> bool:
    down, along = (abs(estimate(stride)) for stride in x.layout.strides[-2:])
    return along <= down or not down


def _forward(
    scalars: Vectors, operands: Sequence[Strided], results: Sequence[Strided | None], attrs: Mapping[str, Any]
) -> tuple[int, int]:
    """When a row's peak rises, all that it has summed so far fades by the same factor."""
    writer, (y, *statistics), (q, _, v, *_) = scalars.writer, results, operands
    like = y or q._replace(layout=q.layout._replace(shape=(*q.layout.shape[:-1], 1)))
    a = _Attention(scalars, operands, attrs["is_causal"], [like])
    tile, (peaks, sums, fades) = a.new_tile(), (allocate_shared(writer, _OWN, float32) for _ in range(3))
    load, store = partial(scalars.load, dtype=float32), scalars.store
    row, zero = thread(writer), a.mixing.zeros()[0]
    for_rows = partial(writer.when, writer.is_below(row, _OWN))

    def along_row(start: Register, combine: Callable[[Register, Register], Register]) -> Register:
        def step(other: Size, totals: Carried) -> Carried:
            return [combine(totals[0], load(tile, a.slot(row, other)))]

        return writer.loop(0, a.others, 1, [start], step)[0]

    def block(task: _Task, first: Size, totals: Carried) -> Carried:
        def mask(slot: Size, query: Size, key: Size) -> None:
            store(tile, slot, a.masked(task, load(tile, slot), query, key))

        def grow(slot: Size, query: Size, key: Size) -> None:
            store(tile, slot, exp(load(tile, slot) - load(peaks, query - task.top)))

        def weight(own: Size, other: Size) -> Register:
            return a.dropped(task, load(tile, a.slot(own, other)), task.top + own, first + other)

        a.score(task, first, q, a.x.k, tile)
        a.for_each_score(task, first, mask)
        with for_rows():
            store(peaks, row, peak := along_row(old := load(peaks, row), maximum))
            store(fades, row, exp(old - peak))
        a.for_each_score(task, first, grow)
        with for_rows():
            store(sums, row, load(sums, row) * load(fades, row) + along_row(zero, Register.__add__))
        totals = [total * load(fades, own) for total, (own, _) in zip(totals, a.mixing.cells())]
        return a.mix(task, first, weight, v, totals)

    def run(number: Size) -> None:
        task = a.task(number, counts)
        barrier(writer)
        with for_rows():
            store(peaks, row, zero.like(_LOWEST))
            store(sums, row, zero)
        totals = a.for_each_block(task, a.mixing.zeros(), partial(block, task))
        with for_rows():
            total = load(sums, row)
            store(sums, row, factor := select(total.equals(0), 0, divide(total.like(1), total)))
            is_first = writer.is_below(task.top + row, a.queries) & writer.is_below(task.left, 1)
            with writer.when(is_first):
                for x, value in zip(statistics, (load(peaks, row), factor)):
                    if x:
                        store(x.memory, x.address(*task.batch, task.top + row, 0), value)
        barrier(writer)
        if y:
            a.store(task, y, [total * load(sums, own) for total, (own, _) in zip(totals, a.mixing.cells())])

    counts = a.count_tasks(like)
    return for_each_task(writer, product(counts), run), 0


def _backward(
    scalars: Vectors, operands: Sequence[Strided], results: Sequence[Strided | None], attrs: Mapping[str, Any]
) -> tuple[int, int]:
    """Some tasks own queries and the rest keys, so that no two add to one sum. Each score is made twice."""
    writer, (g, delta, peak, factor), (q, k, v, *_) = scalars.writer, operands[:SAVED], operands[SAVED:]
    dq, dk, dv, d_scores = (*results, None)[:4]
    widest = max(k, v, key=lambda x: int(x.layout.shape[-1]))
    a = _Attention(scalars, operands[SAVED:], attrs["is_causal"], [widest])
    weights, slopes = a.new_tile(), a.new_tile()
    load, store, zeros = partial(scalars.load, dtype=float32), scalars.store, a.mixing.zeros()

    def block(task: _Task, pairs: Sequence[tuple[Memory, Strided]], first: Size, totals: Carried) -> Carried:
        def point(slot: Size, query: Size, key: Size) -> None:
            score = a.masked(task, load(weights, slot), query, key)
            weight = exp(score - a.element(task, peak, query)) * a.element(task, factor, query)
            excess = a.dropped(task, load(slopes, slot), query, key) - a.element(task, delta, query)
            slope = _scaled(weight, excess)
            store(weights, slot, a.dropped(task, weight, query, key))
            store(slopes, slot, slope)
            if d_scores and not task.owns_keys:
                inside = writer.is_below(query, a.queries) & writer.is_below(key, a.keys)
                with writer.when(inside & writer.is_below(task.left, 1)):
                    store(d_scores.memory, d_scores.address(*task.batch, query, key), slope)

        def weight(tile: Memory, own: Size, other: Size) -> Register:
            return load(tile, a.slot(own, other))

        a.score(task, first, q, k, weights)
        a.score(task, first, g, v, slopes)
        a.for_each_score(task, first, point)
        parts = (totals[n * len(zeros) :][: len(zeros)] for n in range(len(pairs)))
        return [
            y
            for (tile, x), old in zip(pairs, parts)
            for y in a.mix(task, first, partial(weight, tile), x, old)
        ]

    def run(task: _Task, wanted: Sequence[tuple[Strided | None, Memory, Strided]]) -> None:
        pairs = [(tile, x) for result, tile, x in wanted if result]
        totals = iter(a.for_each_block(task, zeros * len(pairs), partial(block, task, pairs)))
        for result, tile, _ in wanted:
            if result:
                sums = [next(totals) for _ in zeros]
                if tile is slopes:
                    sums = [_scaled(x, a.number(a.x.scale)) for x in sums]
                a.store(task, result, sums)

    def for_queries(number: Size) -> None:
        if dq or d_scores:
            run(a.task(number, of_queries), [(dq, slopes, k)])

    def for_keys(number: Size) -> None:
        if dk or dv:
            run(a.task(number, of_keys, owns_keys=True), [(dk, slopes, q), (dv, weights, g)])

    def either(number: Size) -> None:
        is_first = writer.is_below(number, first_of_keys)
        writer.branch(is_first, partial(for_queries, number), partial(for_keys, number - first_of_keys))

    of_queries, of_keys = a.count_tasks(q), a.count_tasks(widest)
    first_of_keys = product(of_queries) * bool(dq or d_scores)
    return for_each_task(writer, first_of_keys + product(of_keys) * bool(dk or dv), either), 0


def _accepts(skipped: int, call: Node) -> bool:
    x = operands_of(call.args[skipped:])
    has_widths = all(isinstance(y.type.shape[-1], int) for y in (x.q, x.v))
    return has_widths and x.scale.type.dtype is float32 and estimate(x.q.type.shape[-2]) >= _FEWEST_QUERIES


KERNELS = (
    CustomKernel("attention", partial(_accepts, 0), _forward),
    CustomKernel("attention_backward", partial(_accepts, SAVED), _backward),
)
