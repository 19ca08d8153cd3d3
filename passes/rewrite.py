"""The frame of a pass that rebuilds a functional graph node by node."""

from collections.abc import Callable
from typing import Any

from compiled_grad.ir.context import Location
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout, compose, contiguous
from compiled_grad.ir.sizes import Shape, Symbolic
from compiled_grad.ir.types import Scalar, Type, as_element

_NOWHERE = Location("", 0)


class Rewriter:
    """Builds the new graph. Nodes get the source line of the node that they replace."""

    def __init__(self, graph: Graph | None = None, location: Location = _NOWHERE) -> None:
        self.graph, self.location = graph or Graph(), location

    def add(self, op: str, *args: Node, **attrs: Any) -> Node:
        return self.graph.add(op, args, attrs, self.location)

    def full(self, value: Scalar | Symbolic, type: Type) -> Node:
        return self.add(
            "full", value=value if isinstance(value, Symbolic) else as_element(value, type.dtype), type=type
        )

    def view(self, node: Node, layout: Layout) -> Node:
        """A view, taken of the base directly where the layouts compose."""
        while node.op == "view" and (composed := compose(layout, node.attrs["layout"])):
            node, layout = node.args[0], composed
        if layout.shape == node.type.shape and layout.offset == 0 and layout.is_contiguous:
            return node
        if node.op == "full":
            return self.full(node.attrs["value"], Type(layout.shape, node.type.dtype))
        return self.add("view", node, layout=layout.canonical())

    def reshape(self, node: Node, shape: Shape) -> Node:
        return self.view(node, contiguous(shape))

    def permute(self, node: Node, order: tuple[int, ...]) -> Node:
        return self.view(node, contiguous(node.type.shape).permute(order))

    def expand(self, node: Node, shape: Shape) -> Node:
        return (
            node if node.type.shape == shape else self.view(node, contiguous(node.type.shape).expand(shape))
        )

    def run(self, source: Graph, replace: Callable[[Node, list[Node]], Node | None]) -> Graph:
        """`replace` gets each node with its new operands, and returns None to keep it."""
        self.graph.inputs = list(source.inputs)
        new = {node: node for node in source.inputs}
        for node in source.nodes:
            self.location = node.location
            args = [new[arg] for arg in node.args]
            if node.op == "view":
                new[node] = self.view(args[0], node.attrs["layout"])
            else:
                new[node] = replace(node, args) or self.add(node.op, *args, **node.attrs)
        return self.graph.finish(source, new).without_dead_nodes()


def layout_of(node: Node) -> Layout:
    """How a node's elements lie in memory. A filled constant needs none."""
    return Layout(node.type.shape, (0,) * len(node.type.shape)) if node.op == "full" else node.as_view()[1]
