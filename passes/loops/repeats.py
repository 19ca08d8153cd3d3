"""Find the stretches of a functional graph that a Python loop left behind.

A stretch is some iterations of the same ops. It can be rolled if every operand and offset moves evenly:
an operand then stays put, comes from an iteration just before, or walks through an earlier stretch.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from compiled_grad.ir.graph import Graph, Node, attribute_key
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.sizes import Size, Symbolic, estimate

from ..rewrite import is_carried

# Short loops stay unrolled, since kernels can then be fused across iterations.
_FEWEST_ITERATIONS, _MANY_ITERATIONS, _MANY_NODES = 16, 128, 1200
_LONGEST_CYCLE = 4  # iterations, of an offset such as `t % 3`
_FARTHEST = 8  # iterations back
_WASTE = 1 << 16  # elements
_MOST_SLICES = 32  # of one value
_UNCUTTABLE = 1 << 32  # the cost of a cut between a node and its results
LITERAL = -(2**40)  # in place of an operand's position


class Stretch(NamedTuple):
    """Consecutive nodes that are some iterations of the same ops."""

    start: int
    period: int
    iterations: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.iterations

    @property
    def is_long(self) -> bool:
        return self.iterations >= _MANY_ITERATIONS or (
            self.iterations >= _FEWEST_ITERATIONS and self.stop - self.start >= _MANY_NODES
        )

    def column(self, place: int) -> range:
        """The positions of one of the body's nodes, iteration by iteration."""
        return range(self.start + place, self.stop, self.period)


def is_literal(node: Node) -> bool:
    """A loop may give such a node another value in each iteration."""
    return node.op == "constant" or (node.op == "full" and not isinstance(node.attrs["value"], Symbolic))


class Repeats:
    """Positions count the graph's inputs, and then its nodes without the literals."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = [*graph.inputs, *(node for node in graph.nodes if not is_literal(node))]
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self._uses: dict[Node, list[int]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for arg in node.args:
                self._uses[arg].append(position)
        self.last_use = {node: positions[-1] for node, positions in self._uses.items()}
        self.last_use |= dict.fromkeys(graph.live_out, len(self.nodes))
        self.stretches: list[Stretch] = []  # in order
        self._periodic = sorted(_periodic(self.nodes))
        for stretch in self._periodic:
            self._add_even_parts(self._cut_at_narrowest(stretch))

    def stretch_at(self, position: int) -> Stretch | None:
        before = bisect.bisect_right(self.stretches, position, key=lambda stretch: stretch.start)
        return found if before and position < (found := self.stretches[before - 1]).stop else None

    def sources(self, stretch: Stretch, place: int, operand: int) -> tuple[int, int]:
        """Where an operand lies in the first iteration, and how far that moves in each."""
        first, second = (self.nodes[i].args[operand] for i in stretch.column(place)[:2])
        return (start := self.position.get(first, LITERAL)), self.position.get(second, LITERAL) - start

    def read_later(self, stretch: Stretch, place: int) -> list[int]:
        """The iterations in which that node is still needed after the stretch."""
        uses = (self.last_use.get(self.nodes[position], 0) for position in stretch.column(place))
        return [iteration for iteration, use in enumerate(uses) if use >= stretch.stop]

    def late_slices(self) -> dict[Node, list[Node]]:
        """For values of which only a few small views are read after their loop, those views."""
        found: dict[Node, list[Node]] = {}
        for stretch in self._periodic:
            for column in map(stretch.column, range(stretch.period)):
                if stretch.iterations * estimate(self.nodes[column[0]].type.size) > _WASTE:
                    values = (self.nodes[position] for position in column)
                    late = {x: self._readers_after(x, stretch.stop) for x in values}
                    slices = {x: views for x, views in late.items() if views and _are_slices(views, x)}
                    found |= slices if len(slices) > 1 else {}
        return found

    def _readers_after(self, node: Node, stop: int) -> list[Node]:
        return [self.nodes[position] for position in self._uses[node] if position >= stop]

    def _cut_at_narrowest(self, stretch: Stretch) -> Stretch:
        """Start each iteration where the fewest values cross into it: no kernel can span two iterations."""
        period, middle = stretch.period, stretch.column(0)[stretch.iterations // 2]
        farthest: dict[int, int] = {}  # from the place of a value to its last use
        for position in range(middle, middle + period):
            for arg in self.nodes[position].args:
                if position - period < (source := self.position.get(arg, LITERAL)) < position:
                    place = (source - middle) % period
                    farthest[place] = max(farthest.get(place, 0), position - source)
        crossing = np.zeros(2 * period + 1, int)
        for place, distance in farthest.items():
            node = self.nodes[middle + place]
            cost = _UNCUTTABLE if node.type.results else 1 + (node.op != "update")
            crossing[place + 1 : place + distance + 1] += cost
        shift = int(np.argmin(crossing[:period] + crossing[period:-1]))
        return Stretch(stretch.start + shift, period, stretch.iterations - bool(shift))

    def _add_even_parts(self, whole: Stretch) -> None:
        cycles = list(range(1, _LONGEST_CYCLE + 1))
        for cycle in cycles:
            parts = list(
                self._even_parts(Stretch(whole.start, whole.period * cycle, whole.iterations // cycle))
            )
            gaps = [gap for part in parts for gap in self._sparse_reads(part)]
            if parts and not gaps:
                self.stretches += parts
                return
            cycles += {gap * cycle for gap in gaps} - set(cycles)

    def _even_parts(self, whole: Stretch) -> Iterator[Stretch]:
        starts = whole.column(0) if whole.is_long else ()
        states = [self._state(self.nodes[start : start + whole.period]) for start in starts]
        moves = ([y - x for x, y in zip(*pair)] for pair in itertools.pairwise(states))
        iteration = free = 0
        for _, group in itertools.groupby(moves):
            first, iteration = max(iteration, free), iteration + len(list(group))
            part = Stretch(whole.start + first * whole.period, whole.period, iteration + 1 - first)
            if part.is_long and self._can_reach_operands(part):
                free = iteration + 1
                yield part

    def _state(self, iteration: list[Node]) -> list[Size]:
        """What must move evenly. An operand may not walk out of an earlier stretch."""
        state: list[Size] = [node.attrs["layout"].offset for node in iteration if "layout" in node.attrs]
        for position in (self.position.get(arg, LITERAL) for node in iteration for arg in node.args):
            earlier = self.stretch_at(position)
            state += [position, earlier.start if earlier else LITERAL]
        return state

    def _can_reach_operands(self, stretch: Stretch) -> bool:
        for place, node in enumerate(self.nodes[stretch.start : stretch.start + stretch.period]):
            if node.type.results and self.read_later(stretch, place):  # a loop carries only tensors
                return False
            for first, move in (self.sources(stretch, place, i) for i in range(len(node.args))):
                is_recent = move == stretch.period and first >= stretch.start - _FARTHEST * move
                earlier, last = self.stretch_at(first), first + move * (stretch.iterations - 1)
                if move and not (_walks(earlier, last, move) if earlier else is_recent):
                    return False
        return True

    def _sparse_reads(self, stretch: Stretch) -> Iterator[int]:
        """For each value that is needed later from only a few iterations, the distance between those.

        A loop keeps a value of every iteration or of the last, so such checkpoints call for a longer body.
        """
        for place, node in enumerate(self.nodes[stretch.start : stretch.start + stretch.period]):
            iterations = [i for i in self.read_later(stretch, place) if i < stretch.iterations - 1]
            read = sum(self._size_read(self.nodes[stretch.column(place)[i]]) for i in iterations)
            if iterations and stretch.iterations * estimate(node.type.size) > 4 * read + _WASTE:
                yield iterations[1] - iterations[0] if iterations[1:] else 1

    def _size_read(self, node: Node) -> int:
        """How many of its elements its last use reads. That may be just a slice of a buffer."""
        reader = self.nodes[min(self.last_use[node], len(self.nodes) - 1)]
        return estimate((reader if (node.op, reader.op) == ("update", "view") else node).type.size)


def _are_slices(readers: list[Node], base: Node) -> bool:
    is_small = 2 * sum(estimate(node.type.size) for node in readers) <= estimate(base.type.size)
    return is_small and len(readers) <= _MOST_SLICES and all(node.op == "view" for node in readers)


def _walks(stretch: Stretch, last: int, move: int) -> bool:
    """Whether an operand that starts in the stretch keeps to one of its columns."""
    return move % stretch.period == 0 and stretch.start <= last < stretch.stop


def _periodic(nodes: list[Node]) -> list[Stretch]:
    """Long stretches in which the kinds of nodes repeat. Where two overlap, the longer counts."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_kind(node), len(numbers)) for node in nodes]
    gaps, last = Counter[int](), dict[int, int]()
    for position, kind in enumerate(kinds):
        gaps[position - last.get(kind, position)] += 1
        last[kind] = position
    array, found = np.array(kinds), []
    for period in (gap for gap, count in gaps.items() if gap and count >= _FEWEST_ITERATIONS - 1):
        edges = np.flatnonzero(np.diff(array[period:] == array[:-period], prepend=False, append=False))
        runs = edges.reshape(-1, 2)
        for start, stop in runs[runs[:, 1] - runs[:, 0] >= (_FEWEST_ITERATIONS - 1) * period].tolist():
            found.append(Stretch(start, period, (stop - start) // period + 1))
    chosen: list[Stretch] = []
    for x in sorted(found, key=lambda x: (x.start - x.stop, x.period)):
        for other in chosen:  # neighbours may both claim a few nodes
            if other.start <= x.start < other.stop:
                x = Stretch(other.stop, x.period, (x.stop - other.stop) // x.period)
            elif x.start < other.start < x.stop:
                x = x._replace(iterations=(other.start - x.start) // x.period)
        chosen += [x] * x.is_long
    return chosen


def _kind(node: Node) -> Hashable:
    if node.op in ("input", "iterate") or node.is_effect or is_carried(node):
        return node
    if node.op == "call":
        return attribute_key(node.attrs)
    attrs = (x[:2] if isinstance(x, Layout) else x for x in node.attrs.values())
    return node.op, *node.attrs, *attrs, *(arg.type for arg in node.args)
