import numpy as np
import pytest

from compiled_grad import ir
from compiled_grad.runtime.executable import Executable

TEXT = """version 1
graph(%table: float32[3], %i: int64[2], %n: int64[]) {{
  %x = gather %table, %i{}
  %half = div %i, %n{}
  write %table, 0.0, %half{}
  return %x
}}
"""
TABLE = [1.0, 2.0, 3.0]


@pytest.fixture(params=["interpreted", "compiled"])
def run(request):
    def run(graph, indices, divisor):
        table = np.float32(TABLE)
        call = Executable(graph, "cpu") if request.param == "compiled" else lambda *a: ir.interpret(graph, *a)
        return call(table, np.int64(indices), np.array(divisor))[0].tolist(), table.tolist()

    return run


def test_indices_and_divisors_are_checked_as_in_python(run):
    graph = ir.parse(TEXT.format("", "", ""), "table.cg")
    assert run(graph, [-1, 0], 1) == ([3, 1], [0, 2, 0])
    with pytest.raises(IndexError, match=r"index 3 is out of bounds.*\n.*table.cg:3"):
        run(graph, [0, 3], 1)
    with pytest.raises(RuntimeError, match=r"division by zero\n.*table.cg:4"):
        run(graph, [0, 1], 0)
    assert ir.printer.format_graph(ir.parse(str(graph)), False) == ir.printer.format_graph(graph, False)


def test_unchecked_ops_clamp(run):
    assert run(ir.parse(TEXT.format(*[", unchecked=true"] * 3)), [-1, 9], 0) == ([1, 3], [0, 2, 3])
