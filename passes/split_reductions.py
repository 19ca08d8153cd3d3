"""Split a long reduction with few results in two, to run it in parallel and keep its operands in cache."""

import math

from compiled_grad.ir.builder import Builder
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import Layout, contiguous
from compiled_grad.ir.sizes import Shape, Size, estimate, floor_divide
from compiled_grad.ir.types import Type, broadcast_shapes

from .declare import FUNCTIONAL, graph_pass
from .rewrite import Rewriter, bodies_first, layout_of
from .simplify import SIMPLIFIED
from .target import Target

_LONGEST_ROW = 1 << 17  # of a softmax or a norm that is one kernel on a GPU
_CACHED = 1 << 11  # elements
_DYNAMIC_PARTS, _FEW_RESULTS = 64, 1 << 10


@graph_pass("split-reductions", needs=[FUNCTIONAL, SIMPLIFIED], leaves=[FUNCTIONAL, SIMPLIFIED])
@bodies_first
def split_reductions(graph: Graph, target: Target) -> Graph:
    graph = _with_partial_results(graph, target)
    rows = _spread(graph) if target.is_gpu else set()
    plans = ((node, _plan(node, target, node in rows)) for node in graph.nodes if node.is_reduction)
    splits = {
        node: (axis, parts) for node, (axis, parts) in plans if parts > 1 or _whole_parts(node, axis, target)
    }
    rewriter = Rewriter()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node not in splits:
            return None
        (axis, parts), axes = splits[node], node.attrs["axes"]
        size = broadcast_shapes(*(arg.type.shape for arg in args))[axis]
        left = size - parts * (length := floor_divide(size, parts))
        halves = (stretch(rewriter, arg, axis, 0, (parts, length)) for arg in args)
        outer = _whole_parts(node, axis, target)
        inner = tuple(a + (a >= axis) for a in axes if a not in outer)
        partial = rewriter.add(node.op, *halves, **node.attrs | {"axes": inner})
        total = rewriter.add("sum" if node.op == "contract" else node.op, partial, axes=(*outer, axis))
        total = rewriter.reshape(total, node.type.shape)
        if left == 0:
            return total
        ends = (stretch(rewriter, arg, axis, size - left, (left,)) for arg in args)
        rest = rewriter.add(node.op, *ends, **node.attrs)
        return rewriter.add(node.monoid.op, total, rest)

    return rewriter.run(graph, replace) if splits else graph


def _whole_parts(node: Node, cut: int, target: Target) -> list[int]:
    """The reduced axes before the cut. On a CPU a part is one run of memory, so they make parts too."""
    return [a for a in node.attrs["axes"] if a < cut and not target.is_gpu]


def stretch(builder: Builder, node: Node, axis: int, start: Size, shape: Shape) -> Node:
    """A view of an axis from `start` on, split into axes of that shape. A broadcast axis stays so."""
    if node.type.shape[axis] == 1:
        start, shape = 0, (1,) * len(shape)
    whole = contiguous(node.type.shape)
    strides = tuple(n * whole.strides[axis] for n in contiguous(shape).strides)
    return builder.view(node, whole.splice(axis, 1, shape, strides).shift(start * strides[-1]))


def _with_partial_results(graph: Graph, target: Target) -> Graph:
    """Add up the parts in which a target's own kernel leaves a result."""
    kernels = ((node, target.kernel_for(node)) for node in graph.nodes if node.op == "call")
    counts = {call: kernel.parts(call) for call, kernel in kernels if kernel and kernel.parts}
    counts = {call: parts for call, parts in counts.items() if max(parts) > 1}
    rewriter = Rewriter()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node in counts:
            return rewriter.add("call", *args, **node.attrs | {"body": _in_parts(node, counts[node])})
        if node.op == "result" and (parts := counts.get(node.args[0])) and parts[node.attrs["position"]] > 1:
            total = rewriter.add("sum", rewriter.result(args[0], node.attrs["position"]), axes=(0,))
            return rewriter.reshape(total, node.type.shape)
        return None

    return rewriter.run(graph, replace) if counts else graph


def _in_parts(call: Node, counts: tuple[int, ...]) -> Graph:
    """A body that gives the whole of a result as its first part."""
    old = call.attrs["body"]
    body = Builder(Graph(list(old.inputs), list(old.nodes)), call.location)
    for whole, count in zip(old.outputs, counts, strict=True):
        if count > 1:
            zeros = body.full(0, Type((count, *whole.type.shape), whole.type.dtype))
            whole = body.add("update", zeros, whole, layout=contiguous(whole.type.shape))
        body.graph.outputs.append(whole)
    return body.graph


def _spread(graph: Graph) -> set[Node]:
    """The values that end up repeated along some axis, as the statistics of a softmax or a norm do."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        repeats = node.op == "view" and estimate(node.type.size) > estimate(node.args[0].type.size)
        if repeats or (node in found and (node.is_elementwise or node.op == "view")):
            found.update(node.args)
    return found


def _plan(node: Node, target: Target, is_spread: bool) -> tuple[int, int]:
    """The axis to cut, and into how many parts. On a GPU they need not divide it."""
    shape, axes = broadcast_shapes(*(arg.type.shape for arg in node.args)), node.attrs["axes"]
    sizes = list(map(estimate, shape))
    length, results = math.prod(sizes[a] for a in axes), estimate(node.type.size)
    along_rows = all(size == 1 for size in sizes[axes[-1] + 1 :])
    axis = max(axes, key=sizes.__getitem__) if target.is_gpu else axes[0]
    if is_spread and math.prod(sizes[axes[0] :]) == length <= _LONGEST_ROW:
        return axis, 1
    if node.op == "contract" and not target.is_gpu and _would_break_runs(layout_of(node.args[1]), axes):
        return axis, 1
    if target.is_gpu and (dynamic := [a for a in axes if not isinstance(shape[a], int)]):
        # It may be of any length, and too few results would leave most of the GPU idle.
        few = _DYNAMIC_PARTS if along_rows or node.op == "contract" else _FEW_RESULTS
        if isinstance(node.type.size, int) and results < few:
            return dynamic[0], _DYNAMIC_PARTS
    if target.is_gpu:
        most = _most_on_gpu(node, length, results, along_rows)
    else:
        most = _most_on_cpu(node, length, results, math.prod(sizes[axes[-1] + 1 :]))
        for following in axes[1:]:
            if not along_rows and isinstance(shape[axis], int) and most >= 2 * sizes[axis]:
                axis, most = following, most // sizes[axis]
    if not isinstance(size := shape[axis], int):
        return axis, 1
    most = max(min(most, size), 1)
    parts = max(n for n in range(1, most + 1) if size % n == 0)
    if target.is_gpu and parts <= most // 4:  # no divisor will do, so less than one part is left over
        parts = size // math.ceil(size / most)
    return axis, parts


def _would_break_runs(vectors: Layout, axes: tuple[int, ...]) -> bool:
    """A product transposes its vectors a run of memory at a time. A cut of an inner axis would leave gaps."""
    return vectors.strides[-1] not in (0, 1) and next(a for a in vectors.order if a in axes) != axes[0]


def _most_on_gpu(node: Node, length: int, results: int, along_rows: bool) -> int:
    if node.op == "contract" and results > 1:
        return min(length // 256, (1 << 18) // results) if length >= 1024 else 1
    if along_rows:  # a workgroup to a part
        return min(length // 512, 1024 // results) if length >= 8192 else 1
    return min(length // 128, (1 << 14) // results) if length >= 1024 else 1


def _most_on_cpu(node: Node, length: int, results: int, columns: int) -> int:
    if node.op == "contract":
        return min(length // 512, (1 << 17) // results) if length >= 2048 else 1
    if columns == 1:
        return min(length // 8192, 64 // results)
    wanted = max(32, length * columns // _CACHED)  # each vector of columns is a pass over the part
    return min(length // 32, wanted) if length >= 128 and length * results >= 1 << 14 else 1
