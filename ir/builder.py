"""Add nodes to a functional graph."""

from typing import Any

from .context import Location
from .graph import Graph, Node
from .layout import Layout, compose, contiguous
from .sizes import Shape, Symbolic
from .types import DType, Scalar, Type, as_element

_NOWHERE = Location("", 0)


class Builder:
    """A graph under construction, and the source line that its next nodes get."""

    def __init__(self, graph: Graph | None = None, location: Location = _NOWHERE) -> None:
        self.graph, self.location = graph or Graph(), location
        self._results: dict[tuple[Node, int], Node] = {}

    def add(self, op: str, *args: Node, **attrs: Any) -> Node:
        return self.graph.add(op, args, attrs, self.location)

    def result(self, node: Node, position: int) -> Node:
        """One result of a node that has several. A graph takes each only once, so the node is reused."""
        if (node, position) not in self._results:
            self._results[node, position] = self.add("result", node, position=position)
        return self._results[node, position]

    def full(self, value: Scalar | Symbolic, type: Type) -> Node:
        return self.add(
            "full", value=value if isinstance(value, Symbolic) else as_element(value, type.dtype), type=type
        )

    def view(self, node: Node, layout: Layout) -> Node:
        """A view, taken of the base directly where the layouts compose."""
        while node.op == "view" and (composed := compose(layout, node.attrs["layout"])):
            node, layout = node.args[0], composed
        if layout.is_identity(node.type.shape):
            return node
        if node.op == "full":
            return self.full(node.attrs["value"], Type(layout.shape, node.type.dtype))
        return self.add("view", node, layout=layout.canonical())

    def cast(self, node: Node, dtype: DType) -> Node:
        return node if node.type.dtype is dtype else self.add("cast", node, dtype=dtype)

    def reshape(self, node: Node, shape: Shape) -> Node:
        return self.view(node, contiguous(shape))

    def permute(self, node: Node, order: tuple[int, ...]) -> Node:
        return self.view(node, contiguous(node.type.shape).permute(order))

    def expand(self, node: Node, shape: Shape) -> Node:
        return (
            node if node.type.shape == shape else self.view(node, contiguous(node.type.shape).expand(shape))
        )
