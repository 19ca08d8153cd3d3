"""Lay the temporary buffers out in one block of memory."""

import bisect
from collections import defaultdict

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.sizes import Size, symbol
from compiled_grad.ir.types import Type

from .mlir import Writer

ALIGNMENT = 256  # the most that any device asks of a binding's offset


def padded_size(nbytes: int) -> int:
    """What a buffer takes: never nothing, and the odd line keeps equal buffers out of the same cache sets."""
    return (nbytes // ALIGNMENT + 1) * ALIGNMENT


class Scratch:
    """Offsets are polynomials in the graph's symbols and in the padded sizes of its dynamic buffers."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.end: Size = 0
        self.padded: dict[str, Size] = {}  # the bytes behind each symbol that stands for a padded size

    def size(self, type: Type) -> Size:
        if isinstance(type.nbytes, int):
            return padded_size(type.nbytes)
        lines = self.writer.index_op("divui", type.nbytes, ALIGNMENT)
        name = self.writer.index((lines + 1) * ALIGNMENT)
        self.padded[name] = type.nbytes
        return symbol(name)

    def place(self, graph: Graph) -> dict[Node, Size]:
        """Each temporary's offset. One of a dynamic size can reuse only the place of an equal one."""
        temporaries = {node for node in graph.nodes if node.op == "empty"} - set(graph.outputs)
        last_use = {arg: node for node in graph.nodes for arg in node.args}
        static, dynamic = _Heap(), dict[Node, Size]()
        offsets: dict[Node, Size] = {}
        free: dict[Size, list[Size]] = defaultdict(list)
        for node in graph.nodes:
            if node in temporaries and isinstance(size := self.size(node.type), int):
                offsets[node] = static.take(size)
            elif node in temporaries and free[size]:
                dynamic[node] = free[size].pop()
            elif node in temporaries:
                dynamic[node], self.end = self.end, self.end + size
            for arg in (
                arg for arg in dict.fromkeys(node.args) if arg in temporaries and last_use[arg] is node
            ):
                if arg in offsets:
                    static.give_back(int(offsets[arg]), int(self.size(arg.type)))
                else:
                    free[self.size(arg.type)].append(dynamic[arg])
        start, self.end = self.end, self.end + static.end
        return dynamic | {node: start + offset for node, offset in offsets.items()}


class _Heap:
    """An allocator by best fit, which joins neighbouring holes."""

    def __init__(self) -> None:
        self.end = 0
        self._holes: list[tuple[int, int]] = []  # size and start, in order
        self._stops: dict[int, int] = {}  # of each hole, by its start
        self._starts: dict[int, int] = {}

    def take(self, size: int) -> int:
        position = bisect.bisect_left(self._holes, (size, 0))
        start = (
            self._holes[position][1] if position < len(self._holes) else self._starts.get(self.end, self.end)
        )
        stop = self._remove(start) if start in self._stops else start
        self.end = max(self.end, start + size)
        if stop > start + size:
            self.give_back(start + size, stop - start - size)
        return start

    def give_back(self, start: int, size: int) -> None:
        stop = self._remove(start + size) if start + size in self._stops else start + size
        if start in self._starts:
            self._remove(start := self._starts[start])
        self._stops[start], self._starts[stop] = stop, start
        bisect.insort(self._holes, (stop - start, start))

    def _remove(self, start: int) -> int:
        del self._starts[stop := self._stops.pop(start)]
        del self._holes[bisect.bisect_left(self._holes, (stop - start, start))]
        return stop
