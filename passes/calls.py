"""Replace each `call` by its body, unless the target has a kernel of its own for it."""

from collections.abc import Callable, Iterator, Sequence

from compiled_grad.ir.builder import Builder
from compiled_grad.ir.graph import Graph, Node

from .declare import FUNCTIONAL, graph_pass
from .target import Target

Keep = Callable[[Node], object]


@graph_pass("inline-calls", needs=[FUNCTIONAL], leaves=[FUNCTIONAL])
def inline_calls(graph: Graph, target: Target) -> Graph:
    pairs = set(_marginal_pairs(graph, target))
    return inlined(graph, lambda call: call not in pairs and target.kernel_for(call))


def _marginal_pairs(graph: Graph, target: Target) -> Iterator[Node]:
    """Each marginal backward whose forward is in the same graph, and that forward."""
    for call in (node for node in graph.all_nodes() if node.op == "call"):
        if (kernel := target.kernel_for(call)) and kernel.is_marginal and kernel.is_marginal(call):
            bases = (arg.view_chain()[0] for arg in call.args)
            for source in (base.args[0] for base in bases if base.op == "result"):
                if f"{source.attrs.get('name')}_backward" == kernel.name:
                    yield from (source, call)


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
