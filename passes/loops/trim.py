"""Drop what a loop carries for nobody, such as values saved for a backward that never comes."""

from collections import defaultdict

from compiled_grad.ir.builder import Builder
from compiled_grad.ir.graph import Graph, Node, ancestors

from ..declare import FUNCTIONAL, graph_pass
from ..rewrite import is_carried


@graph_pass("trim-loops", needs=[FUNCTIONAL], leaves=[FUNCTIONAL])
def trim_loops(graph: Graph) -> Graph:
    if not graph.has_loops:
        return graph
    live = {*graph.live_out, *(node for node in graph.nodes if node.is_effect)}
    read: dict[Node, set[int]] = defaultdict(set)  # the positions of each loop's results that are used
    trimmed: dict[Node, tuple[Graph, list[int]]] = {}
    for node in filter(live.__contains__, reversed(graph.nodes)):
        operands = node.args
        if is_carried(node):
            loop, position = node.args[0], node.attrs["position"]
            if _changes(loop.attrs["body"], position):
                read[loop].add(position)
            else:
                operands = (loop.args[position],)
        elif node.op == "iterate":
            needed = read[node] | ({0} if node.attrs.get("limited") else set())
            _, kept = trimmed[node] = needed_part(node.attrs["body"], needed)
            operands = tuple(node.args[position] for position in kept)
        live.update(operands)

    builder = Builder(Graph(list(graph.inputs)))
    new = {node: node for node in graph.inputs}
    for node in filter(live.__contains__, graph.nodes):
        builder.location, operands, attrs = node.location, node.args, node.attrs
        if node.op == "iterate":
            body, kept = trimmed[node]
            operands, attrs = tuple(node.args[position] for position in kept), attrs | {"body": body}
        elif is_carried(node):
            loop, position = node.args[0], attrs["position"]
            if position not in read[loop]:
                new[node] = new[loop.args[position]]
                continue
            attrs = attrs | {"position": trimmed[loop][1].index(position)}
        new[node] = builder.add(node.op, *(new[operand] for operand in operands), **attrs)
    return builder.graph.finish(graph, new)


def _changes(body: Graph, position: int) -> bool:
    return body.updates.get(start := body.inputs[position], start) is not start


def needed_part(body: Graph, needed: set[int]) -> tuple[Graph, list[int]]:
    """The body that computes these operands and its outputs, and the positions of those that it takes."""
    while True:
        updates = {body.inputs[i]: body.updates[body.inputs[i]] for i in sorted(needed) if _changes(body, i)}
        part = trim_loops.run(Graph(body.inputs, body.nodes, body.outputs, updates).without_dead_nodes())
        used = ancestors(part.live_out)
        found = needed | {i for i, start in enumerate(body.inputs) if start in used}
        if found == needed:
            part.inputs = [body.inputs[i] for i in sorted(needed)]
            return part, sorted(needed)
        needed = found
