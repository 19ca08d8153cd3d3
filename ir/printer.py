"""The text form of a graph."""

import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from .graph import Graph, Node
from .layout import Layout, contiguous, coordinates
from .sizes import Shape, Size, estimate
from .types import DType, Type, dtype_of

VERSION = 1


def format_graph(graph: Graph, locations: bool = True) -> str:
    lines = _graph_lines(graph, (f"%{n}" for n in itertools.count()), locations)
    return "\n".join([f"version {VERSION}", "graph" + next(lines), *lines, ""])


def _graph_lines(graph: Graph, fresh: Iterator[str], locations: bool) -> Iterator[str]:
    names = {node: next(fresh) for node in graph.inputs}
    yield "(" + ", ".join(f"{names[node]}: {node.type}" for node in graph.inputs) + ") {"
    for node in graph.nodes:
        parts = [names[arg] for arg in node.args]
        if node.op == "view" and (index := format_index(node.attrs["layout"], node.args[0].type.shape)):
            parts[0] += index
        else:
            parts += [f"{key}={_attribute(value)}" for key, value in node.attrs.items() if key != "body"]
        text = f"{node.op} {', '.join(parts)}"
        notes = [f"{_printable(os.path.basename(node.location.file))}:{node.location.line}"] * locations
        if not node.is_effect:
            names[node] = next(fresh)
            text, notes = f"{names[node]} = {text}", [str(node.type), *notes]
        comment = "  # " + "  ".join(notes) if notes else ""
        if "body" in node.attrs:
            body = _graph_lines(node.attrs["body"], fresh, locations)
            yield f"  {text} with {next(body)}{comment}"
            yield from ("  " + line for line in body)
        else:
            yield f"  {text:<48}{comment}".rstrip()
    for target, value in graph.updates.items():
        yield f"  store {names[target]}, {names[value]}"
    if graph.outputs:
        yield "  return " + ", ".join(names[node] for node in graph.outputs)
    yield "}"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _attribute(value: Any) -> str:
    match value:
        case Layout(shape, strides, offset):
            return f"layout({_attribute(shape)}, {_attribute(strides)}, {offset})"
        case Type():
            return str(value)
        case DType():
            return value.name
        case bool() | str():
            return json.dumps(value)
        case tuple() | list():
            return "[" + ", ".join(map(_attribute, value)) + "]"
        case np.ndarray():
            type = Type(value.shape, dtype_of(value.dtype))
            elements = value.astype(np.float64) if type.dtype.is_floating_point else value
            return f"array({type}, {_attribute(elements.ravel().tolist())})"
    return repr(value)


def format_index(layout: Layout, base: Shape) -> str | None:
    """The view as Python would index it, such as `[:, 1]`, if it is only integers and slices."""
    indices = coordinates(layout, base) if base and layout.size != 0 else None
    if indices is None:
        return None
    parts, rebuilt = [], contiguous(base)
    axis = 0  # of the view
    for size, index in zip(base, indices):
        start = index.offset
        step: Size = index.strides[axis] if axis < len(layout.shape) else 0
        if axis < len(layout.shape) and (estimate(step) > 0 or (layout.shape[axis] == 1 and size == 1)):
            length, step = layout.shape[axis], estimate(step) or 1
            stop = start + (length - 1) * step + 1
            parts.append(f"{start or ''}:{'' if stop == size else stop}" + f":{step}" * (step != 1))
            rebuilt, axis = rebuilt.slice(axis, start, length, step), axis + 1
        else:
            parts.append(str(start))
            rebuilt = rebuilt.select(axis, start)
    return f"[{', '.join(parts)}]" if rebuilt.canonical() == layout.canonical() else None
