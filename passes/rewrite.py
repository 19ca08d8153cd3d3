"""The frame of a pass that rebuilds a functional graph node by node."""

from collections.abc import Callable
from typing import Any

from compiled_grad.ir.builder import Builder
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout


class Rewriter(Builder):
    """Builds the new graph. Nodes get the source line of the node that they replace."""

    def run(self, source: Graph, replace: Callable[[Node, list[Node]], Node | None]) -> Graph:
        """`replace` gets each node with its new operands, and returns None to keep it."""
        self.graph.inputs = list(source.inputs)
        new = {node: node for node in source.inputs}
        for node in source.nodes:
            self.location = node.location
            args = [new[arg] for arg in node.args]
            if node.op == "view":
                new[node] = self.view(args[0], node.attrs["layout"])
            elif node.op == "result":
                new[node] = replace(node, args) or self.result(args[0], node.attrs["position"])
            else:
                new[node] = replace(node, args) or self.add(node.op, *args, **node.attrs)
        return self.graph.finish(source, new).without_dead_nodes()


def with_loop_bodies(graph: Graph, new_body: Callable[[Node], Graph]) -> Graph:
    if not graph.has_loops:
        return graph
    rewriter = Rewriter()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op != "iterate":
            return None
        return rewriter.add(node.op, *args, **node.attrs | {"body": new_body(node)})

    return rewriter.run(graph, replace)


def bodies_first(run: Callable[..., Graph]) -> Callable[..., Graph]:
    """A pass that runs on the body of each loop, and then on the graph."""

    def run_all(graph: Graph, *args: Any, **options: Any) -> Graph:
        graph = with_loop_bodies(graph, lambda loop: run_all(loop.attrs["body"], *args, **options))
        return run(graph, *args, **options)

    return run_all


def is_carried(node: Node) -> bool:
    """Whether it is the last value of one of a loop's operands."""
    return node.op == "result" and node.args[0].op == "iterate"


def layout_of(node: Node) -> Layout:
    """How a node's elements lie in memory. A filled constant needs none."""
    return Layout(node.type.shape, (0,) * len(node.type.shape)) if node.op == "full" else node.as_view()[1]
