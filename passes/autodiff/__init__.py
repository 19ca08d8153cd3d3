"""Reverse-mode differentiation of programs with views and writes.

`backward()` calls `backpropagate` in the middle of a trace or of an uncompiled run. `differentiate`
does the same for a finished graph.
"""

from collections.abc import Sequence
from typing import Any

from compiled_grad.ir.context import setting
from compiled_grad.ir.eager.history import Leaf
from compiled_grad.ir.eager.storage import Storage
from compiled_grad.ir.eager.value import Value, apply, full
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.graph import Graph, Node
from compiled_grad.ir.layout import contiguous
from compiled_grad.ir.sizes import Size, at_most, loop_index

from ..calls import inlined
from ..functionalize import functionalize
from .backward import backpropagate
from .loop import repeat
from .scope import Iterations, LoopScope


def differentiate(graph: Graph, inputs: Sequence[int]) -> Graph:
    """Take a cotangent for each output as further inputs, and return the gradients of `inputs` as well."""
    graph, result = inlined(functionalize(graph)), Graph()

    def argument(like: Node) -> Value:
        storage = Storage(result.input(like.type, like.location), like.type, result)
        storage.owned = True
        return Value(storage, contiguous(like.type.shape))

    with setting(graph=result, recording=True, strict=False):
        values = {node: argument(node) for node in graph.inputs}
        storages = {node: value.storage for node, value in values.items()}
        leaves = [Leaf(graph.inputs[position].type) for position in inputs]
        for position, leaf in zip(inputs, leaves):
            values[graph.inputs[position]].step = leaf
        _replay_all(graph, values)
        outputs = [values[node] for node in graph.outputs]
        seeds = [(value.step, argument(node)) for node, value in zip(graph.outputs, outputs)]
        gradients = backpropagate([(step, seed) for step, seed in seeds if step], leaves)
        outputs += [gradients.get(leaf) or full(0, leaf.type.dtype, leaf.type.shape) for leaf in leaves]
        for target, final in graph.updates.items():
            Variable(storages[target]).store(contiguous(target.type.shape), values[final])
        result.outputs = [value.data for value in outputs]
    return result.without_dead_nodes()


def _replay_all(graph: Graph, values: dict[Node, Any]) -> None:
    for node in graph.nodes:
        with setting(location=node.location):
            values[node] = _replay(node, [values[arg] for arg in node.args])


def _replay(node: Node, operands: list[Any]) -> Any:
    if node.op == "view":
        return operands[0].view(node.attrs["layout"])
    if node.op == "update":
        base = Variable.holding(apply("copy", operands[0]))
        base.write(node.attrs["layout"], operands[1], operands[2:], node.attrs.get("accumulate", False))
        return base.read(base.whole)
    if node.op == "iterate":
        return _replay_loop(operands, **node.attrs)
    if node.op == "result":
        return operands[0][node.attrs["position"]]
    return apply(node.op, *operands, **node.attrs)


def _replay_loop(
    operands: list[Value],
    body: Graph,
    times: Size,
    index: Size = 0,
    limited: bool = False,
    reverse: bool = False,
) -> list[Value]:
    variables = [Variable.holding(apply("copy", operand)) for operand in operands]
    index = index or loop_index(times)
    # Backward repeats the iterations below this limit, so it never falls below those that have run.
    limit = Variable.holding(apply("copy", operands[0])) if limited else None

    def iteration(scope: LoopScope) -> list[Value]:
        inner = map(scope.variable, variables)
        values = {node: variable.read(variable.whole) for node, variable in zip(body.inputs, inner)}
        _replay_all(body, values)
        for node, variable in zip(body.inputs, variables):
            if node in body.updates:
                scope.assign(variable, values[body.updates[node]])
        if limit and not reverse and body.inputs[0] in body.updates:
            lowered = scope.variable(variables[0]).read(limit.whole)
            scope.assign(limit, apply("maximum", lowered, index + 1))
        return []

    if not at_most(times, 0):
        repeat(LoopScope, "loop", Iterations(index, limit, reverse), iteration)
    return [variable.finish() for variable in variables]
