"""What the tensors of a trace hold, as far as its graph tells."""

from collections.abc import Hashable
from graphlib import TopologicalSorter

from ..ir.eager.value import Value
from ..ir.graph import Graph, Node, ancestors, attribute_key
from ..passes.functionalize import Functionalizer


class Contents(Functionalizer):
    """A graph that is being traced, and its functional form with numbered values."""

    def __init__(self) -> None:
        super().__init__(Graph())
        self._numbers: dict[Node | Hashable, int] = {}
        self._numbered = 0

    def graph_of(self, value: Value) -> Graph:
        """The functional nodes that compute it, and the inputs that those read."""
        output = self.current(value.data)
        nodes = list(TopologicalSorter({node: node.args for node in ancestors([output])}).static_order())
        return Graph([x for x in nodes if x.op == "input"], [x for x in nodes if x.op != "input"], [output])

    def identify(self, value: Value) -> int:
        """A number that two values share if they are computed in the same way from the same contents."""
        node, nodes, numbers = self.current(value.data), self.result.nodes, self._numbers
        for new in nodes[self._numbered :]:
            key = new.op, attribute_key(new.attrs), *(numbers.get(arg, id(arg)) for arg in new.args)
            numbers[new] = numbers.setdefault(key, id(new))
        self._numbered = len(nodes)
        return numbers.get(node, id(node))
