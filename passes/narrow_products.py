"""Compute only the box of a product that is read, such as the gradient of one part of a `cat`."""

from collections import defaultdict

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout, contiguous, coordinates
from compiled_grad.ir.sizes import Shape

from .declare import FUNCTIONAL, graph_pass
from .rewrite import Rewriter, bodies_first

Box = list[range]


@graph_pass("narrow-products", needs=[FUNCTIONAL], leaves=[FUNCTIONAL])
@bodies_first
def narrow_products(graph: Graph) -> Graph:
    reads: dict[Node, list[Layout | None]] = defaultdict(list)
    for node in graph.nodes:
        for arg in (arg for arg in node.args if arg.op == "contract"):
            reads[arg].append(node.attrs["layout"] if node.op == "view" else None)
    results = set(graph.live_out)
    boxes = {n: box for n, views in reads.items() if n not in results and (box := _box(n.type.shape, views))}
    if not boxes:
        return graph

    rewriter = Rewriter()
    rewriter.graph.inputs = list(graph.inputs)
    new = {node: node for node in graph.inputs}
    for node in graph.nodes:
        rewriter.location, args = node.location, [new[arg] for arg in node.args]
        if node in boxes:
            args = [rewriter.view(arg, _cut(arg.type.shape, node, boxes[node])) for arg in args]
        if node.op == "view" and (product := node.args[0]) in boxes:
            new[node] = rewriter.view(args[0], _within(node.attrs["layout"], product, boxes[product]))
        else:
            new[node] = rewriter.add(node.op, *args, **node.attrs)
    return rewriter.graph.finish(graph, new).without_dead_nodes()


def _box(shape: Shape, views: list[Layout | None]) -> Box | None:
    """The smallest box that holds all the views, if that is not the whole product."""
    is_static = all(view and all(isinstance(n, int) for n in (*shape, *view.bounds)) for view in views)
    indices = [coordinates(view, shape) for view in views if view and is_static]
    if not indices or not all(indices):
        return None
    bounds = ([int(end) for index in axis for end in index.bounds] for axis in zip(*filter(None, indices)))
    box = [range(min(ends), max(ends) + 1) for ends in bounds]
    return box if tuple(map(len, box)) != shape else None


def _cut(operand: Shape, product: Node, box: Box) -> Layout:
    layout = contiguous(operand)
    for axis, span in enumerate(box):
        if operand[axis] != 1 and axis not in product.attrs["axes"]:
            layout = layout.slice(axis, span.start, len(span))
    return layout


def _within(view: Layout, product: Node, box: Box) -> Layout:
    """Turn a view of the whole product into the same view of its box."""
    pitches = contiguous(tuple(map(len, box))).strides
    axes = list(zip(coordinates(view, product.type.shape) or (), box, pitches))
    strides = (sum(index.strides[a] * pitch for index, _, pitch in axes) for a in range(len(view.shape)))
    offset = sum((index.offset - span.start) * pitch for index, span, pitch in axes)
    return Layout(view.shape, tuple(strides), offset)
