"""Replace each `call` by its body, unless the target has a kernel of its own for it."""

from collections.abc import Callable, Sequence

from compiled_grad.ir.builder import Builder
from compiled_grad.ir.graph import Graph, Node

from .declare import FUNCTIONAL, graph_pass
from .target import Target

Keep = Callable[[Node], object]


@graph_pass("inline-calls", needs=[FUNCTIONAL], leaves=[FUNCTIONAL])
def inline_calls(graph: Graph, target: Target) -> Graph:
    return inlined(graph, target.kernel_for)


def inlined(graph: Graph, keep: Keep = lambda call: False) -> Graph:
    """A functional graph with only those calls that are kept, in its loops and in other calls too."""
    if not any(node.op == "call" for node in graph.all_nodes()):
        return graph
    builder = Builder(Graph(list(graph.inputs)))
    return builder.graph.finish(graph, _splice(builder, graph, graph.inputs, keep)).without_dead_nodes()


def _splice(builder: Builder, source: Graph, operands: Sequence[Node], keep: Keep) -> dict[Node, Node]:
    """Add the source's nodes, and return what each has become."""
    new = dict(zip(source.inputs, operands))
    results: dict[Node, list[Node]] = {}  # of the calls that are gone
    for node in source.nodes:
        if node.op == "result" and node.args[0] in results:
            new[node] = results[node.args[0]][node.attrs["position"]]
            continue
        builder.location, args, attrs = node.location, tuple(map(new.__getitem__, node.args)), node.attrs
        if node.op == "call" and not keep(node):
            inner = _splice(builder, attrs["body"], args, keep)
            results[node] = [inner[output] for output in attrs["body"].outputs]
        elif node.op == "view" and args[0].op == "view":
            new[node] = builder.view(args[0], attrs["layout"])
        else:
            attrs = attrs | {"body": inlined(attrs["body"], keep)} if node.op == "iterate" else attrs
            new[node] = Node(node.op, args, attrs, node.type, node.location)
            builder.graph.nodes.append(new[node])
    return new
