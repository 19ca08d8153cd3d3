"""Unless an op says `unchecked=true`, its indices and divisors are checked as those of Python code are."""

from ..context import setting
from ..eager.checks import checked, operands_to_check, require_divisor
from ..eager.storage import Storage
from ..eager.value import Value
from ..graph import Graph, Node


def safeguard(graph: Graph, node: Node) -> None:
    """Put the checks before the node, which is the graph's last."""
    graph.nodes.pop()
    args, positions = list(node.args), operands_to_check(node)
    shape = node.attrs.get("layout", args[0].type).shape
    with setting(graph=graph, recording=False, location=node.location):
        for axis, position in enumerate(positions):
            arg = args[position]
            value = Value.over(Storage(arg, arg.type, graph))
            if node.is_elementwise:
                require_divisor(value)
            else:
                args[position] = checked(value, shape[axis], f"dimension {axis} with size {shape[axis]}").data
    node.args = tuple(args)
    graph.nodes.append(node)
