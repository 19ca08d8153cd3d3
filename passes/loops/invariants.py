"""Compute before a loop what is the same in each iteration, such as a weight packed for a product."""

from collections.abc import Iterable

from compiled_grad.ir.graph import COSTLY, Graph, Node
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.sizes import Size, Symbolic, estimate, symbols

from ..declare import FUNCTIONAL, graph_pass
from ..rewrite import Rewriter, bodies_first

_MOST_BYTES = 64 << 20  # of all that is hoisted out of one loop, unless a single value has more
_MOST_GROWTH = 1 << 20  # of those bytes, beyond what they are cheaply computed from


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
        outside = dict(zip(body.inputs, args))
        for inner in (inner for inner in body.nodes if inner not in moving):
            operands = (outside[arg] for arg in inner.args)
            outside[inner] = rewriter.graph.add(inner.op, operands, inner.attrs, inner.location)
        body, given = _with_inputs_for(body, _worth_keeping(body, moving))
        return rewriter.add("iterate", *args, *map(outside.__getitem__, given), **node.attrs | {"body": body})

    return rewriter.run(graph, replace)


def _worth_keeping(body: Graph, moving: set[Node]) -> set[Node]:
    """Invariants to hold throughout the loop. Computed inside it, they would take turns in the same memory.

    One that is cheap to compute from fewer bytes, as a widened weight is, is also slower to read than those.
    """
    invariants, sources = [node for node in body.nodes if node not in moving], _source_bytes(body)
    needed = {*body.updates.values(), *(arg for node in moving for arg in node.args)}
    stored = (node for node in invariants if node.kind != "view")
    room, growth, kept = max([_MOST_BYTES, *map(_bytes, stored)]), _MOST_GROWTH, set()
    for node in filter(needed.__contains__, reversed(invariants)):
        is_free = node.kind in ("view", "generator") or node.op == "empty"
        size, added = _bytes(node), max(0, _bytes(node) - sources[node])
        if not is_free and (node.op in ("constant", "result") or (size <= room and added <= growth)):
            room, growth = max(0, room - size), growth - added
            kept.add(node)
        else:
            needed.update(node.args)
    return kept


def _source_bytes(body: Graph) -> dict[Node, int]:
    """The bytes that a kernel would read for each node, if it redid the cheap elementwise ops before it."""
    sizes = {node: _bytes(node) for node in [*body.inputs, *body.nodes]}
    for node in body.nodes:
        if node.op == "view":
            base, layout = node.as_view()
            share = estimate(layout.unexpand().size) / max(1, estimate(base.type.size))
            sizes[node] = int(sizes[base] * min(1, share))
        elif node.op == "copy" or (node.is_elementwise and node.primitive.cost < COSTLY):
            sizes[node] = sum(sizes[arg] for arg in set(node.args) if arg.kind != "generator")
    return sizes


def _bytes(node: Node) -> int:
    return estimate(node.type.nbytes)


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
