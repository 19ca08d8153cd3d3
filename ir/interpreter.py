"""Run a graph of any stage with NumPy: the reference that compiled code is tested against."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .context import setting
from .effects import written_operands
from .graph import PRIMITIVES, Graph, Node
from .specialize import bind_symbols, specialize
from .types import Array, Type, dtype_of


def interpret(graph: Graph, *arguments: Array) -> list[Array]:
    """Return the graph's outputs. Arguments that it writes or updates are changed in place."""
    arguments = tuple(map(np.asarray, arguments))
    given = [Type(argument.shape, dtype_of(argument.dtype)) for argument in arguments]
    if sizes := bind_symbols([node.type for node in graph.inputs], given):
        graph = specialize(graph, sizes)
    values: dict[Node, Any] = dict(zip(graph.inputs, arguments))

    def read(node: Node) -> Any:
        # A view is taken anew at each use: one that NumPy cannot express is a copy, and would go stale.
        return _evaluate(node, [read(node.args[0])]) if node.op == "view" else values[node]

    def store(target: Node, array: Array) -> None:
        """Write back through views that NumPy had to copy."""
        while target.op == "view":
            target, layout = target.as_composed_view()
            base = np.array(read(target), order="C")
            PRIMITIVES["view"].evaluate(base, layout=layout)[...] = array
            array = base
        values[target][...] = array

    with np.errstate(all="ignore"):
        for node in graph.nodes:
            if node.op != "view":
                operands = [read(arg) for arg in node.args]
                with setting(location=node.location):
                    values[node] = _evaluate(node, operands)
                written = written_operands(node)
                for arg, operand in zip(node.args, operands):
                    if arg in written and not np.may_share_memory(operand, read(arg)):
                        store(arg, operand)
    outputs, updates = (
        [np.array(read(n)) for n in nodes] for nodes in (graph.outputs, graph.updates.values())
    )
    for target, array in zip(graph.updates, updates):
        values[target][...] = array
    return outputs


def _evaluate(node: Node, operands: Sequence[Any]) -> Any:
    result = node.primitive.evaluate(*operands, **node.attrs)
    is_raw = node.kind in ("view", "region") or node.type.results
    return result if is_raw else np.asarray(result, node.type.dtype.numpy, order="C")
