"""Compute before a loop what is the same in each iteration, such as a weight packed for a product."""

from collections.abc import Iterable

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.sizes import Size, Symbolic, symbols

from ..declare import FUNCTIONAL, graph_pass
from ..rewrite import Rewriter, bodies_first


@graph_pass("hoist-invariants", needs=[FUNCTIONAL], leaves=[FUNCTIONAL])
@bodies_first
def hoist_invariants(graph: Graph) -> Graph:
    if not graph.has_loops:
        return graph
    rewriter = Rewriter()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op != "iterate" or node.attrs["times"] == 1:
            return None
        body = node.attrs["body"]
        moving = varying(body, body.updates, node.attrs.get("index", 0))
        outside, hoisted = dict(zip(body.inputs, args)), set()
        for inner in (inner for inner in body.nodes if inner not in moving):
            operands = (outside[arg] for arg in inner.args)
            outside[inner] = rewriter.graph.add(inner.op, operands, inner.attrs, inner.location)
            if inner.kind not in ("view", "generator") and inner.op != "empty":  # which are free
                hoisted.add(inner)
        body, given = _with_inputs_for(body, hoisted)
        return rewriter.add("iterate", *args, *map(outside.__getitem__, given), **node.attrs | {"body": body})

    return rewriter.run(graph, replace)


def varying(body: Graph, written: Iterable[Node], index: Size) -> set[Node]:
    """The nodes of a functional body that may differ between iterations."""
    found, names = set(written), set(symbols([index]))
    for node in body.nodes:
        is_opaque = node.op in ("iterate", "callback")
        if is_opaque or not found.isdisjoint(node.args) or names.intersection(mentioned(node)):
            found.add(node)
    return found


def mentioned(node: Node) -> list[str]:
    """The symbols in its offset or value, or in those of its body: where a loop's index may stand."""
    sizes = (x.offset if isinstance(x, Layout) else x for x in node.attrs.values())
    inner = map(mentioned, node.attrs["body"].nodes if node.kind == "region" else ())
    return sum(inner, symbols(size for size in sizes if isinstance(size, Symbolic)))


def _with_inputs_for(body: Graph, hoisted: set[Node]) -> tuple[Graph, list[Node]]:
    """The body, taking those of the nodes that it needs as further inputs."""
    inputs = {node: Node("input", (), {}, node.type, node.location) for node in body.nodes if node in hoisted}
    result = Rewriter().run(body, lambda node, _: inputs.get(node))
    used = {*result.updates.values(), *(arg for node in result.nodes for arg in node.args)}
    given = [node for node, input in inputs.items() if input in used]
    result.inputs += map(inputs.__getitem__, given)
    return result, given
