"""Move a loop's run-time checks behind it. The body only notes the first failure, since no op can trap."""

from compiled_grad.ir.builder import Builder
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.types import Type, int64

_NUMBER = Type((), int64)


def add_loop(graph: Graph, operands: list[Node], body: Graph, like: Node) -> Node:
    """Add an `iterate` with a functional body, and then that body's checks."""
    attrs, outer = {"times": 1} | like.attrs, Builder(graph, like.location)
    checks = [node for node in body.nodes if node.op == "check"]
    if not checks:
        return outer.add("iterate", *operands, **attrs | {"body": body})
    body, zero = _noting_failures(body, checks, like.attrs.get("limited", False)), outer.full(0, _NUMBER)
    loop = outer.add("iterate", *operands, zero, zero, **attrs | {"body": body})
    failed, detail = (outer.result(loop, len(operands) + i) for i in (0, 1))
    for number, check in enumerate(checks, 1):
        outer.location = check.location
        outer.add("check", outer.add("ne", failed, outer.full(number, _NUMBER)), detail, **check.attrs)
    return loop


def _noting_failures(body: Graph, checks: list[Node], limited: bool) -> Graph:
    """With two more inputs: the number of the first check that failed, and its detail."""
    nodes = [node for node in body.nodes if node.op != "check"]
    graph = Graph(list(body.inputs), nodes, [], dict(body.updates))
    notes = [graph.input(_NUMBER, checks[0].location) for _ in range(2)]
    inner = Builder(graph, checks[0].location)
    zero, now = inner.full(0, _NUMBER), notes
    for number, check in enumerate(checks, 1):
        holds, is_first = check.args[0], inner.add("eq", now[0], zero)
        found = inner.full(number, _NUMBER), check.args[1]
        now = [inner.add("where", holds, x, inner.add("where", is_first, y, x)) for x, y in zip(now, found)]
    graph.updates.update(zip(notes, now))
    if limited and (limit := graph.inputs[0]) in graph.updates:  # or wrong values could keep it going
        graph.updates[limit] = inner.add("where", inner.add("eq", now[0], zero), graph.updates[limit], zero)
    return graph
