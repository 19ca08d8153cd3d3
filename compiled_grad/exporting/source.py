"""A module carries its bundle, so that another version of IREE can build it again without any Python.

The bundle is compressed JSON, with graphs in the text form. Arrays stay out of it: each is a span of
the file, and most lie in IREE's bytes already.
"""

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..files import safetensors
from ..files.atomic import PathLike
from ..ir.errors import ArgumentError
from ..ir.graph import Graph
from ..ir.printer import format_graph
from ..ir.sizes import Bounded, Quotient, Size, floor_divide, product, symbol, symbols, terms
from ..ir.types import DTYPES, Array
from .bundle import Bundle, Limit, ModuleFunction, Saved, Slot
from .manifest import Span, unseal

_PLAIN = ("name", "takes", "returns", "written", "checks", "saves", "forward", "spoilers")
_PLAIN_SINCE_2 = ("complex_arguments", "complex_results", "fixed")


def with_source(code: bytes, bundle: Bundle, embed: bool) -> tuple[bytes, Span]:
    """The code followed by the bundle, and where that lies. Unless `embed`, the state's values stay out."""
    writer = _Writer(code, bundle.slots)
    slots = [
        {"name": slot.name, "role": slot.role, "is_complex": slot.is_complex}
        | writer.array(slot.value, (embed or not slot.role) and not slot.is_empty_cache)
        for slot in bundle.slots
    ]
    functions = list(map(writer.function, bundle.functions))
    source = {"slots": slots, "functions": functions, "keeps_denormals": bundle.keeps_denormals}
    span = writer.append(zlib.compress(json.dumps(source).encode()))
    return bytes(writer.file), span


class _Writer:
    """Appends a bundle's graphs and arrays to a module's code."""

    def __init__(self, code: bytes, slots: Iterable[Slot]) -> None:
        self.file, self._last = bytearray(code), 0
        self._numbers = {slot: number for number, slot in enumerate(slots)}

    def append(self, data: bytes) -> Span:
        self.file += data
        return len(self.file) - len(data), len(self.file)

    def _place(self, data: bytes) -> Span:
        """IREE keeps arrays in order, so the search begins where the last one ended."""
        if (start := self.file.find(data, self._last)) < 0 and (start := self.file.find(data)) < 0:
            return self.append(data)
        self._last = start + len(data)
        return start, self._last

    def array(self, value: Array, embed: bool = True) -> dict[str, Any]:
        span = self._place(value.tobytes()) if embed else None
        return {"dtype": value.dtype.name, "shape": value.shape, "span": span}

    def function(self, function: ModuleFunction) -> dict[str, Any]:
        """The graph takes its constants as further inputs."""
        graph = function.graph
        constants = [node for node in graph.nodes if node.op == "constant"]
        nodes = [node for node in graph.nodes if node.op != "constant"]
        bare = Graph(graph.inputs + constants, nodes, graph.outputs, graph.updates)
        names = symbols(size for node in graph.inputs for size in node.type.shape)
        return {key: getattr(function, key) for key in (*_PLAIN, *_PLAIN_SINCE_2)} | {
            "graph": format_graph(bare, locations=False),
            "constants": [self.array(node.attrs["value"]) for node in constants],
            "inputs": [self._numbers[x] if isinstance(x, Slot) else x for x in function.inputs],
            "bounds": [[name, name.least, name.most] for name in names if isinstance(name, Bounded)],
            "facts": {
                x: [x.example, *map(_terms, x.facts)] for x in names if isinstance(x, Bounded) and x.facts
            },
            "limits": [[_terms(size), *rest] for size, *rest in function.limits],
            "cases": list(map(self.function, function.cases)),
        }


def _terms(size: Size) -> list[Any]:
    def factor(name: str) -> Any:
        return [_terms(name.dividend), _terms(name.divisor)] if isinstance(name, Quotient) else name

    return [[list(map(factor, names)), count] for names, count in terms(size)]


def _size(terms: list[Any], names: dict[str, Bounded]) -> Size:
    def factor(x: Any) -> Size:
        return (
            symbol(names[x]) if isinstance(x, str) else floor_divide(_size(x[0], names), _size(x[1], names))
        )

    return sum(count * product(map(factor, monomial)) for monomial, count in terms)


def read_source(path: PathLike) -> Bundle:
    """What a module was built from. This runs none of its code."""
    file, manifest = unseal(path)
    source = json.loads(zlib.decompress(file[slice(*manifest["source"])]))
    beside = manifest["weights"] and Path(path).parent / manifest["weights"]
    # A rebuild may replace that file, which Windows refuses while it is mapped.
    weights = {name: x.copy() for name, x in safetensors.read(beside).items()} if beside else {}
    slots = []
    for entry in source["slots"]:
        value = _array(entry, file) if entry["span"] else weights.get(entry["name"])
        if entry["name"] in manifest.get("caches", ()):
            value = np.zeros(entry["shape"], DTYPES[entry["dtype"]].numpy)
        if value is None or [value.dtype.name, list(value.shape)] != [entry["dtype"], entry["shape"]]:
            raise ArgumentError(f"{beside} has no `{entry['name']}` that fits {os.fspath(path)}")
        slots.append(Slot(entry["name"], value, entry["role"], entry.get("is_complex", False)))
    functions = [_function(entry, slots, file) for entry in source["functions"]]
    return Bundle(functions, slots, source.get("keeps_denormals", False), manifest.get("unused", ()))


def _array(entry: dict[str, Any], file: memoryview) -> Array:
    elements = np.frombuffer(file[slice(*entry["span"])], DTYPES[entry["dtype"]].numpy)
    return elements.reshape(entry["shape"]).copy()


def _function(entry: dict[str, Any], slots: list[Slot], file: memoryview) -> ModuleFunction:
    # These import lark, which an export should not wait for.
    from ..ir.text.builder import build
    from ..ir.text.syntax import parse_tree

    names = {name: Bounded(name) for name, _, _ in entry["bounds"]}
    for name, least, most in entry["bounds"]:
        names[name].least, names[name].most = least, most
    for name, (example, *facts) in entry.get("facts", {}).items():
        names[name].example, names[name].facts = example, tuple(_size(fact, names) for fact in facts)
    graph = build(parse_tree(entry["graph"]), f"<{entry['name']}>", names.values())
    count = len(entry["inputs"])
    for node, constant in zip(graph.inputs[count:], entry["constants"]):
        node.op, node.attrs = "constant", {"value": _array(constant, file)}
    graph.inputs, graph.nodes = graph.inputs[:count], graph.inputs[count:] + graph.nodes
    return ModuleFunction(
        graph=graph,
        inputs=[
            slots[x] if isinstance(x, int) else x if isinstance(x, str) else Saved(*x)
            for x in entry["inputs"]
        ],
        limits=[Limit(_size(terms, names), *rest) for terms, *rest in entry["limits"]],
        cases=[_function(case, slots, file) for case in entry.get("cases", ())],
        **{key: entry[key] for key in _PLAIN},
        **{key: entry[key] for key in _PLAIN_SINCE_2 if key in entry},
    )
