"""Lay the temporary buffers out in one block of memory."""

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
        """Each temporary's offset. The slot that was freed last is taken first: it may still be in cache."""
        temporaries = {node for node in graph.nodes if node.op == "empty"} - set(graph.outputs)
        last_use = {arg: node for node in graph.nodes for arg in node.args}
        offsets: dict[Node, Size] = {}
        free: dict[Size, list[Size]] = defaultdict(list)
        for node in graph.nodes:
            if node in temporaries and (slots := free[self.size(node.type)]):
                offsets[node] = slots.pop()
            elif node in temporaries:
                offsets[node], self.end = self.end, self.end + self.size(node.type)
            for arg in node.args:
                if arg in temporaries and last_use[arg] is node:
                    free[self.size(arg.type)].append(offsets[arg])
        return offsets
