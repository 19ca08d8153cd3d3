"""Run a graph of any stage with NumPy: the reference that compiled code is tested against."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .context import setting
from .errors import ProgramError
from .graph import PRIMITIVES, Graph, Node
from .layout import Layout, compose
from .sizes import Size, Symbolic, loop_index, substitute, symbol, symbols
from .types import Array, Type, dtype_of


def bind_symbols(expected: Sequence[Type], given: Sequence[Type]) -> dict[str, int]:
    """Read the symbols' values off the arguments, and check that all sizes and dtypes agree."""
    sizes: dict[str, int] = {}
    for want, have in zip(expected, given):
        for size, actual in zip(want.shape, have.shape):
            for name in symbols([size]):
                if size == symbol(name):
                    sizes.setdefault(name, int(actual))
    known = set(symbols(size for type in expected for size in type.shape)) <= set(sizes)
    if not known or [specialize(type, sizes) for type in expected] != list(given):
        wanted, got = (", ".join(map(str, types)) for types in (expected, given))
        raise ProgramError(f"the graph takes ({wanted}), and was given ({got})")
    return sizes


def specialize(item: Any, sizes: Mapping[str, Size]) -> Any:
    """A type or an attribute, with values for its symbols."""
    match item:
        case Symbolic():
            return substitute(item, sizes)
        case Layout():
            return item.substitute(sizes)
        case Type():
            return Type(tuple(substitute(size, sizes) for size in item.shape), item.dtype)
        case Graph():
            graph = Graph()
            new = {node: graph.input(specialize(node.type, sizes), node.location) for node in item.inputs}
            for node in item.nodes:
                inner = dict(sizes) if "index" in node.attrs else {}
                for index in symbols([node.attrs.get("index", 0)]):  # its range may change with the sizes
                    inner[index] = loop_index(substitute(node.attrs["times"], sizes))
                attrs = {name: specialize(value, inner or sizes) for name, value in node.attrs.items()}
                new[node] = graph.add(node.op, map(new.__getitem__, node.args), attrs, node.location)
            graph.outputs = [new[node] for node in item.outputs]
            graph.updates = {new[target]: new[value] for target, value in item.updates.items()}
            return graph
    return item


def interpret(graph: Graph, *arguments: Array) -> list[Array]:
    """Return the graph's outputs. Arguments that it writes or updates are changed in place."""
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
            target, layout = target.as_view()
            while target.op == "view" and (composed := compose(layout, target.attrs["layout"])):
                target, layout = target.args[0], composed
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
                written = {"write": node.args[:1], "loop": node.args, "kernel": node.args}.get(node.op, ())
                for arg, operand in zip(written, operands):
                    if not np.may_share_memory(operand, read(arg)):
                        store(arg, operand)
    outputs, updates = (
        [np.array(read(n)) for n in nodes] for nodes in (graph.outputs, graph.updates.values())
    )
    for target, array in zip(graph.updates, updates):
        values[target][...] = array
    return outputs


def _evaluate(node: Node, operands: Sequence[Any]) -> Any:
    result = PRIMITIVES[node.op].evaluate(*operands, **node.attrs)
    return result if node.op in ("view", "iterate") else np.asarray(result, node.type.dtype.numpy, order="C")
