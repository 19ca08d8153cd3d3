"""Write the text form of a graph, which `parser.parse` reads back."""

import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from .context import printable
from .eager.checks import operands_to_check
from .graph import Graph, Node
from .layout import Layout
from .sizes import Shape, Symbolic, loop_index, symbols
from .specialize import specialize
from .text.subscripts import to_subscript
from .types import Array, DType, Scalar, Type, dtype_of

VERSION = 2


def format_graph(graph: Graph, locations: bool = True) -> str:
    taken = set(map(str, symbols(size for node in graph.inputs for size in node.type.shape)))
    indices = (name for n in itertools.count() if (name := f"t{n}") not in taken)
    lines = _graph_lines(graph, (f"%{n}" for n in itertools.count()), indices, locations)
    return "\n".join([f"version {VERSION}", "graph" + next(lines), *lines, ""])


def format_index(layout: Layout, base: Shape) -> str | None:
    """The view as Python would index it, such as `[:, 1]`, if it is only integers and slices."""
    subscript = to_subscript(layout, base)
    return None if subscript is None else f"[{', '.join(map(str, subscript))}]"


def _graph_lines(
    graph: Graph, fresh: Iterator[str], indices: Iterator[str], locations: bool
) -> Iterator[str]:
    names = {node: next(fresh) for node in graph.inputs}
    yield "(" + ", ".join(f"{names[node]}: {node.type}" for node in graph.inputs) + ") {"
    results = graph.results()
    for node in (node for node in graph.nodes if node.op != "result"):
        attrs = _renamed(node.attrs, next(indices)) if "index" in node.attrs else node.attrs
        text = _operation(node, attrs, [names[arg] for arg in node.args])
        notes = [f"{printable(os.path.basename(node.location.file))}:{node.location.line}"] * locations
        if values := _values(node, results[node]):
            names |= {value: next(fresh) for value in values if value}
            text = f"{', '.join(names[value] if value else '_' for value in values)} = {text}"
            notes = [*(str(value.type) for value in values if value), *notes]
        comment = "  # " + "  ".join(notes) if notes else ""
        if node.kind == "region":
            body = _graph_lines(attrs["body"], fresh, indices, locations)
            yield f"  {text} with {next(body)}{comment}"
            yield from ("  " + line for line in body)
        else:
            yield f"  {text:<48}{comment}".rstrip()
    for target, value in graph.updates.items():
        yield f"  store {names[target]}, {names[value]}"
    if graph.outputs:
        yield "  return " + ", ".join(names[node] for node in graph.outputs)
    yield "}"


def _values(node: Node, results: dict[int, Node]) -> list[Node | None]:
    """What stands before the `=`. A result that nothing takes has no node."""
    if node.kind == "region" or node.type.results:
        return [results.get(position) for position in range(len(node.type.results))]
    return [] if node.is_effect else [node]


def _renamed(loop: dict[str, Any], name: str) -> dict[str, Any]:
    """A loop's attributes with its index renamed, so that the text does not depend on earlier loops."""
    renaming = dict.fromkeys(symbols([loop["index"]]), loop_index(loop["times"], name))
    return {key: specialize(value, renaming) for key, value in loop.items()}


def _operation(node: Node, attrs: dict[str, Any], operands: list[str]) -> str:
    attrs = {name: value for name, value in attrs.items() if name != "body"}
    layout = attrs.get("layout")
    # A subscript reads back as a canonical layout.
    if layout and layout == layout.canonical() and (index := format_index(layout, node.args[0].type.shape)):
        operands[0] += index
        del attrs["layout"]
    if node.op == "full" and not isinstance(attrs["value"], Symbolic):
        (attrs["value"],) = _elements(np.asarray(attrs["value"]).astype(node.type.dtype.numpy))
    if operands_to_check(node):  # any checks are nodes of their own
        attrs["unchecked"] = True
    parts = operands + [f"{name}={_literal(value)}" for name, value in attrs.items()]
    return f"{node.op} {', '.join(parts)}".rstrip()


def _literal(value: Any) -> str:
    match value:
        case Layout(shape, strides, offset):
            return f"layout({_literal(shape)}, {_literal(strides)}, {offset})"
        case DType():
            return value.name
        case Type():
            return str(value)
        case bool() | str():
            return json.dumps(value)
        case tuple() | list():
            return "[" + ", ".join(map(_literal, value)) + "]"
        case np.ndarray():
            return f"array({Type(value.shape, dtype_of(value.dtype))}, {_literal(_elements(value))})"
    return str(value)


def _elements(array: Array) -> list[Scalar]:
    """A row-major list, with few digits where that reads back the same: 0.1, not 0.10000000149."""
    flat = array.ravel()
    if dtype_of(array.dtype).is_floating_point and array.itemsize < 8:
        with np.errstate(all="ignore"):
            short = flat.astype(np.float32).astype(str).astype(np.float64)
            flat = np.where(short.astype(array.dtype) == flat, short, flat.astype(np.float64))
    return list(flat.tolist())
