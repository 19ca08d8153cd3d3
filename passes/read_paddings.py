"""Read a value from inside its padded copy, so that it is stored once and not twice."""

from collections import defaultdict

from compiled_grad.ir.alias import may_overlap
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout, compose, invert

from .declare import FUNCTIONAL, graph_pass
from .rewrite import Rewriter, bodies_first
from .simplify import SIMPLIFIED


@graph_pass("read-paddings", needs=[FUNCTIONAL, SIMPLIFIED], leaves=[FUNCTIONAL, SIMPLIFIED])
@bodies_first
def read_paddings(graph: Graph) -> Graph:
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for arg in node.args:
            users[arg].append(node)
    homes: dict[Node, tuple[Node, Layout]] = {}  # the padded buffer, and the value's place in it
    for node in graph.nodes:
        if node.op == "update" and node.args[0].op == "empty" and len(node.args) == 2:
            value, region, last = *_written(node), _with_borders(node, users)
            views = (user.attrs["layout"] for user in users[value] if user.op == "view")
            if region and last is not node and all(compose(view, region) for view in views):
                homes.setdefault(value, (last, region))
    if not homes:
        return graph

    rewriter, buffers = Rewriter(), dict[Node, Node]()
    finished = {buffer for buffer, _ in homes.values()}

    def operand(old: Node, new: Node) -> Node:
        value, layout = old.as_view()
        if value not in homes or homes[value][0] not in buffers:
            return new
        buffer, region = homes[value]
        return rewriter.view(rewriter.view(buffers[buffer], region), layout)

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node in finished:
            buffers[node] = rewriter.add(node.op, *args, **node.attrs)
        elif node.is_elementwise or node.is_reduction:
            args[:] = map(operand, node.args, args)
        return buffers.get(node)

    return rewriter.run(graph, replace)


def _written(update: Node) -> tuple[Node, Layout | None]:
    """A computed value, and where the update puts it, if that is all of it and in its own order."""
    value, layout = update.args[1].as_view()
    if not (value.is_elementwise and layout.covers(value.type.size)):
        return value, None
    region = compose(invert(layout), update.attrs["layout"])
    region = region and region.reshape(value.type.shape)
    return value, region if region and region.order == tuple(range(len(region.shape))) else None


def _with_borders(update: Node, users: dict[Node, list[Node]]) -> Node:
    """The buffer after the fills around what the update wrote."""
    last = update
    while len(users[last]) == 1:
        (user,) = users[last]
        is_fill = user.op == "update" and len(user.args) == 2 and user.args[1].op == "full"
        if not is_fill or may_overlap(user.attrs["layout"], update.attrs["layout"]):
            break
        last = user
    return last
