"""A printed graph parses back to the same graph."""

import numpy as np
import pytest
from random_graphs import KINDS, keeping_calls, random_graph

from compiled_grad.ir import Graph, parse
from compiled_grad.ir.context import Location
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.printer import format_graph, format_index
from compiled_grad.ir.sizes import symbol, symbols
from compiled_grad.ir.specialize import specialize
from compiled_grad.ir.types import DTYPES, Type, as_element, bool_, float32, int64, limits_of
from compiled_grad.passes.autodiff import differentiate
from compiled_grad.passes.pipeline import stages
from compiled_grad.passes.target import AVX2, GPU

HERE = Location("line\nbreak é.py", 1)
N = symbol("n")


def structure(item, indices=()):
    """All of a graph but its locations, in a form that tells -0.0 from 0.0 and lets NaN equal NaN."""
    match item:
        case Graph():
            plain = [node for node in item.inputs + item.nodes if node.op != "result"]
            number = {node: i for i, node in enumerate(plain)}
            number |= {n: (number[n.args[0]], n.attrs["position"]) for n in item.nodes if n.op == "result"}
            nodes = [(n.op, [number[a] for a in n.args], attributes(n, indices), n.type) for n in plain]
            updates = [(number[target], number[value]) for target, value in item.updates.items()]
            return nodes, [number[node] for node in item.outputs], updates
        case np.ndarray():
            return item.dtype, item.shape, repr(item.tolist())
        case float() | bool():
            return repr(item)
    return specialize(item, {name: symbol(f"depth{i}") for i, name in enumerate(indices)})


def attributes(node, indices):
    """Printing renames the loops' indices, so each is known by its depth."""
    indices = (*indices, *symbols([node.attrs.get("index", 0)]))
    return {name: structure(value, indices) for name, value in node.attrs.items()}


def assert_round_trip(graph):
    assert structure(parse(str(graph))) == structure(graph)


@pytest.mark.slow("^[2-7]-")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_every_stage_of_a_random_graph(kind, seed):
    graph, _ = random_graph(kind, seed)
    graph = differentiate(graph, [0]) if kind == "smooth" else graph
    assert_round_trip(graph)
    distinct = {str(stage): stage for _, stage in stages(graph, keeping_calls(GPU if seed % 2 else AVX2))}
    for stage in distinct.values():
        assert_round_trip(stage)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_constants_keep_their_values(dtype):
    special = [*limits_of(dtype), 0, *[np.nan, -0.0, 0.1, 7.038531e-26] * dtype.is_floating_point]
    bits = np.random.default_rng(0).integers(0, 2 if dtype is bool_ else 256, 300 * dtype.itemsize, np.uint8)
    graph = Graph()
    for array in (np.array(special, dtype.numpy), bits.view(dtype.numpy).reshape(3, 100).T):
        graph.add("constant", [], {"value": array}, HERE)
    for shape in ((), (0, 2)):
        graph.add("constant", [], {"value": np.ones(shape, dtype.numpy)}, HERE)
    for value in special:
        graph.add("full", [], {"value": as_element(value, dtype), "type": Type((2,), dtype)}, HERE)
    assert_round_trip(graph)


@pytest.mark.parametrize("text", ["", '"\\" # [', "two\r\nlines\t\0", "é 数 😀 \u2028 \ufeff", "\udc80"])
def test_strings_keep_their_characters(text):
    graph = Graph()
    operands = [graph.input(Type((), bool_)), graph.input(Type((), int64))]
    attrs = {"kind": "value", "message": text, "help": text, "places": ((text, 3, text), ("a.py", 4, ""))}
    graph.add("check", operands, attrs, HERE)
    assert_round_trip(graph)


@pytest.mark.parametrize("name", ["n", "größe", "with", "version", "graph", "return", "layout", "float32"])
def test_symbolic_sizes(name):
    graph, size = Graph(), symbol(name)
    x = graph.input(Type((size, symbol("m"), 2 * size * size - size + 3), float32))
    graph.add("full", [], {"value": 1 - size, "type": x.type}, HERE)
    graph.add("iota", [], {"size": size}, HERE)
    assert_round_trip(graph)


@pytest.mark.parametrize(
    ("layout", "base", "index"),
    [
        (Layout((2,), (3,), 1), (2, 3), "[:, 1]"),
        (Layout((2,), (2,), 3), (2, 3), "[1, ::2]"),
        (Layout((2, 1), (3, 0), 1), (2, 3), "[:, 1:2]"),
        (Layout((2, 1), (3, 1), 1), (2, 3), "[:, 1:2]"),
        (Layout((N - 1, 3), (3, 1), 3), (N, 3), "[1:, :]"),
        (Layout((N - 2,), (1,), 2), (N,), None),
        (Layout((3, 2), (1, 3), 0), (2, 3), None),
        (Layout((0,), (1,), 0), (2, 3), None),
    ],
)
def test_a_view_prints_as_a_subscript_where_it_is_one(layout, base, index):
    assert format_index(layout, base) == index
    graph = Graph()
    graph.add("view", [graph.input(Type(base, float32))], {"layout": layout}, HERE)
    assert_round_trip(graph)


def test_the_printed_form():
    graph = parse("version 1\ngraph(%x: float32[n, 3]) {\n write %x[:, -1], 0.1\n return %x\n}")
    assert [" ".join(line.split()) for line in format_graph(graph, locations=False).splitlines()] == [
        "version 2",
        "graph(%0: float32[n, 3]) {",
        "%1 = view %0[:, 2] # float32[n]",
        "%2 = full value=0.1, type=float32[] # float32[]",
        "write %1, %2",
        "return %0",
        "}",
    ]
