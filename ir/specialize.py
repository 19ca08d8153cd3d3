"""Give values to the symbols in a type, a layout or a whole graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from .errors import ProgramError
from .graph import Graph
from .layout import Layout
from .sizes import Size, Symbolic, loop_index, substitute, symbol, symbols
from .types import Type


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
        case (Type(), *_):
            return tuple(specialize(type, sizes) for type in item)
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
