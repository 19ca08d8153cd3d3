import re

import pytest

from compiled_grad.ir import Graph, parse, verify
from compiled_grad.ir.context import Location
from compiled_grad.ir.errors import CompilerError
from compiled_grad.ir.layout import Layout
from compiled_grad.ir.types import Type, float32

LINE = Location("model.py", 12)
VECTOR = Type((8,), float32)


def kernel_that_moves(source, destination):
    """x[destination:][:4] = -x[source:][:4], as one kernel."""
    graph, body = Graph(), Graph()
    x = body.input(VECTOR)
    read, written = (body.view(x, Layout((4,), (1,), start), LINE) for start in (source, destination))
    body.add("write", [written, body.add("neg", [read], {}, LINE)], {}, LINE)
    graph.add("kernel", [graph.input(VECTOR)], {"body": body}, LINE)
    return graph


def test_a_kernel_may_not_read_what_another_iteration_writes():
    verify(kernel_that_moves(0, 0), "placement")
    verify(kernel_that_moves(0, 4), "placement")
    with pytest.raises(CompilerError, match=r"(?s)after placement.*another of its iterations.*model\.py:12"):
        verify(kernel_that_moves(0, 3), "placement")


def kernel(inputs, *statements):
    names = ", ".join(re.findall(r"%\w+", inputs))
    return parse(
        "\n".join([f"version 2\ngraph({inputs}) {{\nkernel {names} with ({names}) {{", *statements, "}\n}"])
    )


SHIFTED = "%n: bool[n], %x: float32[n + 8]"


@pytest.mark.parametrize(
    ("inputs", "statements"),
    [
        (SHIFTED, ["%y = neg %x[:-8]", "write %x[8:], %y"]),  # from n = 9 on
        (SHIFTED, ["write %x[:-8], 1", "write %x[8:], 2"]),
        ("%x: float32[4]", ["%back = view %x[::-1]", "%y = neg %back[:]", "write %x, %y"]),
        ("%x: float32[4]", ["%y = neg %x", "write %x, %y[::-1]"]),
        ("%x: float32[4]", ['%y = call %x, name="f" with (%a) {', "return %a[::-1]\n}", "write %x, %y"]),
    ],
)
def test_a_kernel_is_refused_unless_it_is_shown_to_have_no_race(inputs, statements):
    with pytest.raises(CompilerError, match="another of its iterations"):
        verify(kernel(inputs, *statements))


def test_regions_that_are_apart_at_every_size_do_not_race():
    verify(kernel("%n: bool[n], %x: float32[2*n]", "%y = neg %x[:n]", "write %x[n:], %y"))
    verify(kernel("%x: float32[n, 8]", "%y = neg %x[:, :4]", "write %x[:, 4:], %y"))


def test_a_node_with_several_results_gives_each_once_and_is_no_tensor():
    text = 'version 2\ngraph(%x: float32[8]) {\n%y = call %x, name="f" with (%a) {\nreturn %a\n}\n}'
    for op, attrs, problem in [("result", {"position": 0}, "taken already"), ("copy", {}, "not defined")]:
        verify(graph := parse(text))
        graph.add(op, graph.nodes[:1], attrs, LINE)
        with pytest.raises(CompilerError, match=problem):
            verify(graph)


def test_operands_come_first():
    graph = Graph()
    graph.add("exp", [graph.add("neg", [graph.input(VECTOR)], {}, LINE)], {}, LINE)
    graph.nodes.reverse()
    with pytest.raises(CompilerError, match="`exp` uses a value that is not defined"):
        verify(graph, "a pass")


def test_types_follow_the_rules():
    graph = Graph()
    graph.add("neg", [graph.input(VECTOR)], {}, LINE).type = Type((9,), float32)
    with pytest.raises(CompilerError, match="`neg` has the wrong type"):
        verify(graph, "a pass")
