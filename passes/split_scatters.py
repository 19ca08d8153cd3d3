"""On a GPU, add many values to few places in parts, each into a table of its own, and then add the tables.

A thread of a scatter reads every index of its part, so the parts must be short.
"""

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout, contiguous
from compiled_grad.ir.types import Type, bool_, broadcast_shapes

from .declare import FUNCTIONAL, graph_pass
from .rewrite import Rewriter, bodies_first
from .simplify import SIMPLIFIED
from .split_reductions import stretch

_SHORTEST_PART, _FEWEST_PARTS = 256, 8
_MOST_ELEMENTS = 1 << 22  # of all the tables


@graph_pass("split-scatters", needs=[FUNCTIONAL, SIMPLIFIED], leaves=[FUNCTIONAL, SIMPLIFIED])
@bodies_first
def split_scatters(graph: Graph) -> Graph:
    plans = (
        (node, _plan(node)) for node in graph.nodes if node.op == "update" and node.attrs.get("accumulate")
    )
    splits = {node: (axis, parts) for node, (axis, parts) in plans if parts >= _FEWEST_PARTS}
    rewriter = Rewriter()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node not in splits:
            return None
        (axis, parts), (base, value, *indices), region = splits[node], args, node.attrs["layout"]
        outer = broadcast_shapes(*(index.type.shape for index in indices))
        operands = [rewriter.expand(value, outer + region.shape[len(indices) :])]
        operands += [rewriter.expand(index, outer) for index in indices]
        length, left = divmod(int(outer[axis]), parts)
        value, *indices = (stretch(rewriter, x, axis, 0, (parts, length)) for x in operands)
        shape = indices[0].type.shape
        part = rewriter.view(
            rewriter.add("iota", size=parts), Layout(shape, tuple(int(a == axis) for a in range(len(shape))))
        )
        zeros = rewriter.full(0, Type((parts, *region.shape), node.type.dtype))
        tables = rewriter.add(
            "update", zeros, value, part, *indices, layout=contiguous(zeros.type.shape), accumulate=True
        )
        total = rewriter.reshape(rewriter.add("sum", tables, axes=(0,)), region.shape)
        result = rewriter.add(
            "update", base, rewriter.add("add", rewriter.view(base, region), total), layout=region
        )
        rest = (stretch(rewriter, x, axis, parts * length, (left,)) for x in operands)
        return rewriter.add("update", result, *rest, **node.attrs) if left else result

    return rewriter.run(graph, replace) if splits else graph


def _plan(node: Node) -> tuple[int, int]:
    """The axis of the indices to cut, and into how many parts."""
    indices, room = node.args[2:], node.attrs["layout"].size
    outer = broadcast_shapes(*(index.type.shape for index in indices))
    # Along an axis that some index merely counts, the threads are apart already.
    counters = (layout.expand(outer) for x, layout in map(Node.as_view, indices) if x.op == "iota")
    counted = {a for layout in counters for a, step in enumerate(layout.strides) if step}
    sizes = {a: size for a, size in enumerate(outer) if isinstance(size, int) and a not in counted}
    # A sum into one element stays on one thread, which Vulkan's self-test relies on.
    if not sizes or not isinstance(room, int) or room < 2 or node.type.dtype is bool_:
        return 0, 1
    axis = max(sizes, key=sizes.__getitem__)
    return axis, min(sizes[axis] // _SHORTEST_PART, _MOST_ELEMENTS // room)
