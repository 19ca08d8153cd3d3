import pytest

from compiled_grad.ir import Graph, verify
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
