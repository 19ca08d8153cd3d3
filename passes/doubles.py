"""Keep float64 off a GPU that lacks it: a float32 program's float64 values are Python's numbers, and few."""

from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import contiguous
from compiled_grad.ir.sizes import Size
from compiled_grad.ir.types import DType, bool_, float32, float64, int64

from .declare import FUNCTIONAL, graph_pass
from .rewrite import Rewriter, bodies_first
from .simplify import SIMPLIFIED

_MOST_NUMBERS = 1 << 12  # in one value: an optimizer has one for each parameter


def has_double_tensors(graph: Graph) -> bool:
    """Whether its float64 values are more than numbers: there are many, or a result holds several."""
    results = (node for node in graph.live_out if node.type.dtype is float64)
    users = (node for node in graph.all_nodes() if node.kind != "region" and uses_doubles(node))
    return not all(_is_within(node.type.size, 1) for node in results) or not all(
        _is_within(x.type.size, _MOST_NUMBERS) for node in users for x in (node, *node.args)
    )


def _is_within(size: Size, most: int) -> bool:
    return isinstance(size, int) and size <= most


def uses_doubles(node: Node) -> bool:
    return any(x.type.dtype is float64 for x in (node, *node.args))


def doubles_border(graph: Graph) -> set[Node]:
    """The values of other dtypes next to float64 ones. Storing them keeps float64 in kernels of its own."""
    users = (node for node in graph.nodes if node.kind != "region" and uses_doubles(node))
    return {x for node in users for x in (node, *node.args) if x.type.dtype is not float64 and x.args}


@graph_pass("gather-casts", needs=[FUNCTIONAL, SIMPLIFIED], leaves=[FUNCTIONAL, SIMPLIFIED])
@bodies_first
def gather_casts(graph: Graph) -> Graph:
    """Cast a vector of numbers at once, and not one by one. The host casts only between the widest types."""
    rewriter = Rewriter()

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op != "cast" or not uses_doubles(node):
            return None
        x, layout = args[0].as_view()
        if x.type.dtype is not float64 or not _is_within(x.type.size, _MOST_NUMBERS):
            x, layout = args[0], contiguous(node.type.shape)
        for dtype in (_widest(x.type.dtype), _widest(node.type.dtype), node.type.dtype):
            x = x if x.type.dtype is dtype else rewriter.add("cast", x, dtype=dtype)
        return rewriter.view(x, layout)

    return rewriter.run(graph, replace)


def _widest(dtype: DType) -> DType:
    """What a cast to or from float64 goes through in any case."""
    return dtype if dtype in (bool_, float64) else float32 if dtype.is_floating_point else int64
