"""Split a long reduction with few results in two, to run it in parallel and keep its operands in cache."""

import math

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.sizes import estimate
from compiled_grad.ir.types import broadcast_shapes

from .declare import FUNCTIONAL, graph_pass
from .rewrite import Rewriter, bodies_first
from .simplify import SIMPLIFIED
from .target import Target


@graph_pass("split-reductions", needs=[FUNCTIONAL, SIMPLIFIED], leaves=[FUNCTIONAL, SIMPLIFIED])
@bodies_first
def split_reductions(graph: Graph, target: Target) -> Graph:
    splits = {node: parts for node in graph.nodes if (parts := _parts(node, target)) > 1}
    rewriter = Rewriter()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node not in splits:
            return None
        (axis, *inner), parts = node.attrs["axes"], splits[node]
        halves = []
        for arg in args:
            old = arg.type.shape
            split = (1, 1) if old[axis] == 1 else (parts, int(old[axis]) // parts)
            halves.append(rewriter.reshape(arg, old[:axis] + split + old[axis + 1 :]))
        partial = rewriter.add(node.op, *halves, axes=tuple(a + 1 for a in (axis, *inner)))
        total = rewriter.add("sum" if node.op == "contract" else node.op, partial, axes=(axis,))
        return rewriter.reshape(total, node.type.shape)

    return rewriter.run(graph, replace) if splits else graph


def _parts(node: Node, target: Target) -> int:
    if not node.is_reduction:
        return 1
    shape = broadcast_shapes(*(arg.type.shape for arg in node.args))
    size, most = shape[node.attrs["axes"][0]], _most_parts(node, list(map(estimate, shape)), target)
    return max(n for n in range(1, max(most, 1) + 1) if size % n == 0) if isinstance(size, int) else 1


def _most_parts(node: Node, shape: list[int], target: Target) -> int:
    length, results = math.prod(shape[a] for a in node.attrs["axes"]), estimate(node.type.size)
    if target.is_gpu:  # a thread to a result
        return min(length // 32, 4096, (1 << 16) // results) if length >= 256 else 1
    if node.op == "contract":
        return min(length // 512, (1 << 17) // results) if length >= 2048 else 1
    if all(size == 1 for size in shape[node.attrs["axes"][-1] + 1 :]):  # along rows
        return min(length // 8192, 64 // results)
    return min(length // 32, 32) if length >= 128 and length * results >= 1 << 14 else 1
