"""Make a loop's body do nothing from its limit on, so that examples with other limits can share the loop."""

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.primitives.control import RANGE
from compiled_grad.ir.sizes import Size

from ..rewrite import Rewriter


def masked(body: Graph, index: Size) -> Graph:
    limit = body.inputs[0]

    def if_active(rewriter: Rewriter, x: Node, otherwise: Node) -> Node:
        active = rewriter.add("lt", rewriter.full(index, limit.type), limit)
        if limit.type == RANGE:
            is_early, is_below = (rewriter.view(active, Layout((), (), end)) for end in (0, 1))
            active = rewriter.add("and", is_below, rewriter.add("ne", is_early, is_below))
        return rewriter.add("where", active, x, otherwise)

    extended = Rewriter(Graph(body.inputs, list(body.nodes), [], dict(body.updates)), limit.location)
    chains = {start: _chain(start, final) for start, final in body.updates.items()}
    for start in (start for start, chain in chains.items() if not chain):
        extended.graph.updates[start] = if_active(extended, body.updates[start], start)
    in_place = {update for chain in chains.values() for update in chain}
    rewriter = Rewriter()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op == "iterate" and node.attrs.get("limited"):  # on idle values it might never end
            args[0] = if_active(rewriter, args[0], rewriter.full(0, args[0].type))
        elif node in in_place:  # only the region, so that the buffer is not copied in each iteration
            old = rewriter.view(args[0], node.attrs["layout"])
            if node.attrs.get("accumulate"):
                old = rewriter.full(0, old.type._replace(shape=()))
            elif args[2:]:
                old = rewriter.add("gather", old, *args[2:])
            args[1] = if_active(rewriter, args[1], old)
        return None

    return rewriter.run(extended.graph, replace)


def _chain(start: Node, final: Node) -> list[Node]:
    """The updates that lead from `start` to `final`, or none if anything else lies between them."""
    chain = []
    while final.op == "update":
        chain.append(final)
        final = final.args[0]
    return chain if final is start else []
