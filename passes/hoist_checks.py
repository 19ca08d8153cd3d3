"""Run every check before any write that the caller can see, so that a refused call changes nothing.

The checks become one `halt`. Its status, a new last output, holds the number of the first check that
failed, counted from 1, and that check's detail. If some checks only warn, another output follows for those.
"""

from compiled_grad.ir.graph import Graph, Node, ancestors
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.primitives.control import is_warning
from compiled_grad.ir.types import Type, int64
from compiled_grad.ir.verifier import NormalForm

from .declare import FUNCTIONAL, graph_pass
from .loops.checks import NUMBER, noted
from .rewrite import Rewriter

_PAIR = Type((2,), int64)
HOISTED = NormalForm("a graph whose checks are one `halt`", "hoist-checks", lambda node: node.op != "check")


def checks(graph: Graph, warns: bool = False) -> list[Node]:
    return [node for node in graph.nodes if node.op == "check" and is_warning(node) is warns]


@graph_pass("hoist-checks", needs=[FUNCTIONAL], leaves=[FUNCTIONAL, HOISTED])
def hoist_checks(graph: Graph) -> Graph:
    if not (found := [node for node in graph.nodes if node.op == "check"]):
        return graph
    numbers = {node: number for number, node in enumerate(checks(graph, warns=True), 1)}
    early = graph.with_results(ancestors(found))
    nodes = sorted(graph.nodes, key=lambda node: node not in early)
    rewriter = Rewriter()
    operands: list[list[Node]] = []
    status: list[Node] = []
    warning: list[Node] = []  # noted as they come, so that an unrolled loop can still be rolled

    def replace(node: Node, args: list[Node]) -> Node | None:
        if node.op == "iterate" and node.attrs.get("limited") and not status:
            limit, *rest = args  # after a failure, wrong values could keep the loop going
            for holds, _ in operands:
                limit = rewriter.add("where", holds, limit, rewriter.full(0, limit.type))
            return rewriter.add("iterate", limit, *rest, **node.attrs)
        if node.op != "check":
            return None
        if node in numbers:
            warning[:] = noted(rewriter, warning or [rewriter.full(0, NUMBER)] * 2, numbers[node], *args)
        else:
            operands.append(args)
        if node is found[-1]:
            status.append(_status(rewriter, operands))
            status.extend([rewriter.add("where", _is_first(rewriter), *warning)] if warning else [])
            rewriter.add("halt", *status)
        return node

    result = rewriter.run(Graph(graph.inputs, nodes, graph.outputs, graph.updates), replace)
    result.outputs += status
    return result


def _is_first(rewriter: Rewriter) -> Node:
    return rewriter.add("eq", rewriter.add("iota", size=2), rewriter.full(0, _PAIR))


def _status(rewriter: Rewriter, operands: list[list[Node]]) -> Node:
    first, status = _is_first(rewriter), rewriter.full(0, _PAIR)
    for number, (holds, detail) in reversed(list(enumerate(operands, 1))):
        holds, detail = (rewriter.view(scalar, Layout((2,), (0,))) for scalar in (holds, detail))
        status = rewriter.add(
            "where", holds, status, rewriter.add("where", first, rewriter.full(number, _PAIR), detail)
        )
    return status
