"""Apply a functional graph to values. Like any op, its nodes are added to the trace or evaluated at once."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from compiled_grad.ir.context import context, setting
from compiled_grad.ir.eager.composite import add_call
from compiled_grad.ir.eager.storage import run
from compiled_grad.ir.eager.value import Value, apply
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.primitives.control import iteration_numbers
from compiled_grad.ir.primitives.memory import copy
from compiled_grad.ir.sizes import Size, symbols
from compiled_grad.ir.specialize import specialize
from compiled_grad.ir.types import NOTHING


def inline(graph: Graph, arguments: Iterable[Value]) -> list[Value]:
    """The graph's outputs, without history. Every other value is dropped at its last use."""
    values: dict[Node, Any] = dict(zip(graph.inputs, arguments))
    last_use = {arg: node for node in graph.nodes for arg in node.args}
    outputs = set(graph.outputs)
    with setting(recording=False, location=None):
        for node in graph.nodes:
            context.location = node.location
            operands = [values[arg] for arg in node.args]
            for arg in node.args:
                if last_use[arg] is node and arg not in outputs:
                    values.pop(arg, None)
            values[node] = _apply(node, operands)
    return [Value(values[node].storage, values[node].layout) for node in graph.outputs]


def _apply(node: Node, operands: list[Any]) -> Any:
    if node.op == "view":
        return operands[0].view(node.attrs["layout"])
    if node.op == "iterate":
        return iterate(operands, node.attrs) if context.graph else _evaluate_loop(operands, **node.attrs)
    if node.op == "call":
        return add_call(operands, node.attrs) if context.graph else inline(node.attrs["body"], operands)
    if node.op == "callback":
        return add_call(operands, node.attrs, node.op) if context.graph else _call_back(node, operands)
    if node.op == "result":
        return operands[0][node.attrs["position"]]
    if node.op == "update":
        base = Variable.holding(operands.pop(0))  # in place, unless somebody else still holds the value
        base.store(node.attrs["layout"], operands[0], operands[1:], node.attrs.get("accumulate", False))
        return base.finish()
    return apply(node.op, *operands, **node.attrs)


def _call_back(node: Node, operands: Sequence[Value]) -> list[Value]:
    arrays = node.primitive.evaluate(*(x.data for x in operands), **node.attrs)
    return [apply("constant", value=np.array(array, order="C")) for array in arrays]


def iterate(operands: Sequence[Value], attrs: dict[str, Any]) -> list[Value]:
    """Add a loop over copies of the operands to the trace, and return their last values."""
    variables = [Variable.holding(copy(operand)) for operand in operands]
    run("loop", [variable.storage.data for variable in variables], attrs, NOTHING)
    return [variable.finish() for variable in variables]


def _evaluate_loop(values: list[Value], body: Graph, times: int, index: Size = 0, **how: bool) -> list[Value]:
    """Each iteration takes the values out of the list, so that it can update them in place."""
    graph = Graph(body.inputs, body.nodes, [body.updates.get(node, node) for node in body.inputs])
    limit = np.array(values[0].data if how.get("limited") else 0)
    for number in iteration_numbers((limit,), times, **how):
        step = specialize(graph, dict.fromkeys(symbols([index]), number)) if index else graph
        values += inline(step, (values.pop(0) for _ in body.inputs))
        if how.get("limited"):
            limit[...] = values[0].data
    return values
